"""When claims are blamed: once they have all run, and in the process that ran them."""

from collections.abc import Generator
from typing import Any

import pytest
from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.blame.reruns import Reruns
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import ClaimResult, result_on
from gps_metrics.plugin.session.workers import is_controller
from gps_metrics.report.wording.changes import MOST_SUSPECTS, suspects, why_no_blame
from gps_metrics.report.wording.labels import count
from gps_metrics.verdicts.record import Blamed, ModelRecord

_WORKER_OUTPUT = "circuit_blame"
_ANY_FAULT = (Exception, pytest.skip.Exception, pytest.fail.Exception)


class BlameResults(BaseModel):
    """By model: what was found for each claim's id, and why nothing more was."""

    claims: dict[str, dict[str, Blamed]] = {}
    notes: dict[str, str] = {}


class Blamer:
    def __init__(self, settings: Settings, reruns: Reruns) -> None:
        self._settings, self._reruns = settings, reruns
        self._results: dict[str, ClaimResult] = {}  # by test, and so of its last attempt
        self.blamed = BlameResults()

    def pytest_report_header(self) -> str:
        runs = MOST_SUSPECTS * self._settings.blame_runs
        return f"circuit blame: up to {MOST_SUSPECTS} claims a model, in at most {runs} more runs"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (result := result_on(report)) and not (result.model and result.model.kept_from):
            self._results[result.node] = result

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so after the terminal has ended its line
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            ended = yield
        except session.Failed:  # as after -x
            self._blame_all(session)
            raise
        self._blame_all(session)
        return ended

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get(_WORKER_OUTPUT):
            theirs = BlameResults.model_validate_json(sent)
            self.blamed.notes |= theirs.notes
            for model, by_claim in theirs.claims.items():
                self.blamed.claims.setdefault(model, {}).update(by_claim)

    def _blame_all(self, session: pytest.Session) -> None:
        if is_controller(session.config):
            return
        results = self._results.values()
        for model in {each.model.name: each.model for each in results if each.model}.values():
            try:
                self._blame(session, model)
            except _ANY_FAULT as error:  # it must not cost the run its verdicts
                fact = error if isinstance(error, CircuitError) else repr(error)
                self.blamed.notes[model.name] = f"--circuit-blame stopped. {fact}"
        to_controller = getattr(session.config, "workeroutput", {})
        to_controller[_WORKER_OUTPUT] = self.blamed.model_dump_json()

    def _blame(self, session: pytest.Session, model: ModelRecord) -> None:
        results = [each for each in self._results.values() if each.claim.model == model.name]
        claims = [result.claim for result in results]
        if why_not := why_no_blame(model, claims):
            self.blamed.notes[model.name] = f"--circuit-blame did not run, since {why_not}"
            return
        from gps_metrics.plugin.blame.explaining import explanations

        test_of = {test.nodeid: test for test in session.items}
        node_of = {result.claim.id: result.node for result in results}
        tests = {test_of[node_of[each.claim.id]]: each for each in suspects(claims)}
        if terminal := session.config.pluginmanager.getplugin("terminalreporter"):
            names = ", ".join(suspect.claim.id for suspect in tests.values())
            runs = count(len(tests) * self._settings.blame_runs, "run")
            terminal.write_line(f"circuit blame: {model.name}: {names}, in at most {runs}")
        found = self.blamed.claims.setdefault(model.name, {})
        for suspect, blamed in explanations(self._settings, self._reruns, model, tests):
            found[suspect.claim.id] = blamed
