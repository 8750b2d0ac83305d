"""The two classes of prompts that a direction is to tell apart, and their activations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.model import Model
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Needs, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import check, position_of
from gps_metrics.experiments.harness.loop import Loop, read
from gps_metrics.experiments.harness.values.kinds import OtherPrompt

SIDES: tuple[Side, Side] = ("clean", "corrupted")
# Activations that differ by less than this share of their size differ only by rounding.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Classes:
    """The upper class is the clean prompts or, given an `upper_answer`, the prompts that have it.

    If they are `counterbalanced`, some of those are corrupted prompts.
    """

    upper_answer: str | None
    counterbalanced: bool

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Classes":
        """By their answers, if all pairs have the same two."""
        orders = {(repr(pair.answer), repr(pair.foil)) for pair in pairs}
        if len({frozenset(order) for order in orders}) > 1 or pairs[0].answer == ():
            return cls(None, counterbalanced=False)
        return cls(repr(pairs[0].answer), counterbalanced=len(orders) > 1)

    def upper_side(self, item: EncodedPair) -> Side:
        """Which of its prompts is in the upper class."""
        answers = repr(item.pair.answer), repr(item.pair.foil)
        if self.counterbalanced and self.upper_answer not in answers:
            raise item.error(
                f"the direction's classes go by the answer {self.upper_answer}, which is neither"
                " its answer nor its foil. Use pairs with the answers of dev."
            )
        return "corrupted" if answers[1] == self.upper_answer else "clean"


class Contrast:
    """A site's activations in both prompts of some items. Each tensor is [token, feature]."""

    def __init__(self, model: Model, items: Sequence[EncodedPair], site: Site) -> None:
        check(items, SIDES, [position_of(site)])
        self.items, self._site = items, site
        sources = {side: OtherPrompt(items, [site], side) for side in SIDES}

        def both_sides(runs: Runs, item: EncodedPair) -> list[Tensor]:
            own = [read(runs, item, site, side) for side in SIDES]
            return to_host([*own, *(sources[side].rows(runs, item, site) for side in SIDES)])

        self.own: dict[tuple[EncodedPair, Side], Tensor] = {}
        # What a patch into that prompt would add.
        self.change: dict[tuple[EncodedPair, Side], Tensor] = {}
        seen = Loop(model, items, SIDES, Needs([site])).observe("reading", both_sides)
        for item, rows in zip(items, seen, strict=True):
            for side, own, source in zip(SIDES, rows[:2], rows[2:], strict=True):
                self.own[item, side] = require_finite(own.float(), model.source)
                self.change[item, side] = source.float() - own.float()

    def by_class(self, classes: Classes) -> tuple[Tensor, Tensor]:
        """The upper class and the lower, each [item, feature], averaged over the site's tokens."""
        upper, lower = [], []
        for item in self.items:
            clean, corrupted = (self.own[item, side].mean(dim=0) for side in SIDES)
            is_flipped = classes.upper_side(item) == "corrupted"
            upper.append(corrupted if is_flipped else clean)
            lower.append(clean if is_flipped else corrupted)
        return torch.stack(upper), torch.stack(lower)

    def require_difference(self) -> None:
        """Raise unless the prompts differ at the site, in some item."""

        def differs(item: EncodedPair) -> bool:
            tokens = (item.indices(position_of(self._site), side) for side in SIDES)
            is_in_shared_start = max(map(max, tokens)) < item.shared
            size, change = (each[item, "clean"].norm() for each in (self.own, self.change))
            return not is_in_shared_start and bool(change > _ROUNDING * size)

        if not any(map(differs, self.items)):
            raise Inconclusive(
                f"{self._site} is the same in both prompts of every pair, so no direction there"
                " tells them apart. Choose a position at or after their first difference."
            )
