"""Hooks through which a suite tells the plugin about itself."""

import pytest


@pytest.hookspec(firstresult=True)
def pytest_circuit_default_models(config: pytest.Config) -> tuple[list[str], str] | None:
    """The models to run when the user names none, and a sentence that says why."""


@pytest.hookspec(firstresult=True)
def pytest_circuit_stimuli(config: pytest.Config) -> tuple[str, str] | None:
    """The name of the suite's stimulus set, and a hash of its content. Baselines are kept per set."""
