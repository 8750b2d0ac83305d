"""Keeping the models that an earlier run finished, if their conditions still hold.

A kept model's tests stay in the run, and give the results that they had. So pytest's counts, its
JUnit file and xdist need to know nothing of it.
"""

from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest

from gps_metrics.data.checkpoints import TrainerFolder
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import CHECKPOINT
from gps_metrics.figures.text import listed
from gps_metrics.plugin.collecting import CLAIM, ClaimCollector
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import ClaimResult, send_on
from gps_metrics.plugin.resume.witness import Witness, model_of, weights_at
from gps_metrics.plugin.showing import ReportEditor
from gps_metrics.report.wording import labels
from gps_metrics.report.wording.changes import why_no_blame
from gps_metrics.verdicts.finished import (
    Conditions,
    Finished,
    Training,
    file_of,
    first_changed,
)
from gps_metrics.verdicts.judging import Ending
from gps_metrics.verdicts.record import ModelRecord

_ANOTHER_TRAINING = "the folder now holds another training run"
_MOST_NAMED = 4


class Keeper:
    """Decides which finished models are kept, and puts their results in their tests' places."""

    def __init__(self, settings: Settings, collector: ClaimCollector, witness: Witness) -> None:
        self._settings, self._collector, self._witness = settings, collector, witness
        self._root = settings.config.rootpath
        self._results: dict[pytest.Item, ClaimResult] = {}
        self._editor = ReportEditor()

    # After the gates have joined the selected claims, and before the census of those.
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        settings, not_kept = self._settings, defaultdict(list)
        for name in settings.models if settings.finished else ():
            finished = settings.finished.get(name)
            tests = [item for item in session.items if model_of(item) == name]
            if not (finished and tests):
                continue
            with settings.inputs.passing_over():
                is_deleted = self._is_deleted(finished)
                why_not = self._why_not_kept(finished, tests, is_deleted)
            if why_not is None:
                self._keep(finished, tests, is_deleted)
                continue
            if is_deleted:
                self._leave_out(finished, tests, why_not)
                session.items[:] = [item for item in session.items if item not in tests]
            else:
                not_kept[why_not].append(name)
        settings.models.warnings += [
            f"{listed(names, _MOST_NAMED)}: not kept but run again, since {why}."
            for why, names in not_kept.items()
        ]

    def _leave_out(self, finished: Finished, tests: list[pytest.Item], why: str) -> None:
        """A checkpoint that failed is not forgotten until the user says so."""
        name, models = finished.model.name, self._settings.models
        is_of_this_training = why != _ANOTHER_TRAINING
        red = [claim for claim in finished.claims if not claim.expected and is_of_this_training]
        outcome = f"It did not pass {labels.ids(red)}" if red else "Its results are on file"
        text = (
            f"{name}: left out, since its weights are deleted and {why}. {outcome}; to forget it,"
            f" delete {file_of(name, Path())} from the report's folder."
        )
        (models.problems if red else models.warnings).append(text)
        self._collector.drop(name, tests if is_of_this_training else [])

    def _is_deleted(self, finished: Finished) -> bool:
        was = finished.conditions.location
        now = self._settings.models.location_of(finished.model.name)
        is_its_place = now is not None and self._witness.name_of(now) == was
        return bool(now and is_its_place and CHECKPOINT.fullmatch(now.name) and not now.exists())

    def _why_not_kept(
        self, finished: Finished, tests: list[pytest.Item], is_deleted: bool
    ) -> str | None:
        model, was, witness = finished.model, finished.conditions, self._witness
        try:
            read_now = set(map(witness.name_of, witness.suite_of(model.name)[0]))
            now = witness.settings_of(model.name, {self._root / name for name in was.suite})
        except CircuitError:
            return "the baseline or the stimuli cannot be read"
        if is_deleted and not self._is_of_this_training(was):
            return _ANOTHER_TRAINING
        differences = [
            first_changed(was.suite, self._root),
            *sorted(read_now - {*was.suite, *was.outputs}),
            *(name for name in now if now[name] != was.settings.get(name)),
        ]
        if changed := next(filter(None, differences), None):
            return (
                "the project's folder has other files"
                if changed == "."
                else f"{changed} has changed"
            )
        had = {claim.id for claim in finished.claims}
        if new := [claim for test in tests if (claim := test.stash[CLAIM].record.id) not in had]:
            return f"there is no result for {new[0]}"
        if is_deleted:
            return None
        is_blamed = any(claim.blame for claim in finished.claims)
        if self._settings.blame and not (is_blamed or why_no_blame(model, finished.claims)):
            return "--circuit-blame needs the model"
        return self._why_other_weights(model, was)

    def _is_of_this_training(self, was: Conditions) -> bool:
        output = (self._root / str(was.location)).parent
        trainer = TrainerFolder.at(output)
        newest = trainer.checkpoints[-1] if trainer else output
        return was.training.is_continued_by(Training.of(newest))

    def _why_other_weights(self, model: ModelRecord, was: Conditions) -> str | None:
        models = self._settings.models
        source, location = models.as_asked(model.name).source, models.location_of(model.name)
        if location and location.exists():
            files = weights_at(location)
            folder = location if location.is_dir() else location.parent
            new_or_gone = sorted({file.name for file in files} ^ was.weights.keys())
            if changed := first_changed(was.weights, folder) or next(iter(new_or_gone), None):
                return f"the model's {changed} has changed"
            is_same = bool(files)
        elif model.revision:
            is_same = _commit_of(source) == f"{model.source}@{model.revision}"
        else:
            return "the weights are in no file or revision that could be compared"
        if is_same and location and model.base and "@" in model.base:
            is_same = _commit_of(source) in (None, model.base)
        return None if is_same else "the weights have changed"

    def _keep(self, finished: Finished, tests: list[pytest.Item], is_deleted: bool) -> None:
        model = finished.model.model_copy(
            update={"kept_from": finished.provenance.started, "deleted": is_deleted}
        )
        asked = self._settings.models.as_asked(model.name)
        model.final, model.why = asked.final, asked.why
        if finished.conditions.location:  # the same files may be in another place
            model.source = asked.source
        self._settings.models.warnings += finished.warnings
        claims = {claim.id: claim for claim in finished.claims}
        for test in tests:
            state = test.stash[CLAIM]
            self._results[test] = ClaimResult(
                node=test.nodeid,
                order=state.order,
                claim=claims[state.record.id],
                ending="passed",
                model=model,
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        session.items[:] = [
            KeptClaim.of(item, self._results[item]) if item in self._results else item
            for item in session.items
        ]
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_the_last_word = report.when == "call" or (report.when == "setup" and not report.passed)
        if isinstance(item, KeptClaim) and is_the_last_word:
            claim = item.result.claim
            vars(report).pop("wasxfail", None)  # its file's markers have had their say
            report.outcome = "passed"
            report.longrepr = None if claim.expected else "It did not pass in the run that is kept."
            self._editor.show(claim, Ending("passed", claim.reason or ""), False, item, report)
            send_on(report, item.result)
        return report


class KeptClaim(pytest.Item):
    """It stands in for a claim's test, and asks for no fixture, so no model is loaded."""

    result: ClaimResult

    @classmethod
    def of(cls, test: pytest.Item, result: ClaimResult) -> "KeptClaim":
        assert test.parent
        kept = cls.from_parent(test.parent, name=test.name, nodeid=test.nodeid)
        kept.result, kept.location = result, test.location
        return kept

    def runtest(self) -> None:
        """Its result is known."""


def _commit_of(source: str) -> str | None:
    from gps_metrics.loading.load import hub_commit_of  # which imports torch

    try:
        return hub_commit_of(source)
    except CircuitError:  # loading it will say why
        return "unknown"
