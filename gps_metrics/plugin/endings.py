"""How a claim's test ended, as the plain data that judging takes."""

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive, NotApplicable
from gps_metrics.plugin.checks import Checks
from gps_metrics.plugin.claims import ClaimState
from gps_metrics.plugin.snapshots import Incomparable
from gps_metrics.verdicts.judging import Ending, How

_STOPS: dict[type[BaseException], How] = {  # subclasses before their bases
    Incomparable: "incomparable",
    NotApplicable: "not applicable",
    Inconclusive: "inconclusive",
    pytest.skip.Exception: "skipped",
    pytest.xfail.Exception: "skipped",
    CircuitError: "error",
}


def ending_of(raised: BaseException, when: str) -> Ending:
    """`when` is pytest's phase. An assert in a fixture is an error, and not the claim's own."""
    for kind, how in _STOPS.items():
        if isinstance(raised, kind):
            return Ending(how, str(raised))
    if when == "call" and isinstance(raised, AssertionError | pytest.fail.Exception):
        return Ending("assertion" if isinstance(raised, AssertionError) else "failed")
    return Ending("error", f"{type(raised).__name__}: {raised}".partition("\n")[0])


def quiet_ending(state: ClaimState, checks: Checks) -> Ending:
    """Of a test that raised nothing."""
    if state.new_snapshot:
        return Ending("recorded", "The snapshot was recorded in this run, not compared.")
    return Ending("passed" if state.has_compared or checks.any_ran else "unchecked")
