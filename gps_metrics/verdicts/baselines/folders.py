"""A folder whose files change together, and for one process at a time."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from gps_metrics.data.errors import CircuitError

_SECONDS_TO_WAIT = 60


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from the folder.

    If one was killed while it had it set aside, put it back.
    """
    from filelock import SoftFileLock, Timeout  # pytest loads this module in every project

    # Unlike the system's locks, this kind leaves no file behind among the user's, and works on
    # shared disks.
    lock = SoftFileLock(_beside(folder, "lock"), timeout=_SECONDS_TO_WAIT)
    try:
        lock.acquire()
    except Timeout:
        raise CircuitError(
            f"{folder}: another run holds it. If none is under way, delete {lock.lock_file}."
        ) from None
    except OSError as error:
        raise CircuitError(
            f"{folder}: it cannot be locked ({error.strerror}). Mend that, and run again."
        ) from None
    try:
        if not folder.exists() and _beside(folder, "old").exists():
            _beside(folder, "old").rename(folder.resolve())
        yield
    finally:
        lock.release()


def locked_for_reading(folder: Path) -> AbstractContextManager[None]:
    """Reading must also work where nothing can be written, and must not create the folder's
    parents.
    """
    return locked(folder) if os.access(folder.resolve().parent, os.W_OK) else nullcontext()


def change_together(folder: Path, files: Mapping[str, str | None]) -> None:
    """Write these files, and delete those that map to None.

    An interruption leaves all changed or none.

    Call it with the folder `locked`.
    """
    folder = folder.resolve()
    draft, aside = _beside(folder, "new"), _beside(folder, "old")
    try:
        for leftover in (draft, aside):
            shutil.rmtree(leftover, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copytree(folder, draft, symlinks=True)
        for name, text in files.items():
            (draft / name).unlink(missing_ok=True)
            if text is not None:
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text, encoding="utf-8")
        folder.rename(aside)
        draft.rename(folder)
    except OSError as error:
        raise CircuitError(
            f"{folder}: not updated ({error.strerror or error}). Mend that, and update again."
        ) from None
    finally:
        if aside.exists() and not folder.exists():
            aside.rename(folder)
        for leftover in (draft, aside):
            shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path, role: str) -> Path:
    real = folder.resolve()
    return real.with_name(f".{real.name}.{role}")
