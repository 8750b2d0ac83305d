"""Gathers the claims of a run, writes its record, report and baselines, and decides the exit code."""

import os
import shlex
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import write_whole
from gps_metrics.data.introduction import Introduction
from gps_metrics.data.measurement import SEED
from gps_metrics.data.record import ModelRecord, Provenance, Run, StimulusSet
from gps_metrics.data.versions import installed_versions
from gps_metrics.plugin import junit
from gps_metrics.plugin.judging import REPORT_ATTRIBUTE, Result
from gps_metrics.plugin.options import Settings
from gps_metrics.report.terminal import summary
from gps_metrics.report.writing import write_views

_UNREADABLE = StimulusSet(name="unreadable")


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = datetime.now(UTC)
        self._results: list[Result] = []
        self._problems: list[str] = []
        self._written: list[str] = []
        self._run: Run | None = None

    def pytest_sessionstart(self) -> None:
        # Better now than after an hour's measuring.
        if folder := self._settings.report_dir:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                message = f"--circuit-report={folder}: {error.strerror}. Choose a folder that can be written."
                raise pytest.UsageError(message) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, REPORT_ATTRIBUTE, None):
            self._results.append(Result.model_validate_json(text))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._problems.append(
                f"The worker {node.gateway.id} was lost ({error}), and the claims that it had not finished are "
                "missing. Check that its machine has the memory for the model, and run again."
            )

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._results and not (self._problems and self._settings.models):
            return
        interrupted = session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if interrupted:
            self._problems.append("The run was interrupted, so its record is partial.")
        self._compare_inputs()
        if self._settings.updating and not self._problems:
            self._update_baselines()
        if not any(r.claim.verdict in ("holds", "fails") or r.new_snapshot for r in self._results):
            self._problems.append("No claim held or failed, so nothing was verified.")
        run = self._run = self._assemble()
        path = self._report_dir() / "run.json"
        write_whole(path, run.model_dump_json(indent=1) + "\n")
        self._written.append(f"record: {self._shown(path)}")
        self._written.append(f"report: {self._shown(write_views(run, path.parent))}")
        if (junit_file := junit.junit_path(session.config)) and not run.as_expected:
            junit.amend(junit_file, run.problems)
        if session.exitstatus == pytest.ExitCode.OK and not run.as_expected:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run:
            terminalreporter.write_sep("=", "circuit claims")
            for text, colour in summary(self._run):
                terminalreporter.write_line(text, **({colour: True} if colour else {}))
            for line in self._written:
                terminalreporter.write_line(line)

    def _compare_inputs(self) -> None:
        """A remote worker reads its own disk, where a missing baseline would skip the comparison with it."""
        for model, inputs in dict.fromkeys((result.claim.model, result.inputs) for result in self._results):
            if model and inputs and (self._stimuli() == _UNREADABLE or inputs != self._settings.inputs_of(model)):
                self._problems.append(
                    f"{model}: its worker has other stimuli or another baseline than this checkout. "
                    "Copy them to the worker, and run again."
                )

    def _models(self) -> list[ModelRecord]:
        """Each model as last seen loaded, with the choices and notes of every worker."""
        merged: dict[str, ModelRecord] = {}
        for model in filter(None, (result.model for result in self._results)):
            old = merged.get(model.name, model)
            both = {
                "choices": old.choices | model.choices,
                "notes": list(dict.fromkeys(old.notes + model.notes)),
            }
            merged[model.name] = (model if model.dtype else old).model_copy(update=both)
        return [merged[name] for name in {**self._settings.models, **merged} if name in merged] if merged else []

    def _stimuli(self) -> StimulusSet:
        try:
            return self._settings.stimuli
        except CircuitError:  # the claims that it stopped report it
            return _UNREADABLE

    def _introduction(self) -> Introduction:
        config = self._settings.config
        try:
            return Introduction.model_validate(config.hook.pytest_circuit_introduction(config=config) or {})
        except Exception as error:  # a slip in a text must not cost the run its measurements
            self._problems.append(f"pytest_circuit_introduction failed. Have it return an Introduction.\n{error}")
            return Introduction()

    def _assemble(self) -> Run:
        models = self._models()
        rank: dict[str | None, int] = {model.name: n for n, model in enumerate(models)}
        results = sorted(self._results, key=lambda result: (rank.get(result.claim.model, -1), result.order))
        versions = installed_versions()
        for model in models:
            model.versions = {name: found for name, found in model.versions.items() if found != versions.get(name)}
        provenance = Provenance(
            models=models,
            stimuli=self._stimuli(),
            seed=SEED,
            versions=versions,
            command=shlex.join(["pytest", *map(str, self._settings.config.invocation_params.args)]),
            started=self._started.isoformat(timespec="seconds"),
            seconds=round((datetime.now(UTC) - self._started).total_seconds(), 1),
        )
        claims, introduction = [result.claim for result in results], self._introduction()
        return Run(provenance=provenance, introduction=introduction, claims=claims, problems=self._problems)

    def _update_baselines(self) -> None:
        for model in self._models():
            if model.dtype:
                own = [result for result in self._results if result.claim.model == model.name]
                snapshots = {result.claim.id: result.new_snapshot for result in own if result.new_snapshot}
                baseline = self._settings.baseline_for(model.name)
                try:
                    baseline._update(model, [result.claim for result in own], snapshots)
                    self._written.append(f"baseline: {self._shown(baseline.folder)}")
                except CircuitError as error:
                    self._problems.append(str(error))

    def _report_dir(self) -> Path:
        name = f"{self._started:%Y%m%d-%H%M%S}-{os.getpid()}"
        return self._settings.report_dir or self._settings.config.rootpath / "reports" / name

    def _shown(self, path: Path) -> Path:
        here = self._settings.config.invocation_params.dir
        return path.relative_to(here) if path.is_relative_to(here) else path
