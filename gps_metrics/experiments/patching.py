"""Activation patching: run one prompt of a pair with activations taken from the other."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Literal

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.results.measurement import Measurement, Scores
from gps_metrics.data.sites import Position, Site, Sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import Edit, Runs
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness.arguments import (
    Group,
    check,
    describe,
    located,
    position_of,
    require_side,
    sites_in,
)
from gps_metrics.experiments.harness.loop import Plan, Route, contents, intervene, read, write
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for
from gps_metrics.experiments.metrics.scoring import Scorer

Unit = Literal["share", "logits", "raw"]
OTHER: dict[Side, Side] = {"clean": "corrupted", "corrupted": "clean"}


def patch(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites,
    *,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
) -> Measurement:
    """Give the sites their activations from each pair's other prompt, and see what that moves.

    Args:
        model: what `load_model` gives.
        pairs: the items, each with a clean and a corrupted prompt.
        sites: what to patch, all together.
        at: the position of each site that has none of its own.
        into: the prompt that is run. The activations come from the other, the source.
        unit: "share", or else "logits" or "raw".
        metric: what a run is scored by; by default the logit difference.

    Returns:
        As a "share", the mean shift toward the source's score over the mean gap between the two
        prompts: 0 is no effect, and 1 is all of it. Into "corrupted" that is the share recovered,
        and into "clean" the share lost. A gap too small to divide by raises `Inconclusive`.
        Otherwise the patched score minus the unpatched one, in logits or the metric's unit.
    """
    return patch_each(model, pairs, [located(model, sites, at)], into, unit, metric)[0]


def patch_each(
    model: Model,
    pairs: Iterable[Pair],
    groups: Collection[Group],
    into: Side,
    unit: Unit,
    metric: Metric | None,
) -> list[Measurement]:
    """`patch` each group alone."""
    require_side("into", into)
    plans = [(describe(group), partial(transplant, group, into)) for group in groups]
    return measure_patches(model, pairs, sites_in(groups), plans, into, unit, metric)


def transplant(group: Group, into: Side, runs: Runs, item: Item) -> list[Edit]:
    """Edits that give the sites their values from the pair's other prompt."""
    if runs.shares_prefixes and all(_is_shared(item, position_of(site)) for site in group):
        return []  # source and target are the very same activations
    return [write(item, site, into, read(runs, item, site, OTHER[into])) for site in group]


def _is_shared(item: Item, position: Position) -> bool:
    indices = item.indices(position, "clean")
    return indices == item.indices(position, "corrupted") and indices[-1] < item.shared


def measure_patches(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sequence[Site],
    plans: Sequence[tuple[str, Plan]],
    into: Side,
    unit: Unit,
    metric: Metric | None = None,
    route: Route | None = None,
) -> list[Measurement]:
    """A measurement, as `patch` gives, for each described plan. `sites` are all that they touch."""
    require_unit(unit)
    items, sides, scorer = model.encode(pairs), [into, OTHER[into]], scorer_for(metric)
    check(items, sides, map(position_of, sites), scorer)
    if route:
        check(items, [into], map(position_of, route.sites))
    edits = [plan for _, plan in plans]
    rows = intervene(model, items, sides, "patching", scorer, plans=edits, sites=sites, route=route)
    return as_shifts(items, rows, [description for description, _ in plans], into, unit, scorer)


def require_unit(unit: str) -> None:
    """Raise unless it is one of a patch's units."""
    if unit not in ("share", "logits", "raw"):
        raise CircuitError(
            f'unit={unit!r} is not a unit. Use "share", or "logits" or "raw" for the shift itself.'
        )


def as_shifts(
    items: Sequence[Item],
    rows: Sequence[Sequence[float]],
    descriptions: Sequence[str],
    into: Side,
    unit: Unit,
    scorer: Scorer,
) -> list[Measurement]:
    """From each item's scores: the target's, the source's, and then each described patch's."""
    sides = [into, OTHER[into]]
    row_of = {item.name: row for item, row in zip(items, rows, strict=True)}
    clean, corrupted = sides.index("clean"), sides.index("corrupted")
    target, source = (name_of_side([item.pair for item in items], side) for side in sides)
    digests = contents(items)

    def shift(description: str, column: int) -> Measurement:
        return Measurement(
            {name: row[column] - row[0] for name, row in row_of.items()},
            scorer.unit,
            f"{description}, from {source} into {target}{scorer.by_name}",
            {name: Scores(row[clean], row[corrupted], row[column]) for name, row in row_of.items()},
            _contents=digests,
        )

    shifts = [shift(description, n) for n, description in enumerate(descriptions, start=len(sides))]
    if unit != "share":
        return shifts
    gaps = {name: row[1] - row[0] for name, row in row_of.items()}
    gap = Measurement(gaps, scorer.unit, "The gap between the prompts")
    return [replace(each.share_of(gap), _divisor="gap") for each in shifts]


def __getattr__(name: str) -> Any:
    if name == "sweep":  # released under this path
        return import_module("gps_metrics.experiments.sweeping").sweep
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
