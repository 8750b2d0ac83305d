"""How a claim's test ended, as the plain data that judging takes."""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive, NotApplicable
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
_CHECKING_NAME = re.compile(r"(?i)assert.*|raises|warns")
_LIBRARIES = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")),
]


def ending_of(raised: BaseException, when: str) -> Ending:
    """`when` is pytest's phase. An assert in a fixture is an error, and not the claim's own."""
    for kind, how in _STOPS.items():
        if isinstance(raised, kind):
            return Ending(how, str(raised))
    if when == "call" and isinstance(raised, AssertionError | pytest.fail.Exception):
        return Ending("assertion" if isinstance(raised, AssertionError) else "failed")
    return Ending("error", f"{type(raised).__name__}: {raised}".partition("\n")[0])


@dataclass
class Checks:
    any_ran: bool = False


@contextmanager
def watching_for_checks() -> Iterator[Checks]:
    """Note whether the block runs a function of the project's that can raise, or has one call a
    library's assertion.
    """
    checks = Checks()

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and _is_a_check(frame):
            checks.any_ran = True
            sys.setprofile(None)

    if sys.getprofile():  # the user's profiler stays, and the test gets the benefit of the doubt
        yield Checks(any_ran=True)
        return
    sys.setprofile(on_event)
    try:
        yield checks
    finally:
        if not checks.any_ran:
            sys.setprofile(None)


def _is_a_check(frame: FrameType) -> bool:
    if _is_of_the_project(frame.f_code.co_filename):
        return _can_fail(frame.f_code)
    # Any library raises on bad input, which says nothing of what the test checks.
    is_called_by_the_project = frame.f_back is not None and _is_of_the_project(
        frame.f_back.f_code.co_filename
    )
    return is_called_by_the_project and bool(_CHECKING_NAME.fullmatch(frame.f_code.co_name))


@cache
def _can_fail(code: CodeType) -> bool:
    return "fail" in code.co_names or any(
        step.opname == "RAISE_VARARGS" for step in dis.get_instructions(code)
    )


@cache
def _is_of_the_project(file: str) -> bool:
    return not file.startswith("<") and not any(
        Path(file).is_relative_to(library) for library in _LIBRARIES
    )
