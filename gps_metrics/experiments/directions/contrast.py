"""The two classes of prompts that a direction is to tell apart, and their activations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.inputs.pairs import SIDES, Answers, Pair, Side, each_of, listed
from gps_metrics.data.results.sample import prompts_read
from gps_metrics.data.sites import Site
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Needs, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import check, position_of
from gps_metrics.experiments.harness.loop import Loop, read
from gps_metrics.experiments.harness.values.kinds import OTHER, OtherPrompt
from gps_metrics.model import Model

# Activations that differ by less than this share of their size differ only by rounding.
_ROUNDING = 1e-5


def without_reverses(pairs: Iterable[Pair], *, answers: bool) -> list[Pair]:
    """The pairs, less each that is an earlier one with its prompts, and any `answers`, swapped.

    To what uses both prompts alike, the two are one item.
    """
    kept, seen = [], set()
    for pair in listed(pairs):
        clean, corrupted = prompts_read(pair, SIDES, answers)
        if clean == corrupted or (corrupted, clean) not in seen:
            kept.append(pair)
            seen.add((clean, corrupted))
    return kept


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
        orders = set(map(_answer_and_foil, pairs))
        upper, lower = _answer_and_foil(pairs[0])
        if not (upper and lower) or orders - {(upper, lower), (lower, upper)}:
            return cls(None, counterbalanced=False)
        return cls(upper, counterbalanced=len(orders) > 1)

    def are_unclear_in(self, pairs: Sequence[Pair]) -> bool:
        """Whether they go by order, and some pair is given both ways."""
        has_reverses = len(without_reverses(pairs, answers=False)) < len(pairs)
        return has_reverses and self.upper_answer is None

    def require_clear_in(self, pairs: Sequence[Pair]) -> None:
        """Raise if they `are_unclear_in` those."""
        if self.are_unclear_in(pairs):
            raise CircuitError(
                "A pair is given both ways, and the classes are the clean and the corrupted"
                " prompts, so each would be in both. Give each pair once, the same class first."
            )

    def upper_sides(self, items: Sequence[EncodedPair]) -> list[Side]:
        """For each item, which of its prompts is in the upper class."""
        orders = {_answer_and_foil(item.pair) for item in items}
        sides: list[Side] = []
        for item in items:
            answers, foils = map(_spellings, (item.pair.answer, item.pair.foil))
            order = _answer_and_foil(item.pair)
            is_in_both_orders = order[::-1] in orders - {order}
            is_known = self.upper_answer in (*answers, *foils)
            if self.upper_answer and not is_known and (self.counterbalanced or is_in_both_orders):
                raise item.error(
                    f"the direction's classes go by the answer {self.upper_answer!r}, which is"
                    " neither its answer nor its foil. Use pairs with the answers of dev."
                )
            sides.append("corrupted" if self.upper_answer in foils else "clean")
        return sides


def _spellings(answers: Answers) -> list[str]:
    """Without a leading space, which a chat template takes off."""
    return [
        each.strip() or each if isinstance(each, str) else repr(each) for each in each_of(answers)
    ]


def _answer_and_foil(pair: Pair) -> tuple[str, ...]:
    """One spelling stands for each list."""
    return tuple(min(_spellings(each), default="") for each in (pair.answer, pair.foil))


class PairedActivations:
    """A site's activations in both prompts of some items. Each tensor is [token, feature]."""

    def __init__(self, model: Model, items: Sequence[EncodedPair], site: Site) -> None:
        check(items, SIDES, [position_of(site)])
        self.items, self._site = items, site
        sources = {side: OtherPrompt(model, items, [site], side) for side in SIDES}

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
        for item, side in zip(self.items, classes.upper_sides(self.items), strict=True):
            upper.append(self.own[item, side].mean(dim=0))
            lower.append(self.own[item, OTHER[side]].mean(dim=0))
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
