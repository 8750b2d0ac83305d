"""How far two versions' predictions lie apart: in each text, and after each of its words."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.intervals import Interval
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sample import Sample
from gps_metrics.data.results.views import HasFigure, frame_of_items
from gps_metrics.figures.drawing import draw
from gps_metrics.figures.kinds import Figure, Tabular

_MOST_SHOWN = 15
# Why a claim is inconclusive.
OWN_REFERENCE = (
    "The model is its own reference, so its divergence can only be 0. Compare it with another"
    " version; for circuit_reference, name that with --circuit-baseline."
)


class TokenShift(NamedTuple):
    """A token that might come next, and its probability in the reference and in the model."""

    token: str
    was: float
    now: float

    def __str__(self) -> str:
        return f"{self.token!r} {self.was:.1%} -> {self.now:.1%}"


class WordDivergence(NamedTuple):
    """One word of an item, with its `number` counted from 1.

    `nats` is the divergence of the prediction that follows it; in a word of several tokens, the
    largest. `after` is the end of the text as far as that prediction. There, the token that `falls`
    has lost the most probability, and the one that `rises` has gained the most.
    """

    item: str
    number: int
    word: str
    nats: float
    after: str
    falls: TokenShift
    rises: TokenShift

    def __str__(self) -> str:
        return f"{self.nats:.3g} nats after {self.after!r}: {self.falls}, {self.rises}"


class WordDivergences(list[WordDivergence], HasFigure):
    """A row for each word of all the texts, from the largest divergence down."""

    def __init__(self, rows: Iterable[WordDivergence], sample: Sample) -> None:
        super().__init__(sorted(rows, key=lambda row: -row.nats))
        self._sample = sample

    def to_frame(self) -> Any:
        """A pandas data frame with the rows' fields and your columns.

        `falls` is the token alone, with `falls_was` and `falls_now` beside it; `rises` likewise.
        """

        def columns(row: WordDivergence) -> dict[str, Any]:
            plain = {"number": row.number, "word": row.word, "nats": row.nats, "after": row.after}
            for name, (token, was, now) in {"falls": row.falls, "rises": row.rises}.items():
                plain |= {name: token, f"{name}_was": was, f"{name}_now": now}
            return plain

        return frame_of_items([(row.item, columns(row)) for row in self], self._sample)

    @property
    def _leading(self) -> list[WordDivergence]:
        """The first few that differ at all. What several texts have alike is there once."""
        first_with: dict[str, WordDivergence] = {}
        for row in self:
            if not row.nats or len(first_with) == _MOST_SHOWN:
                break
            first_with.setdefault(row.after, row)
        return list(first_with.values())

    def _figure(self) -> Figure:
        rows = [
            {
                "item": row.item,
                "after": row.after,
                "divergence": row.nats,
                "falls most": str(row.falls),
                "rises most": str(row.rises),
            }
            for row in self._leading
        ]
        return Figure(
            "Where the two versions differ most",
            Tabular(rows=rows, units={"divergence": "nats"}),
            caption="Each row is one prediction of the next token. A token's probability is given"
            " in the reference, and then in the model.",
        )

    def _repr_html_(self) -> str:
        return draw(self._figure())

    def __repr__(self) -> str:
        return "\n".join(map(str, self._leading)) or "The versions differ at no word."


@dataclass(frozen=True, repr=False, eq=False)
class Divergence(Measurement):
    """What `divergence` gives: a measurement, with the `words` at which the versions differ."""

    # There may be millions, and `blame` asks for none of them.
    _find_words: Callable[[], Iterable[WordDivergence]] = field(
        default=list, compare=False, kw_only=True
    )

    @cached_property
    def words(self) -> WordDivergences:
        """Each word's divergence, the largest first. `claim.show` takes them, as a table."""
        if self._is_derived:
            raise CircuitError(
                "A result that is computed from a divergence has no words. Take .words of what"
                " divergence gave."
            )
        return WordDivergences(self._find_words(), self._sample)

    @cached_property
    def interval(self) -> Interval | None:
        """As any measurement's, but cut off at 0."""
        ends, (least, most) = super().interval, self._range
        return ends and (max(ends[0], least), min(ends[1], most))

    @property
    def _is_from_itself(self) -> bool:
        """Whether the model was its own reference, so that nothing but 0 could come out."""
        return self._range == (0, 0)
