"""What can go wrong with a run apart from its claims: files that are skipped whole, lost workers,
interruptions.
"""

import os
import signal
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.plugin.collecting import CLAIM, ClaimCollector
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import has_result
from gps_metrics.plugin.session.workers import is_controller
from gps_metrics.plugin.suite_files import HIDES_CLAIMS

INTERRUPTED = "The run was interrupted, so its record is partial."


class RunProblems:
    """Gathers the run's `problems`, which turn it red, and its `warnings`, which do not."""

    def __init__(self, settings: Settings, collector: ClaimCollector) -> None:
        self._settings, self._collector = settings, collector
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._judged: set[str] = set()  # tests

    @property
    def is_about_claims(self) -> bool:
        """False in a project without claims, where the plugin stays silent. xdist's controller
        collects nothing.
        """
        return bool(self._collector.claims or self._judged or self._settings.models)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        """A session that is stopped as it starts is never finished, so its exit code cannot be set
        later.
        """
        try:
            return (yield)
        except pytest.exit.Exception as stop:
            if stop.returncode == 0 and self.is_about_claims:
                stop.returncode = pytest.ExitCode.TESTS_FAILED
            raise

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if getattr(report, HIDES_CLAIMS, False):
            why = (
                report.longrepr[2]
                if isinstance(report.longrepr, tuple)
                else "it could not be imported"
            )
            self.problems.append(
                f"{report.nodeid}: its claims did not run ({why}). Mend that, or --ignore it."
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        may_run_claims = (
            self.is_about_claims if is_controller(session.config) else _will_run_claims(session)
        )
        with _termination_as_interrupt() if may_run_claims else nullcontext():
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if has_result(report):
            self._judged.add(report.nodeid)
        elif report.failed and report.nodeid in self._judged:
            self.problems.append(
                f"{report.nodeid}: a fixture failed after the claim. pytest's own output says why."
            )

    def pytest_keyboard_interrupt(self) -> None:
        """pytest calls this for `pytest.exit` too, whatever code that asks for."""
        if self.is_about_claims:
            self.problems.append(INTERRUPTED)

    def pytest_internalerror(self) -> None:
        self.pytest_keyboard_interrupt()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and self.is_about_claims:
            self.problems.append(
                f"The worker {node.gateway.id} was lost ({error}), and the claims that it had not"
                " finished are missing. Check that its machine has the memory for the model, and"
                " run again."
            )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        text = str(warning_message.message)
        if issubclass(warning_message.category, CircuitWarning) and text not in self.warnings:
            self.warnings.append(text)


def _will_run_claims(session: pytest.Session) -> bool:
    return any(CLAIM in item.stash for item in session.items) and not only_looks(session.config)


def only_looks(config: pytest.Config) -> bool:
    """Whether pytest was asked for a listing, and so runs no test."""
    listings = (
        "collectonly",
        "setuponly",
        "setupplan",
        "help",
        "version",
        "markers",
        "showfixtures",
        "cacheshow",
        "show_fixtures_per_test",
    )
    # Early on, only the first has what the command says.
    namespaces = config.known_args_namespace, config.option
    return any(vars(options).get(name) for options in namespaces for name in listings)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """CI stops a job with SIGTERM. Taken as Ctrl-C, it lets the finished claims be written."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    own_process = os.getpid()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() == own_process:
            raise KeyboardInterrupt("SIGTERM")
        signal.raise_signal(signal.SIGTERM)  # a forked child ends as it would have

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
