"""Where a claim runs: turns its test's outcome into plain data, has that judged, and has pytest's
report agree.
"""

import json
from collections.abc import Generator, Iterable
from contextlib import nullcontext

import pytest
from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.census import CensusTaker
from gps_metrics.plugin.claims import ClaimState
from gps_metrics.plugin.collecting import CLAIM, ClaimCollector
from gps_metrics.plugin.endings import Checks, ending_of, quiet_ending, watching_for_checks
from gps_metrics.plugin.gates import GATES, Closed
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.showing import ReportEditor
from gps_metrics.verdicts.baselines.in_use import BaselineInUse
from gps_metrics.verdicts.comparison import change_from
from gps_metrics.verdicts.expectations import expectations_of
from gps_metrics.verdicts.judging import Ending, How, judge, judge_null
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord

_REPORT_ATTRIBUTE = "circuit_result"
_CHECKS = pytest.StashKey[Checks]()
_BLANK = pytest.StashKey[ClaimRecord]()
_HAS_MISSED = pytest.StashKey[bool]()  # in an earlier attempt
_PUBLISHED = "It is published as failing on this model."
_RETRIED = (
    "It came out as expected only when it was tried again, so chance decides its verdict. Seed what"
    " is random in it."
)


class ClaimResult(BaseModel):
    """What travels on a report, as JSON text, since only plain types cross from an xdist worker."""

    node: str  # pytest's id of the test
    order: int
    claim: ClaimRecord
    ending: How
    model: ModelRecord | None
    new_snapshot: str | None = None
    # A worker's `Baselines.digest_for` the model.
    inputs: str | None = None


def send_on(report: pytest.TestReport, result: ClaimResult) -> None:
    # pydantic refuses text that is no Unicode, as a file's name can be.
    as_json = json.dumps(result.model_dump(), ensure_ascii=False).encode(errors="replace")
    setattr(report, _REPORT_ATTRIBUTE, as_json.decode())


def has_result(report: pytest.TestReport) -> bool:
    return hasattr(report, _REPORT_ATTRIBUTE)


def result_on(report: pytest.TestReport) -> ClaimResult | None:
    return (
        ClaimResult.model_validate_json(getattr(report, _REPORT_ATTRIBUTE))
        if has_result(report)
        else None
    )


class ResultMaker:
    def __init__(self, settings: Settings, collector: ClaimCollector, census: CensusTaker) -> None:
        self._settings, self._collector, self._census = settings, collector, census
        self._editor = ReportEditor()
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

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Each attempt starts from a blank record, since a plugin may run a test again."""
        if state := item.stash.get(CLAIM, None):
            blank = item.stash.setdefault(_BLANK, state.record)
            is_rerun = self._settings.stand_in is not None
            item.stash[CLAIM] = ClaimState(
                blank.model_copy(deep=True), state.order, is_rerun=is_rerun
            )
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        if CLAIM not in item.stash:
            return (yield)
        self._running = item
        try:
            is_ordinary = item.stash[CLAIM].record.ordinary
            with watching_for_checks() if is_ordinary else nullcontext(Checks()) as checks:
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
            or self._settings.stand_in
            or call.when == "teardown"
            or (call.when == "setup" and report.passed)
        ):
            return report
        if call.excinfo:
            self._raised.append(call.excinfo.value)
        # This is a subtest, and the first that does not pass decides the claim.
        if item is self._running:
            return report
        state, raised = item.stash[CLAIM], next(iter(self._raised), None)
        self._raised.clear()
        name = state.record.model or ""
        in_use = self._settings.baselines.get(name)
        ending = (
            ending_of(raised, call.when) if raised else quiet_ending(state, item.stash[_CHECKS])
        )
        claim = self._judged(item, state.record, ending, raised, in_use)
        # An error may pass, but a verdict that changes between attempts is not to be relied on.
        if claim.is_judged and not claim.expected:
            item.stash[_HAS_MISSED] = True
        elif claim.is_judged and _HAS_MISSED in item.stash:
            ending = Ending("retried", _RETRIED)
            claim = judge(state.record.model_copy(update={"bound": None}), ending)
        item.config.stash[GATES].note(item, claim)
        self._editor.show(claim, ending, isinstance(raised, CircuitError), item, report)
        result = ClaimResult(
            node=report.nodeid,
            order=state.order,
            claim=claim,
            ending=ending.how,
            model=self._model(claim, in_use),
            new_snapshot=state.new_snapshot,
            inputs=self._settings.baselines.digest_for(name)
            if in_use and self._settings.worker
            else None,
        )
        send_on(report, result)
        return report

    def _judged(
        self,
        item: pytest.Function,
        claim: ClaimRecord,
        ending: Ending,
        raised: BaseException | None,
        in_use: BaselineInUse | None,
    ) -> ClaimRecord:
        settings = self._settings
        if settings.null:
            return judge_null(claim, ending, has_weights="circuit_model" in item.fixturenames)
        recorded = in_use.recorded_claim(claim.id) if in_use else None
        if in_use and (other_inputs := in_use.other_inputs(claim)):
            if settings.updating:  # which replaces the record
                recorded = None
            elif recorded or claim.is_snapshot:
                claim = claim.model_copy(update={"other_inputs": other_inputs})
        misses = [m for m in item.iter_markers("circuit_miss") if self._is_about(claim, m.args)]
        closed_by = raised.gates if isinstance(raised, Closed) else []
        expectations = expectations_of(
            claim,
            recorded,
            listed=in_use.stored.misses.get(claim.id) if in_use else None,
            published_miss=str(misses[0].kwargs.get("reason") or _PUBLISHED) if misses else None,
            published_inconclusive=self._is_about(claim, getattr(raised, "known_on", ())),
            closed_by=closed_by,
            updating=settings.updating,
        )
        on_record = recorded.verdict if recorded else None
        judged = judge(claim, ending, expectations, on_record=on_record, strict=settings.strict)
        if recorded is None:
            return judged
        return judged.model_copy(update={"change": change_from(recorded, judged)})

    def _is_about(self, claim: ClaimRecord, models: Iterable[str]) -> bool:
        """Whether what is published of those models applies to it.

        Nothing does while a baseline, which would limit that, is misplaced.
        """
        in_use = self._settings.baselines.get(claim.model or "")
        if claim.model is None or (in_use and in_use.misplaced):
            return False
        return self._settings.models.is_among(claim.model, models, only_as_held=True)

    def _model(self, claim: ClaimRecord, in_use: BaselineInUse | None) -> ModelRecord | None:
        """The claim's model as it stands, with what there is to say about its baseline."""
        model = self._settings.models[claim.model] if claim.model else None
        if model:
            model.executors = dict(self._settings.executors.get(model.name, {}))
        if model is None or in_use is None:
            return model
        stored = in_use.stored
        use = {"baseline": stored.name if stored.recorded else None, "choices": in_use.choices}
        if model.null:  # how it differs from the baseline is no news
            return model.model_copy(update=use | {"notes": list(filter(None, [in_use.misplaced]))})
        stale = (
            [f"{claim.id} holds"] if claim.verdict == "holds" and claim.id in stored.misses else []
        )
        if stored.misses and self._census.sees_the_whole_suite:
            suite = {each.id for each in self._collector.claims_of(model.name)}
            stale += [
                f"{listed} is no claim of this suite"
                for listed in stored.misses
                if listed not in suite
            ]
        notes = [*in_use.notes, *(f"{fact}, and is listed in known_misses.toml" for fact in stale)]
        if in_use.misplaced and claim.reason != in_use.misplaced:
            notes.append(in_use.misplaced)
        differences = {
            "baseline_origin": stored.origin,
            "baseline_methods": stored.other_methods,
            "notes": notes,
            "circuits": in_use.circuits,
        }
        return model.model_copy(update=use | differences)
