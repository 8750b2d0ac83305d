"""The report's charts.

Users' text only ever goes into data and titles, never into a field's name or an expression.
"""

from collections.abc import Sequence
from typing import Any

import altair as alt

from gps_metrics.report.graphics.chart_parts import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    RED,
    Chart,
    axis_of,
    axis_title,
    chart_of,
    distinct,
    shades,
)
from gps_metrics.report.wording import drift, numbers
from gps_metrics.verdicts.figures import Cell, DotRow, Snapshot, Words
from gps_metrics.verdicts.record import ClaimRecord


def curves(snapshot: Snapshot, measure: str = "") -> Chart:
    """`measure` names the values, where their unit does not."""
    unit, tolerance, names = snapshot.unit, snapshot.tolerance, distinct(list(snapshot.series))
    label = dict(zip(snapshot.series, names, strict=True))
    last = max(1, *(len(values) - 1 for values in snapshot.series.values()))
    along = " or ".join(dict.fromkeys(map(snapshot.along, snapshot.series)))
    x = alt.X("x:Q", title=along, scale=alt.Scale(domain=[0, last], nice=False))
    x = x.axis(grid=False, tickMinStep=1, format="d")
    y = alt.Y(
        "y:Q",
        title=measure or axis_title(unit),
        axis=axis_of(unit),
        scale=alt.Scale(nice=False, padding=6),
    )
    palette = COLOURS if len(names) > 4 else COLOURS[1:]
    legend = alt.Legend(
        orient="bottom", title=None, symbolType="stroke", symbolOpacity=1, symbolStrokeWidth=3
    )
    legend.columns = 3 if max(map(len, names)) <= 14 else 1
    colour = alt.Color("name:N", scale=alt.Scale(domain=names, range=palette), legend=legend)

    def points(cells: Sequence[Cell]) -> list[dict[str, Any]]:
        return [
            {"name": label[c.series], "x": c.place, "y": c.now, "tip": _tip(c, snapshot)}
            for c in cells
        ]

    recorded = [
        {
            "name": label[c.series],
            "x": c.place,
            "y": c.recorded - tolerance,
            "top": c.recorded + tolerance,
        }
        for c in snapshot.cells()
    ]
    measured = chart_of(points(_every_cell(snapshot))).encode(x=x, y=y, color=colour)
    outside = chart_of(points(snapshot.departures())).encode(x=x, y=y, color=colour)
    # A series of one value, such as the embedding's, makes no line.
    lone = [cell for cell in _every_cell(snapshot) if len(snapshot.series[cell.series]) == 1]
    return alt.layer(
        chart_of(recorded)
        .mark_area(opacity=0.22, aria=False)
        .encode(x=x, y=y, y2="top:Q", color=colour),
        measured.mark_line(strokeWidth=1.8, strokeJoin="round", aria=False),
        chart_of(points(lone)).mark_circle(size=60, opacity=1, aria=False).encode(x, y, colour),
        outside.mark_point(size=26, fill="white", opacity=1, strokeWidth=1.3, aria=False),
        measured.mark_circle(size=60, opacity=0).encode(description="tip:N"),
    ).properties(height=200)


def grid(snapshot: Snapshot, marked: Sequence[str], *, change: bool = False) -> Chart:
    """Each head's value, or its change from the baseline, with the `marked` heads outlined."""
    cells = snapshot.cells() if change else _every_cell(snapshot)
    rows: list[dict[str, Any]] = [
        {
            "layer": int(c.series[1:]),
            "head": c.place,
            "v": c.change if change else c.now,
            "tip": _tip(c, snapshot),
        }
        for c in cells
    ]
    heads, layers = max((cell.place for cell in cells), default=0) + 1, len(snapshot.series)
    ticks = list(range(0, heads, 1 if heads <= 16 else 4))
    place = {
        "x": alt.X("head:O", axis=alt.Axis(labelAngle=0, values=ticks)),
        "y": alt.Y("layer:O", axis=alt.Axis(labelOverlap=True)),
    }
    title = ("change in " if change else "") + (axis_title(snapshot.unit) or "value")
    colour = shades([row["v"] for row in rows], title, snapshot.unit)
    outlined = [
        row for row, cell in zip(rows, cells, strict=True) if drift.head_name(cell) in marked
    ]
    return alt.layer(
        chart_of(rows)
        .mark_rect(stroke="white", strokeWidth=0.5)
        .encode(**place, color=colour, description="tip:N"),
        chart_of(outlined)
        .mark_rect(filled=False, stroke=INK, strokeWidth=1.6, aria=False)
        .encode(**place),
    ).properties(height=max(40, min(layers * 18, max(200, layers * 9))))


def dots(
    rows: Sequence[DotRow], unit: str, axis: str | None, bounds: Sequence[tuple[int, float]]
) -> Chart:
    """`bounds` are values to mark, each on the row with that number alone."""
    labels = distinct([row.label for row in rows])
    spots = [
        # The golden ratio spreads dots evenly, and the same way each time.
        {"row": label, "x": x, "of": row.of, "shift": n * 0.618 % 1, "tip": _dot_tip(row, n, unit)}
        for row, label in zip(rows, labels, strict=True)
        for n, (_, x) in enumerate(row.dots)
        if x is not None
    ]
    means = [
        {"row": label, "x": row.mean, "low": low, "high": high, "tip": _mean_tip(row, unit)}
        for row, label in zip(rows, labels, strict=True)
        if row.mean is not None
        for low, high in [row.interval or (row.mean, row.mean)]
    ]
    title = axis or axis_title(unit)
    x = alt.X("x:Q", title=title, axis=axis_of(unit), scale=alt.Scale(nice=False, padding=10))
    y = alt.Y("row:N", title=None, scale=alt.Scale(type="band", domain=labels))
    y = y.axis(ticks=False, domain=False, labelLimit=150, labelPadding=6)
    shift = alt.YOffset("shift:Q", scale=alt.Scale(domain=[-0.4, 1.4]))
    colour = alt.Color(
        "of:N", scale=alt.Scale(domain=["items", "draws"], range=[BLUE, GREY]), legend=None
    )
    middle, row_height = y.bandPosition(0.5), 44 if len(rows) < 4 else 32
    limits = chart_of([{"row": labels[number], "x": value} for number, value in bounds]).encode(
        x, middle
    )
    return alt.layer(
        chart_of([{"x": 0}]).mark_rule(color=GREY, aria=False).encode(x=x),
        limits.mark_point(
            shape="M0,-1V1",
            size=row_height**2,
            stroke=RED,
            strokeDash=[4, 3],
            strokeWidth=2,
            opacity=1,
            aria=False,
        ),
        chart_of(spots)
        .mark_circle(size=34, opacity=0.6)
        .encode(x, y, shift, colour, description="tip:N"),
        chart_of(means)
        .mark_rule(color=INK, strokeWidth=2, aria=False)
        .encode(alt.X("low:Q"), middle, x2="high:Q"),
        chart_of(means)
        .mark_point(shape="diamond", fill=INK, stroke="white", strokeWidth=1, size=90, opacity=1)
        .encode(x, middle, description="tip:N"),
    ).properties(height=len(rows) * row_height)


def _dot_tip(row: DotRow, number: int, unit: str) -> str:
    name, value = row.dots[number]
    of_item = numbers.own_share(value, row.weights[number]) if row.weights else ""
    of_what = f" of the mean {row.divisor}, {of_item} of its own" if of_item else ""
    return f"{name}: {numbers.number(value, unit)}{of_what} ({row.label})"


def _mean_tip(row: DotRow, unit: str) -> str:
    return f"{row.label}: mean {numbers.with_interval(row.mean, row.interval, unit)}"


def words(drawn: Words) -> Chart:
    texts, names = distinct(drawn.words), distinct(list(drawn.shares))
    rows: list[dict[str, Any]] = [
        {"word": text, "name": name, "v": share, "shown": shown, "tip": f"{name}, {text}: {shown}"}
        for name, shares in zip(names, drawn.shares.values(), strict=True)
        for text, share in zip(texts, shares, strict=True)
        if share is not None
        for shown in [numbers.number(share, "share")]
    ]
    bare: dict[str, Any] = {"title": None, "ticks": False, "domain": False, "labelPadding": 5}
    place = {
        "x": alt.X(
            "name:N",
            scale=alt.Scale(domain=names),
            axis=alt.Axis(orient="top", labelAngle=0, **bare),
        ),
        "y": alt.Y("word:N", scale=alt.Scale(domain=texts), axis=alt.Axis(labelLimit=110, **bare)),
    }
    shade = alt.Color(
        "v:Q", scale=alt.Scale(domain=[0, 1], range=["#f5f7fa", BLUE], clamp=True), legend=None
    )
    figures = [
        chart_of([row for row in rows if row["v"] >= 0.02 and (row["v"] > 0.6) == dark])
        .mark_text(color="white" if dark else INK, fontSize=12, aria=False)
        .encode(**place, text="shown:N")
        for dark in (False, True)
    ]
    cells = (
        chart_of(rows).mark_rect(stroke="white").encode(**place, color=shade, description="tip:N")
    )
    return alt.layer(cells, *figures).properties(height=17 * len(texts))


def bars(labels: Sequence[str], values: Sequence[float | None], unit: str) -> Chart:
    """A bar for each label that has a value, from the top down."""
    names = distinct(labels)
    rows = [
        {"name": name, "x": value, "tip": f"{name}: {numbers.number(value, unit)}"}
        for name, value in zip(names, values, strict=True)
        if value is not None
    ]
    y = alt.Y("name:N", title=None, scale=alt.Scale(domain=names)).axis(ticks=False, labelLimit=150)
    x = alt.X("x:Q", title=axis_title(unit), axis=axis_of(unit))
    drawn = chart_of(rows).mark_bar(color=BLUE).encode(x, y, description="tip:N")
    return drawn.properties(height=18 * len(names))


def trend(claims: Sequence[ClaimRecord | None], models: Sequence[str], unit: str) -> Chart:
    """One claim's value, interval and bound from model to model.

    A model without a value leaves a gap.
    """
    names = distinct(models)
    rows: list[dict[str, Any]] = []
    for name, claim in zip(names, claims, strict=True):
        rows.append({"model": name, "y": None, "low": None, "high": None, "bound": None})
        if claim and claim.bound and claim.value is not None:
            low, high = claim.interval or (None, None)
            tip = f"{claim.model}: {numbers.measured(claim)}, {numbers.verdict(claim)}"
            rows[-1] |= {"y": claim.value, "low": low, "high": high, "bound": claim.bound.value}
            rows[-1] |= {"verdict": claim.verdict, "tip": tip}
    crowded = max(map(len, names)) * len(names) > 30
    x = alt.X("model:N", title=None, scale=alt.Scale(domain=names))
    base = chart_of(rows).encode(
        x.axis(labelAngle=-35 if crowded else 0, labelLimit=90, labelOverlap=True)
    )
    y = alt.Y(
        "y:Q", title=None, axis=axis_of(unit, ticks=3), scale=alt.Scale(zero=False, padding=8)
    )
    verdicts = ["holds", "fails"]
    return alt.layer(
        base.mark_line(color=RED, strokeDash=[4, 3], strokeWidth=1, aria=False).encode(y="bound:Q"),
        base.mark_rule(color=GREY, aria=False).encode(y="low:Q", y2="high:Q"),
        base.mark_line(color=INK, strokeWidth=1.3, aria=False).encode(y),
        base.mark_point(filled=True, size=55, opacity=1).encode(
            y,
            alt.Color(
                "verdict:N", scale=alt.Scale(domain=verdicts, range=[BLUE, RED]), legend=None
            ),
            alt.Shape(
                "verdict:N",
                scale=alt.Scale(domain=verdicts, range=["circle", "triangle-down"]),
                legend=None,
            ),
            description="tip:N",
        ),
    ).properties(height=80)


def _every_cell(snapshot: Snapshot) -> list[Cell]:
    """With NaN on record where the baseline has nothing."""
    compared = {(cell.series, cell.place): cell for cell in snapshot.cells()}
    return [
        compared.get((name, place), Cell(name, place, value, float("nan")))
        for name, values in snapshot.series.items()
        for place, value in enumerate(values)
    ]


def _tip(cell: Cell, snapshot: Snapshot) -> str:
    where = drift.cell_name(cell, snapshot)
    was = (
        f" (on record: {numbers.number(cell.recorded, snapshot.unit)})"
        if cell.recorded == cell.recorded
        else ""
    )
    return f"{where}: {numbers.number(cell.now, snapshot.unit)}{was}"
