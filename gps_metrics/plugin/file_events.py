"""Hearing of the files that Python opens, lists, moves or deletes, through its audit events."""

import os
import sys
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal

Use = Literal["read", "listed", "changed"]
Listener = Callable[[Use, Path], None]

_WRITING = os.O_WRONLY | os.O_RDWR
# How many of an event's first arguments are paths that it changes.
_PATHS_CHANGED_BY = {"os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
_EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir", *_PATHS_CHANGED_BY}
_listeners: list[Listener] = []


def listen(listener: Listener) -> Callable[[], None]:
    """Tell it of each use of an absolute path, beforehand, until what this returns is called."""
    _add_the_hook()
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


@cache
def _add_the_hook() -> None:
    sys.addaudithook(_on_event)  # such a hook cannot be removed


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _listeners:
        return
    uses: list[Use] = ["changed"]
    paths = arguments[: _PATHS_CHANGED_BY.get(event, 1)]
    if event == "sqlite3.connect" or (event == "open" and not arguments[2] & _WRITING):
        uses = ["read"]
    elif event == "open" and arguments[2] & os.O_RDWR and not arguments[2] & os.O_CREAT:
        uses = ["read", "changed"]
    elif event in ("os.listdir", "os.scandir"):
        uses, paths = ["listed"], (arguments[0] or ".",)
    elif event == "os.remove" and arguments[1] != -1:
        return  # its name is relative to some folder, as within `rmtree`
    # A descriptor's file has been opened by its name.
    for path in (Path(os.fsdecode(each)).absolute() for each in paths if not isinstance(each, int)):
        is_a_tree = event in ("shutil.rmtree", "os.rename") and path.is_dir()
        for file in list(path.rglob("*")) if is_a_tree else [path]:
            for use, listener in product(uses, _listeners):
                listener(use, file)
