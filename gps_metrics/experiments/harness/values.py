"""What an ablated site is filled with: zeros, a mean, or another prompt's activations."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.measurement import SEED
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import Runs
from gps_metrics.engine.text.items import Item
from gps_metrics.engine.text.positions import is_by_index
from gps_metrics.experiments.harness.arguments import check, located, position_of, sites_in
from gps_metrics.experiments.harness.loop import observe, read

Fill = Literal["zero", "mean", "resample"]
Means = dict[Site, Tensor]
DESCRIPTIONS = {"zero": "zero", "mean": "the mean", "resample": "another prompt's values"}


class Filling(NamedTuple):
    """The items, which prompts must run beside their clean ones, and the values to put in."""

    description: str
    items: Sequence[Item]
    sources: Sequence[Side]
    values: Callable[[Runs, Item, Site], Tensor]


def require_fill(to: Fill | Means, over: Iterable[Pair] | None) -> None:
    """Raise unless `to` is a kind of ablation, and one that has a use for any `over`."""
    if not isinstance(to, dict) and to not in ("zero", "mean", "resample"):
        raise CircuitError(
            f'to={to!r} is not a kind of ablation. Use "zero", "mean" or "resample".'
        )
    if to not in ("mean", "resample") and over is not None:
        raise CircuitError(
            'over= only serves to="mean" and to="resample". Add one of them, or leave it out.'
        )


def filling_for(
    model: Model,
    items: Sequence[Item],
    sites: Sequence[Site],
    to: Fill | Means,
    over: Iterable[Pair] | None,
) -> Filling:
    """What `ablate`'s `to` and `over` ask for. A mean is measured here."""
    if to == "zero":
        return Filling(DESCRIPTIONS["zero"], items, [], _zeros)
    if to == "resample":
        items = with_sources(model, items, list(dict.fromkeys(map(position_of, sites))), over)
        donors_values = partial(read, side="corrupted")
        return Filling(DESCRIPTIONS["resample"], items, ["corrupted"], donors_values)
    pairs = [item.pair for item in items] if over is None else over
    means = to if isinstance(to, dict) else site_means(model, pairs, sites)
    return Filling(DESCRIPTIONS["mean"], items, [], partial(_mean, means))


def with_sources(
    model: Model, items: Sequence[Item], positions: Sequence[Position], over: Iterable[Pair] | None
) -> Sequence[Item]:
    """The items, each with the prompt that it is resampled from as its corrupted one."""
    if over is not None:
        items = _with_donors(items, model.encode(over), positions)
    check(items, ["clean", "corrupted"], positions)
    return items


def require_mean_for(item: Item, n_tokens: int, n_means: int) -> None:
    """Raise unless there is a mean for each of the item's tokens."""
    if n_means < n_tokens:
        raise item.error(
            "it is longer than every prompt in over=, so its end has no mean. Add one as long."
        )


def site_means(
    model: Model, pairs: Iterable[Pair], sites: Sites, *, at: Position | None = None
) -> Means:
    """Each site's mean activation over every prompt of the pairs, for `sweep_ablations(to=...)`.

    `at` is the position of each site that has none of its own. Under "all" there is a mean for
    each token index, over the prompts that reach it.
    """
    group, items = sites_in(located(model, one, at) for one in as_sites(sites)), model.encode(pairs)
    # A row for each token. The last column counts the prompts.
    totals: Means = {}

    def add(sides: list[Side], runs: Runs, item: Item) -> None:
        sums = dict(totals)
        for site, side in product(group, sides):
            counted = pad(read(runs, item, site, side).float(), (0, 1), value=1)
            short, long = sorted([counted, sums.get(site, counted[:0])], key=len)
            sums[site] = long + pad(short, (0, 0, 0, len(long) - len(short)))
        # All at once, since an item is looked at again after running out of memory.
        totals.update(sums)

    paired = [item for item in items if item.pair.corrupted is not None]
    single = [item for item in items if item.pair.corrupted is None]
    kinds: list[tuple[list[Item], list[Side]]] = [
        (paired, ["clean", "corrupted"]),
        (single, ["clean"]),
    ]
    for some, sides in kinds:
        for side in sides:
            check(some, [side], map(position_of, group))
        observe(model, some, sides, "averaging", partial(add, sides), group)
    return {site: total[:, :-1] / total[:, -1:] for site, total in totals.items()}


def _zeros(runs: Runs, item: Item, site: Site) -> Tensor:
    return torch.zeros_like(read(runs, item, site, "clean"))


def _mean(means: Means, runs: Runs, item: Item, site: Site) -> Tensor:
    if site not in means:
        raise CircuitError(f"to= has no mean of {site}. Pass that site to site_means too.")
    n_tokens = len(item.indices(position_of(site), "clean"))
    require_mean_for(item, n_tokens, len(means[site]))
    return means[site][:n_tokens]


def _with_donors(
    items: Sequence[Item], pool: Sequence[Item], positions: Sequence[Position]
) -> list[Item]:
    """The items, each with a prompt from the pool as its corrupted one. The draw is seeded."""
    must_align = any(map(is_by_index, positions))
    # By their length, if that must be the item's.
    donors: dict[int | None, list[tuple[Item, Side]]] = {}
    for donor in pool:
        side: Side = "clean" if donor.pair.corrupted is None else "corrupted"
        check([donor], [side], positions)
        length = len(donor.prompt(side)) if must_align else None
        donors.setdefault(length, []).append((donor, side))

    def draw(item: Item) -> Item:
        fitting = donors.get(len(item.prompt("clean")) if must_align else None, [])
        start = random.Random(f"{SEED} {item.name}").randrange(len(fitting) or 1)
        for step in range(len(fitting)):
            donor, side = fitting[(start + step) % len(fitting)]
            if donor.pair != item.pair and donor.prompt(side) != item.prompt("clean"):
                return item.against(donor, side)
        of_length = f" of {len(item.indices('all', 'clean'))} tokens" if must_align else ""
        raise item.error(f"over= has no other prompt{of_length} to resample from. Add one.")

    return list(map(draw, items))
