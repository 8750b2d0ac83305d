"""What the measured shares say: who the culprits are, or why there are none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gps_metrics.data.results.blame import BlameOutcome, WeightPart, parts_in_words
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.experiments.blame.tree import PartGroup

# Shares of the change: the least that is looked into, and the least that a culprit undoes.
NOTABLE, _CULPABLE = 0.05, 0.1
# Up to so many culprits must undo this much together.
_MOST_CULPRITS, _MOST = 3, 2 / 3
# Shares add up if they miss by less. Two heads of GPT-2 that back each other up come to 133%.
_SLACK = 0.5
# Parts are gathered until their shares come to this, and so undo over half together.
_OVER_HALF = 0.6
ShareOf = Callable[[Sequence[WeightPart]], Measurement | None]


class Conclusion(NamedTuple):
    """`groups` do not overlap, and have all that was measured."""

    outcome: BlameOutcome
    summary: str
    groups: Sequence[PartGroup]
    leading: Sequence[WeightPart] = ()
    together: Measurement | None = None


def conclusion_of(root: PartGroup, share_of: ShareOf) -> Conclusion:
    """It calls `share_of` once at most, for parts that it has found one by one."""
    if abs(root.value - 1) > 1 - _MOST:
        summary = (
            f"All the old weights together undo {_percent(root.share)} of this change, so it is not"
            " in the weights alone, and no culprit is named."
        )
        return Conclusion("not additive", summary, _finest(root))
    culprits = sorted(_culprits(root), key=lambda group: -group.value)
    is_few = len(culprits) <= _MOST_CULPRITS and _total(culprits) > 0.5
    groups = sorted(_finest(root, whole=culprits if is_few else ()), key=lambda group: -group.value)
    if not _adds_up(_total(groups), root.value):
        return _not_additive(root, groups, f"come to {_total(groups):z.0%}")

    leading = culprits if is_few else _fewest_for_most(groups)
    parts = [part for group in leading for part in group.parts]
    together = leading[0].share if len(leading) == 1 else share_of(parts)
    if together is None or together.value <= 0.5 or not _adds_up(together.value, _total(leading)):
        fact = (
            f"of {parts_in_words(parts)} come to {_total(leading):z.0%}, where together they undo"
        )
        return _not_additive(root, groups, f"{fact} {_percent(together)}")
    undone = f"undo {_percent(together)} of this change{_interval(together)}"
    if not is_few or together.value < _MOST:
        outcome, summary = _spread(groups, parts_in_words(parts), undone)
        return Conclusion(outcome, summary, groups, parts, together)
    each = ", ".join(f"{parts_in_words(g.parts)} {_percent(g.share)}" for g in leading)
    alone = f" Each alone: {each}." if len(leading) > 1 else ""
    summary = f"Old weights in {parts_in_words(parts)} {undone}.{alone}"
    return Conclusion("located", summary + _runner_up(groups, leading), groups, parts, together)


def is_clear(group: PartGroup, least: float) -> bool:
    """Whether its share is at least that large, of either sign, and its interval is clear of 0."""
    interval = None if group.share is None else group.share.interval
    low, high = interval or (group.value, group.value)
    return abs(group.value) >= least and (low > 0 or high < 0)


def _culprits(group: PartGroup) -> list[PartGroup]:
    """The smallest units in it that undo most of what it does."""
    if not (is_clear(group, _CULPABLE) and group.value > 0):
        return []
    inside = [each for child in group.measured_children for each in _culprits(child)]
    is_explained = len(inside) <= _MOST_CULPRITS and _total(inside) > group.value / 2
    return [group] if group.is_a_unit and not (is_explained and _is_additive(group)) else inside


def _finest(group: PartGroup, whole: Sequence[PartGroup] = ()) -> list[PartGroup]:
    """A unit stays whole if its parts' shares miss its own: they interact, or a norm differs."""
    if group in whole or not group.is_split or (group.is_a_unit and not _is_additive(group)):
        return [] if group.share is None else [group]
    return [each for child in group.children for each in _finest(child, whole)]


def _is_additive(group: PartGroup) -> bool:
    finest = [each for child in group.children for each in _finest(child)]
    return abs(_total(finest) - group.value) <= max(_SLACK * abs(group.value), NOTABLE)


def _fewest_for_most(by_share: Sequence[PartGroup]) -> list[PartGroup]:
    fewest: list[PartGroup] = []
    for group in by_share:
        if _total(fewest) < _OVER_HALF:
            fewest.append(group)
    return fewest


def _spread(groups: Sequence[PartGroup], needed: str, undone: str) -> tuple[BlameOutcome, str]:
    """Unless the groups that were left unsplit could still hold a few culprits."""
    unsplit = [each for each in groups if each.children and not each.is_split]
    if any(is_clear(each, _MOST / _MOST_CULPRITS) for each in unsplit):
        advice = "Allow more to narrow that down."
        return "unfinished", f"The evaluations ran out. Old weights in {needed} {undone}. {advice}"
    return "spread", f"The change is spread out. It takes old weights in {needed} to {undone}."


def _not_additive(root: PartGroup, groups: Sequence[PartGroup], fact: str) -> Conclusion:
    smallest = root
    while most := [child for child in smallest.measured_children if child.value >= _MOST]:
        if len(most) > 1:
            break
        (smallest,) = most
    summary = (
        f"The parts' shares do not add up, so no culprit is named: the shares {fact}. The change"
        f" depends on several parts at once. Together, {parts_in_words(smallest.parts)} undo"
        f" {_percent(smallest.share)} of it."
    )
    return Conclusion("not additive", summary, groups)


def _runner_up(groups: Sequence[PartGroup], culprits: Sequence[PartGroup]) -> str:
    others = [group for group in groups if group not in culprits and is_clear(group, NOTABLE)]
    if not others:
        return ""
    largest = max(others, key=lambda group: abs(group.value))
    return f" Next in size: {parts_in_words(largest.parts)}, with {_percent(largest.share)}."


def _total(groups: Sequence[PartGroup]) -> float:
    return sum(group.value for group in groups)


def _adds_up(total: float, expected: float) -> bool:
    return abs(total - expected) <= _SLACK


def _percent(share: Measurement | None) -> str:
    return "an inconclusive share" if share is None else f"{share.value:z.0%}"


def _interval(share: Measurement) -> str:
    low, high = (f"{end:z.0%}" for end in share.interval or (0, 0))
    return f" (95% CI {low} to {high})" if low != high else ""
