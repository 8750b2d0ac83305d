"""Narrowing a change between two versions of a model down to the weights that make it."""

import gc
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import SupportsFloat

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.blame import (
    FEWEST_EVALUATIONS,
    MOST_EVALUATIONS,
    Blame,
    WeightPart,
    parts_in_words,
)
from gps_metrics.data.results.measurement import SMALLEST_GAP, Count, Measurement
from gps_metrics.engine.anatomy.user_hooks import hooks_in
from gps_metrics.engine.executors.checked import Check
from gps_metrics.engine.weights.parts import slots_of, stored_in
from gps_metrics.engine.weights.versions import settings_that_differ
from gps_metrics.experiments.blame.conclusion import NOTABLE, conclusion_of, is_clear
from gps_metrics.experiments.blame.tree import PartGroup, TreeMaker
from gps_metrics.experiments.harness.arguments import is_a_count, require_model
from gps_metrics.experiments.harness.progress import progress_bar
from gps_metrics.model import Model, other_version

Measure = Callable[[Model], Measurement | Count | SupportsFloat]
# A change this small, or this small a part of the value, is float32's rounding.
_ROUNDING = 1e-4
_BYTES_TO_COLLECT = 5e8


def blame(
    new: Model, old: Model | str | Path, measure: Measure, *, evaluations: int = MOST_EVALUATIONS
) -> Blame:
    """Which weights make `measure` differ between two versions of a model.

    It gives some parts of `new` their old weights, and measures again: first halves of the layers,
    and then within whatever undoes most, down to single heads. Each share is exact: 1 is the old
    version's value, 0 the new one's, and a negative share moves it further away. Print the result
    for a sentence. It names no culprit where the change is within noise, is spread out, or depends
    on several parts at once.

    A group is split only if its share is 5% or more in size, with an interval clear of 0. A `Model`
    as `old` is measured as it is, so its config, dtype, BOS and edits are part of the change. A
    measure that moves by over 5% of the change when it is taken again is an error.

    Args:
        new: what `load_model` gives.
        old: the other version, or its name as in `Model.with_weights`. A name stands for its
            weights alone, under the config, tokenizer and edits of `new`.
        measure: any function from a model to a measurement or a count, always of the same items.
            A plain number serves too, but has no interval to tell a change from noise.
        evaluations: how often `measure` may be called.
    """
    require_model(new)
    if not callable(measure):
        raise CircuitError(
            f"{measure!r:.60} is not a function of a model. Pass one such as"
            " lambda model: logit_diff(model, pairs)."
        )
    if not (is_a_count(evaluations) and evaluations >= FEWEST_EVALUATIONS):
        raise CircuitError(
            f"evaluations={evaluations!r} narrows nothing. Allow {FEWEST_EVALUATIONS} or more."
        )
    weights = other_version(new, old)
    with new.backend.one_experiment():  # or each part would look at the whole model again
        root = TreeMaker(new, weights).root()
    with progress_bar("blaming", evaluations) as bar:
        hybrids = _Hybrids(new, weights, measure, bar.update)
        if isinstance(old, Model):
            was = hybrids.of_model(old)
        else:
            was = hybrids.of_parts(root.parts) if root else hybrids.now
        change = hybrids.against(was)
        aside = _other_differences(new, weights, is_measured=isinstance(old, Model))
        if why := _why_noise(change, hybrids.now, has_other_weights=root is not None):
            return Blame({}, "unchanged", why + aside, change, hybrids.count)
        if root is None:
            why = "No weight differs, so the change is not in the weights, and no culprit is named."
            return Blame({}, "not additive", why + aside, change, hybrids.count)
        _narrow(root, hybrids, evaluations - 2)  # which leaves one for each of the next steps
        outcome, summary, groups, leading, together = conclusion_of(root, hybrids.share)
        hybrids.require_repeatable()
    if hybrids.inconclusive:
        aside += f" With old weights in {hybrids.inconclusive[0]}, the measure is inconclusive."
    shares = {_key_of(group): group.share for group in groups if group.share is not None}
    return Blame(shares, outcome, summary + aside, change, hybrids.count, leading, together)


class _Hybrids:
    """Measures the new version with some parts' old weights, and each such model once.

    The first is to have all the old weights. A check of the engine that it and the new version have
    both passed is not repeated on the mixtures of the two.
    """

    def __init__(
        self, new: Model, old: Model, measure: Measure, step: Callable[[], object]
    ) -> None:
        self._new, self._old, self._measure, self._step = new, old, measure, step
        self._measured: dict[frozenset[WeightPart], Measurement] = {}
        self._passed_by_both: set[Check] | None = None
        self._bytes_left_behind = 0  # at most, by hybrids that are done with
        self.count = 0
        self.inconclusive: list[str] = []
        self.now = self.of_model(new)

    def against(self, was: Measurement) -> Measurement:
        """Take that for the old version's measurement. It gives the change from there."""
        self._change = self._less(was).named("the change from the old version to the new")
        return self._change

    def share(self, parts: Sequence[WeightPart]) -> Measurement | None:
        """Of the change, what those parts' old weights undo; None if that is inconclusive."""
        try:
            undone = self._less(self.of_parts(parts))
        except Inconclusive:
            self.inconclusive.append(parts_in_words(parts))
            return None
        method = f"the share of the change that old weights in {parts_in_words(parts)} undo"
        return undone.share_of(self._change).named(method)

    def require_repeatable(self) -> None:
        """Hybrids share their weights, so what a measure does to one would add up in all."""
        again = self.of_model(self._new)
        if abs(again.value - self.now.value) > NOTABLE * abs(self._change.value):
            raise CircuitError(
                f"{self._new.label} measured {self.now:.3g} at first and {again:.3g} at the end, so"
                " its shares mean nothing. Seed what is random in the measure, and have it leave"
                " the weights as it finds them."
            )

    def of_parts(self, parts: Sequence[WeightPart]) -> Measurement:
        if (key := frozenset(parts)) not in self._measured:
            self._make_room_for(parts)
            hybrid = Model(self._new.backend.with_weights(self._old.backend, parts))
            self._measured[key] = self._of_hybrid(hybrid)
        return self._measured[key]

    def _make_room_for(self, parts: Sequence[WeightPart]) -> None:
        """Earlier hybrids are in reference cycles, and it takes 0.1 s to look for those."""
        if self._bytes_left_behind > _BYTES_TO_COLLECT:
            gc.collect()
            self._bytes_left_behind = 0
        slots, borrowed = slots_of(self._new.module), self._new.backend.weights_of(parts)
        self._bytes_left_behind += sum(stored_in(*slots[name]).nbytes for name in borrowed)

    def _of_hybrid(self, hybrid: Model) -> Measurement:
        runner = hybrid.backend.runner
        if self._passed_by_both:
            runner.executors.trust(self._passed_by_both)
        try:
            return self.of_model(hybrid)
        finally:
            if self._passed_by_both is None:
                self._passed_by_both = runner.checks_passed & self._new.backend.runner.checks_passed

    def of_model(self, model: Model) -> Measurement:
        self.count += 1
        measured = _as_measurement(self._measure(model))
        self._step()
        if not math.isfinite(measured.value):
            raise Inconclusive(f"{model.label} measures {measured.value}, so it has no change.")
        return measured

    def _less(self, other: Measurement) -> Measurement:
        if other.by_item.keys() != self.now.by_item.keys():
            raise CircuitError(
                "The function that blame was given measures other items on other weights. Choose"
                " the items beforehand, and not by what each model gets right."
            )
        return self.now - other


def _narrow(root: PartGroup, hybrids: _Hybrids, most_evaluations: int) -> None:
    """Split the group with the largest share, for as long as one matters and evaluations last."""
    root.share, unsplit = hybrids.share(root.parts), [root]
    while worth_it := [
        group
        for group in unsplit
        if (is_clear(group, NOTABLE) or group is root)
        and 0 < len(group.children) <= most_evaluations - hybrids.count
    ]:
        # What works against the change explains less of it than what makes it.
        group = max(worth_it, key=lambda group: max(group.value, -group.value / 2))
        for child in group.children:
            child.share = hybrids.share(child.parts)
        group.is_split = True
        unsplit = [each for each in unsplit if each is not group] + list(group.children)


def _as_measurement(measured: object) -> Measurement:
    if isinstance(measured, Measurement):
        return measured
    if isinstance(measured, Count):
        return measured.share
    if isinstance(measured, SupportsFloat):
        return Measurement({"the value": float(measured)}, "number")
    raise CircuitError(
        f"The function that blame was given returns a {type(measured).__name__}. Have it return one"
        " measurement, such as sweep(...)[site]."
    )


def _why_noise(change: Measurement, now: Measurement, has_other_weights: bool) -> str | None:
    least = (
        SMALLEST_GAP if change.unit in ("logits", "bits") else _ROUNDING * max(1, abs(now.value))
    )
    low, high = change.interval or (change.value, change.value)
    if abs(change.value) >= least and not low <= 0 <= high:
        return None
    scale, unit = (100, " points") if change.unit == "share" else (1, f" {change.unit}")
    size = f"{scale * change.value:+z.3g}{unit.removesuffix(' number')}"
    spread = f" (95% CI {scale * low:+z.3g} to {scale * high:+z.3g})" if low < high else ""
    same = "" if has_other_weights else " No weight differs."
    return (
        f"Nothing changed beyond noise or rounding, so no culprit is named: the change is {size}"
        f"{spread}.{same}"
    )


def _other_differences(new: Model, old: Model, is_measured: bool) -> str:
    """A sentence, if more than the weights differs between the versions."""
    of_loading = {
        "dtype": new.dtype != old.dtype,
        "BOS": new.bos != old.bos,
        "edits": new.backend.edit_signatures != old.backend.edit_signatures,
        "hooks": hooks_in(new.module).keys() != hooks_in(old.module).keys(),
    }
    names = settings_that_differ(new.module, old.module)
    names += [name for name, differs in of_loading.items() if differs and is_measured]
    effect = "no weights can undo" if is_measured else "is left out of this change"
    return f" The versions also differ in {', '.join(names)}, which {effect}." if names else ""


def _key_of(group: PartGroup) -> WeightPart | tuple[WeightPart, ...]:
    return group.parts if len(group.parts) > 1 else group.parts[0]
