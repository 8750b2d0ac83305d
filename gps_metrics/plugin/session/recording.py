"""Gathers the claims of a run, writes its record, report and baselines, and sets the exit code."""

import os
from collections import Counter
from collections.abc import Generator
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.blame.session import Findings
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import Result, result_on
from gps_metrics.plugin.session import junit, report_folder
from gps_metrics.plugin.session.problems import RunProblems, only_looks, will_run_claims
from gps_metrics.plugin.session.workers import is_controller
from gps_metrics.report.terminal import summary
from gps_metrics.report.wording.labels import count
from gps_metrics.report.writing import PAGE, RECORD, write_run
from gps_metrics.verdicts.baselines.files import folder_of
from gps_metrics.verdicts.baselines.update import update_baseline
from gps_metrics.verdicts.introduction import Introduction
from gps_metrics.verdicts.judging import exit_code, is_a_result, why_empty
from gps_metrics.verdicts.record import ModelRecord, Run, StimulusSet

_UNREADABLE = StimulusSet(name="unreadable")
_UNFINISHED = (
    "The run has not finished. If it is no longer under way, it was killed, perhaps for memory."
)


class Recorder:
    def __init__(self, settings: Settings, run_problems: RunProblems, blame: Findings) -> None:
        self._settings, self._run_problems, self._blame = settings, run_problems, blame
        self._started = datetime.now(UTC)
        self._results: list[Result] = []
        self._failed_attempts: Counter[tuple[str | None, str]] = Counter()  # by model and claim
        self._problems: list[str] = []
        self._written: list[str] = []
        self._run: Run | None = None

    def pytest_sessionstart(self) -> None:
        if folder := self._settings.report_dir:
            report_folder.require_usable(folder)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if will_run_claims(session):
            report_folder.replace_earlier_run(session.config, _UNFINISHED)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := result_on(report):
            # xdist's controller learns only now that there are claims.
            if is_controller(self._settings.config) and not self._results:
                report_folder.replace_earlier_run(self._settings.config, _UNFINISHED)
            self._results.append(result)
        if str(report.outcome) == "rerun":  # as pytest-rerunfailures has it
            self._drop_attempt(report.nodeid)

    def _drop_attempt(self, test: str) -> None:
        """The test is to run again, and its last attempt counts."""
        for result in [each for each in self._results if each.node == test]:
            self._results.remove(result)
            self._failed_attempts[result.claim.model, result.claim.id] += (
                result.claim.verdict in ("holds", "fails") and not result.claim.expected
            )

    def _won_by_retrying(self) -> list[str]:
        """An error may pass, but a verdict that changes between attempts is not to be relied on."""
        return [
            f"{claim.id}: it came out as expected only after {count(n_failed, 'attempt')} that did"
            " not, so chance decides its verdict. Seed what is random in it."
            for claim in (result.claim for result in self._results)
            if claim.expected and (n_failed := self._failed_attempts[claim.model, claim.id])
        ]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, self._problems = session.config, list(self._run_problems.problems)
        if only_looks(config) or not (self._results or self._problems):
            # A run of other tests than claims leaves the last report alone.
            has_run = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            config.stash[report_folder.IS_CURRENT] = has_run
            return
        self._compare_inputs()
        if self._settings.updating and not self._problems:
            self._update_baselines()
        emptiness = why_empty([result.claim for result in self._results], self._settings.null)
        if emptiness and not any(result.new_snapshot for result in self._results):
            self._problems.append(emptiness)
        run = self._run = self._assemble()
        session.exitstatus = exit_code(run.claims, run.problems, session.exitstatus)
        folder = self._report_dir()
        write_run(run, folder)
        config.stash[report_folder.IS_CURRENT] = True
        self._written += [
            f"record: {self._shown(folder / RECORD)}",
            f"report: {self._shown(folder / PAGE)}",
        ]
        if junit_file := junit.junit_path(config):
            junit.amend(junit_file, run.problems, self._settings.null)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run:
            terminalreporter.write_sep("=", "circuit claims")
            for text, colour in summary(self._run):
                terminalreporter.write_line(text, **({colour: True} if colour else {}))
            for line in self._written:
                terminalreporter.write_line(line)

    def _compare_inputs(self) -> None:
        """A remote worker reads its own disk, where a missing baseline would skip the comparison
        with it.
        """
        for model, inputs in dict.fromkeys(
            (result.claim.model, result.inputs) for result in self._results
        ):
            if (
                model
                and inputs
                and (self._stimuli() == _UNREADABLE or inputs != self._settings.inputs_of(model))
            ):
                self._problems.append(
                    f"{model}: its worker has other stimuli or another baseline than this checkout."
                    " Copy them to the worker, and run again."
                )

    def _models(self) -> list[ModelRecord]:
        """Each model as last seen loaded, with the choices and notes of every worker."""
        merged: dict[str, ModelRecord] = {}
        for model in filter(None, (result.model for result in self._results)):
            old = merged.get(model.name, model)
            both = {
                "choices": old.choices | model.choices,
                "circuits": old.circuits | model.circuits,
                "executors": old.executors | model.executors,
                "notes": list(dict.fromkeys(old.notes + model.notes)),
            }
            merged[model.name] = (model if model.dtype else old).model_copy(update=both)
        return (
            [merged[name] for name in {**self._settings.models, **merged} if name in merged]
            if merged
            else []
        )

    def _stimuli(self) -> StimulusSet:
        try:
            return self._settings.stimuli
        except CircuitError:  # the claims that it stopped report it
            return _UNREADABLE

    def _introduction(self) -> Introduction:
        config = self._settings.config
        try:
            return Introduction.model_validate(
                config.hook.pytest_circuit_introduction(config=config) or {}
            )
        except Exception as error:  # a slip in a text must not cost the run its measurements
            self._problems.append(
                f"pytest_circuit_introduction failed. Have it return an Introduction.\n{error}"
            )
            return Introduction()

    def _assemble(self) -> Run:
        models = self._models()
        rank: dict[str | None, int] = {model.name: n for n, model in enumerate(models)}
        results = sorted(
            self._results, key=lambda result: (rank.get(result.claim.model, -1), result.order)
        )
        provenance = report_folder.provenance_of(self._settings.config, self._started)
        provenance.models, provenance.stimuli = models, self._stimuli()
        provenance.null = self._settings.null
        for model in models:
            model.versions = dict(sorted(model.versions.items() - provenance.versions.items()))
            model.notes += filter(None, [self._blame.notes.get(model.name)])
        for claim in (result.claim for result in results):
            claim.blame = self._blame.claims.get(claim.model or "", {}).get(claim.id)
        return Run(
            provenance=provenance,
            introduction=self._introduction(),
            claims=[result.claim for result in results],
            problems=self._problems,
            warnings=[*self._run_problems.warnings, *self._won_by_retrying()],
        )

    def _update_baselines(self) -> None:
        for model in self._models():
            if model.dtype:
                try:
                    self._update_baseline(
                        model, [each for each in self._results if each.claim.model == model.name]
                    )
                except CircuitError as error:
                    self._problems.append(str(error))

    def _update_baseline(self, model: ModelRecord, results: list[Result]) -> None:
        stimuli, claims = self._settings.stimuli, [result.claim for result in results]
        folder = folder_of(self._settings.baseline_dir, stimuli, model.name)
        if any(claim.error for claim in claims):
            raise CircuitError(
                f"{folder}: not updated, since an error stopped some claims. Mend it first."
            )
        if skipped := [
            result.claim.id for result in results if not is_a_result(result.claim, result.ending)
        ]:
            raise CircuitError(
                f"{folder}: not updated, since some claims were skipped or compared nothing"
                f" ({', '.join(skipped)}). Let them run, or leave them out with -k."
            )
        snapshots = {
            result.claim.id: result.new_snapshot for result in results if result.new_snapshot
        }
        update_baseline(folder, stimuli, model, claims, snapshots)
        pruned = f", less {', '.join(model.orphans)}" if model.orphans else ""
        self._written.append(f"baseline: {self._shown(folder)}{pruned}")

    def _report_dir(self) -> Path:
        name = f"{self._started:%Y%m%d-%H%M%S}-{os.getpid()}{'-null' * self._settings.null}"
        return self._settings.report_dir or self._settings.config.rootpath / "reports" / name

    def _shown(self, path: Path) -> Path:
        here = self._settings.config.invocation_params.dir
        return path.relative_to(here) if path.is_relative_to(here) else path
