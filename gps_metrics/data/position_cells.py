"""A position as a file's cell gives it: "word", "word#2", "one|other" or, in JSON, an index."""

import re
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import Place, Span, find_word, occurrences

_NUMBERED = re.compile(r"(?P<word>.+?)\s*#(?P<number>\d+)")


def read_place(name: str, cell: Any, clean: str, corrupted: str) -> tuple[Place, Place]:
    """Where the position `name` is in the clean prompt, and where in the corrupted one."""
    try:
        return _in_both(_one_or_two(cell), clean, corrupted)
    except CircuitError as error:
        raise CircuitError(
            f'the position "{name}": {error} Write a word of the prompt, word#2 for its second '
            "occurrence, or one|other for the clean and the corrupted prompt. Only JSON can give a "
            "token index."
        ) from None


def _one_or_two(cell: Any) -> list[str | int]:
    """What the cell gives for both prompts, or else for each."""
    if isinstance(cell, str) and cell.strip() != "|":
        given: list[Any] = cell.split("|")
    else:
        given = cell if isinstance(cell, list) else [cell]
    if len(given) not in (1, 2) or not all(type(each) in (str, int) for each in given):
        raise CircuitError(f"{cell!r} is not a place.")
    return given


def _in_both(given: list[str | int], clean: str, corrupted: str) -> tuple[Place, Place]:
    in_clean = _find(given[0], clean)
    try:
        return in_clean, _find(given[-1], corrupted)
    except CircuitError:
        # The word that was corrupted is not there to find, but its stand-in has its place.
        stand_in = _stand_in(in_clean, clean, corrupted) if len(given) == 1 else None
        if stand_in is None:
            raise
        return in_clean, stand_in


def _find(given: str | int, prompt: str) -> Place:
    if isinstance(given, int):
        return given
    numbered = _NUMBERED.fullmatch(given.strip())
    if not numbered:
        return find_word(given, prompt)
    word, number = numbered["word"], int(numbered["number"])
    found = occurrences(word, prompt)
    if not 1 <= number <= len(found):
        raise CircuitError(
            f'"{word}" occurs {len(found)} times in "{prompt}", so there is no {given}.'
        )
    return found[number - 1]


def _stand_in(place: Place, clean: str, corrupted: str) -> Span | None:
    """The other word in the same place, if the prompts line up word for word."""
    clean_words, corrupted_words = _words(clean), _words(corrupted)
    if len(clean_words) != len(corrupted_words) or place not in clean_words:
        return None
    other = list(corrupted_words)[list(clean_words).index(place)]
    return other if corrupted_words[other] != clean_words[place] else None


def _words(prompt: str) -> dict[Any, str]:
    """Each word's text, under its `Span`."""
    return {Span(*word.span()): word[0] for word in re.finditer(r"\w+", prompt)}
