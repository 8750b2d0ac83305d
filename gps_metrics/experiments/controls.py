"""Controls: what an effect is compared with before it counts as a finding."""

import random
from collections.abc import Iterable
from functools import partial

import torch
from torch.nn.functional import normalize

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.measurement import SEED, Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Head, Position, Sites, as_sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import Edit, Runs
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness.arguments import (
    Group,
    describe,
    groups_by_key,
    located,
    sites_in,
)
from gps_metrics.experiments.harness.loop import Plan, read, write
from gps_metrics.experiments.patching import measure_patches, transplant

DRAWS = 20


def random_heads(
    pool: Iterable[Head], like: Sites, *, draws: int = DRAWS, seed: int = SEED
) -> list[tuple[Head, ...]]:
    """Tuples of other heads, to sweep as a control for the heads in `like`.

    Each of the `draws` has as many heads as `like`, at the same positions, from `pool` less those
    heads. The same `seed` gives the same draws.
    """
    chosen = as_sites(like)
    names = {site.name for site in chosen}
    others = [site for site in as_sites(pool) if isinstance(site, Head) and site.name not in names]
    if len(others) < len(chosen):
        raise Inconclusive(
            f"Only {len(others)} other heads are left, too few to draw {len(chosen)} at random."
        )
    generator = random.Random(seed)

    def draw() -> tuple[Head, ...]:
        drawn = zip(generator.sample(others, len(chosen)), chosen, strict=True)
        return tuple(head if own.position is None else head.at(own.position) for head, own in drawn)

    return [draw() for _ in range(draws)]


def random_vectors(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites,
    *,
    at: Position | None = None,
    draws: int = DRAWS,
    seed: int = SEED,
) -> list[Measurement]:
    """A control for `patch`: each site moves as far as the patch moves it, but at random.

    `model`, `pairs`, `sites` and `at` are as for `patch`. There is a measurement for each of the
    `draws`: the share recovered in the corrupted prompts. The same `seed` gives the same draws.
    """
    group = located(model, sites, at)

    def move_at_random(draw: int, runs: Runs, item: Item) -> list[Edit]:
        # Seeded per draw and item on the CPU, so that neither batching nor device changes a draw.
        own_seed = random.Random(f"{seed} {draw} {item.name}").getrandbits(63)
        generator = torch.Generator().manual_seed(own_seed)
        edits = []
        for site in group:
            own = read(runs, item, site, "corrupted").float()
            distance = (read(runs, item, site, "clean").float() - own).norm(dim=-1, keepdim=True)
            direction = normalize(torch.randn(own.shape, generator=generator), dim=-1)
            edits.append(write(item, site, "corrupted", own + distance * direction.to(own)))
        return edits

    description = f"random vectors at {describe(group)}"
    plans = [(description, partial(move_at_random, draw)) for draw in range(draws)]
    return measure_patches(model, pairs, group, plans, "corrupted", "share")


def mediation(
    model: Model,
    pairs: Iterable[Pair],
    sites: Sites,
    *,
    through: Iterable[Sites],
    at: Position | None = None,
) -> Sweep:
    """How much of the effect of patching `sites` into the corrupted prompts goes through others.

    It maps each site, or tuple of sites, in `through` to the share of that effect which is lost
    when it keeps its unpatched values: 1 if all goes through it, and 0 if none does. `at` is the
    position of each site that has none of its own.
    """
    source, groups = located(model, sites, at), groups_by_key(model, through, at)

    def patch_and_hold(held: Group, runs: Runs, item: Item) -> list[Edit]:
        holds = [write(item, at, "corrupted", read(runs, item, at, "corrupted")) for at in held]
        return transplant(source, "corrupted", runs, item) + holds

    plans: list[tuple[str, Plan]] = [(f"Patching {describe(source)}", partial(patch_and_hold, ()))]
    for group in groups.values():
        plans.append((f"holding {describe(group)}", partial(patch_and_hold, group)))
    touched = sites_in([source, *groups.values()])
    whole, *remaining = measure_patches(model, pairs, touched, plans, "corrupted", "logits")
    lost = [(whole - left).share_of(whole) for left in remaining]
    return Sweep(zip(groups, lost, strict=True))
