"""The versions that a run's figures depend on."""

import platform
from importlib.metadata import distributions

_PACKAGES = (
    "gps-metrics",
    "torch",
    "transformers",
    "transformer-lens",
    "pytest",
    "hypothesis",
    "scipy",
)


def installed_versions() -> dict[str, str]:
    versions = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
    return {"python": platform.python_version(), **versions}
