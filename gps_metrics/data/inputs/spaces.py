"""Where the space between a prompt and its answers belongs.

Most tokenizers join a space to the word after it, so a space that strays gives other tokens, and a
number that says nothing. An answer can lose its space in a spreadsheet, need another when its
prompt gets a new ending, or be written with the space on the wrong side. A `literal` pair stays as
it is.
"""

from collections.abc import Callable
from dataclasses import replace

from gps_metrics.data.inputs.pairs import Answer, Answers, Pair, each_of
from gps_metrics.data.inputs.writing_systems import (
    SPACES,
    calls_for_a_space,
    ends_in_a_letter,
    is_a_word,
    opens_a_word,
    takes_a_space,
)

_CLOSING = tuple(".,;:!?)]")


def with_lost_spaces(prompt: str, answer: Answers, foil: Answers) -> tuple[Answers, Answers]:
    """A file's answer and foil, with the leading spaces that a spreadsheet drops."""

    def restored(answers: Answers, starts_so: Callable[[str], bool]) -> Answers:
        def spaced(given: Answer) -> Answer:
            if isinstance(given, str) and starts_so(given[0]):
                return _spaced_after(prompt, given, had_a_space=True)
            return given

        return for_each(answers, spaced)

    answer, foil = restored(answer, str.isalpha), restored(foil, str.isalpha)
    # Digits alone may go on from the prompt, as in "17" and "45". Beside a word they do not.
    texts = [each for each in (*each_of(answer), *each_of(foil)) if isinstance(each, str)]
    if any(text[0] == " " and is_a_word(text) for text in texts):
        return restored(answer, str.isdigit), restored(foil, str.isdigit)
    return answer, foil


def with_spaces_after(ending: str, pair: Pair) -> Pair:
    """The pair, with its answers and foils spaced for when `ending` is put after its prompts."""
    if pair.literal or not ending:
        return pair
    is_set_off = pair.clean[-1].isspace() and takes_a_space(ending)

    def spaced(answer: Answer) -> Answer:
        if not isinstance(answer, str):
            return answer
        return _spaced_after(ending, answer, had_a_space=is_set_off and is_a_word(answer))

    return replace(pair, answer=for_each(pair.answer, spaced), foil=for_each(pair.foil, spaced))


def _spaced_after(text: str, answer: str, had_a_space: bool) -> str:
    """The answer with the leading space that prose has after `text`, or without one.

    After some endings, such as a quotation mark, prose has both. There `had_a_space` decides.
    """
    if opens_a_word(text):
        return answer.removeprefix(" ") or answer
    if answer[:1].isdigit():
        needs_one = ends_in_a_letter(text)
    elif had_a_space:
        needs_one = takes_a_space(text)
    else:
        needs_one = is_a_word(answer) and calls_for_a_space(text)
    return f" {answer}" if needs_one and not answer.startswith(" ") else answer


def with_spaces_mended(pair: Pair) -> Pair:
    """The pair without spaces after its words, and with one at a prompt's end moved to them.

    It is the very same pair if it is `literal`, if no answer is a word of a script with spaces, or
    if nothing strays.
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

    corrupted = pair.corrupted
    if corrupted and (has_moved or is_set_off):
        corrupted = without_last_space(corrupted)
    meant = replace(
        pair,
        clean=clean,
        corrupted=corrupted,
        answer=for_each(pair.answer, mended),
        foil=for_each(pair.foil, mended),
    )
    return pair if meant == pair else meant


def why_spaces_are_unclear(pair: Pair) -> str | None:
    """The error's text, if a mended pair's answers have a space that may or may not be meant."""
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


def for_each(answers: Answers, change: Callable[[Answer], Answer]) -> Answers:
    """A pair's answers or foils, each changed."""
    return tuple(map(change, answers)) if isinstance(answers, tuple) else change(answers)
