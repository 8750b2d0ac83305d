"""From what a suite asks to have drawn, to the attachments that the report draws."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.figures import DotRow, Dots, Words
from gps_metrics.data.measurement import Measurement
from gps_metrics.data.record import Attachment

Rows = Mapping[str, Measurement | Sequence[Measurement]]


def finite(number: SupportsFloat) -> float | None:
    """A plain float, as JSON and xdist need; None stands for NaN and infinity."""
    return float(number) if math.isfinite(number) else None


def weights_of(share: Measurement) -> list[float] | None:
    return list(map(float, share._weights)) if share._weights else None


def dots(title: str, rows: Rows, axis: str | None, caption: str = "") -> Attachment:
    members = [
        each for row in rows.values() for each in (row if isinstance(row, Sequence) else [row])
    ]
    if (
        not all(isinstance(each, Measurement) for each in members)
        or len({each.unit for each in members}) != 1
    ):
        raise CircuitError(
            f'"{title}": its rows are not measurements of one unit. Pass those, or lists of them.'
        )
    drawn = [_row(str(label), row) for label, row in rows.items()]
    data = Dots(unit=members[0].unit, axis=axis, rows=drawn).model_dump()
    return Attachment(title=title, kind="dots", data=data, caption=caption)


def _row(label: str, row: Measurement | Sequence[Measurement]) -> DotRow:
    if not isinstance(row, Measurement):
        return DotRow(label=label, of="draws", dots=[(draw.method, finite(draw)) for draw in row])
    mean = finite(row)
    return DotRow(
        label=label,
        of="items",
        dots=[(str(item), finite(value)) for item, value in row.by_item.items()],
        mean=mean,
        interval=None if mean is None else row.interval,
        divisor=row._divisor,
        weights=weights_of(row),
    )


def words(
    title: str,
    texts: Sequence[str],
    shares: Mapping[object, Sequence[SupportsFloat]],
    caption: str = "",
) -> Attachment:
    if not texts or {len(row) for row in shares.values()} != {len(texts)}:
        raise CircuitError(
            f'"{title}": its shares do not match its {len(texts)} words. Give each word one share.'
        )
    plain = {str(name): list(map(finite, row)) for name, row in shares.items()}
    data = Words(words=list(map(str, texts)), shares=plain).model_dump()
    return Attachment(title=title, kind="words", data=data, caption=caption)


def table(
    title: str, rows: Iterable[Mapping[str, Any]], caption: str = "", flag: str | None = None
) -> Attachment:
    given = [dict(row) for row in rows]
    if flag is not None and given and not any(flag in row for row in given):
        raise CircuitError(
            f'"{title}": it has no column "{flag}". Name one of its columns in flag=.'
        )
    units = {
        str(name): cell.unit
        for row in given
        for name, cell in row.items()
        if isinstance(cell, Measurement)
    }
    plain = json.loads(json.dumps(given, default=_plain_cell))
    return Attachment(
        title=title, kind="table", data=plain, caption=caption, units=units, flag=flag
    )


def _plain_cell(cell: Any) -> float | str | None:
    return finite(cell) if isinstance(cell, SupportsFloat) else str(cell)
