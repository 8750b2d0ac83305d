"""Where the space between a prompt and its answers belongs.

Most tokenizers join a space to the word after it, so a space that strays gives other tokens, and a
number that says nothing. All this is about words in scripts with spaces: digits stay as they are.
"""

from collections.abc import Callable
from dataclasses import replace

import regex

from gps_metrics.data.inputs.pairs import Answers, Pair, each_of
from gps_metrics.data.inputs.writing_systems import LETTER

SPACES = " \t\xa0"
_WORD = regex.compile(rf"[{SPACES}]*{LETTER}")
_RUNS_ON = regex.compile(LETTER)
_ENDS_IN_A_LETTER = regex.compile(rf"{LETTER}\p{{Mark}}*\Z")


def with_spaces_mended(pair: Pair) -> Pair:
    """The pair without spaces after its answers, and with one at a prompt's end moved to them.

    It is the very same pair if it is `literal`, if no answer is a word, or if nothing strays.
    """
    answers = [*each_of(pair.answer), *each_of(pair.foil)]
    words = [each for each in answers if isinstance(each, str) and _WORD.match(each)]
    if pair.literal or not words or not all(isinstance(each, str) for each in answers):
        return pair
    clean = without_last_space(pair.clean)
    has_moved = clean != pair.clean

    def mended(answer: str) -> str:
        text = answer.strip(SPACES) if answer in words else answer
        has_a_space = answer in words and answer[0] in SPACES
        return f" {text}" if has_a_space or (has_moved and text[:1] != " ") else text

    is_set_off = has_moved or any(word[0] in SPACES for word in words)
    corrupted = pair.corrupted and is_set_off and without_last_space(pair.corrupted)
    meant = replace(
        pair,
        clean=clean,
        corrupted=corrupted or pair.corrupted,
        answer=_for_each(pair.answer, mended),
        foil=_for_each(pair.foil, mended),
    )
    return pair if meant == pair else meant


def without_last_space(prompt: str) -> str:
    """Without the spaces at its end. Of a line's indentation, only one is the next word's."""
    bare = prompt.rstrip(SPACES)
    return (prompt.removesuffix(" ") if bare.endswith("\n") else bare) or prompt


def ends_in_a_letter(text: str) -> bool:
    """Of a script with spaces."""
    return bool(_ENDS_IN_A_LETTER.search(text[-10:]))


def why_spaces_are_unclear(pair: Pair) -> str | None:
    """If an answer that starts with a letter may end a word, or may have lost its space."""
    texts = [each for each in (*each_of(pair.answer), *each_of(pair.foil)) if isinstance(each, str)]
    unspaced = next(filter(_RUNS_ON.match, texts), None)
    if pair.literal or unspaced is None:
        return None
    spaced = next((text for text in texts if text[:1] == " " and _WORD.match(text)), None)
    remedy = "or pass literal=True if that is meant."
    if spaced:
        fact = f"{spaced!r} starts with a space and {unspaced!r} does not"
        return f"{fact}, so they are not like with like. Give both one or neither, {remedy}"
    if any(ends_in_a_letter(prompt) for prompt in (pair.clean, pair.corrupted) if prompt):
        fact = f"{unspaced!r} would run on from the prompt's last word"
        return f"{fact}. Start it with a space, {remedy}"
    if pair.corrupted and without_last_space(pair.corrupted) != pair.corrupted:
        return f"only its corrupted prompt ends in a space. End both alike, {remedy}"
    return None


def _for_each(answers: Answers, change: Callable[[str], str]) -> Answers:
    changed = tuple(change(str(each)) for each in each_of(answers))
    return changed if isinstance(answers, tuple) else changed[0]
