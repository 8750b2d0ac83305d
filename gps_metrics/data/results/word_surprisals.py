"""The surprisal of each word of some sentences."""

from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.views import data_frame, notebook_views


class WordSurprisal(NamedTuple):
    """One word of an item, with its `number` counted from 1.

    `bits` is None for a first word without a BOS before it.
    """

    item: str
    number: int
    word: str
    bits: float | None


class WordSurprisals(list[WordSurprisal]):
    """What `surprisal_by_word` gives: a row for each word, item after item."""

    def to_frame(self) -> Any:
        """A pandas data frame with the columns item, number, word and bits."""
        return data_frame(list(self))

    def plot(self, item: str | int | None = None) -> Any:
        """A bar for each word of the item with that id or index; by default, of the first."""
        name = self[0].item if item is None else str(item)
        words = [row for row in self if row.item == name]
        if not words:
            raise CircuitError(f'There is no item "{name}". Name one, such as "{self[0].item}".')
        return notebook_views().word_bars(words)
