"""How a result reaches its views. They are imported when asked for, so imports run one way."""

from importlib import import_module
from typing import Any


def notebook_views() -> Any:
    """The module that plots results."""
    return import_module("gps_metrics.report.notebook")


def data_frame(rows: Any) -> Any:
    """A pandas data frame of the rows."""
    return import_module("pandas").DataFrame(rows)
