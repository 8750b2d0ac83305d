"""Where a claim runs: turns its test's outcome into plain data, has that judged, and has pytest's
report agree.
"""

from collections.abc import Generator, Iterable
from contextlib import nullcontext
from typing import Any

import pytest
from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.claims import ClaimState
from gps_metrics.plugin.collecting import CLAIM, CLAIM_FIXTURE, Collector
from gps_metrics.plugin.endings import Checks, ending_of, watching_for_checks
from gps_metrics.plugin.gaps import Gaps
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.session.junit import RED
from gps_metrics.report.terminal import failure
from gps_metrics.verdicts.baselines.in_use import BaselineInUse
from gps_metrics.verdicts.comparison import change_from
from gps_metrics.verdicts.expectations import expectations_of
from gps_metrics.verdicts.judging import Ending, How, judge, meets_bound
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord

_REPORT_ATTRIBUTE = "circuit_result"
_NEWER_METHODS = (
    "the baseline is from a newer gps-metrics, which has corrected some methods, so a difference "
    "from it may not come from the model. Upgrade"
)
_CHECKS = pytest.StashKey[Checks]()


class Result(BaseModel):
    """What travels on a report, as JSON text, since only plain types cross from an xdist worker."""

    order: int
    claim: ClaimRecord
    ending: How
    model: ModelRecord | None
    new_snapshot: str | None
    # A worker's `Settings.inputs_of` the model.
    inputs: str | None


def has_result(report: pytest.TestReport) -> bool:
    return hasattr(report, _REPORT_ATTRIBUTE)


def result_on(report: pytest.TestReport) -> Result | None:
    return (
        Result.model_validate_json(getattr(report, _REPORT_ATTRIBUTE))
        if has_result(report)
        else None
    )


class ResultMaker:
    def __init__(self, settings: Settings, collector: Collector, gaps: Gaps) -> None:
        self._settings, self._collector, self._gaps = settings, collector, gaps
        self._errors_seen: set[str] = set()
        self._running: pytest.Item | None = None
        self._raised: list[BaseException] = []  # by the current test and its subtests

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Count an inconclusive claim as that in pytest's own lines, where "skipped" would look
        harmless.
        """
        result = result_on(report) if report.skipped else None
        return (
            ("inconclusive", "?", "INCONCLUSIVE")
            if result and result.claim.verdict == "inconclusive"
            else None
        )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        if CLAIM not in item.stash:
            return (yield)
        self._running = item
        try:
            with (
                nullcontext(Checks())
                if CLAIM_FIXTURE in item.fixturenames
                else watching_for_checks()
            ) as checks:
                item.stash[_CHECKS] = checks
                return (yield)
        finally:
            self._running = None

    # Outermost, so that it sees the report as xfail markers and other plugins leave it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Function, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (
            CLAIM not in item.stash
            or call.when == "teardown"
            or (call.when == "setup" and report.passed)
        ):
            return report
        if call.excinfo:
            self._raised.append(call.excinfo.value)
        if (
            item is self._running
        ):  # this is a subtest, and the first that does not pass decides the claim
            return report
        state, raised = item.stash[CLAIM], next(iter(self._raised), None)
        self._raised.clear()
        name = state.record.model or ""
        in_use = self._settings.baselines.get(name)
        ending = (
            ending_of(raised, call.when) if raised else _quiet_ending(state, item.stash[_CHECKS])
        )
        claim = self._judged(item, state.record, ending, getattr(raised, "known_on", ()), in_use)
        self._show(claim, ending, isinstance(raised, CircuitError), item, report)
        result = Result(
            order=state.order,
            claim=claim,
            ending=ending.how,
            model=self._model(claim, in_use),
            new_snapshot=state.new_snapshot,
            inputs=self._settings.inputs_of(name) if in_use and self._settings.worker else None,
        )
        setattr(report, _REPORT_ATTRIBUTE, result.model_dump_json())
        return report

    def _judged(
        self,
        item: pytest.Item,
        claim: ClaimRecord,
        ending: Ending,
        known_on: Iterable[str],
        in_use: BaselineInUse | None,
    ) -> ClaimRecord:
        recorded = in_use.recorded_claim(claim.id) if in_use else None
        names = self._published_as(claim.model, in_use)
        marker = next(
            (each for each in item.iter_markers("circuit_miss") if not names.isdisjoint(each.args)),
            None,
        )
        expectations = expectations_of(
            claim,
            recorded,
            listed=in_use.stored.misses.get(claim.id) if in_use else None,
            published_miss=marker
            and str(marker.kwargs.get("reason") or "It is published as failing on this model."),
            published_inconclusive=not names.isdisjoint(known_on),
        )
        on_record = recorded.verdict if recorded else None
        judged = judge(
            claim,
            ending,
            expectations,
            on_record=on_record,
            corrections=self._corrections(claim, in_use),
            strict=self._settings.strict,
        )
        return judged.model_copy(update={"change": recorded and change_from(recorded, judged)})

    def _corrections(self, claim: ClaimRecord, in_use: BaselineInUse | None) -> list[str]:
        """By all that its model has run so far, since fixtures measure for later claims too."""
        used = self._settings.methods_used.get(claim.model or "", ())
        return in_use.corrections(used) if in_use else []

    def _published_as(self, model: str | None, in_use: BaselineInUse | None) -> set[str]:
        """The names whose published misses apply.

        None do while a baseline, which would limit them, is mislaid.
        """
        if model is None or (in_use and in_use.mislaid):
            return set()
        return (
            {self._settings.held_to} if self._settings.held_to else self._settings.names_of(model)
        )

    def _model(self, claim: ClaimRecord, in_use: BaselineInUse | None) -> ModelRecord | None:
        """The claim's model as it stands,
        with what its baseline has that the suite no longer does.
        """
        model = self._settings.models[claim.model] if claim.model else None
        if model:
            model.executors = dict(self._settings.executors.get(model.name, {}))
        if model is None or in_use is None:
            return model
        stored, suite = in_use.stored, self._collector.suite[claim.model]
        stale = (
            [f"{claim.id} holds"] if claim.verdict == "holds" and claim.id in stored.misses else []
        )
        if self._gaps.is_unfiltered:
            stale += [
                f"{listed} is no claim of this suite"
                for listed in stored.misses
                if listed not in suite
            ]
        notes = [*in_use.notes, *(f"{fact}, and is listed in known_misses.toml" for fact in stale)]
        if in_use.mislaid and claim.reason != in_use.mislaid:
            notes.append(in_use.mislaid)
        if in_use.is_of_newer_methods:
            notes.append(_NEWER_METHODS)
        use = {
            "baseline": stored.name if stored.recorded else None,
            "baseline_origin": stored.origin,
            "corrections": self._corrections(claim, in_use),
            "choices": in_use.choices,
            "notes": notes,
            "orphans": stored.apart_from(suite) if self._gaps.is_unfiltered else [],
        }
        return model.model_copy(update=use)

    def _show(
        self,
        claim: ClaimRecord,
        ending: Ending,
        has_remedy: bool,
        item: pytest.Item,
        report: pytest.TestReport,
    ) -> None:
        """A traceback stays as pytest has it, unless the claim's numbers or the error's message say
        more.
        """
        if claim.error and has_remedy:
            self._show_error_once(ending.message, item, report)
        elif claim.verdict == "not run" and ending.how != "recorded":
            _skip(report, item, ending.message)
        elif claim.verdict == "inconclusive" and not claim.error:
            _skip(report, item, f"inconclusive: {claim.reason}")
        elif ending.how == "unchecked":
            _fail(report, claim.reason or "")
        elif meets_bound(claim) is False and not claim.error:
            strictly = (
                "\nIt is a known miss, and --circuit-strict counts those as failures."
                if claim.strict
                else ""
            )
            _fail(report, failure(claim) + strictly)
            if claim.expected:
                report.outcome, report.wasxfail = "skipped", f"known miss: {claim.reason}"
        elif not claim.expected:
            _fail(report, report.longrepr or "A subtest did not pass.")
        if not claim.expected:
            item.user_properties.append((RED, f"{claim.verdict}: {claim.reason}"))

    def _show_error_once(self, message: str, item: pytest.Item, report: pytest.TestReport) -> None:
        """The summary gives the message.

        One test fails for it, and the others that it stops skip.
        """
        if message in self._errors_seen:
            _skip(report, item, "stopped by an earlier error")
        else:
            self._errors_seen.add(message)
            item.user_properties.append(("circuit_error", message))
            _fail(report, 'Stopped by an error: see "circuit claims" below.')


def _quiet_ending(state: ClaimState, checks: Checks) -> Ending:
    if state.new_snapshot:
        return Ending("recorded", "The snapshot was recorded in this run, not compared.")
    return Ending("passed" if state.has_compared or checks.any_ran else "unchecked")


def _fail(report: pytest.TestReport, longrepr: Any) -> None:
    report.outcome, report.longrepr = "failed", longrepr
    vars(report).pop("wasxfail", None)


def _skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    report.outcome, report.longrepr = (
        "skipped",
        (
            str(item.path),
            (item.location[1] or 0) + 1,
            reason,
        ),
    )
    vars(report).pop("wasxfail", None)
