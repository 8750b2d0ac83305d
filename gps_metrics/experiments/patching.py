"""Activation patching: run a prompt with activations from another prompt, or another model."""

from collections.abc import Iterable

from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Position, Sites
from gps_metrics.experiments.harness.arguments import located
from gps_metrics.experiments.harness.loop import testing
from gps_metrics.experiments.harness.patches import Patches, Unit
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.experiments.screening import largest_effects
from gps_metrics.model import Model


def patch(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites,
    *,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    source: Model | None = None,
) -> Measurement:
    """Give the sites their activations from each pair's other prompt, and see what that moves.

    Args:
        model: what `load_model` gives.
        pairs: the items, each with a clean and a corrupted prompt.
        sites: what to patch, all together.
        at: the position of each site that has none of its own. Under "all" and "all of NAME",
            prompts of unequal length are aligned, and the result's method says so.
        into: the prompt that is run, the target. The other one is the source.
        unit: "share", or else "logits" or "raw".
        metric: what a run is scored by; by default the logit difference.
        source: another model of the same shape and tokenizer. The source is then that model's run
            of the `into` prompt, and the pairs need no other. "all" is then every token that is
            run, a BOS and an answer's later ones too. In `.scores` the source's stands where the
            other prompt's would, and a metric's `prediction.clean` is the target model's.

    Returns:
        As a "share", the mean shift toward the source's score over the mean gap between the two
        scores: 0 is no effect, and 1 is all of it. Into "corrupted" that is the share recovered,
        and into "clean" the share lost. A gap too small to divide by raises `Inconclusive`.
        Otherwise the patched score minus the unpatched one, in logits or the metric's unit. With
        `metric=interchange_accuracy` it is that accuracy itself.
    """
    group = located(model, sites, at)
    (shift,) = Patches(model, pairs, group, into, unit, metric, source).measure_each([group])
    return testing(shift, sites, *group)


def sweep(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: SweptPositions = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    top: int | None = None,
    source: Model | None = None,
) -> Sweep:
    """`patch` each of `sites` alone, and map it to its measurement. A tuple is patched together.

    `model`, `pairs`, `at`, `into`, `unit`, `metric` and `source`, and the sign, are those of
    `patch`. The runs share their work, so this is much faster than a loop. `at` may also list
    positions, or be "each" for every token index. Each site is then patched at each in turn.

    With `top`, it gives only that many, the largest in size first. It ranks the sites by
    `attribute`, and measures down that list until the next one could not enter even if its
    estimate were several times too small. The values are exact. The ranking is not guaranteed: a
    site whose gradient is near 0, as at a saturated softmax, can be missed. Where the metric itself
    is flat, as a KL divergence is in the clean run, every site is measured.
    """
    swept = SweptSites(model, pairs, sites, at, into)
    patches = Patches(model, swept.pairs, swept.sites, into, unit, metric, source)
    if top is not None:
        return swept.labelled(largest_effects(patches, swept.groups, top))
    return swept.result(patches.measure_each(swept.groups.values()))
