"""The folder of a run's report. Runs may share one, so it must never show an earlier run's result
as this one's, however this one ends.

As pytest starts, an earlier report is set aside for a red record. It comes back only if the run
turns out to be of other tests than claims.
"""

import os
import shlex
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.intervals import SEED
from gps_metrics.plugin.options import option_path
from gps_metrics.plugin.session.problems import only_looks
from gps_metrics.report.writing import FILES, require_own_files, write_run, write_so_far
from gps_metrics.verdicts.record import Provenance, Run, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION, commit_of, installed_versions

UNFINISHED = (
    "The run has not finished. If it is no longer under way, it was killed, perhaps for memory."
    " run.json and summary.md have its finished claims."
)
_NEVER_STARTED = "pytest stopped before any claim had run. Its own output says why."


class ReportFolder:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._started = config, datetime.now(UTC)
        self._lock: Any = None
        self._is_undecided = False  # the earlier report is aside, and may yet come back

    @classmethod
    def of(cls, config: pytest.Config) -> "ReportFolder":
        return config.stash.setdefault(_FOLDER, cls(config))

    @property
    def named(self) -> Path | None:
        return option_path(self._config, "circuit_report")

    @cached_property
    def path(self) -> Path:
        config = self._config
        is_null = config.getoption("circuit_null", False) or config.getini("circuit_null")
        name = f"{self._started:%Y%m%d-%H%M%S}-{os.getpid()}{'-null' if is_null else ''}"
        return self.named or self._config.rootpath / "reports" / name

    def provenance(self) -> Provenance:
        """Without the models and the stimuli, which a run that fails early does not know."""
        seconds = round((datetime.now(UTC) - self._started).total_seconds(), 1)
        return self._at_the_start.model_copy(update={"seconds": seconds})

    @cached_property
    def _at_the_start(self) -> Provenance:
        return Provenance(
            models=[],
            stimuli=StimulusSet(name="unknown"),
            seed=SEED,
            methods=METHOD_VERSION,
            versions=installed_versions(),
            commit=commit_of(self._config.rootpath),
            command=shlex.join(["pytest", *map(str, self._config.invocation_params.args)]),
            started=self._started.isoformat(timespec="seconds"),
            seconds=0,
        )

    def set_earlier_run_aside(self) -> None:
        if self._lock or not self.named or only_looks(self._config):
            return
        if not any((self.path / name).exists() for name in FILES):
            return
        with suppress(CircuitError, OSError):  # `require_usable` or `take` will say what is wrong
            require_own_files(self.path)
            self._hold()
            self._is_undecided = True
            for shown, aside in self._files():
                aside.unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shown.replace(aside)
            self._write_only(UNFINISHED)

    def require_usable(self) -> None:
        """Better now than after an hour's measuring."""
        if not self.named:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            require_own_files(self.path)
        except OSError as error:
            fact = f"--circuit-report={self.path}: {error.strerror}."
            raise pytest.UsageError(f"{fact} Choose a folder that can be written.") from None
        except CircuitError as error:
            raise pytest.UsageError(f"--circuit-report: {error}") from None

    def take(self) -> None:
        """It is this run's from now on. Raises if another run has it."""
        self.set_earlier_run_aside()
        self._hold()
        self._drop_earlier_run()

    def give_back(self) -> None:
        """The run has no claims, so the earlier report is still the last."""
        for shown, aside in self._files() if self._is_undecided else ():
            shown.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                aside.replace(shown)
        self._is_undecided = False
        self._release()

    def write(self, run: Run, *, with_page: bool = True) -> None:
        """Raises `CircuitError` if it cannot, and then leaves no view but a red one."""
        try:
            self.take()
            (write_run if with_page else write_so_far)(run, self.path)
        except OSError as error:
            raise CircuitError(
                f"{self.path}: the report could not be written ({error.strerror}). Mend that, and"
                " run again."
            ) from None

    def close(self) -> None:
        """This is reached even after a bad flag or a broken conftest.py, when no session starts."""
        if self._is_undecided:
            self._drop_earlier_run()
            with suppress(CircuitError, OSError):  # pytest has said what is wrong
                self._write_only(_NEVER_STARTED)
        self._release()

    def _write_only(self, problem: str) -> None:
        write_run(Run(provenance=self.provenance(), claims=[], problems=[problem]), self.path)

    def _files(self) -> list[tuple[Path, Path]]:
        return [(self.path / name, self.path / f".{name}.earlier") for name in FILES]

    def _drop_earlier_run(self) -> None:
        for _, aside in self._files() if self._is_undecided else ():
            aside.unlink(missing_ok=True)
        self._is_undecided = False

    def _hold(self) -> None:
        from filelock import FileLock, Timeout  # pytest loads this module in every project

        if self._lock or not self.named:
            return
        # The system's own kind of lock, which ends with a process that is killed.
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise CircuitError(
                f"{self.path}: another run is writing its report there. Wait for it, or give each"
                " run a --circuit-report of its own."
            ) from None
        self._lock = lock

    def _release(self) -> None:
        if self._lock:
            with suppress(OSError):  # so that the folder has only the report
                Path(self._lock.lock_file).unlink()
            self._lock.release()
            self._lock = None


_FOLDER = pytest.StashKey[ReportFolder]()
