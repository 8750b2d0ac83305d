"""The places in a sentence that the study patches."""

import re
import unicodedata

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import Span, find_word

POSITIONS = ("ambiguous", "disambiguating", "end", "quoted", "last")


def sentence_positions(sentence: str, word: str) -> dict[str, Span]:
    ambiguous = find_word(word, sentence)
    following = re.compile(r"\w+(?:['\u2019-]\w+)*").search(sentence, ambiguous.end)
    if not following or not unicodedata.category(sentence[-1]).startswith("P"):
        raise CircuitError(f'"{sentence}" needs a word after "{word}", and a final stop.')
    end = Span(len(sentence) - 1, len(sentence))
    return {"ambiguous": ambiguous, "disambiguating": Span(*following.span()), "end": end}
