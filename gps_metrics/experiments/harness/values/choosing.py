"""From an experiment's `to=` and `over=` to its values."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.fills import MeanBy, Noise
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.sites import Position, Site
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import is_an_index
from gps_metrics.experiments.harness.arguments import check, position_of
from gps_metrics.experiments.harness.values.given import Given
from gps_metrics.experiments.harness.values.kinds import Blocked, OtherPrompt, Values, Zeros
from gps_metrics.experiments.harness.values.means import mean_to_ablate_to
from gps_metrics.model import Model

# What `to=` takes.
Fill = (
    Literal["zero", "mean", "resample", "blocked"]
    | Tensor
    | Callable[[Tensor], Tensor]
    | Noise
    | MeanBy
    | Mapping[Any, Any]
)
_Donor = tuple[EncodedPair, Side]


def require_fill(to: Fill, over: Iterable[Pair] | None) -> None:
    """Raise unless `to` is a kind of ablation, and one that has a use for any `over`."""
    name = "mean" if isinstance(to, MeanBy) else to if isinstance(to, str) else None
    is_given = callable(to) or isinstance(to, Tensor | np.ndarray | list | float | Noise | Mapping)
    if not is_given and name not in ("zero", "mean", "resample", "blocked"):
        raise CircuitError(
            f'to={to!r:.60} is not a kind of ablation. Use "zero", "mean", "resample", a tensor, a '
            'function, Noise(std), a dict from sites to those three, or for flows "blocked".'
        )
    if name not in ("mean", "resample") and over is not None:
        raise CircuitError(
            'over= only serves to="mean" and to="resample". Add one of them, or leave it out.'
        )


def values_for(
    model: Model,
    items: Sequence[EncodedPair],
    sites: Sequence[Site],
    to: Fill,
    over: Iterable[Pair] | None,
) -> Values:
    """What goes into those sites of the clean prompts. Run its `items`, which may have donors."""
    require_fill(to, over)
    if isinstance(to, MeanBy) or (isinstance(to, str) and to == "mean"):
        pool = items if over is None else model.backend.encode(over)
        return mean_to_ablate_to(model, items, sites, pool, getattr(to, "column", None))
    if not isinstance(to, str):
        return Given(model, items, sites, to)
    if to == "zero":
        return Zeros(items)
    if to == "blocked":
        return Blocked(items)
    positions = list(dict.fromkeys(map(position_of, sites)))
    if over is not None:
        items = _with_donors(items, model.backend.encode(over), positions)
    check(items, ["clean", "corrupted"], positions)
    return OtherPrompt(model, items, sites, "clean")


def _with_donors(
    items: Sequence[EncodedPair], pool: Sequence[EncodedPair], positions: Sequence[Position]
) -> list[EncodedPair]:
    """The items, each with a prompt from the pool as its corrupted one. The draw is seeded.

    A token index needs a donor of the item's length, and "all" takes one if there is any.
    """
    donors: list[_Donor] = []
    by_length: dict[int, list[_Donor]] = {}
    for donor in pool:
        side: Side = "clean" if donor.pair.corrupted is None else "corrupted"
        check([donor], [side], positions)
        donors.append((donor, side))
        by_length.setdefault(len(donor.prompt(side)), []).append((donor, side))
    needs_same_length = any(map(is_an_index, positions))

    def draw(item: EncodedPair) -> EncodedPair:
        as_long = by_length.get(len(item.prompt("clean")), [])
        donor = _other_among(as_long, item) if needs_same_length or "all" in positions else None
        if not (donor or needs_same_length):
            donor = _other_among(donors, item)
        if donor is None:
            n_tokens = len(item.indices("all", "clean"))
            of_length = f" of {n_tokens} tokens" if needs_same_length else ""
            raise item.error(f"over= has no other prompt{of_length} to resample from. Add one.")
        return item.against(*donor)

    return list(map(draw, items))


def _other_among(donors: Sequence[_Donor], item: EncodedPair) -> _Donor | None:
    start = random.Random(f"{SEED} {item.name}").randrange(len(donors) or 1)
    for step in range(len(donors)):
        donor, side = donors[(start + step) % len(donors)]
        if donor.pair != item.pair and donor.encoded(side).tokens != item.encoded("clean").tokens:
            return donor, side
    return None
