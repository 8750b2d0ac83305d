"""Which models of a run have finished, so that a later run may keep them."""

from collections import defaultdict

import pytest

from gps_metrics.plugin.census import Census
from gps_metrics.plugin.results import result_on
from gps_metrics.plugin.resume.witness import conditions_on
from gps_metrics.verdicts.finished import Conditions


class FinishLine:
    """A model has finished once each of its claims has a result, none of them an error, and every
    process that ran one has left the model and said under which conditions it ran.
    """

    def __init__(self) -> None:
        self.conditions: dict[str, Conditions] = {}
        self._model_of: dict[str, str] = {}  # by test
        self._judged: dict[str, set[str]] = defaultdict(set)
        self._workers_on: dict[str, set[str | None]] = defaultdict(set)
        self._spoilt: set[str] = set()

    def crossed_with(self, report: pytest.TestReport, census: Census) -> str | None:
        """The model that has finished with that report, if one has."""
        worker, result = getattr(report, "worker_id", None), result_on(report)
        if result and (model := result.claim.model):
            self._model_of[report.nodeid] = model
            self._workers_on[model].add(worker)
            # An error may pass, as running out of memory does, so it is tried again.
            if result.claim.error or str(report.outcome) == "rerun":
                self._judged[model].discard(result.claim.id)
            else:
                self._judged[model].add(result.claim.id)
        if report.when != "teardown" or not (model := self._model_of.get(report.nodeid)):
            return None
        if report.failed:
            self._spoilt.add(model)
        if not (conditions := conditions_on(report)):
            return None
        if of_others := self.conditions.get(model):
            conditions.suite |= of_others.suite
        self.conditions[model] = conditions
        self._workers_on[model].discard(worker)
        selected = {claim.id for claim in census.selected if claim.model == model}
        is_whole = self._judged[model] == selected and not self._workers_on[model]
        return model if is_whole and model not in self._spoilt else None
