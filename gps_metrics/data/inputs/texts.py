"""Texts that are given as the user's own words, such as a reading-time corpus has."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import GivenWord, Pair, Span
from gps_metrics.data.inputs.suites import Suite
from gps_metrics.data.inputs.tables.table import label_of
from gps_metrics.data.inputs.writing_systems import takes_a_space

# A pair, a sentence, or a list of words; in a dict, each under its id.
Text = Pair | str | Iterable[str]
Texts = Iterable[Text] | Mapping[Any, Text]

_TAKES_NO_SPACE = re.compile(r"\s|[.,;:!?)\]]+\Z")


def as_pairs(given: Texts) -> list[Pair]:
    """Pairs, of which some may be given as plain sentences or as lists of words."""
    if isinstance(given, str | Path):
        raise CircuitError(
            f"{given!r:.80} is not a list. Put a sentence in one, or read a file with load_pairs "
            "or load_suite."
        )
    if isinstance(given, Suite):
        raise CircuitError(f"{given.path} is a whole suite. Take conditions from it with .pairs().")
    if hasattr(given, "columns"):  # whose items would be its columns' names
        raise CircuitError("A data frame is not a list of texts. Read it with load_pairs.")
    if isinstance(given, Mapping) or _has_ids_as_its_index(given):
        named = cast(Mapping[Any, Text], given).items()
        return [replace(_as_pair(text, name), id=label_of(name)) for name, text in named]
    listed = [given] if isinstance(given, Pair) else given
    return [_as_pair(text, index) for index, text in enumerate(listed)]


def _has_ids_as_its_index(given: Any) -> bool:
    """As a pandas Series has that `groupby` made. A column of sentences goes by its order."""
    index = getattr(given, "index", None)
    if index is None or not hasattr(index, "is_unique"):
        return False
    is_named = any(name is not None for name in index.names) and index.is_unique
    return is_named or not all(isinstance(text, str | Pair) for text in given)


def _as_pair(text: Any, name: object) -> Pair:
    if isinstance(text, Pair | str):
        return Pair(text) if isinstance(text, str) else text
    if not isinstance(text, Iterable) or isinstance(text, Mapping) or hasattr(text, "columns"):
        raise CircuitError(f"{text!r:.60} is not a text. Give a pair, a str or a list of words.")
    joined, words = "", []
    for number, word in enumerate(text, start=1):
        if not (isinstance(word, str) and word.strip()):
            raise CircuitError(
                f'Text "{name}", word {number}: {word!r} is empty or not text. If pandas read it,'
                " pass dtype=str and keep_default_na=False there."
            )
        joined += (
            " " if joined and takes_a_space(joined) and not _TAKES_NO_SPACE.match(word) else ""
        )
        start = len(joined) + len(word) - len(word.lstrip())
        words.append(GivenWord(word, Span(start, start + len(word.strip()))))
        joined += word
    return Pair(joined.rstrip())._noting(words=tuple(words))
