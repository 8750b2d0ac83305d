"""Gathers the claims of a run, writes its record, report and baselines, and sets the exit code."""

import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.divergences import OWN_REFERENCE
from gps_metrics.plugin.blame.session import BlameResults
from gps_metrics.plugin.census import Census, CensusTaker, Uncollected, census_on
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import ClaimResult, result_on
from gps_metrics.plugin.resume.finishing import FinishLine
from gps_metrics.plugin.session import junit
from gps_metrics.plugin.session.problems import RunProblems, only_looks
from gps_metrics.plugin.session.report_folder import UNFINISHED, ReportFolder
from gps_metrics.report.terminal import summary
from gps_metrics.report.wording.labels import printable
from gps_metrics.report.writing import PAGE, RECORD
from gps_metrics.verdicts.baselines.update import require_results, update_baseline
from gps_metrics.verdicts.finished import Finished
from gps_metrics.verdicts.introduction import Introduction
from gps_metrics.verdicts.judging import exit_code, why_empty
from gps_metrics.verdicts.record import ClaimRecord, LeftOut, ModelRecord, Run, StimulusSet

_UNREADABLE = StimulusSet(name="unreadable")
_NOT_REACHED = "Some selected claims never ran. Look for a plugin or a hook that passes over tests."
_NOT_RECORDED = "The snapshot was neither compared nor recorded, since there was no update."
# Writing the record after each claim may take so many seconds, and this share of the run's.
_SECONDS_TO_WRITE, _SHARE_TO_WRITE = 1.0, 0.05


class Recorder:
    def __init__(
        self, settings: Settings, run_problems: RunProblems, taker: CensusTaker, blame: BlameResults
    ) -> None:
        self._settings, self._run_problems, self._blame = settings, run_problems, blame
        self._taker, self._folder = taker, ReportFolder.of(settings.config)
        self._census, self._has_begun = Census(), False
        self._results: dict[str, ClaimResult] = {}  # by test, and so of its last attempt
        self._problems: list[str] = []
        self._written: list[str] = []
        self._updated: set[str] = set()  # models
        self._finish_line, self._finished = FinishLine(), set[str]()
        self._seconds_writing = 0.0
        self._run: Run | None = None

    def pytest_sessionstart(self) -> None:
        # A conftest.py that names this plugin loads it too late for pytest's first hook.
        self._settings.config.add_cleanup(self._folder.close)
        self._folder.set_earlier_run_aside()
        self._folder.require_usable()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._taker.taken and session.items and not session.testsfailed:
            self._begin(self._taker.taken)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if census := census_on(report) or self._taker.taken:
            self._begin(census)
        if str(report.outcome) == "rerun":  # as pytest-rerunfailures has it
            self._results.pop(report.nodeid, None)
        elif result := result_on(report):
            self._results[result.node] = result
            self._write_so_far()
        if model := self._finish_line.crossed_with(report, self._census):
            self._finished.add(model)
            self._save_finished(model)

    def _save_finished(self, name: str) -> None:
        run = self._assemble([])
        run.provenance.models = [model for model in run.provenance.models if model.name == name]
        finished = Finished(
            provenance=run.provenance,
            claims=[claim for claim in run.claims if claim.model == name],
            warnings=self._run_problems.warnings,
            conditions=self._finish_line.conditions[name],
        )
        with suppress(OSError):  # the report's own write says so, if it fails too
            finished.save(self._folder.path)

    def _begin(self, census: Census) -> None:
        if self._has_begun or only_looks(self._settings.config):
            return
        if not census.selected:
            self._folder.give_back()
        elif self._folder.named:
            try:
                self._folder.take()
            except (CircuitError, OSError) as error:
                raise pytest.UsageError(f"--circuit-report: {error}") from None
        self._census, self._has_begun = census, True
        if census.selected:
            self._write_so_far(with_page=True)

    def _write_so_far(self, with_page: bool = False) -> None:
        """What a run that is killed leaves. Of very many quick claims, it may lack the latest."""
        allowed = _SECONDS_TO_WRITE + _SHARE_TO_WRITE * self._folder.provenance().seconds
        if self._seconds_writing > allowed:
            return
        start = time.perf_counter()
        with suppress(CircuitError):  # the last write says so, if it fails too
            self._folder.write(self._assemble([UNFINISHED]), with_page=with_page)
        self._seconds_writing += time.perf_counter() - start

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, self._problems = session.config, list(self._run_problems.problems)
        census = self._census
        if only_looks(config) or not (census.selected or census.missing or self._problems):
            return
        for blamed in self._finished & self._blame.claims.keys():
            self._save_finished(blamed)
        self._compare_with_workers()
        if self._settings.updating and not self._problems:
            self._update_baselines()
        self._find_problems()
        run = self._run = self._assemble(self._problems)
        run.introduction = self._introduction(run.problems)
        try:
            # The measurements are safe first, whatever becomes of the page.
            unfinished = run.model_copy(update={"problems": [*run.problems, UNFINISHED]})
            self._folder.write(unfinished, with_page=False)
            self._folder.write(run)
        except CircuitError as error:
            run.problems.append(str(error))
        else:
            for what, name in [("record", RECORD), ("report", PAGE)]:
                self._written.append(f"{what}: {self._shown(self._folder.path / name)}")
        session.exitstatus = exit_code(run.claims, run.problems, session.exitstatus)
        if junit_file := junit.junit_path(config):
            junit.amend(junit_file, run)

    def _find_problems(self) -> None:
        results = list(self._results.values())
        self._problems += self._census.problems
        for model, missing in self._census.missing.items():
            self._problems += missing.problems(model, self._settings.baselines.held_to)
        claims = [result.claim for result in results]
        for_later = (each.new_snapshot or each.claim.reason == OWN_REFERENCE for each in results)
        has_recorded = any(for_later) and self._updated
        if not has_recorded and (emptiness := why_empty(claims, self._settings.null)):
            self._problems.append(emptiness)
        if self._not_reached() and not exit_code(claims, self._problems):
            self._problems.append(_NOT_REACHED)

    def _left_out(self) -> list[LeftOut]:
        left_out = [*self._not_reached(), *self._census.left_out]
        for model, missing in self._census.missing.items():
            left_out += missing.left_out(model)
        return left_out

    def _not_reached(self) -> list[LeftOut]:
        judged = {(result.claim.model, result.claim.id) for result in self._results.values()}
        return [claim for claim in self._census.selected if (claim.model, claim.id) not in judged]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run:
            terminalreporter.write_sep("=", "circuit claims")
            for text, colour in summary(self._run):
                terminalreporter.write_line(text, **({colour: True} if colour else {}))
            for line in self._written:
                terminalreporter.write_line(printable(line))

    def _compare_with_workers(self) -> None:
        """A remote worker reads its own disk, where a missing baseline would skip the comparison
        with it.
        """
        digests = ((result.claim.model, result.inputs) for result in self._results.values())
        baselines = self._settings.baselines
        for model, digest in dict.fromkeys(digests):
            if not (model and digest):
                continue
            if self._stimuli() == _UNREADABLE or digest != baselines.digest_for(model):
                self._problems.append(
                    f"{model}: its worker has other stimuli or another baseline than this checkout."
                    " Copy them to the worker, and run again."
                )

    def _models(self) -> list[ModelRecord]:
        """Each model as last seen loaded, with the choices and notes of every worker."""
        merged: dict[str, ModelRecord] = {}
        for model in filter(None, (result.model for result in self._results.values())):
            old = merged.get(model.name, model)
            both = {
                "choices": old.choices | model.choices,
                "circuits": old.circuits | model.circuits,
                "executors": old.executors | model.executors,
                "notes": list(dict.fromkeys(old.notes + model.notes)),
            }
            merged[model.name] = (model if model.dtype else old).model_copy(update=both)
        if not merged:  # the suite's hook need not be asked for its models
            return []
        return [merged[name] for name in {**self._settings.models, **merged} if name in merged]

    def _stimuli(self) -> StimulusSet:
        try:
            return self._settings.baselines.stimuli
        except CircuitError:  # the claims that it stopped report it
            return _UNREADABLE

    def _introduction(self, problems: list[str]) -> Introduction:
        config = self._settings.config
        try:
            return Introduction.model_validate(
                config.hook.pytest_circuit_introduction(config=config) or {}
            )
        except Exception as error:  # a slip in a text must not cost the run its measurements
            problems.append(
                f"pytest_circuit_introduction failed. Have it return an Introduction.\n{error}"
            )
            return Introduction()

    def _assemble(self, problems: list[str]) -> Run:
        models = self._models()
        rank: dict[str | None, int] = {model.name: n for n, model in enumerate(models)}
        results = sorted(
            self._results.values(), key=lambda each: (rank.get(each.claim.model, -1), each.order)
        )
        provenance = self._folder.provenance()
        provenance.models, provenance.stimuli = models, self._stimuli()
        provenance.null = self._settings.null
        for model in models:
            model.versions = dict(sorted(model.versions.items() - provenance.versions.items()))
            model.notes += filter(None, [self._blame.notes.get(model.name)])
        of_models = [*self._settings.models.warnings, *self._census.warnings]
        return Run(
            provenance=provenance,
            claims=list(map(self._as_it_stands, results)),
            left_out=self._left_out(),
            problems=problems,
            warnings=list(dict.fromkeys([*of_models, *self._run_problems.warnings])),
        )

    def _as_it_stands(self, result: ClaimResult) -> ClaimRecord:
        """Its claim, with what has happened since its test ended."""
        claim = result.claim
        claim.blame = self._blame.claims.get(claim.model or "", {}).get(claim.id, claim.blame)
        if result.ending == "recorded" and claim.model not in self._updated:
            return claim.model_copy(update={"reason": _NOT_RECORDED})
        return claim

    def _update_baselines(self) -> None:
        as_loaded = {model.name: model for model in self._models()}
        for model in {**self._settings.models, **as_loaded}.values():
            try:
                self._update_baseline(model)
            except CircuitError as error:
                self._problems.append(str(error))

    def _update_baseline(self, model: ModelRecord) -> None:
        results = [each for each in self._results.values() if each.claim.model == model.name]
        missing = self._census.missing.get(model.name, Uncollected())
        if not (results or missing.gone):
            return
        baselines, commit = self._settings.baselines, self._folder.provenance().commit
        folder = baselines.folder_of(model.name)
        require_results(folder, [(each.claim, each.ending) for each in results])
        claims = [each.claim for each in results]
        snapshots = {each.claim.id: each.new_snapshot for each in results if each.new_snapshot}
        update_baseline(folder, baselines.stimuli, model, claims, snapshots, missing.gone, commit)

        self._updated.add(model.name)
        pruned = f", less {', '.join(missing.gone)}" if missing.gone else ""
        self._written.append(f"baseline: {self._shown(folder)}{pruned}")
        # Those that ran, as ordinary tests, have left the record too.
        ran = {claim.id for claim in claims}
        still_unseen = [name for name in missing.unseen if name not in ran]
        self._census.missing[model.name] = Uncollected(unseen=still_unseen)

    def _shown(self, path: Path) -> Path:
        here = self._settings.config.invocation_params.dir
        return path.relative_to(here) if path.is_relative_to(here) else path
