"""Ablation: run the clean prompts with sites switched off."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Literal

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Head, Position, Site, Sites
from gps_metrics.experiments.circuits.remainders import NOTHING, CircuitAblations, Remainder
from gps_metrics.experiments.harness.ablations import Ablations, change
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    describe,
    located,
    require_model,
)
from gps_metrics.experiments.harness.loop import testing
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for
from gps_metrics.model import Model


def ablate(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites | None = None,
    *,
    at: Position | None = None,
    to: Fill = "zero",
    over: Iterable[Pair] | None = None,
    keep: Circuit | Sites | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Switch the sites off together, and measure what that does to the clean prompts' score.

    Args:
        model: what `load_model` gives.
        pairs: the items. Only `to="resample"` needs their corrupted prompts.
        sites: what to ablate. With `keep`, it defaults to every head, and `at` to "all".
        at: the position of each site that has none of its own.
        to: "zero"; "mean", each site's mean at that position over both prompts of the pairs in
            `over`, or `MeanBy(column)` for one in each group of them; or "resample", its value on
            the pair's corrupted prompt. Or a tensor to put in, shaped as `activations` gives it or
            as one vector; a function, as in `with_edits`; `Noise` to add; or a dict from sites to
            those, such as `site_means` gives. Under "all", each token has a mean of its own, and a
            donor from `over` is of the item's length if there is one. A matrix that fits both items
            and tokens means tokens only under a key such as `site.at("all")`. For a circuit, a dict
            needs every head and MLP at "all", and for edges also `Embed()`.
        over: the pairs to take the mean over (default: `pairs`), or to resample from.
        keep: sites to spare, at every token unless one has a position. Or a `Circuit`, outside
            which all edges, or all heads and MLPs, are ablated.
        metric: what a run is scored by; by default the logit difference.

    Returns:
        The ablated score minus the intact one, in logits or the metric's unit. It is negative
        where the sites were supporting the answer.
    """
    if isinstance(keep, Circuit):
        _require_everywhere(sites, at)
        ablations = CircuitAblations(model, pairs, keep, to, over, metric)
        intact, left = ablations.scores([Remainder(keep)])
        return change(intact, left, f"only {keep}{ablations.how}")
    if sites is None and keep is not None:
        sites, at = model.heads, "all" if at is None else at
    group = located(model, [] if sites is None else sites, at)
    swept = sweep_ablations(model, pairs, [group], to=to, over=over, keep=keep, metric=metric)
    return testing(swept[group], sites)


def faithfulness(
    model: Model,
    pairs: Iterable[Pair],
    *,
    keep: Circuit | Sites,
    at: Position = "all",
    to: Fill | None = None,
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
    floor: float | Literal["empty"] = "empty",
) -> Measurement:
    """How much of the behaviour is left with only `keep`: (kept - floor) / (intact - floor).

    1 is all of it, and 0 none. It can be above 1, which is no better than below: see
    `faithfulness_error`. A divisor too near 0 raises `Inconclusive`.

    Args:
        model: what `load_model` gives.
        pairs: the items.
        keep: a `Circuit`, outside which all edges, or all heads and MLPs, are ablated. Or a list
            of heads, outside which only heads are.
        at: where the heads outside a list are ablated.
        to: as in `ablate`. It defaults to "resample" for a circuit, and to "mean" for a list.
        over: as in `ablate`.
        metric: what a run is scored by; by default the logit difference.
        floor: the score that counts as none of the behaviour: by default that with nothing kept,
            or else a number such as 0.
    """
    if floor != "empty" and not isinstance(floor, Real):
        raise CircuitError(f'floor={floor!r} is not a floor. Use "empty", or a number such as 0.')
    require_model(model)
    if to is None:
        to = "resample" if isinstance(keep, Circuit) else "mean"

    # One set of runs serves the circuit and the empty one, and so one mean does.
    if isinstance(keep, Circuit):
        _require_everywhere(None, at)
        of_circuit = CircuitAblations(model, pairs, keep, to, over, metric)
        remainders = [Remainder(keep), NOTHING] if floor == "empty" else [Remainder(keep)]
        intact, left, *empty = of_circuit.scores(remainders)
        method = f"only {keep}{of_circuit.how}"
    else:
        heads = located(model, model.heads, "all" if at is None else at)
        kept = _kept(model, keep, heads)
        of_heads = Ablations(model, pairs, heads, to, over, metric, named=kept)
        spared = [kept, ()] if floor == "empty" else [kept]
        intact, left, *empty = of_heads.scores([of_heads.plan(heads, each) for each in spared])
        method = _method(model, heads, kept, of_heads)

    least = empty[0] if floor == "empty" else 0 * left + floor
    above = {0: "", "empty": ", above the empty circuit"}.get(floor, f", above {floor}")
    try:
        share = (left - least).share_of((intact - least).named("The intact score above the floor"))
    except Inconclusive:
        of_floor = ", its value with nothing kept," if floor == "empty" else ""
        raise Inconclusive(
            f"The intact {scorer_for(metric).name} is {intact.value:.2f}, too near"
            f" {least.value:.2g}{of_floor} to take a share of. ablate(keep=...) gives the change."
        ) from None
    return replace(share, method=f"left with {method}{above}", scores=left.scores)


def _require_everywhere(sites: Sites | None, at: Position | None) -> None:
    if sites is not None or at not in (None, "all"):
        raise CircuitError(
            "Outside a circuit all is ablated, at every token. Leave out the sites and at=."
        )


def sweep_ablations(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: SweptPositions = None,
    to: Fill = "zero",
    over: Iterable[Pair] | None = None,
    keep: Sites | None = None,
    metric: Metric | None = None,
) -> Sweep:
    """`ablate` each of `sites` alone, and map it to its measurement. A tuple is ablated together.

    `model`, `pairs`, `at`, `to`, `over`, `keep` and `metric`, the sign and the unit are those of
    `ablate`, except that `keep` takes no circuit, and `at` also several positions, as in `sweep`.
    """
    swept = SweptSites(model, pairs, sites, at)
    groups, kept = swept.groups.values(), _kept(model, keep, swept.sites)
    ablations = Ablations(model, swept.pairs, swept.sites, to, over, metric, named=kept)
    methods = [_method(model, group, kept, ablations) for group in groups]
    return swept.result(ablations.changes(list(groups), kept, methods))


def _method(model: Model, group: SiteGroup, kept: SiteGroup, ablations: Ablations) -> str:
    is_long = len(group) > 6
    are_all_heads = is_long and set(group) == {head.at("all") for head in model.heads}
    exception = f" except {describe(kept)}" if kept else ""
    return (
        f"{'all heads' if are_all_heads else describe(group)}{exception}, ablated {ablations.how}"
    )


def _kept(model: Model, keep: Sites | None, ablated: Sequence[Site]) -> SiteGroup:
    """The sites to spare: at every token, unless one has a position of its own."""
    given = [keep] if isinstance(keep, Site | str) else list(keep or ())
    kept = located(model, given, "all") if given else ()
    names = {site.unique_name for site in ablated}
    for site in kept:
        if (whole := site.part_of) and whole.unique_name in names:
            raise CircuitError(
                f"keep= names {site.name}, a part of {whole}. Ablate {site.plural} instead."
            )
        if any(each.host.part_of == site.at(None) for each in ablated):
            raise CircuitError(
                f"keep= names {site.name}, of which a part is ablated. Leave that part out."
            )
        if site.unique_name not in names and not isinstance(site, Head):
            raise CircuitError(
                f"keep= names {site.name}, which would not be ablated anyway. Leave it out."
            )
    return kept
