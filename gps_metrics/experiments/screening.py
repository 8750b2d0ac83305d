"""Finding a sweep's largest effects by measuring only the sites that gradients point to."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.experiments.attribution import FlatMetric, estimate_each
from gps_metrics.experiments.harness.arguments import SiteGroup, is_a_count
from gps_metrics.experiments.harness.patches import Patches

# A site may have this many times its estimate, or more if the sites measured so far suggest it.
_LEAST_ALLOWANCE = 3
_ROOM_OVER_WORST_SEEN = 1.5
_MEASURED_BESIDES = 8  # in the first round, beyond those asked for


def largest_effects(patches: Patches, groups: Mapping[Hashable, SiteGroup], top: int) -> Sweep:
    """The `top` groups whose patches have the largest effects, in size, under their keys."""
    if not is_a_count(top) or top > len(groups):
        raise CircuitError(
            f"top={top!r}, and there are {len(groups)} sites. Ask for 1 to that many."
        )

    def measure(keys: Iterable[Hashable]) -> Sweep:
        chosen = {key: groups[key] for key in keys}
        return Sweep(zip(chosen, patches.measure_each(chosen.values()), strict=True))

    with patches.model.backend.one_experiment():
        try:
            estimates = estimate_each(patches, groups.values())
        except FlatMetric:
            measured, how = measure(groups), "not screened, since the metric is flat"
        else:
            sizes = {key: abs(each.value) for key, each in zip(groups, estimates, strict=True)}
            ranked = sorted(sizes, key=lambda key: -sizes[key])
            measured, how = measure(ranked[: top + _MEASURED_BESIDES]), "screened"
            while contenders := _contenders(ranked[len(measured) :], sizes, measured, top):
                measured.update(measure(contenders[: len(measured)]))
    note = f" ({how}: {len(measured)} of {len(groups)} sites were measured)"
    leaders = measured.top(top).items()
    return Sweep((key, replace(each, method=each.method + note)) for key, each in leaders)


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
