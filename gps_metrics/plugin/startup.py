"""Keeping Python's garbage collector away from torch's and transformers' modules.

They are some 400,000 objects that are never freed, and a short run would spend a quarter of its
time in going through them: while they are imported, before each model is loaded, and at exit.
"""

import gc
import sys
from collections.abc import Generator
from typing import Any

import pytest

from gps_metrics.plugin.options import Settings

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's own is 700


def is_about_to_import_torch(settings: Settings) -> bool:
    """Where it has been imported already there may be models, which must stay free to go."""
    return bool(settings.get("model")) and "torch" not in sys.modules


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, Any, Any]:
    """What the test files import lasts as long as the process, so later collections skip it."""
    usual = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return (yield)
    finally:
        gc.set_threshold(*usual)
        if "torch" in sys.modules:
            gc.freeze()
