"""Undoing what tests write into the project while they are run again on another model."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gps_metrics.plugin.file_events import Use, listen


@contextmanager
def restoring_files(folders: Sequence[Path], *, keeps_new_ones: bool) -> Iterator[None]:
    """Put back the files in those folders that Python opens for writing, moves or deletes during
    the block. Nothing is logged meanwhile, since a log's file is open already.
    """
    copies: dict[Path, Path | None] = {}  # None for a file that was not there
    with tempfile.TemporaryDirectory() as store:

        def keep(use: Use, path: Path) -> None:
            if use != "changed":
                return
            file = path.resolve()
            is_the_projects = any(file.is_relative_to(folder.resolve()) for folder in folders)
            if file in copies or not is_the_projects or file.is_relative_to(Path(store).resolve()):
                return
            if file.is_file():
                copy = copies[file] = Path(store, str(len(copies)))
                shutil.copy2(file, copy)
            elif not file.exists():
                copies[file] = None

        stop_listening = listen(keep)
        was_disabled = logging.root.manager.disable
        logging.disable()
        try:
            yield
        finally:
            logging.disable(was_disabled)
            stop_listening()
            for file, copy in copies.items():
                if copy:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(copy, file)
                elif file.is_file() and not keeps_new_ones:
                    file.unlink()
