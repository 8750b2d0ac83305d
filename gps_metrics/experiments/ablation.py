"""Ablation: run the clean prompts with sites switched off."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.measurement import Measurement, Scores
from gps_metrics.data.pairs import Pair, Side
from gps_metrics.data.sites import AttnOut, Head, Position, Site, Sites, as_sites
from gps_metrics.experiments.fills import Means, site_means, with_donors
from gps_metrics.experiments.metrics import Metric, name_of, unit_of
from gps_metrics.experiments.patching import groups_by_key
from gps_metrics.experiments.running import Group, check, contents, describe, intervene, located, position_of, read
from gps_metrics.models.engine import Edit, Runs
from gps_metrics.models.model import Model
from gps_metrics.models.tokens import Item

Fill = Literal["zero", "mean", "resample"]
_FILLS = {"zero": "zero", "mean": "the mean", "resample": "another prompt's values"}


def ablate(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites | None = None,
    *,
    at: Position | None = None,
    to: Fill = "zero",
    over: Iterable[Pair] | None = None,
    keep: Sites | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Ablate the sites together: the ablated score minus the intact one, on the clean prompts.

    `to="mean"` puts in each site's mean at that position over both prompts of the pairs in `over` (by
    default `pairs`). `to="resample"` puts in its value on the pair's corrupted prompt, or on one drawn
    from `over`. Sites in `keep` are spared, and then `sites` defaults to every head, and `at` to "all".
    """
    if sites is None and keep is not None:
        sites, at = model.heads, "all" if at is None else at
    group = as_sites([] if sites is None else sites)
    (measured,) = sweep_ablations(model, pairs, [group], at=at, to=to, over=over, keep=keep, metric=metric).values()
    return measured


def faithfulness(
    model: Model,
    pairs: Iterable[Pair],
    *,
    keep: Sites,
    at: Position = "all",
    to: Fill = "mean",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """The share of the intact score that is left when every head but those in `keep` is ablated."""
    ablated = ablate(model, pairs, at=at, to=to, over=over, keep=keep, metric=metric)
    left = {item: scores.patched for item, scores in ablated.scores.items()}
    intact = {item: scores.clean for item, scores in ablated.scores.items()}
    whole = Measurement(intact, ablated.unit, f"The intact {name_of(metric)}")
    try:
        return replace(ablated, by_item=left, method=f"left with {ablated.method}").share_of(whole)
    except Inconclusive:
        raise Inconclusive(
            f"{whole.method} is {whole.value:.2f}, too near 0 to take a share of. ablate(keep=...) gives the change."
        ) from None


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
) -> dict[Any, Measurement]:
    """`ablate` each site alone, and map it to its measurement. A tuple of sites is ablated together.

    `to` may also be what `site_means` gave, so that several sweeps share one pass over `over`.
    """
    fill = "mean" if isinstance(to, dict) else to
    if fill not in tuple(_FILLS):
        raise CircuitError(f'to={to!r} is not a kind of ablation. Use "zero", "mean" or "resample".')
    if to not in ("mean", "resample") and over is not None:
        raise CircuitError('over= only serves to="mean" and to="resample". Add one of them, or leave it out.')
    groups, items = groups_by_key(model, sites, at), model._items(pairs)
    everywhere = [site for group in groups.values() for site in group]
    kept, positions = _kept(model, keep, everywhere), list(dict.fromkeys(map(position_of, everywhere)))
    check(items, ["clean"], [*positions, *map(position_of, kept)], answers=metric is None)
    sides: list[Side] = ["clean", "corrupted"] if to == "resample" else ["clean"]
    if to == "resample":
        items = items if over is None else with_donors(items, model._items(over), positions)
        check(items, sides, positions, answers=False)
    if to == "mean":
        to = site_means(model, [item.pair for item in items] if over is None else over, everywhere)

    def replacement(runs: Runs, item: Item, site: Site) -> Tensor:
        found = read(runs, item, site, sides[-1])
        if not isinstance(to, dict):
            return found if to == "resample" else torch.zeros_like(found)
        if len(to[site]) < len(found):
            raise item.error("it is longer than every prompt in over=, so its end has no mean. Add one as long.")
        return to[site][: len(found)]

    def switch_off(group: Group, runs: Runs, item: Item) -> list[Edit]:
        edits = []
        for site in group:
            spared = {i for own in kept if own.name == site.name for i in item.indices(position_of(own), "clean")}
            indices = item.indices(position_of(site), "clean")
            if rows := [row for row, index in enumerate(indices) if index not in spared]:
                edits.append(Edit(site, [indices[row] for row in rows], replacement(runs, item, site)[rows]))
        return edits

    scores = intervene(model, items, sides, "ablating", [partial(switch_off, g) for g in groups.values()], metric)
    rows = {item.name: row for item, row in zip(items, scores, strict=True)}
    digests = contents(items)
    how = (f" except {describe(kept)}" if kept else "") + f", ablated to {_FILLS[fill]}"
    return {
        key: Measurement(
            {name: row[column] - row[0] for name, row in rows.items()},
            unit_of(metric),
            ("all heads" if len(group) > 6 and _are_all_heads(model, group) else describe(group))
            + how
            + (f", by {name_of(metric)}" if metric else ""),
            {name: Scores(row[0], None, row[column]) for name, row in rows.items()},
            _contents=digests,
        )
        for column, (key, group) in enumerate(groups.items(), start=len(sides))
    }


def _are_all_heads(model: Model, group: Group) -> bool:
    return set(group) == {head.at("all") for head in model.heads}


def _kept(model: Model, keep: Sites | None, ablated: list[Site]) -> Group:
    """The sites to spare: at every token, unless one has a position of its own."""
    given = [keep] if isinstance(keep, Site | str) else list(keep or ())
    kept = located(model, given, "all") if given else ()
    names = {site.name for site in ablated}
    for site in kept:
        if isinstance(site, Head) and AttnOut(site.layer).name in names:
            raise CircuitError(f"keep= names {site.name}, a part of {AttnOut(site.layer)}. Ablate heads there instead.")
        if site.name not in names and not isinstance(site, Head):
            raise CircuitError(f"keep= names {site.name}, which would not be ablated anyway. Leave it out.")
    return kept
