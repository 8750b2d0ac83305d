"""From a test's outcome to a claim's verdict."""

from collections.abc import Generator, Iterable

import pytest
from pydantic import BaseModel

from gps_metrics.data.baseline import Baseline
from gps_metrics.data.errors import CircuitError, Inconclusive, NotApplicable
from gps_metrics.data.record import ClaimRecord, ModelRecord, Verdict
from gps_metrics.plugin.claims import Claim, NotRun
from gps_metrics.plugin.collecting import CLAIM, CLAIM_FIXTURE
from gps_metrics.plugin.junit import RED
from gps_metrics.plugin.options import Settings
from gps_metrics.report import numbers
from gps_metrics.report.changes import noticeable
from gps_metrics.report.terminal import failure

REPORT_ATTRIBUTE = "circuit_result"


class Result(BaseModel):
    """What travels on a report, as JSON text, since only plain types cross from an xdist worker."""

    order: int
    claim: ClaimRecord
    model: ModelRecord | None
    new_snapshot: str | None
    # A worker's `Settings.inputs_of` the model.
    inputs: str | None


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._errors_seen: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Count an inconclusive claim as that in pytest's own lines, where "skipped" would look harmless."""
        text = getattr(report, REPORT_ATTRIBUTE, None) if report.skipped else None
        if text and Result.model_validate_json(text).claim.verdict == "inconclusive":
            return "inconclusive", "?", "INCONCLUSIVE"
        return None

    def _as_published(self, record: ClaimRecord, verdict: Verdict, models: Iterable[str]) -> bool:
        """Whether a verdict that is published for those models excuses this one. A baseline comes first."""
        if record.model is None:
            return False
        settings = self._settings
        baseline = settings._baselines.get(record.model)
        names = {settings.held_to} if settings.held_to else settings.names_of(record.model)
        return not names.isdisjoint(models) and (baseline and baseline._verdict_of(record.id)) in (None, verdict)

    def _published_miss(self, item: pytest.Item, record: ClaimRecord) -> str | None:
        """The reason, if the claim is published as failing on this model."""
        for marker in item.iter_markers("circuit_miss"):
            if self._as_published(record, "fails", marker.args):
                return str(marker.kwargs.get("reason") or "It is published as failing on this model.")
        return None

    # Outermost, so that it sees the report as xfail markers and other plugins leave it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CLAIM not in item.stash or call.when == "teardown" or (call.when == "setup" and report.passed):
            return report
        claim = item.stash[CLAIM]
        name = claim._record.model or ""
        model = self._settings.models[name] if name else None
        baseline = self._settings._baselines.get(name)
        self._judge(item, claim, call.excinfo.value if call.excinfo else None, report, baseline)
        if self._settings.strict and claim._record.known:
            _judge_strictly(claim._record, report)
        if not claim._record.expected:
            item.user_properties.append((RED, f"{claim._record.verdict}: {claim._record.reason}"))
        if model and baseline:
            model.baseline = baseline.name if baseline.exists else None
            model.baseline_origin = baseline._origin
            claim._record.change = baseline._change_in(claim._record)
            model.choices, model.notes = baseline._choices, baseline._notes
        result = Result(
            order=claim._order,
            claim=claim._record,
            model=model,
            new_snapshot=claim._new_snapshot,
            inputs=self._settings.inputs_of(name) if baseline and self._settings.worker else None,
        )
        setattr(report, REPORT_ATTRIBUTE, result.model_dump_json())
        return report

    def _judge(
        self,
        item: pytest.Item,
        claim: Claim,
        raised: BaseException | None,
        report: pytest.TestReport,
        baseline: Baseline | None,
    ) -> None:
        record = claim._record
        asserted = isinstance(raised, AssertionError | pytest.fail.Exception) and report.when == "call"
        if claim._met is False and (raised is None or asserted):
            published = self._published_miss(item, record)
            _judge_miss(record, report, baseline, published, asserted=isinstance(raised, AssertionError))
        elif isinstance(raised, NotRun | NotApplicable):
            record.verdict, record.reason = "not run", str(raised)
            _skip(report, item, str(raised))
        elif isinstance(raised, Inconclusive | pytest.skip.Exception) and claim._met is not False:
            record.verdict, record.reason = "inconclusive", str(raised)
            on_record = baseline is not None and baseline._verdict_of(record.id) == "inconclusive"
            as_published = self._as_published(record, "inconclusive", getattr(raised, "known_on", ()))
            record.expected = (on_record or as_published) and record.kind != "instrument"
            _skip(report, item, f"inconclusive: {raised}")
        elif asserted:
            record.verdict, record.expected = "fails", False
        elif raised:
            self._judge_error(item, record, raised, report)
        elif claim._new_snapshot:
            record.verdict, record.reason = "not run", "The snapshot was recorded in this run, not compared."
        elif claim._met is None and CLAIM_FIXTURE in getattr(item, "fixturenames", ()):
            record.verdict, record.expected = "fails", False
            record.reason = "The claim is never compared. Write: assert claim(measured) >= bound."
            _fail(report, record.reason)
        else:
            record.verdict = "holds"
            if baseline and record.id in baseline._misses:
                baseline._notes.append(f"{record.id} holds, and is listed in known_misses.toml")

    def _judge_error(
        self, item: pytest.Item, record: ClaimRecord, raised: BaseException, report: pytest.TestReport
    ) -> None:
        record.verdict, record.expected, record.error = "inconclusive", False, True
        if not isinstance(raised, CircuitError):
            record.reason = f"{type(raised).__name__}: {raised}".partition("\n")[0]
            return
        # The summary gives the message once. One test fails for it, and the others that it stops skip.
        record.reason = str(raised)
        if record.reason in self._errors_seen:
            _skip(report, item, "stopped by an earlier error")
        else:
            self._errors_seen.add(record.reason)
            item.user_properties.append(("circuit_error", record.reason))
            _fail(report, 'Stopped by an error: see "circuit claims" below.')


def _judge_miss(
    record: ClaimRecord, report: pytest.TestReport, baseline: Baseline | None, published: str | None, *, asserted: bool
) -> None:
    known = baseline._misses.get(record.id) if baseline else None
    record.verdict, record.expected = "fails", False
    if not asserted:
        record.details.append("The comparison is false, and the test does not assert it.")
    elif (known or published) and record.kind == "instrument":
        record.details.append("An instrument claim is never a known miss. Mend the instrument.")
    elif known and known.covers(record.value):
        record.expected, record.reason = True, known.reason
    elif known:
        value, tolerance = (numbers.number(n, record.unit) for n in (known.value, known.tolerance))
        record.details.append(f"It is a known miss only within {tolerance} of {value}.")
    elif published and baseline and _is_further_from_its_bound(record, baseline):
        record.details.append("It is published as failing, but misses by more than its baseline does.")
    elif published and record.value is not None:
        record.expected, record.reason = True, published
    _fail(report, failure(record))
    if record.expected:
        report.outcome, report.wasxfail = "skipped", f"known miss: {record.reason}"


def _judge_strictly(record: ClaimRecord, report: pytest.TestReport) -> None:
    record.expected, record.strict = False, True
    if record.verdict == "fails":
        _fail(report, f"{failure(record)}\nIt is a known miss, and --circuit-strict counts those as failures.")


def _is_further_from_its_bound(record: ClaimRecord, baseline: Baseline) -> bool:
    change, bound = baseline._change_in(record), record.bound
    if not (change and bound) or change.value_was is None or record.value is None or bound.value is None:
        return False
    was, now = (abs(value) if bound.of == "abs" else value for value in (change.value_was, record.value))
    return abs(now - bound.value) - abs(was - bound.value) > noticeable(was, record.unit)


def _fail(report: pytest.TestReport, text: str) -> None:
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)


def _skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, reason)
    vars(report).pop("wasxfail", None)
