"""The surprisal of each word of some sentences."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.item_mean import BY_HAND
from gps_metrics.data.results.sample import Sample
from gps_metrics.data.results.views import Plot, Plottable, frame_of_items
from gps_metrics.figures.kinds import Bar, Bars, Figure


class _Fields(NamedTuple):
    item: str
    number: int
    word: str
    bits: float | None


class WordSurprisal(_Fields):
    """One word of an item, with its `number` counted from 1.

    `bits` is None for a first word without a BOS before it. `context` is how many of the text's
    tokens the model saw before the word. It is no part of the tuple, which unpacks into four.
    """

    context: int | None = None

    def _after(self, context: int) -> Self:
        self.context = context
        return self


class WordSurprisals(list[WordSurprisal], Plottable):
    """What `surprisal_by_word` gives: a row for each word, item after item."""

    _sample = BY_HAND

    def __init__(self, rows: Iterable[WordSurprisal] = (), sample: Sample = BY_HAND) -> None:
        super().__init__(rows)
        self._sample = sample

    def to_frame(self) -> Any:
        """A pandas data frame with the columns item, number, word, bits and context, and yours."""
        results = [
            (
                row.item,
                {"number": row.number, "word": row.word, "bits": row.bits, "context": row.context},
            )
            for row in self
        ]
        return frame_of_items(results, self._sample)

    def plot(self, item: str | int | None = None) -> Plot:
        """A bar for each word of the item with that id or index; by default, of the first."""
        return Plot.of(self._figure(item))

    def _repr_svg_(self) -> None:
        """A notebook shows the rows, since a figure has only one item's."""

    def _figure(self, item: str | int | None = None) -> Figure:
        name = self[0].item if item is None else str(item)
        words = [row for row in self if row.item == name]
        if not words:
            raise CircuitError(f'There is no item "{name}". Name one, such as "{self[0].item}".')
        bars = [Bar(name=row.word, value=row.bits) for row in words]
        return Figure(f"Surprisal by word, item {name}", Bars(unit="bits", bars=bars))
