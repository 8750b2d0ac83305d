"""Controls: what an effect is compared with before it counts as a finding."""

import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import normalize

from gps_metrics.data.errors import Inconclusive, as_seed
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Head, OfHead, Position, Site, Sites, as_sites
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    describe,
    groups_by_key,
    located,
    require_count,
    sites_in,
)
from gps_metrics.experiments.harness.flows import require_a_way
from gps_metrics.experiments.harness.loop import read, testing, write
from gps_metrics.experiments.harness.patches import Patches
from gps_metrics.experiments.harness.scores import Intervention, Plan
from gps_metrics.model import Model

DRAWS = 20


def random_heads(
    pool: Iterable[Head], like: Sites, *, draws: int = DRAWS, seed: int = SEED
) -> list[tuple[Any, ...]]:
    """Tuples of other heads, to sweep as a control for the heads in `like`.

    Each of the `draws` has as many heads as `like`, at the same positions, from `pool` less those
    heads. The same `seed` gives the same draws. Where `like` has a head's flow, query, key, value
    or pattern, a draw has that of another head.
    """
    require_count("draws", draws)
    chosen = as_sites(like)
    names = {Head(site.layer, site.head).name for site in chosen if isinstance(site, OfHead)}
    others = [site for site in as_sites(pool) if isinstance(site, Head) and site.name not in names]
    if len(others) < len(chosen):
        raise Inconclusive(
            f"Only {len(others)} other heads are left, too few to draw {len(chosen)} at random."
        )
    generator = random.Random(as_seed(seed))

    def in_place_of(site: Site, head: Head) -> Site:
        alike = site._with(layer=head.layer, head=head.head) if isinstance(site, OfHead) else head
        return alike.at(head.position if site.position is None else site.position)

    return [
        tuple(map(in_place_of, chosen, generator.sample(others, len(chosen)))) for _ in range(draws)
    ]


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
    require_count("draws", draws)
    seed, group = as_seed(seed), located(model, sites, at)
    for site in group:
        model.backend.require_one_width(site)
    patches = Patches(model, pairs, group, "corrupted", "share")

    def move_at_random(draw: int, runs: Runs, item: EncodedPair) -> Intervention:
        # Seeded per draw and item on the CPU, so that neither batching nor device changes a draw.
        item_seed = random.Random(f"{seed} {draw} {item.name}").getrandbits(63)
        generator = torch.Generator().manual_seed(item_seed)
        edits = []
        for site in group:
            target = read(runs, item, site, "corrupted").float()  # [token, feature]
            source = patches.values.rows(runs, item, site).float()
            distance = (source - target).norm(dim=-1, keepdim=True)
            direction = normalize(torch.randn(target.shape, generator=generator), dim=-1)
            moved = target + distance * to_device(direction, target.device)
            edits.append(write(item, site, "corrupted", moved))
        return Intervention(edits)

    description = f"random vectors at {describe(group)}"
    plans = [(description, partial(move_at_random, draw)) for draw in range(draws)]
    return [testing(each, sites, *group) for each in patches.measure(plans)]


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
    when it keeps its unpatched values: 1 if all goes through it, and 0 if none does. `model`,
    `pairs` and `at` are as for `patch`.
    """
    entries = [through] if isinstance(through, Site | str) else list(through)
    source, groups = located(model, sites, at), groups_by_key(model, entries, at)
    patches = Patches(model, pairs, sites_in([source, *groups.values()]), "corrupted", "logits")
    for group in [source, *groups.values()]:
        require_a_way(patches.items, "corrupted", group)

    def patch_and_hold(held: SiteGroup, runs: Runs, item: EncodedPair) -> Intervention:
        holds = [write(item, at, "corrupted", read(runs, item, at, "corrupted")) for at in held]
        return Intervention([*patches.plan(source)(runs, item).edits, *holds])

    plans: list[tuple[str, Plan]] = [(f"Patching {describe(source)}", partial(patch_and_hold, ()))]
    for group in groups.values():
        plans.append((f"holding {describe(group)}", partial(patch_and_hold, group)))
    whole, *remaining = patches.measure(plans)
    lost = [(whole - left).share_of(whole) for left in remaining]
    chosen = [sites, through, *entries, *source]
    lost = [testing(each, *chosen, *its) for each, its in zip(lost, groups.values(), strict=True)]
    return Sweep(zip(groups, lost, strict=True))
