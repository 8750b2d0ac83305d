"""The folder of `--circuit-report`, which runs share: it must never show an earlier run's result as
this one's.
"""

import shlex
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.intervals import SEED
from gps_metrics.plugin.options import option_path
from gps_metrics.plugin.session.problems import only_looks
from gps_metrics.report.writing import RECORD, require_own_files, write_run
from gps_metrics.verdicts.record import Provenance, Run, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION, installed_versions

# Set once the folder is as it should stay.
IS_CURRENT = pytest.StashKey[bool]()


def require_usable(folder: Path) -> None:
    """Better now than after an hour's measuring."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        require_own_files(folder)
    except OSError as error:
        message = (
            f"--circuit-report={folder}: {error.strerror}. Choose a folder that can be written."
        )
        raise pytest.UsageError(message) from None
    except CircuitError as error:
        raise pytest.UsageError(f"--circuit-report: {error}") from None


def provenance_of(config: pytest.Config, started: datetime) -> Provenance:
    """Without the models and the stimuli, which a run that fails early does not know."""
    return Provenance(
        models=[],
        stimuli=StimulusSet(name="unknown"),
        seed=SEED,
        methods=METHOD_VERSION,
        versions=installed_versions(),
        command=shlex.join(["pytest", *map(str, config.invocation_params.args)]),
        started=started.isoformat(timespec="seconds"),
        seconds=round((datetime.now(UTC) - started).total_seconds(), 1),
    )


def replace_earlier_run(config: pytest.Config, problem: str) -> None:
    """If the folder holds an earlier run, put a red record of this one in its place."""
    folder = option_path(config, "circuit_report")
    if folder and (folder / RECORD).exists():
        with suppress(CircuitError, OSError):  # pytest has said, or will say, what is wrong
            write_run(
                Run(
                    provenance=provenance_of(config, datetime.now(UTC)),
                    claims=[],
                    problems=[problem],
                ),
                folder,
            )


def after_any_exit(config: pytest.Config) -> None:
    """This is reached even after a bad flag or a broken conftest.py, when no session starts."""
    if not (
        config.stash.get(IS_CURRENT, False) or only_looks(config) or hasattr(config, "workerinput")
    ):
        replace_earlier_run(
            config, "pytest stopped before any claim had run. Its own output says why."
        )
