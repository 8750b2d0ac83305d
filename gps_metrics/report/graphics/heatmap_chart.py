"""A value in each cell of labelled rows and columns."""

from typing import Any

import altair as alt

from gps_metrics.report.graphics.chart_parts import (
    INK,
    PAGE_WIDTH,
    WIDTH,
    Chart,
    chart_of,
    distinct,
    shades,
)
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.heatmaps import Heatmap

# In pixels: a column without text and with it, the rows' labels, and all the rows together.
_NARROW, _WIDE, _LABELS, _MOST_HEIGHT = 18, 62, 100, 1000


def heatmap_drawn(drawn: Heatmap) -> tuple[Chart, list[str], int]:
    """The chart, its notes and its width."""
    rows, columns = distinct(drawn.rows), distinct(drawn.columns)
    values = [cell.value for cell in drawn.cells]
    reach = max(map(abs, values), default=0) or 1
    cells: list[dict[str, Any]] = [
        {
            "row": rows[cell.row],
            "column": columns[cell.column],
            "v": cell.value,
            "text": cell.text,
            "ink": "white" if abs(cell.value) > 0.6 * reach else INK,
            "tip": f"{drawn.rows[cell.row]}, {drawn.columns[cell.column]}:"
            f" {numbers.with_unit(cell.value, drawn.unit)}{f' ({cell.text})' * bool(cell.text)}",
        }
        for cell in drawn.cells
    ]
    column_width = _WIDE if any(cell.text for cell in drawn.cells) else _NARROW
    width = min(PAGE_WIDTH, max(WIDTH, _LABELS + column_width * len(columns)))
    room_for_text = (width - _LABELS) / len(columns) - 4

    bare: dict[str, Any] = {"ticks": False, "domain": False, "labelLimit": 90, "labelOverlap": True}
    x = alt.X("column:N", title=drawn.column_title, scale=alt.Scale(domain=columns))
    y = alt.Y("row:N", title=drawn.row_title, scale=alt.Scale(domain=rows))
    place = {"x": x.axis(labelAngle=-90 if room_for_text < 50 else 0, **bare), "y": y.axis(**bare)}
    colour = shades(values, drawn.measure, drawn.unit, signed=min(values, default=0) < 0)
    chart = alt.layer(
        chart_of(cells)
        .mark_rect(stroke="white", strokeWidth=0.5)
        .encode(**place, color=colour, description="tip:N"),
        chart_of([cell for cell in cells if cell["text"]])
        .mark_text(fontSize=11, limit=room_for_text, aria=False)
        .encode(**place, text="text:N", fill=alt.Fill("ink:N", scale=None)),
    )
    height = min(_NARROW * len(rows), _MOST_HEIGHT)
    return chart.properties(height=height), [drawn.note] * bool(drawn.note), width
