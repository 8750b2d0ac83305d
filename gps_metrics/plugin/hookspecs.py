"""Hooks through which a suite tells the plugin about itself."""

from typing import TYPE_CHECKING

import pytest

from gps_metrics.verdicts.introduction import Introduction

if TYPE_CHECKING:
    from gps_metrics.model import Model


@pytest.hookspec(firstresult=True)
def pytest_circuit_default_models(config: pytest.Config) -> tuple[list[str], str] | None:
    """The models to run when the user names none, and a sentence that says why."""


@pytest.hookspec(firstresult=True)
def pytest_circuit_stimuli(config: pytest.Config) -> tuple[str, str] | None:
    """The name of the suite's stimulus set, and a hash of its content.

    Baselines are kept per set.
    """


@pytest.hookspec(firstresult=True)
def pytest_circuit_introduction(config: pytest.Config) -> Introduction | None:
    """What the report says of the study before it gives the claims."""


@pytest.hookspec(firstresult=True)
def pytest_circuit_load_model(
    config: pytest.Config, name: str, source: str, dtype: str | None, device: str | None
) -> "Model | None":
    """Load `--circuit-model=NAME=SOURCE` the project's own way, or return None to leave it to the
    plugin.

    Return what `load_model` gives. `dtype` and `device` are None unless the run asks for one.
    """
