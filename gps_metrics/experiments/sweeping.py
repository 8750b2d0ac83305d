"""Patching many sites one at a time: all of them, or only those that gradients point to."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Position, Sites
from gps_metrics.engine.model import Model
from gps_metrics.experiments.attribution import estimate_each
from gps_metrics.experiments.harness.arguments import groups_by_key, is_a_count
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.experiments.patching import Unit, patch_each

# A site may have this many times its estimate, or more if the sites measured so far suggest it.
_LEAST_ALLOWANCE = 3
_ROOM_OVER_WORST_SEEN = 1.5
_MEASURED_BESIDES = 8  # in the first round, beyond those asked for


def sweep(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    top: int | None = None,
) -> Sweep:
    """`patch` each of `sites` alone, and map it to its measurement. A tuple is patched together.

    The other arguments, the sign and the unit are those of `patch`. The runs share their work, so
    this is much faster than a loop.

    With `top`, it gives only that many, the largest in size first. It ranks the sites by
    `attribute`, and measures down that list until the next one could not enter even if its
    estimate were several times too small. The values are exact. The ranking is not guaranteed: a
    site whose gradient is near 0, as at a saturated softmax, can be missed.
    """
    groups = groups_by_key(model, sites, at)
    pairs = [item.pair for item in model.encode(pairs)]

    def measure(keys: Iterable[Hashable]) -> Sweep:
        chosen = {key: groups[key] for key in keys}
        measured = patch_each(model, pairs, chosen.values(), into, unit, metric)
        return Sweep(zip(chosen, measured, strict=True))

    if top is None:
        return measure(groups)
    if not is_a_count(top) or top > len(groups):
        raise CircuitError(
            f"top={top!r}, and there are {len(groups)} sites. Ask for 1 to that many."
        )
    with model.reusing_passes():
        estimates = estimate_each(model, pairs, groups.values(), into, unit, metric)
        sizes = {key: abs(each.value) for key, each in zip(groups, estimates, strict=True)}
        ranked = sorted(sizes, key=lambda key: -sizes[key])
        measured = measure(ranked[: top + _MEASURED_BESIDES])
        while contenders := _contenders(ranked[len(measured) :], sizes, measured, top):
            measured.update(measure(contenders[: len(measured)]))
    how = f" (screened: {len(measured)} of {len(groups)} sites were measured)"
    leaders = measured.top(top).items()
    return Sweep((key, replace(each, method=each.method + how)) for key, each in leaders)


def _contenders(
    unmeasured: list[Hashable], estimated_sizes: Mapping[Hashable, float], measured: Sweep, top: int
) -> list[Hashable]:
    """The sites that could still enter the top, to judge by how far the estimates have erred."""
    exact_sizes = {key: abs(each.value) for key, each in measured.items()}
    to_beat = sorted(exact_sizes.values())[-top]
    # Only sites that matter count, since a tiny effect may be any multiple of its estimate.
    shortfalls = [
        estimated_sizes[key] / size for key, size in exact_sizes.items() if size > to_beat / 2
    ]
    least_share = min(1 / _LEAST_ALLOWANCE, min(shortfalls, default=0) / _ROOM_OVER_WORST_SEEN)
    return [key for key in unmeasured if estimated_sizes[key] >= least_share * to_beat]
