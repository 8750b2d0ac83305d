"""Where the space between a prompt and its answers belongs.

Most tokenizers join a space to the word after it, so a space that strays gives other tokens, and a
number that says nothing. All this is about words in scripts with spaces: digits stay as they are.
"""

from collections.abc import Callable
from dataclasses import replace

import regex

from gps_metrics.data.inputs.pairs import Answer, Answers, Pair, each_of
from gps_metrics.data.inputs.writing_systems import LETTER

SPACES = " \t\xa0\u202f"
_WORD = regex.compile(rf"[{SPACES}]*{LETTER}")
_CLOSING = tuple(".,;:!?)]")
_ENDS_IN_A_LETTER = regex.compile(rf"{LETTER}\p{{Mark}}*\Z")
_CALLS_FOR_A_SPACE = regex.compile(rf"({LETTER}\p{{Mark}}*|[0-9.,;:!?])\Z")
# White space, an opening quote, bracket or emphasis, or the hyphen of a compound.
_OPENS_A_WORD = regex.compile(rf"(\s|(^|\s)[\"'`*\p{{Ps}}\p{{Pi}}]+|{LETTER}-)\Z")
_LAST_CHARACTERS = 10


def with_spaces_mended(pair: Pair) -> Pair:
    """The pair without spaces after its words, and with one at a prompt's end moved to them.

    It is the very same pair if it is `literal`, if no answer is a word, or if nothing strays.
    """
    answers = [*each_of(pair.answer), *each_of(pair.foil)]
    words = [each for each in answers if isinstance(each, str) and is_a_word(each)]
    if pair.literal or not words:
        return pair
    is_set_off = any(word[0] in SPACES for word in words)
    # A token id can take no space, so the prompt's may be the one that it needs.
    may_move = is_set_off or all(isinstance(each, str) for each in answers)
    clean = without_last_space(pair.clean) if may_move else pair.clean
    has_moved = clean != pair.clean

    def mended(answer: Answer) -> Answer:
        if not isinstance(answer, str):
            return answer
        if answer in words:
            space = " " if has_moved or answer[0] in SPACES else ""
            return space + answer.strip(SPACES)
        return f" {answer}" if has_moved and not answer.startswith((" ", *_CLOSING)) else answer

    corrupted = pair.corrupted and (has_moved or is_set_off) and without_last_space(pair.corrupted)
    meant = replace(
        pair,
        clean=clean,
        corrupted=corrupted or pair.corrupted,
        answer=for_each(pair.answer, mended),
        foil=for_each(pair.foil, mended),
    )
    return pair if meant == pair else meant


def why_spaces_are_unclear(pair: Pair) -> str | None:
    """If a mended pair's answers may have lost a space, or gained one, and may be meant so."""
    answers = (*each_of(pair.answer), *each_of(pair.foil))
    texts = [each for each in answers if isinstance(each, str) and each.strip()]
    if pair.literal:
        return None
    remedy = "or pass literal=True if that is meant."
    if len({text[-1].isspace() for text in texts}) > 1:
        stray = next(text for text in texts if text[-1].isspace())
        return f"only {stray!r} ends in white space. End all answers and foils alike, {remedy}"
    words = list(filter(is_a_word, texts))
    spaced = [text for text in texts if text[0] == " " and text[1].isalnum()]
    unspaced = [text for text in texts if text in words or text[0].isdigit()]
    unspaced = [text for text in unspaced if text not in spaced]
    if not (words and unspaced):
        return None
    if spaced:
        fact = f"{spaced[0]!r} starts with a space and {unspaced[0]!r} does not"
        return f"{fact}, so they are not like with like. Give both one or neither, {remedy}"
    if any(calls_for_a_space(prompt) for prompt in (pair.clean, pair.corrupted) if prompt):
        return f"{unspaced[0]!r} would run on from the prompt. Start it with a space, {remedy}"
    if pair.corrupted and without_last_space(pair.corrupted) != pair.corrupted:
        return f"only its corrupted prompt ends in a space. End both alike, {remedy}"
    return None


def without_last_space(prompt: str) -> str:
    """Without the spaces at its end. Of a line's indentation, only one is the next word's."""
    bare = prompt.rstrip(SPACES)
    return (prompt.removesuffix(" ") if bare.endswith("\n") else bare) or prompt


def is_a_word(text: str) -> bool:
    """Whether it starts with a letter of a script with spaces, after any spaces."""
    return bool(_WORD.match(text))


def ends_in_a_letter(text: str) -> bool:
    """Of a script with spaces."""
    return bool(_ENDS_IN_A_LETTER.search(text[-_LAST_CHARACTERS:]))


def calls_for_a_space(text: str) -> bool:
    """Whether in prose a word would follow it after a space."""
    return bool(_CALLS_FOR_A_SPACE.search(text[-_LAST_CHARACTERS:]))


def opens_a_word(text: str) -> bool:
    """Whether in prose a word would follow it at once."""
    return bool(_OPENS_A_WORD.search(text[-_LAST_CHARACTERS:]))


def for_each(answers: Answers, change: Callable[[Answer], Answer]) -> Answers:
    """A pair's answers or foils, each changed."""
    return tuple(map(change, answers)) if isinstance(answers, tuple) else change(answers)
