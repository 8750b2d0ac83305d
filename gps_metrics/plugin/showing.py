"""Has pytest's own report of a test agree with its claim's verdict."""

from typing import Any

import pytest

from gps_metrics.plugin.session.junit import RED
from gps_metrics.report.terminal import failure
from gps_metrics.report.wording.labels import printable
from gps_metrics.verdicts.judging import Ending, meets_bound
from gps_metrics.verdicts.record import ClaimRecord


class ReportEditor:
    def __init__(self) -> None:
        self._first_stopped_by: dict[str, str] = {}  # for each error's message, a test

    def show(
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
        elif claim.verdict == "not run" and claim.strict:
            _fail(report, f"{claim.reason}\n--circuit-strict counts that as a failure.")
        elif claim.verdict == "not run" and ending.how != "recorded":
            _skip(report, item, ending.message)
        elif claim.verdict == "inconclusive" and not claim.error:
            _skip(report, item, f"inconclusive: {claim.reason}")
        elif ending.how == "unchecked" or (claim.verdict == "holds" and not claim.expected):
            _fail(report, claim.reason or "")
        elif meets_bound(claim) is False and not claim.error:
            strictly = "\nIt is a known miss, and --circuit-strict counts those as failures."
            _fail(report, failure(claim) + (strictly if claim.strict else ""))
        elif not claim.expected:
            _fail(report, report.longrepr or "A subtest did not pass.")

        if claim.verdict == "fails" and claim.expected:
            why = "fails on random weights" if claim.null else f"known miss: {claim.reason}"
            report.outcome, report.wasxfail = "skipped", printable(why)
        # An earlier attempt may have left its mark.
        item.user_properties[:] = [each for each in item.user_properties if each[0] != RED]
        if not claim.expected:
            item.user_properties.append((RED, f"{claim.verdict}: {claim.reason}"))

    def _show_error_once(self, message: str, item: pytest.Item, report: pytest.TestReport) -> None:
        """The summary gives the message.

        One test fails for it, and the others that it stops skip.
        """
        if self._first_stopped_by.setdefault(message, item.nodeid) != item.nodeid:
            _skip(report, item, "stopped by an earlier error")
        else:
            item.user_properties.append(("circuit_error", message))
            _fail(report, 'Stopped by an error: see "circuit claims" below.')


def _fail(report: pytest.TestReport, longrepr: Any) -> None:
    shown = printable(longrepr) if isinstance(longrepr, str) else longrepr
    report.outcome, report.longrepr = "failed", shown
    vars(report).pop("wasxfail", None)


def _skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    line = (item.location[1] or 0) + 1
    report.outcome, report.longrepr = "skipped", (str(item.path), line, printable(reason))
    vars(report).pop("wasxfail", None)
