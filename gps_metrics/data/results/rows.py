"""A sweep's measurements, as views of the rows of a matrix of site by item.

A `Measurement` holds several Python objects for each item, which for 50,000 sites would be far more
than the matrix. So each is made when it is asked for, and only the latest are kept.
"""

from collections.abc import Callable
from dataclasses import FrozenInstanceError
from functools import lru_cache
from typing import Any

from gps_metrics.data.results.measurement import Measurement

_CELLS_KEPT = 200_000
# All the rows of a sweep have these in common.
_SHARED = {"unit", "estimated", "_sample", "__class__"}
# Dicts, which whoever gets them could change.
_CHANGEABLE = {"by_item", "scores"}


def row_views(
    n_rows: int, measurement_of: Callable[[int], Measurement], value_of: Callable[[int], float]
) -> list[Measurement]:
    """The measurement of each row. `value_of` gives that one's value, without making it.

    The first is made here, so that what is wrong with them all is raised at once.
    """
    first = measurement_of(0)
    kept = lru_cache(maxsize=max(2, _CELLS_KEPT // len(first.by_item)))(measurement_of)
    return [first, *(_RowView(row, first, kept, value_of) for row in range(1, n_rows))]


class _RowView(Measurement):
    """It has no fields of its own. A copy of it is a plain `Measurement`."""

    __slots__ = ("_source",)

    def __init__(self, *source: Any) -> None:
        object.__setattr__(self, "_source", source)

    def __getattribute__(self, name: str) -> Any:
        row, first, measurement_of, value_of = object.__getattribute__(self, "_source")
        if name == "value":
            return value_of(row)
        measured = first if name in _SHARED else measurement_of(row)
        if name in _CHANGEABLE:  # from now on it is that very measurement
            source = row, first, lambda _: measured, lambda _: measured.value
            object.__setattr__(self, "_source", source)
        return getattr(measured, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
