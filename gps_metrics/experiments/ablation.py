"""Ablation: run the clean prompts with sites switched off."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Literal

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.inputs.pairs import Pair, by_item
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import Measurement, Scores
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import AttnOut, Head, Position, Site, Sites, as_sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import Edit, Runs
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.circuits.remainders import NOTHING, Remainder, Trial
from gps_metrics.experiments.harness.arguments import (
    Group,
    check,
    describe,
    groups_by_key,
    located,
    position_of,
    require_model,
    sites_in,
)
from gps_metrics.experiments.harness.loop import contents, intervene
from gps_metrics.experiments.harness.values import Fill, Filling, Means, filling_for, require_fill
from gps_metrics.experiments.harness.values import (
    site_means as site_means,  # released under this path
)
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for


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
            `over`; or "resample", its value on the pair's corrupted prompt.
        over: the pairs to take the mean over (default: `pairs`), or to resample from.
        keep: sites to spare, at every token unless one has a position. Or a `Circuit`, outside
            which all edges, or all heads and MLPs, are ablated.
        metric: what a run is scored by; by default the logit difference.

    Returns:
        The ablated score minus the intact one, in logits or the metric's unit. It is negative
        where the sites were supporting the answer.
    """
    if isinstance(keep, Circuit):
        return _ablate_all_but(Trial(model, pairs, keep, to, over, metric), sites, at)
    if sites is None and keep is not None:
        sites, at = model.heads, "all" if at is None else at
    group = as_sites([] if sites is None else sites)
    swept = sweep_ablations(
        model, pairs, [group], at=at, to=to, over=over, keep=keep, metric=metric
    )
    return swept[group]


def faithfulness(
    model: Model,
    pairs: Iterable[Pair],
    *,
    keep: Circuit | Sites,
    at: Position = "all",
    to: Fill | None = None,
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
    floor: float | Literal["empty"] = 0,
) -> Measurement:
    """How much of the behaviour is left with only `keep`: (kept - floor) / (intact - floor).

    1 is all of it, and 0 none. It can be above 1, which is no better than below: see
    `faithfulness_error`. A divisor too near 0 raises `Inconclusive`.

    Args:
        keep: a `Circuit`, outside which all edges, or all heads and MLPs, are ablated. Or a list
            of heads, outside which only heads are.
        to: as in `ablate`. It defaults to "resample" for a circuit, and to "mean" for a list.
        floor: the score that counts as none of the behaviour; or "empty", for the score with
            nothing kept.

    The other arguments are those of `ablate`.
    """
    if floor != "empty" and not isinstance(floor, Real):
        raise CircuitError(f'floor={floor!r} is not a floor. Use "empty", or a number such as 0.')
    require_model(model)
    pairs, over = list(by_item(pairs).values()), over and list(by_item(over).values())
    to = to or ("resample" if isinstance(keep, Circuit) else "mean")

    def left_with(kept: Circuit | Sites) -> Measurement:
        ablated = ablate(model, pairs, at=at, to=to, over=over, keep=kept, metric=metric)
        return replace(ablated, by_item={item: s.patched for item, s in ablated.scores.items()})

    left = left_with(keep)
    intact = replace(left, by_item={item: scores.clean for item, scores in left.scores.items()})
    if floor != "empty":
        least = replace(left, by_item=dict.fromkeys(left.by_item, floor))
    elif isinstance(keep, Circuit):
        _, least = Trial(model, pairs, keep, to, over, metric).scores([NOTHING])
    else:
        least = left_with([])
    above = {0: "", "empty": ", above the empty circuit"}.get(floor, f", above {floor}")
    try:
        share = (left - least).share_of(intact - least)
    except Inconclusive:
        raise Inconclusive(
            f"The intact {scorer_for(metric).name} is {intact.value:.2f}, too near "
            f"{least.value:.2g} to take a share of. ablate(keep=...) gives the change."
        ) from None
    return replace(share, method=f"left with {left.method}{above}", scores=left.scores)


def _ablate_all_but(trial: Trial, sites: Sites | None, at: Position | None) -> Measurement:
    if sites is not None or at not in (None, "all"):
        raise CircuitError(
            "Outside a circuit all is ablated, at every token. Leave out the sites and at=."
        )
    intact, left = trial.scores([Remainder(trial.circuit)])
    return replace(left - intact, method=f"only {trial.circuit}{trial.how}", scores=left.scores)


def sweep_ablations(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: Position | None = None,
    to: Fill | Means = "zero",
    over: Iterable[Pair] | None = None,
    keep: Sites | None = None,
    metric: Metric | None = None,
) -> Sweep:
    """`ablate` each of `sites` alone, and map it to its measurement. A tuple is ablated together.

    The other arguments, the sign and the unit are those of `ablate`. `to` may also be what
    `site_means` gave, so that several sweeps share one pass over `over`.
    """
    require_fill(to, over)
    groups, items = groups_by_key(model, sites, at), model.encode(pairs)
    ablated, scorer = sites_in(groups.values()), scorer_for(metric)
    kept = _kept(model, keep, ablated)
    check(items, ["clean"], map(position_of, [*ablated, *kept]), scorer)
    filling = filling_for(model, items, ablated, to, over)

    plans = [partial(_switch_off, group, kept, filling) for group in groups.values()]
    rows = intervene(
        model,
        filling.items,
        ["clean"],
        "ablating",
        scorer,
        plans=plans,
        sites=ablated,
        sources=filling.sources,
    )
    row_of = {item.name: row for item, row in zip(items, rows, strict=True)}
    exception = f" except {describe(kept)}" if kept else ""
    how = f"{exception}, ablated to {filling.description}{scorer.by_name}"
    digests = contents(items)

    def measurement(group: Group, column: int) -> Measurement:
        scores = {name: Scores(row[0], None, row[column]) for name, row in row_of.items()}
        changes = {name: each.patched - each.clean for name, each in scores.items()}
        method = _describe(model, group) + how
        return Measurement(changes, scorer.unit, method, scores, _contents=digests)

    # An item's scores start with its unpatched one.
    columns = enumerate(groups.items(), start=1)
    return Sweep((key, measurement(group, column)) for column, (key, group) in columns)


def _switch_off(group: Group, kept: Group, filling: Filling, runs: Runs, item: Item) -> list[Edit]:
    """Edits that fill each site of the group, except at the tokens where it is kept."""
    spared: dict[str, set[int]] = {}
    for site in kept:
        spared.setdefault(site.name, set()).update(item.indices(position_of(site), "clean"))
    edits = []
    for site in group:
        tokens = item.indices(position_of(site), "clean")
        rows = [row for row, token in enumerate(tokens) if token not in spared.get(site.name, ())]
        if rows:
            values = filling.values(runs, item, site)
            edits.append(Edit(site, [tokens[row] for row in rows], values[rows]))
    return edits


def _describe(model: Model, group: Group) -> str:
    is_long = len(group) > 6
    are_all_heads = is_long and set(group) == {head.at("all") for head in model.heads}
    return "all heads" if are_all_heads else describe(group)


def _kept(model: Model, keep: Sites | None, ablated: Sequence[Site]) -> Group:
    """The sites to spare: at every token, unless one has a position of its own."""
    given = [keep] if isinstance(keep, Site | str) else list(keep or ())
    kept = located(model, given, "all") if given else ()
    names = {site.name for site in ablated}
    for site in kept:
        if isinstance(site, Head) and (whole := AttnOut(site.layer)).name in names:
            raise CircuitError(
                f"keep= names {site.name}, a part of {whole}. Ablate heads there instead."
            )
        if site.name not in names and not isinstance(site, Head):
            raise CircuitError(
                f"keep= names {site.name}, which would not be ablated anyway. Leave it out."
            )
    return kept
