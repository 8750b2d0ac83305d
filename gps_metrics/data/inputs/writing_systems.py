"""Where the words of a text start and end, and whether a space goes before the next one.

Some languages are written without spaces, and these functions know their scripts.
"""

import regex

SPACES = " \t\xa0\u202f"
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "".join(rf"\p{{Script={script}}}" for script in _UNSPACED_SCRIPTS) + "\u30fc"
# Both are of scripts with spaces.
_LETTER = rf"[^\P{{Letter}}{_UNSPACED}]"
_LETTER_OR_DIGIT = rf"[^\W{_UNSPACED}]"

# Without spaces there is no telling words apart, so each character counts as one.
WORD = regex.compile(rf"{_LETTER_OR_DIGIT}+|[{_UNSPACED}]\p{{Mark}}*")
# The same, but with all else that stands between two spaces, such as punctuation.
SPACED_WORD_OR_CHARACTER = regex.compile(rf"[^\s{_UNSPACED}]+|[{_UNSPACED}]\p{{Mark}}*")
_WORD_EDGE = rf"(?:(?<!{_LETTER_OR_DIGIT})|(?!{_LETTER_OR_DIGIT}))"
_STARTS_WITH_A_LETTER = regex.compile(rf"[{SPACES}]*{_LETTER}")

_LAST_CHARACTERS = 10  # are enough to tell how a text ends
_ENDS_UNSPACED = regex.compile(rf"[{_UNSPACED}\u3000-\u303f\p{{East_Asian_Width=F}}]\Z")
_ENDS_IN_A_LETTER = regex.compile(rf"{_LETTER}\p{{Mark}}*\Z")
_CALLS_FOR_A_SPACE = regex.compile(rf"({_LETTER}\p{{Mark}}*|[0-9.,;:!?])\Z")
_OPENS_A_WORD = regex.compile(rf"(\s|(^|\s)[\"'`*\p{{Ps}}\p{{Pi}}]+|{_LETTER}-)\Z")


def spans_in_unspaced_text(word: str, text: str) -> list[tuple[int, int]]:
    """Where `word` stands in `text`, if it has a character of a script without spaces beside it."""
    if not regex.search(f"[{_UNSPACED}]", text):
        return []
    pattern = _WORD_EDGE + regex.escape(word) + _WORD_EDGE
    return [match.span() for match in regex.finditer(pattern, text)]


def is_a_word(text: str) -> bool:
    """Whether it starts with a letter of a script with spaces, after any spaces."""
    return bool(_STARTS_WITH_A_LETTER.match(text))


def ends_in_a_letter(text: str) -> bool:
    """Whether it ends in a letter of a script with spaces."""
    return bool(_ENDS_IN_A_LETTER.search(text[-_LAST_CHARACTERS:]))


def takes_a_space(text: str) -> bool:
    """Whether a space can follow it: it ends in neither white space nor a script without spaces."""
    return not text[-1].isspace() and not _ENDS_UNSPACED.search(text[-1])


def calls_for_a_space(text: str) -> bool:
    """Whether in prose a space must come before the next word: after a word, a digit or a stop."""
    return bool(_CALLS_FOR_A_SPACE.search(text[-_LAST_CHARACTERS:]))


def opens_a_word(text: str) -> bool:
    """Whether in prose the next word follows at once.

    It does after white space, an opening quote, bracket or emphasis, or the hyphen of a compound.
    """
    return bool(_OPENS_A_WORD.search(text[-_LAST_CHARACTERS:]))
