"""Running claims again on another model, with all fixtures made anew and nothing reported."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

# pytest has no public way to run a test without reporting it. Its plugins for retries use this too.
from _pytest.runner import runtestprotocol

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.plugin.claims import HandedOver
from gps_metrics.plugin.options import Settings

if TYPE_CHECKING:
    from gps_metrics.engine.model import Model


class Reruns:
    """Each test ends as it states its claim, so nothing is judged and no snapshot is compared."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._endings: dict[pytest.Item, BaseException] = {}

    def endings_on(
        self, model: "Model", tests: Sequence[pytest.Item]
    ) -> dict[pytest.Item, BaseException]:
        """What each test raised. After the last, every fixture is torn down."""
        session, self._endings = tests[0].session, {}
        n_failed, self._settings.stand_in = session.testsfailed, model
        try:
            with warnings.catch_warnings(action="ignore"):  # the run itself has given them
                for test, following in zip(tests, [*tests[1:], None], strict=True):
                    runtestprotocol(test, log=False, nextitem=following)
        finally:
            session.testsfailed, self._settings.stand_in = n_failed, None
        silent = Inconclusive("The test stated no claim.")
        return {test: self._endings.get(test, silent) for test in tests}

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if self._settings.stand_in and call.excinfo:
            self._endings.setdefault(item, _without_frames(call.excinfo.value))


def measured_in(ending: BaseException) -> Any:
    """What a test that ended so has measured."""
    if isinstance(ending, HandedOver):
        return ending.measured
    raise ending


def _without_frames(raised: BaseException) -> BaseException:
    """A traceback would keep the model that it was raised on."""
    if isinstance(raised, HandedOver):
        return HandedOver(raised.measured)
    if isinstance(raised, Inconclusive | AssertionError | pytest.skip.Exception):
        return Inconclusive(str(raised).partition("\n")[0])
    return CircuitError(f"{type(raised).__name__}: {raised}")
