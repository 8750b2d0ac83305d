"""Where words start and end, also in languages that are written without spaces."""

import regex

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "".join(rf"\p{{Script={script}}}" for script in _UNSPACED_SCRIPTS) + "\u30fc"
_SPACED_LETTER = rf"[^\W{_UNSPACED}]"
LETTER = rf"[^\P{{Letter}}{_UNSPACED}]"  # of a script with spaces, and no digit

# Without spaces there is no telling words apart, so each character counts as one.
WORD = regex.compile(rf"{_SPACED_LETTER}+|[{_UNSPACED}]\p{{Mark}}*")
# The same, but with all else that stands between two spaces, such as punctuation.
SPACED_WORD_OR_CHARACTER = regex.compile(rf"[^\s{_UNSPACED}]+|[{_UNSPACED}]\p{{Mark}}*")
_WORD_EDGE = rf"(?:(?<!{_SPACED_LETTER})|(?!{_SPACED_LETTER}))"
_ENDS_UNSPACED = regex.compile(rf"[{_UNSPACED}\u3000-\u303f\p{{East_Asian_Width=F}}]\Z")


def spans_in_unspaced_text(word: str, text: str) -> list[tuple[int, int]]:
    """Where `word` stands in `text`, if it has a character of a script without spaces beside it."""
    if not regex.search(f"[{_UNSPACED}]", text):
        return []
    pattern = _WORD_EDGE + regex.escape(word) + _WORD_EDGE
    return [match.span() for match in regex.finditer(pattern, text)]


def takes_a_space(text: str) -> bool:
    """Whether a word that follows `text` is set off from it by a space."""
    return not text[-1].isspace() and not _ENDS_UNSPACED.search(text[-1])
