"""How a claim's test ended, as the plain data that judging takes: by what it raised, or else by
whether it checked anything.
"""

import ast
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import dedent
from types import CodeType, FrameType

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive, NotApplicable
from gps_metrics.plugin.claim_state import ClaimState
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


@dataclass
class Checks:
    """Of an ordinary test, which has no `claim` to show that it asserts something."""

    any_ran: bool = False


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


@contextmanager
def watching_for_checks() -> Iterator[Checks]:
    """Note whether the block runs a function of the project's that can fail, or has one call a
    library's assertion.
    """
    if sys.getprofile():  # the user's profiler stays, so the test cannot be watched
        yield Checks(any_ran=True)
        return
    checks = Checks()

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and _is_a_check(frame):
            checks.any_ran = True
            sys.setprofile(None)

    sys.setprofile(on_event)
    try:
        yield checks
    finally:
        if not checks.any_ran:
            sys.setprofile(None)


def _is_a_check(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    if _is_of_the_project(code.co_filename):
        return _can_fail(code)
    # Any library raises on bad input, which says nothing of what the test checks.
    is_called_by_the_project = bool(caller and _is_of_the_project(caller.f_code.co_filename))
    return is_called_by_the_project and bool(_CHECKING_NAME.fullmatch(code.co_name))


@cache
def _can_fail(code: CodeType) -> bool:
    if code.co_name.startswith("<"):  # a module, a lambda or a comprehension
        return False
    try:
        nodes = list(ast.walk(ast.parse(dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):  # without its source, it may
        return True
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    has_a_statement = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    return has_a_statement or any(name.rpartition(".")[2] == "fail" for name in called)


@cache
def _is_of_the_project(file: str) -> bool:
    return not file.startswith("<") and not any(
        Path(file).is_relative_to(library) for library in _LIBRARIES
    )
