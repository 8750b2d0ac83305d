"""The places in a sentence that the study patches."""

import re
import unicodedata
from os.path import commonprefix

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Span, find_word

POSITIONS = ("ambiguous", "disambiguating", "end", "quoted", "last")
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")


def require_whole_sentence(sentence: str, word: str) -> None:
    if (
        not _WORD.search(sentence, find_word(word, sentence).end)
        or unicodedata.category(sentence[-1])[0] != "P"
    ):
        raise CircuitError(f'"{sentence}" needs a word after "{word}", and a final stop.')


def require_twin(garden_path: str, twin: str, word: str) -> None:
    """Raise unless the twin matches the garden path through `word`, and then goes its own way."""
    path_end, twin_end = find_word(word, garden_path).end, find_word(word, twin).end
    if garden_path[:path_end] != twin[:twin_end]:
        raise CircuitError(
            f'the twin differs from the garden path before "{word}". Make them identical through '
            "that word."
        )
    if twin in (garden_path, twin[:twin_end]):
        raise CircuitError(
            f'the twin has nothing of its own after "{word}". Add what makes that word a noun.'
        )


def sentence_positions(sentence: str, word: str, other: str = "") -> dict[str, Span]:
    """The disambiguating word is the first after `word` that the `other` sentence does not share,
    or else the end.
    """
    ambiguous, end = find_word(word, sentence), Span(len(sentence) - 1, len(sentence))
    shared = len(commonprefix([sentence, other]))  # noqa: RUF071
    of_other = {match.span() for match in _WORD.finditer(other)}
    following = (match.span() for match in _WORD.finditer(sentence, ambiguous.end))
    differing = (Span(*span) for span in following if span[1] > shared or span not in of_other)
    return {"ambiguous": ambiguous, "disambiguating": next(differing, end), "end": end}
