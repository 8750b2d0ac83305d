"""Blaming one model's claims on the weights in which it differs from its baseline's.

This imports torch.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.blame import Blame, shares_of
from gps_metrics.experiments.blame.bisection import blame
from gps_metrics.figures.text import distance
from gps_metrics.model import Model, other_version
from gps_metrics.plugin import loading
from gps_metrics.plugin.blame.reruns import Reruns
from gps_metrics.plugin.options import Settings
from gps_metrics.report.wording.changes import Suspect
from gps_metrics.verdicts.comparison import rounding_of
from gps_metrics.verdicts.record import Blamed, ModelRecord

# By how much of itself the change may differ from the run's, as another dtype makes it do.
_SLACK = 1 / 3


def explanations(
    settings: Settings, reruns: Reruns, record: ModelRecord, tests: Mapping[pytest.Item, Suspect]
) -> Iterator[tuple[Suspect, Blamed]]:
    """For each of the tests in turn."""
    loading.free_previous_model(next(iter(tests)).session.items)
    with loading.device_for(settings) as device:
        new = loading.load(settings, settings.models.as_asked(record.name), device)
        evaluations = _Evaluations(reruns, new, _old_version(settings, record, new))
        for number, suspect in enumerate(tests.values()):
            yield suspect, evaluations.explain(suspect, list(tests)[number:], settings.blame_runs)
        evaluations.end_on_the_new_model()


def _old_version(settings: Settings, record: ModelRecord, new: Model) -> Model | str:
    origin = record.baseline_origin
    assert origin, "only a claim that has a baseline is a suspect"
    if origin.base:  # a changed config is told by the change that it makes
        loading.require_files_as_recorded(origin)
    old = loading.recorded_version(settings, record.baseline, origin, dtype=None)
    other_version(new, old)  # which refuses weights that do not fit
    return old


class _Evaluations:
    """Each run takes the later suspects along, since they mostly ask for the same models."""

    def __init__(self, reruns: Reruns, new: Model, old: Model | str) -> None:
        self._reruns, self._new, self._old = reruns, new, old
        self._unused: dict[object, dict[pytest.Item, Any]] = {}  # results, by the model
        self._last_model: dict[pytest.Item, bool] = {}  # whether it was the new one

    def end_on_the_new_model(self) -> None:
        """For files that `Reruns` cannot restore: outside the project, or from compiled code."""
        if tests := [test for test, was_new in self._last_model.items() if not was_new]:
            self._reruns.results_on(self._new, tests, is_the_runs=True)

    def explain(self, suspect: Suspect, tests: Sequence[pytest.Item], most_runs: int) -> Blamed:
        """For the first of the tests."""
        measure = partial(self._measure, suspect, tests)
        try:
            found = blame(self._new, self._old, measure, evaluations=most_runs)
        except (CircuitError, Inconclusive) as obstacle:
            return Blamed(subject=suspect.subject, summary=f"It could not be blamed. {obstacle}")
        if why := self._why_another_change(suspect, found):
            return Blamed(subject=suspect.subject, summary=why, runs=found.evaluations)
        return Blamed(
            subject=suspect.subject,
            summary=str(found),
            outcome=found.outcome,
            runs=found.evaluations,
            shares=shares_of(found),
        )

    def _measure(self, suspect: Suspect, tests: Sequence[pytest.Item], model: Model) -> Any:
        key = model is self._old, *model.backend.weight_signatures
        if tests[0] not in self._unused.get(key, ()):
            is_new = model is self._new
            self._last_model |= dict.fromkeys(tests, is_new)
            self._unused[key] = self._reruns.results_on(model, tests, is_the_runs=is_new)
        measured, cell = self._unused[key].pop(tests[0]), suspect.cell
        if isinstance(measured, Exception):
            raise measured
        if cell and len(measured.get(cell.series, ())) <= cell.place:
            raise Inconclusive(f"The snapshot has no {suspect.subject}.")
        return measured[cell.series][cell.place] if cell else measured

    def _why_another_change(self, suspect: Suspect, found: Blame) -> str | None:
        """If the change that was narrowed down is not the one that the run has found."""
        unit, in_run = suspect.unit, suspect.now - suspect.was
        again = found.change.value * (len(found.change.by_item) if unit == "count" else 1)
        slack = min(rounding_of(suspect.was, unit), abs(in_run) / 2)
        if abs(again - in_run) <= max(_SLACK * abs(in_run), slack):
            return None
        source = self._old if isinstance(self._old, str) else self._old.source
        return (
            f"No culprit is named: it is {distance(in_run, unit)} from the baseline, and"
            f" the weights at {source} make it differ by {distance(again, unit)}. So the"
            " test, the config, the tokenizer or the dtype has changed too, or the suite keeps"
            " results outside its fixtures."
        )
