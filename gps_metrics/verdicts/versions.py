"""The versions that a run's figures depend on."""

import platform
from importlib.metadata import distributions

# Raise it when a change of the library changes a value, and say which in CHANGELOG.md.
METHOD_VERSION = 5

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
