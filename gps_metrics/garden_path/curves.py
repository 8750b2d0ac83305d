"""Layer curves, and the rules that choose layers and heads from them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Head
from gps_metrics.experiments.patching import sweep
from gps_metrics.garden_path.positions import POSITIONS
from gps_metrics.model import Model

ByLayer = Sequence[Measurement]
DIRECTIONS: dict[str, Side] = {"restore": "corrupted", "break": "clean"}


def layer_curves(model: Model, pairs: Sequence[Pair], direction: str) -> dict[str, ByLayer]:
    """For each position, the share that patching each block's output moves."""
    sites = {position: [layer.at(position) for layer in model.layers] for position in POSITIONS}
    measured = sweep(
        model, pairs, [site for row in sites.values() for site in row], into=DIRECTIONS[direction]
    )
    return {position: [measured[site] for site in row] for position, row in sites.items()}


def peak(curve: ByLayer) -> Measurement:
    return max(curve, key=float)


def largest_absolute(curve: ByLayer) -> Measurement:
    return max(curve, key=lambda point: abs(point.value))


def relative_to_peak(curve: ByLayer) -> ByLayer:
    top = peak(curve)
    if top.value <= 0:
        raise Inconclusive("The curve never rises above 0, so it has no peak to compare with.")
    return [point.share_of(top) for point in curve]


def first_reaching(curve: ByLayer, level: float) -> float:
    """The first layer at or above `level`; NaN if there is none."""
    return next((layer for layer, point in enumerate(curve) if point.value >= level), float("nan"))


def last_quarter(curve: ByLayer) -> ByLayer:
    return curve[-max(1, len(curve) // 4) :]


def centroid(curve: ByLayer) -> float:
    """The mean layer of the curve's positive part; NaN if it has none."""
    weights = [max(point.value, 0) for point in curve]
    return sum(layer * weight for layer, weight in enumerate(weights)) / (
        sum(weights) or float("nan")
    )


def choose_band(disambiguating: ByLayer) -> list[int]:
    """The layers over which the curve falls from 90% of its peak to 10%,
    and two more on each side.
    """
    values = [point.value for point in disambiguating]
    top = max(values)
    after_peak = range(values.index(top), len(values))
    if top <= 0 or min(values[after_peak.start :]) >= 0.1 * top:
        raise Inconclusive(
            "The disambiguating curve on dev does not rise and fall, so there is no band."
        )
    first, last = (
        next(layer for layer in after_peak if values[layer] < share * top) for share in (0.9, 0.1)
    )
    return list(range(max(first - 2, 0), min(last + 3, len(values))))


def choose_top_heads(recovered: Mapping[Head, Measurement]) -> list[Head]:
    """The four heads that recover most, listed by layer,
    so that a swap in rank is no new choice.
    """
    best = sorted(recovered, key=lambda head: -recovered[head].value)[:4]
    return sorted(best, key=lambda head: (head.layer, head.head))


def toward_zero(ablated: Measurement) -> Measurement:
    """An ablation's change, signed so that positive is in the direction of 0 from the intact
    score.
    """
    moved = {
        item: -change if ablated.scores[item].clean > 0 else change
        for item, change in ablated.by_item.items()
    }
    return replace(ablated, by_item=moved, method=f"{ablated.method}, toward 0", scores={})
