"""Activation patching: run one prompt of a pair with activations taken from the other."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.measurement import Measurement, Scores
from gps_metrics.data.pairs import Pair, Side, name_of_side
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.experiments.metrics import Metric, name_of, unit_of
from gps_metrics.experiments.running import (
    Group,
    check,
    contents,
    describe,
    intervene,
    located,
    position_of,
    read,
    require_side,
    write,
)
from gps_metrics.models.engine import Edit, Runs
from gps_metrics.models.model import Model
from gps_metrics.models.tokens import Item

Unit = Literal["share", "logits", "raw"]
Plan = Callable[[Runs, Item], list[Edit]]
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
    """Patch the sites together, and measure how far the logit difference, or `metric`, moves toward the donor's.

    The share is the mean shift over the mean gap between the two prompts: 0 is no effect and 1 is all
    of it. Into "corrupted" that is the share recovered, into "clean" the share lost. A gap too small to
    divide by raises `Inconclusive`; `unit="logits"` (or "raw") gives patched minus unpatched, and needs no gap.
    """
    (measured,) = sweep(model, pairs, [as_sites(sites)], at=at, into=into, unit=unit, metric=metric).values()
    return measured


def sweep(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
) -> dict[Any, Measurement]:
    """`patch` each site alone, and map it to its measurement. A tuple of sites is patched together."""
    require_side("into", into)
    groups = groups_by_key(model, sites, at)
    plans = [(describe(group), partial(transplant, group, into)) for group in groups.values()]
    everywhere = [site for group in groups.values() for site in group]
    return dict(zip(groups, measure_patches(model, pairs, everywhere, plans, into, unit, metric), strict=True))


def groups_by_key(model: Model, entries: Iterable[Sites], at: Position | None) -> dict[Hashable, Group]:
    given = [entries] if isinstance(entries, Site | str) else list(entries)
    keys = [e if isinstance(e, Site | str) else as_sites(e) for e in given] or [as_sites([])]
    return {key: located(model, key, at) for key in keys}


def transplant(group: Group, into: Side, runs: Runs, item: Item) -> list[Edit]:
    """Edits that give the sites their values from the pair's other prompt."""
    if runs.shares_prefixes and all(_is_shared(item, position_of(site)) for site in group):
        return []  # donor and target are the very same activations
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
    receivers: Group = (),
) -> list[Measurement]:
    """A measurement for each described plan. `sites` are all those that the plans touch."""
    if unit not in ("share", "logits", "raw"):
        raise CircuitError(f'unit={unit!r} is not a unit. Use "share", or "logits" or "raw" for the shift itself.')
    items, sides = model._items(pairs), [into, OTHER[into]]
    check(items, sides, list(dict.fromkeys(map(position_of, sites))), answers=metric is None)
    check(items, [into], list(map(position_of, receivers)), answers=False)
    scores = intervene(model, items, sides, "patching", [plan for _, plan in plans], metric, receivers)
    rows = {item.name: row for item, row in zip(items, scores, strict=True)}
    gaps = {name: row[1] - row[0] for name, row in rows.items()}
    gap = Measurement(gaps, unit_of(metric), "The gap between the prompts")
    clean, corrupted = sides.index("clean"), sides.index("corrupted")
    target, source = (name_of_side([item.pair for item in items], side) for side in sides)
    digests = contents(items)
    shifts = [
        Measurement(
            {name: row[column] - row[0] for name, row in rows.items()},
            unit_of(metric),
            f"{description}, from {source} into {target}" + (f", by {name_of(metric)}" if metric else ""),
            {name: Scores(row[clean], row[corrupted], row[column]) for name, row in rows.items()},
            _contents=digests,
        )
        for column, (description, _) in enumerate(plans, start=2)
    ]
    return [replace(shift.share_of(gap), _divisor="gap") for shift in shifts] if unit == "share" else shifts
