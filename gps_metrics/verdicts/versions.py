"""The versions that a run's figures depend on."""

import platform
import subprocess
from importlib.metadata import distributions
from pathlib import Path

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


def commit_of(folder: Path) -> str | None:
    """Its git commit, with "+changes" if tracked files differ from that. None without one."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        printed = subprocess.run(status, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    first, *others = printed.splitlines()
    commit = first.decode().removeprefix("# branch.oid ")
    if commit == "(initial)":
        return None
    return commit if all(line.startswith(b"#") for line in others) else f"{commit}+changes"
