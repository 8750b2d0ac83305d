"""Undoing what tests write into the project while they are run again on another model."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
# How many of an event's first arguments are such paths.
_PATHS_CHANGED_BY = {"os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
_before_a_change: list[Callable[[Path], None]] = []


@contextmanager
def restoring_files(folders: Sequence[Path], *, keeps_new_ones: bool) -> Iterator[None]:
    """Put back the files in those folders that Python opens for writing, moves or deletes during
    the block. Nothing is logged meanwhile, since a log's file is open already.
    """
    copies: dict[Path, Path | None] = {}  # None for a file that was not there
    with tempfile.TemporaryDirectory() as store:

        def keep(file: Path) -> None:
            is_the_projects = any(file.is_relative_to(folder.resolve()) for folder in folders)
            if file in copies or not is_the_projects or file.is_relative_to(Path(store).resolve()):
                return
            if file.is_file():
                copy = copies[file] = Path(store, str(len(copies)))
                shutil.copy2(file, copy)
            elif not file.exists():
                copies[file] = None

        _start_listening()
        _before_a_change.append(keep)
        was_disabled = logging.root.manager.disable
        logging.disable()
        try:
            yield
        finally:
            logging.disable(was_disabled)
            _before_a_change.remove(keep)
            for file, copy in copies.items():
                if copy:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(copy, file)
                elif file.is_file() and not keeps_new_ones:
                    file.unlink()


@cache
def _start_listening() -> None:
    sys.addaudithook(_on_event)  # such a hook cannot be removed


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _before_a_change:
        return
    if event == "open":
        paths = arguments[:1] if arguments[2] & _WRITING else ()
    elif event == "os.remove" and arguments[1] != -1:
        paths = ()  # its name is relative to some folder, as within `rmtree`
    else:
        paths = arguments[: _PATHS_CHANGED_BY.get(event, 0)]
    # A descriptor's file has been opened by its name.
    for path in (Path(os.fsdecode(each)).resolve() for each in paths if not isinstance(each, int)):
        is_a_tree = event in ("shutil.rmtree", "os.rename") and path.is_dir()
        for file in list(path.rglob("*")) if is_a_tree else [path]:
            _before_a_change[-1](file)
