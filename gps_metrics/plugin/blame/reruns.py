"""Running claims again on another model, with all fixtures made anew and nothing reported."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

# pytest has no public way to run a test without reporting it. Its plugins for retries use this too.
from _pytest.runner import runtestprotocol

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.plugin.blame.written_files import restoring_files
from gps_metrics.plugin.collecting import CLAIM
from gps_metrics.plugin.options import Settings

if TYPE_CHECKING:
    from gps_metrics.model import Model


class Reruns:
    """Nothing is judged, and no snapshot is compared."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._obstacles: dict[pytest.Item, Exception] = {}

    def results_on(
        self, model: "Model", tests: Sequence[pytest.Item], *, is_the_runs: bool
    ) -> dict[pytest.Item, Any]:
        """What each test claims, or else the exception that says why it claims nothing.

        After the last, every fixture is torn down. New files stay only if the model `is_the_runs`.
        """
        session, self._obstacles = tests[0].session, {}
        project = [session.config.rootpath, session.config.invocation_params.dir]
        n_failed, self._settings.stand_in = session.testsfailed, model
        try:
            # The run itself has given the warnings, and written the files.
            with (
                warnings.catch_warnings(action="ignore"),
                restoring_files(project, keeps_new_ones=is_the_runs),
            ):
                for test, following in zip(tests, [*tests[1:], None], strict=True):
                    runtestprotocol(test, log=False, nextitem=following)
        finally:
            session.testsfailed, self._settings.stand_in = n_failed, None
        return {test: self._result_of(test) for test in tests}

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if self._settings.stand_in and call.excinfo:
            self._obstacles.setdefault(item, _without_frames(call.excinfo.value))

    def _result_of(self, test: pytest.Item) -> Any:
        if (measured := test.stash[CLAIM].measured) is not None:
            return measured
        return self._obstacles.get(test, Inconclusive("The test stated no claim."))


def _without_frames(raised: BaseException) -> Exception:
    """A traceback would keep the model that it was raised on."""
    if isinstance(raised, Inconclusive | AssertionError | pytest.skip.Exception):
        return Inconclusive(str(raised).partition("\n")[0])
    return CircuitError(f"{type(raised).__name__}: {raised}")
