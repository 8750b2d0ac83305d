"""Which weights make two versions of a model differ."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuit_parts import OUTPUT
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.results.views import Plot
from gps_metrics.data.sites import AttnOut, Embed, Head, MlpOut, ResidPost, Site, parse_site
from gps_metrics.figures.kinds import Bar, Bars, Figure
from gps_metrics.figures.text import listed

# A part that has weights: a site of one of these kinds, or "output".
WeightPart = Site | str
_KINDS = Embed | ResidPost | AttnOut | MlpOut | Head
BlameOutcome = Literal["located", "spread", "not additive", "unchanged", "unfinished"]
MOST_EVALUATIONS = 48
# Both versions, all the old weights, five groups, the culprits together, and the new one again.
FEWEST_EVALUATIONS = 10
_MOST_NAMED, _MOST_BARS = 6, 12


class UndoneShare(BaseModel):
    """Of a change, what some parts' old weights undo."""

    parts: str
    value: float
    interval: tuple[float, float] | None
    is_culprit: bool


class Blame(Sweep):
    """What `blame` gives: the share of the change that each part's old weights undo.

    Its keys are parts, or tuples of them, and no two overlap. Those whose weights are the same in
    both versions are left out. Printed, it says in words what it found.

    Attributes:
        outcome: "located" if a few parts undo most of it, or else "spread", "not additive",
            "unchanged" or, if the evaluations ran out, "unfinished". "located" is up to three
            parts, of 10% or more each, that together undo two thirds. It is "not additive" if the
            shares' sum misses their joint effect by over half of the change, or over a third of
            that is not in the weights; and "unchanged" if the change's interval includes 0, or it
            is under 0.1 logits or bits.
        culprits: those few parts, from the largest share down; otherwise empty.
        leading: the culprits or, where it is spread, the fewest parts found to undo most of it.
        together: the share that `leading` undo all at once, if there are any.
        change: the new version's measurement less the old one's.
        evaluations: how often it has measured.
    """

    def __init__(
        self,
        shares: Mapping[Any, Measurement],
        outcome: BlameOutcome,
        summary: str,
        change: Measurement,
        evaluations: int,
        leading: Sequence[WeightPart] = (),
        together: Measurement | None = None,
    ) -> None:
        super().__init__(sorted(shares.items(), key=lambda entry: -entry[1].value))
        self.outcome, self.change, self.evaluations = outcome, change, evaluations
        self.leading, self.together, self._summary = list(leading), together, summary
        self.culprits = self.leading if outcome == "located" else []

    def plot(self, *, curves: bool = False) -> Plot:
        """A bar for each of the largest shares, with its interval. It has no `curves` to draw."""
        return Plot.of(self._figure())

    def _figure(self, curves: bool = False) -> Figure:
        if not self:
            raise CircuitError(f"There are no shares to plot. {self}")
        return Figure("What each part's old weights undo", share_bars(shares_of(self)))

    def __str__(self) -> str:
        return self._summary

    def __repr__(self) -> str:
        return f"<Blame: {self}>"

    def _repr_html_(self) -> str:
        return f"<p>{escape(str(self))}</p>" + (self.plot().svg if self else "")


def shares_of(found: Blame) -> list[UndoneShare]:
    """As a run's record keeps them."""
    return [
        UndoneShare(
            parts=parts_in_words(parts),
            value=share.value,
            interval=share.interval,
            is_culprit=as_weight_parts(parts)[0] in found.culprits,
        )
        for parts, share in found.items()
    ]


def share_bars(shares: Sequence[UndoneShare]) -> Bars:
    """A bar for each of the largest."""
    largest = sorted(shares, key=lambda each: -abs(each.value))[:_MOST_BARS]
    bars = [
        Bar(
            name=each.parts,
            value=each.value,
            interval=each.interval,
            colour="blue" if each.is_culprit else "grey",
        )
        for each in sorted(largest, key=lambda each: -each.value)
    ]
    culprit = "Blue: a culprit. " if any(each.is_culprit for each in shares) else ""
    of_all = f" The {len(bars)} largest of {len(shares)}." if len(bars) < len(shares) else ""
    note = f"{culprit}Line: the 95% interval. Dashed: the whole change.{of_all}"
    return Bars(unit="share", axis="share of the change undone", bars=bars, whole=1, note=note)


def as_weight_parts(given: WeightPart | Iterable[WeightPart]) -> list[WeightPart]:
    """Given as objects or by name."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    parts = [parse_site(p) if isinstance(p, str) and p != OUTPUT else p for p in listed]
    if not parts:
        raise CircuitError("No parts were given, so no weights would change. Pass at least one.")
    for part in parts:
        if part != OUTPUT and not (isinstance(part, _KINDS) and part.position is None):
            raise CircuitError(
                f"{part!r:.60} is no part with weights of its own. Give a layer (L5resid), L5attn,"
                ' L5mlp, a head (L5H3), "embed" or "output", and no position.'
            )
    return parts


def parts_in_words(parts: WeightPart | Iterable[WeightPart]) -> str:
    """Such as "layers 0-5, L7H0-2 and L8mlp", in the order given."""
    names = []
    numbered = enumerate(as_weight_parts(parts))
    for _, entries in groupby(numbered, key=lambda entry: _run_of(*entry)):
        run = [part for _, part in entries]
        names += _run_in_words(run)
    if len(names) > _MOST_NAMED + 1:
        return listed(names, _MOST_NAMED)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _run_of(place: int, part: WeightPart) -> object:
    """The same for layers that follow each other, and for a layer's heads that do."""
    if isinstance(part, Head):
        return part.layer, part.head - place
    return part.layer - place if isinstance(part, ResidPost) else str(part)


def _run_in_words(run: Sequence[Any]) -> list[str]:
    first, last = run[0], run[-1]
    if isinstance(first, ResidPost):
        return [f"layers {first.layer}-{last.layer}" if len(run) > 1 else f"layer {first.layer}"]
    return (
        [f"{first}-{last.head}"] if isinstance(first, Head) and len(run) > 2 else [*map(str, run)]
    )
