"""Running under pytest-xdist: a model's claims go to one worker,
which has its own GPUs or cores.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.options import WORKER_INPUT, Settings, WorkerInput

_THIS_MACHINE = "localhost"


def is_controller(config: pytest.Config) -> bool:
    distributing = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    return bool(distributing) and not config.getoption("collectonly")


class Distributor:
    """Sets xdist's own options on the controller, and tells each worker its index."""

    def __init__(self, settings: Settings) -> None:
        self._settings, option = settings, settings.config.option
        self._specs: Sequence[Any] = ()
        self._header: list[str] = []
        if option.dist == "load":
            option.dist = "loadgroup"
        if option.maxworkerrestart is None:
            # The run is red in any case, and a new worker would load the model only to die of the
            # same cause.
            option.maxworkerrestart = "0"
        if option.numprocesses and len(option.tx) > 1:
            self._limit_workers()

    def _limit_workers(self) -> None:
        from gps_metrics.loading.sharing import most_workers

        settings, option = self._settings, self._settings.config.option
        sources, wanted = [model.source for model in settings.models.values()], len(option.tx)
        with suppress(CircuitError):  # a bad device is reported by the claims that it stops
            most, why = most_workers(wanted, sources, settings.get("device"), settings.get("dtype"))
            if most < wanted:
                option.tx, option.numprocesses = option.tx[:most], most
                self._header.append(f"circuit workers: {most} instead of {wanted}, {why}")

    def pytest_report_header(self) -> list[str]:
        return [*self._settings.models.header(), *self._header]

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._specs = specs

    def pytest_configure_node(self, node: Any) -> None:
        its_spec = node.gateway.spec
        neighbours = [spec.id for spec in self._specs if _machine_of(spec) == _machine_of(its_spec)]
        told = WorkerInput(
            models=list(self._settings.models.values()),
            grouped=self._settings.config.option.dist == "loadgroup",
            index=neighbours.index(its_spec.id),
            workers=len(neighbours),
        )
        node.workerinput[WORKER_INPUT] = told.model_dump_json()


def _machine_of(spec: Any) -> tuple[str | None, str]:
    if spec.socket:
        host = spec.socket.rpartition(":")[0]
    else:
        host = spec.ssh.split()[-1].rpartition("@")[2] if spec.ssh else _THIS_MACHINE
    return spec.via, _THIS_MACHINE if host.startswith("127.") else host
