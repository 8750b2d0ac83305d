"""Each kind of figure as a Vega-Lite chart, and that as SVG.

Users' text only ever goes into data and titles, never into a field's name or an expression.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from textwrap import wrap
from typing import Any

import altair as alt
import vl_convert

from gps_metrics.figures import kinds
from gps_metrics.figures.routes import Column, Route
from gps_metrics.figures.text import count, number, own_share, visible, with_interval, with_unit

Chart = Any
Records = list[dict[str, Any]]
# Okabe and Ito's colours, which stay apart under colour blindness.
_SERIES = ["#8a8f98", "#0072b2", "#e69f00", "#009e73", "#cc4f8f", "#56b4e9", "#d55e00", "#000000"]
_GREY, _BLUE, _RED, _INK = "#8a8f98", "#0072b2", "#c2410c", "#1c2128"
_NAMED = {"blue": _BLUE, "red": _RED, "grey": _GREY}
_NAMED |= {"orange": "#e69f00", "green": "#009e73", "pale": "#cfd3d8"}
_GOLDEN = 0.618  # Steps of this ratio spread marks evenly, and the same way each time.
# By the way that a flow goes: a tip to the right or the left, or a loop that comes back.
_ARROW_ENDS = {
    1: "M0,0L-1,-0.6V0.6Z",
    -1: "M0,0L1,-0.6V0.6Z",
    0: "M0,-.5H1.2A.5,.5 0 0 1 1.2,.5H.6V.75L0,.38L.6,0V.25H1.2A.25,.25 0 0 0 1.2,-.25H0Z",
}
_TEXT = {
    "labelFontSize": 12,
    "labelColor": "#3d444d",
    "titleFontSize": 12,
    "titleFontWeight": "normal",
}
_STYLE = {
    # These three have the same metrics, and the renderer brings the last with it.
    "font": "Arial, Helvetica, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "axis": _TEXT | {"gridColor": "#eceef1", "domainColor": "#b6bbc2", "tickColor": "#b6bbc2"},
    "legend": (
        _TEXT | {"offset": 8, "gradientThickness": 8, "gradientLength": 130, "columnPadding": 8}
    ),
    "title": {
        "anchor": "start",
        "frame": "bounds",
        "fontSize": 13,
        "subtitleFontSize": 12,
        "subtitleColor": "#59636e",
        "offset": 10,
    },
}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_IN_EVERY_JS_OBJECT = re.compile(
    r"constructor|to(Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIs\w+|__\w+__"
)


def as_svg(figure: kinds.Figure) -> str:
    """The chart, under its title and notes."""
    content, width = figure.content, figure.content.width
    notes = [*figure.notes, f"{content.key} {content.note}".strip()]
    # Vega does not wrap text. A letter is up to 7.5 px wide in a title, and 6.3 px below it.
    subtitle = [line for note in notes for line in wrap(note, int(width / 6.3))]
    frame = {
        "title": {"text": wrap(figure.heading, int(width / 7.5)) or "", "subtitle": subtitle or ""},
        "width": width,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "padding": 6,
        "background": "white",
        "config": _STYLE,
    }
    spec = _CHARTS[type(content)](content).to_dict(validate=False) | frame
    svg = vl_convert.vegalite_to_svg(_renderable(spec), allowed_base_urls=[])
    # Where the reader has none of those fonts, a wider stand-in is scaled to the room that was
    # measured.
    return svg.replace("<svg ", '<svg style="font-size-adjust: ch-width 0.556" ', 1)


def _renderable(spec: Any) -> Any:
    """A control character aborts the renderer's whole process, and Vega takes some titles for its
    own signals.
    """
    if isinstance(spec, dict):
        return {key: _renderable(value) for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return list(map(_renderable, spec))
    if not isinstance(spec, str):
        return spec
    return (
        spec + "\u2060" if _IN_EVERY_JS_OBJECT.fullmatch(spec) else _NOT_IN_XML.sub("\ufffd", spec)
    )


def _chart(rows: Records) -> Chart:
    return alt.Chart({"values": rows})


def _distinct(labels: Sequence[str]) -> list[str]:
    """A scale merges equal labels, so repeats get zero-width spaces."""
    return [label + "\u200b" * labels[:n].count(label) for n, label in enumerate(labels)]


def _format(unit: str) -> str:
    return "~%" if unit == "share" else "~g"


def _axis(unit: str, ticks: int = 5) -> Any:
    return alt.Axis(format=_format(unit), tickCount=ticks)


def _axis_title(unit: str) -> str | None:
    return {"share": "share of the effect", "number": None}.get(unit, unit)


def _by_category(colours: Mapping[str, kinds.Colour]) -> Any:
    return alt.Scale(domain=list(colours), range=[_NAMED[name] for name in colours.values()])


def _curves(drawn: kinds.Curves) -> Chart:
    unit, tolerance = drawn.unit, drawn.tolerance
    names = _distinct([curve.name for curve in drawn.curves])
    points, band, outside, lone = Records(), Records(), Records(), Records()
    for name, curve in zip(names, drawn.curves, strict=True):
        for place, value in enumerate(curve.values):
            tip = f"{curve.name}, {curve.over} {place}: {number(value, unit)}"
            point: dict[str, Any] = {"name": name, "x": place, "y": value, "tip": tip}
            points.append(point)
            if len(curve.values) == 1:  # as the embedding's, which makes no line
                lone.append(point)
            if curve.on_record:
                was = curve.on_record[place]
                point["tip"] += f" (on record: {number(was, unit)})"
                band.append(point | {"y": was - tolerance, "top": was + tolerance})
                if value is not None and abs(value - was) > tolerance:
                    outside.append(point)

    last = max(1, *(len(curve.values) - 1 for curve in drawn.curves))
    along = " or ".join(dict.fromkeys(curve.over for curve in drawn.curves))
    x = alt.X("x:Q", title=along, scale=alt.Scale(domain=[0, last], nice=False))
    x = x.axis(grid=False, tickMinStep=1, format="d")
    y = alt.Y("y:Q", title=drawn.measure or _axis_title(unit), axis=_axis(unit))
    y = y.scale(nice=False, padding=6)
    legend = alt.Legend(
        orient="bottom", title=None, symbolType="stroke", symbolOpacity=1, symbolStrokeWidth=3
    )
    legend.columns = 3 if max(map(len, names)) <= 14 else 1
    palette = _SERIES if len(names) > 4 else _SERIES[1:]
    colour = alt.Color("name:N", scale=alt.Scale(domain=names, range=palette), legend=legend)

    def layer(rows: Records) -> Chart:
        return _chart(rows).encode(x, y, colour)

    return alt.layer(
        layer(band).mark_area(opacity=0.22, aria=False).encode(y2="top:Q"),
        layer(points).mark_line(strokeWidth=1.8, strokeJoin="round", aria=False),
        layer(lone).mark_circle(size=60, opacity=1, aria=False),
        layer(outside).mark_point(size=26, fill="white", opacity=1, strokeWidth=1.3, aria=False),
        layer(points).mark_circle(size=60, opacity=0).encode(description="tip:N"),
    ).properties(height=200)


def _heatmap(drawn: kinds.Heatmap) -> Chart:
    rows, columns = _distinct(drawn.rows), _distinct(drawn.columns)
    reach = drawn.full or max((abs(cell.value) for cell in drawn.cells), default=0) or 1
    cells: Records = [
        cell.model_dump(include={"value", "text", "category", "is_outlined"})
        | {"row": rows[cell.row], "column": columns[cell.column], "tip": _cell_tip(drawn, cell)}
        | {"ink": "white" if abs(cell.value) > 0.6 * reach else _INK}
        for cell in drawn.cells
    ]
    room = (drawn.width - drawn.MARGIN) / max(len(columns), 1) - 4  # for a column's text
    bare: dict[str, Any] = {"ticks": False, "domain": False, "labelPadding": 4}
    x_axis = alt.Axis(labelLimit=90, labelOverlap=True, labelAngle=-90 if room < 50 else 0, **bare)
    x_axis.orient = "bottom" if drawn.column_title else "top"
    height, gaps = min(drawn.CELL * len(rows), 1000), []
    if drawn.is_numbered:
        x_axis.labelAngle, x_axis.labelOverlap, x_axis.values = 0, False, _some_numbers(columns)
        least_row = 9 if all(map(str.isdigit, rows)) else 15  # a name cannot be skipped
        height = max(40, min(drawn.CELL * len(rows), max(200, least_row * len(rows))))
        filled = {(cell["row"], cell["column"]) for cell in cells}
        gaps = [{"row": r, "column": c} for r in rows for c in columns if (r, c) not in filled]
    x = alt.X("column:N", title=drawn.column_title or None, axis=x_axis).scale(domain=columns)
    y = alt.Y("row:N", title=drawn.row_title or None).scale(domain=rows)
    y = y.axis(labelLimit=130 if drawn.is_numbered else 110, labelOverlap=True, **bare)
    return alt.layer(
        _chart(gaps).mark_rect(fill="#f1f3f5", stroke="white", aria=False).encode(x, y),
        _chart(cells)
        .mark_rect(stroke="white", strokeWidth=0.5)
        .encode(x, y, _cell_colour(drawn, reach), description="tip:N"),
        _chart([cell for cell in cells if cell.get("is_outlined")])
        .mark_rect(filled=False, stroke=_INK, strokeWidth=1.6, aria=False)
        .encode(x, y),
        _chart([cell for cell in cells if cell["text"]])
        .mark_text(fontSize=11, limit=room, aria=False)
        .encode(x, y, text="text:N", fill=alt.Fill("ink:N", scale=None)),
    ).properties(height=height)


def _some_numbers(columns: list[str]) -> list[str]:
    """Those to write under the columns. A last one that is a word needs its neighbours' room."""
    step = 1 if len(columns) <= 16 else 4
    if not columns or columns[-1].isdigit():
        return columns[::step]
    return [*columns[: max(1, len(columns) - 1 - max(1, len(columns) // 12)) : step], columns[-1]]


def _cell_tip(drawn: kinds.Heatmap, cell: kinds.HeatCell) -> str:
    place = f"{drawn.rows[cell.row]}, {drawn.columns[cell.column]}"
    text = f" ({cell.text})" if cell.text else ""
    return cell.label or f"{place}: {with_unit(cell.value, drawn.unit)}{text}"


def _cell_colour(drawn: kinds.Heatmap, reach: float) -> Any:
    """By its category, or else blue above 0 and red below it."""
    if drawn.colours:
        legend = alt.Legend(orient="bottom", title=None)
        return alt.Color("category:N", scale=_by_category(drawn.colours), legend=legend)
    stops = {-reach: _RED} if any(cell.value < 0 for cell in drawn.cells) else {}
    stops |= {0: "#f8f8f8", reach: _BLUE}
    scale = alt.Scale(domain=list(stops), range=list(stops.values()), interpolate="lab", clamp=True)
    legend = alt.Legend(
        orient="bottom", titleOrient="left", format=_format(drawn.unit), tickCount=3
    )
    legend.title = drawn.measure or _axis_title(drawn.unit) or "value"
    return alt.Color("value:Q", scale=scale, legend=legend)


def _dots(drawn: kinds.Dots) -> Chart:
    """Within its row, a mean has a lane below the dots, so that it can be pointed at."""
    unit, labels = drawn.unit, _distinct([row.label for row in drawn.rows])
    spots, means, bounds = Records(), Records(), Records()
    for label, row in zip(labels, drawn.rows, strict=True):
        lowest = 0.5 if row.mean is not None else 0.8  # as a share of the row's height
        spots += [
            {"row": label, "x": x, "of": row.of, "tip": _dot_tip(row, n, unit)}
            | {"lane": 0.2 + (lowest - 0.2) * (n * _GOLDEN % 1)}
            for n, (_, x) in enumerate(row.dots)
            if x is not None
        ]
        bounds += [{"row": label, "x": bound, "lane": 0.5} for bound in row.bounds]
        if row.mean is not None:
            low, high = row.interval or (row.mean, row.mean)
            tip = f"{row.label}: mean {with_interval(row.mean, row.interval, unit)}".lstrip(": ")
            means.append(
                {"row": label, "x": row.mean, "low": low, "high": high, "lane": 0.74, "tip": tip}
            )
    x = alt.X("x:Q", title=drawn.axis or _axis_title(unit), axis=_axis(unit))
    x = x.scale(nice=False, padding=10)
    y = alt.Y("row:N", title=None).scale(type="band", domain=labels, padding=0)
    y = y.axis(
        ticks=False, domain=False, labelLimit=150, labelPadding=6, grid=True, tickBand="extent"
    )
    lane = alt.YOffset("lane:Q", scale=alt.Scale(domain=[0, 1]))
    colour = alt.Color("of:N", scale=_by_category({"items": "blue", "draws": "grey"}), legend=None)
    height = 56 if len(labels) < 4 else 42
    dashes: dict[str, Any] = {"stroke": _RED, "strokeDash": [4, 3], "strokeWidth": 2}
    return alt.layer(
        _chart([{"x": 0}]).mark_rule(color=_GREY, aria=False).encode(x),
        _chart(bounds)
        .mark_point(shape="M0,-1V1", size=height**2, opacity=1, aria=False, **dashes)
        .encode(x, y, lane),
        _chart(spots)
        .mark_circle(size=34, opacity=0.6)
        .encode(x, y, lane, colour, description="tip:N"),
        _chart(means)
        .mark_rule(color=_INK, strokeWidth=2)
        .encode(alt.X("low:Q"), y, lane, x2="high:Q", description="tip:N"),
        _chart(means)
        .mark_point(shape="diamond", fill=_INK, stroke="white", strokeWidth=1, size=90, opacity=1)
        .encode(x, y, lane, description="tip:N"),
    ).properties(height=len(labels) * height)


def _dot_tip(row: kinds.DotRow, index: int, unit: str) -> str:
    name, value = row.dots[index]
    of_item = own_share(value, row.weights[index]) if row.weights else ""
    of_what = f" of the mean {row.divisor}, {of_item} of its own" if of_item else ""
    return f"{name}: {number(value, unit)}{of_what}" + (f" ({row.label})" if row.label else "")


def _bars(drawn: kinds.Bars) -> Chart:
    unit, names = drawn.unit, _distinct([bar.name for bar in drawn.bars])
    bars: Records = [
        {"name": name, "x": bar.value, "colour": _NAMED[bar.colour], "low": low, "high": high}
        | {"tip": f"{bar.name}: {with_interval(bar.value, bar.interval, unit)}"}
        for name, bar in zip(names, drawn.bars, strict=True)
        if bar.value is not None
        for low, high in [bar.interval or (None, None)]
    ]
    x = alt.X("x:Q", title=drawn.axis or _axis_title(unit), axis=_axis(unit))
    y = alt.Y("name:N", title=None).scale(domain=names).axis(ticks=False, labelLimit=150)
    whole = [] if drawn.whole is None else [{"x": drawn.whole}]
    return alt.layer(
        _chart(whole).mark_rule(color=_GREY, strokeDash=[4, 3], aria=False).encode(x),
        _chart(bars)
        .mark_bar()
        .encode(x, y, alt.Color("colour:N", scale=None), description="tip:N"),
        _chart([bar for bar in bars if bar["low"] is not None])
        .mark_rule(color=_INK, aria=False)
        .encode(alt.X("low:Q"), y, x2="high:Q"),
    ).properties(height=19 * len(names))


def _interaction(drawn: kinds.Interaction) -> Chart:
    rows = Records()
    for each in drawn.means:
        low, high = each.interval or (each.mean, each.mean)
        name = ", ".join(filter(None, [each.line, each.place]))
        tip = f"{name}: {with_interval(each.mean, each.interval, drawn.unit)}"
        rows.append(each.model_dump() | {"low": low, "high": high, "tip": tip})
    lines = list(dict.fromkeys(each.line for each in drawn.means))
    places = list(dict.fromkeys(each.place for each in drawn.means))
    is_crowded = max(map(len, places)) * len(places) > 40
    x = alt.X("place:N", title=drawn.along).scale(domain=places, paddingInner=0.8)
    y = alt.Y("mean:Q", title=_axis_title(drawn.unit), axis=_axis(drawn.unit))
    legend = alt.Legend(orient="bottom", title=drawn.lines, columns=3) if drawn.lines else None
    by_line = alt.Scale(domain=lines)
    side_by_side = alt.XOffset("line:N", scale=by_line)  # so that no bar hides another
    base = _chart(rows).encode(
        x.axis(labelAngle=-35 if is_crowded else 0, labelLimit=110),
        y.scale(zero=False, nice=False, padding=10),
        side_by_side,
        alt.Color("line:N", scale=alt.Scale(domain=lines, range=_SERIES[1:]), legend=legend),
    )
    shape = alt.Shape("line:N", scale=by_line, legend=legend)
    return alt.layer(
        base.mark_line(strokeWidth=1.8, aria=False),
        base.mark_rule(strokeWidth=1.5, aria=False).encode(y="low:Q", y2="high:Q"),
        base.mark_point(filled=True, size=70, opacity=1).encode(shape, description="tip:N"),
    ).properties(height=200)


def _trend(drawn: kinds.Trend) -> Chart:
    names = _distinct([point.model for point in drawn.points])
    rows = [
        point.model_dump() | {"model": name, "low": low, "high": high}
        for name, point in zip(names, drawn.points, strict=True)
        for low, high in [point.interval or (None, None)]
    ]
    is_crowded = max(map(len, names)) * len(names) > 30
    x = alt.X("model:N", title=None).scale(domain=names)
    x = x.axis(labelAngle=-35 if is_crowded else 0, labelLimit=90, labelOverlap=True)
    y = alt.Y("value:Q", title=None, axis=_axis(drawn.unit, ticks=3)).scale(zero=False, padding=8)
    colour = alt.Color("fails:N", legend=None).scale(domain=[False, True], range=[_BLUE, _RED])
    shape = alt.Shape("fails:N", legend=None)
    shape = shape.scale(domain=[False, True], range=["circle", "triangle-down"])
    base = _chart(rows).encode(x)
    return alt.layer(
        base.mark_line(color=_RED, strokeDash=[4, 3], strokeWidth=1, aria=False).encode(
            y="bound:Q"
        ),
        base.mark_rule(color=_GREY, aria=False).encode(y="low:Q", y2="high:Q"),
        base.mark_line(color=_INK, strokeWidth=1.3, aria=False).encode(y),
        base.mark_point(filled=True, size=55, opacity=1).encode(
            y, colour, shape, description="label:N"
        ),
    ).properties(height=80)


def _sizes(drawn: kinds.SizeCurve) -> Chart:
    rows = [
        {"x": size, "y": share, "tip": f"{size} {drawn.parts}: {number(share, 'share')}"}
        for size, share in drawn.shares.items()
    ]
    x = alt.X("x:Q", title=drawn.parts).scale(type="log", nice=False, padding=10).axis(tickCount=4)
    y = alt.Y("y:Q", title=drawn.measure, axis=_axis("share"))
    curve = _chart(rows).encode(x, y)
    chosen = _chart([row for row in rows if row["x"] == drawn.chosen]).encode(x, y)
    return alt.layer(
        curve.mark_line(color=_BLUE, strokeWidth=1.3, aria=False),
        curve.mark_circle(color=_BLUE, size=45, opacity=1).encode(description="tip:N"),
        chosen.mark_point(color=_INK, size=190, opacity=1, aria=False),
    ).properties(height=200)


def _network(drawn: kinds.Network) -> Chart:
    places, links = _places(drawn.nodes), Records()
    strongest = max(abs(link.weight or 0) for link in drawn.links) or math.inf
    for link in reversed(drawn.links):  # so that the strongest lie on top
        strength = 0.15 if link.weight is None else math.sqrt(abs(link.weight) / strongest)
        end = places[link.target]
        links.append(
            places[link.source]
            | {"x2": end["x"] + 9 * link.side / drawn.width, "y2": end["y"]}
            | {"thickness": round(0.6 + 5.4 * strength, 2)}
            | {"opacity": round(0.4 + 0.6 * strength, 2)}
            | {"dashes": [5, 3] if link.weight and link.weight < 0 else [1, 0]}
            | {"category": link.category, "tip": link.label}
        )
    n_rows = max(node.row for node in drawn.nodes) + 1
    x = alt.X("x:Q", axis=None).scale(domain=[0, 1])
    y = alt.Y("y:Q", axis=None).scale(domain=[-0.5, n_rows - 0.5], nice=False)
    legend = alt.Legend(orient="top", title=None, symbolOpacity=1, symbolStrokeWidth=3)
    nodes = [places[node.name] | {"name": node.name, "tip": node.label} for node in drawn.nodes]
    names = _chart(nodes).encode(x, y, text="name:N")
    stroke = [
        alt.Color("category:N", scale=_by_category(drawn.colours), legend=legend),
        alt.StrokeWidth("thickness:Q", scale=None),
        alt.StrokeOpacity("opacity:Q", scale=None),
        alt.StrokeDash("dashes:N", scale=None),
    ]
    return alt.layer(
        _chart(links).mark_rule().encode(x, y, *stroke, x2="x2:Q", y2="y2:Q", description="tip:N"),
        # A white outline keeps a name legible where edges cross it.
        names.mark_text(fontSize=12, stroke="white", strokeWidth=6, strokeJoin="round", aria=False),
        names.mark_text(fontSize=12, color=_INK).encode(description="tip:N"),
    ).properties(height=n_rows * 32)


def _places(nodes: Sequence[kinds.NetworkNode]) -> dict[str, dict[str, Any]]:
    """Rows are staggered, so that links seldom lie on top of each other. A full one zigzags."""
    in_row, places = Counter(node.row for node in nodes), {}
    for node in nodes:
        shift = 0.2 + 0.6 * (0.5 + node.row * _GOLDEN) % 0.6
        zigzag = 0.4 * (node.place % 2 - 0.5) if in_row[node.row] > 20 else 0
        x = 0.03 + 0.94 * (node.place + shift) / in_row[node.row]
        places[node.name] = {"x": x, "y": node.row + zigzag}
    return places


def _route(drawn: Route) -> Chart:
    """In pixels, from the top left of the first layer. The prompt stands above that."""
    (tops, lanes), n_columns = drawn.layout(), len(drawn.nodes)
    room = (drawn.width - drawn.MARGIN - 12) / (n_columns + 0.4)  # the last one's loops need more
    x_of = {column.name: drawn.MARGIN + room * (column.place + 0.4) for column in drawn.nodes}
    arrows, names = Records(), Records()
    for index, arrow in reversed(list(enumerate(drawn.links))):  # as a network's are drawn
        (level, thickness, strength), start, end = (
            lanes[index],
            x_of[arrow.source],
            x_of[arrow.target],
        )
        way, tip_length = (end > start) - (end < start), 3 + 1.2 * thickness
        arrows.append(
            {"x": start, "y": level, "x2": end - way * tip_length, "end": end, "tip": arrow.label}
            | {"thickness": thickness, "category": arrow.category, "shape": _ARROW_ENDS[way]}
            | {"size": (2 * tip_length) ** 2 if way else (15 if arrow.name else 10) ** 2}
            | {"opacity": 1 if arrow.name else round(min(1, 0.3 + 2.5 * strength), 2)}
            | {"dashes": [5, 3] if arrow.weight and arrow.weight < 0 else [1, 0]}
        )
        if arrow.name:
            middle = (start + end - way * tip_length) / 2 if way else start + 6
            above = level - 6 - (thickness / 2 if way else 4)
            names.append({"x": middle, "y": above, "text": arrow.name})
    n_flows = {layer: len(its) for layer, its in drawn.by_layer().items()}
    bands: Records = [
        {"x": 0, "x2": drawn.width - 12, "y": tops[n], "y2": tops[n + 1], "text": f"L{n}"}
        | {"tip": f"layer {n}: {count(n_its, 'flow')}"}
        for n, n_its in n_flows.items()
    ]
    guides = [{"x": x, "y": -2, "y2": tops[-1]} for x in x_of.values()]

    x, y = alt.X("x:Q", scale=None), alt.Y("y:Q", scale=None)
    legend = alt.Legend(orient="bottom", title=None, symbolOpacity=1, symbolStrokeWidth=3)
    colour: Any = alt.value(_BLUE)
    if drawn.colours:
        colour = alt.Color("category:N", scale=_by_category(drawn.colours), legend=legend)
    flows = _chart(arrows).encode(y, color=colour, opacity=alt.Opacity("opacity:Q", scale=None))
    layers = {"align": "left", "baseline": "top", "dy": 2, "dx": 2, "fontSize": 11}
    layer_names = _chart([band for n, band in enumerate(bands) if n_flows[n]])
    return alt.layer(
        _chart(bands[1::2])
        .mark_rect(fill="#f4f6f8", aria=False)
        .encode(x, y, x2="x2:Q", y2="y2:Q"),
        _chart(guides).mark_rule(color=_NAMED["pale"], aria=False).encode(x, y, y2="y2:Q"),
        *_prompt(drawn.nodes, x_of, room),
        _chart([band for n, band in enumerate(bands) if not n_flows[n]])
        .mark_text(color=_GREY, aria=False, **layers)
        .encode(x, y, text="text:N"),
        layer_names.mark_text(color=_INK, **layers).encode(
            x, y, text="text:N", description="tip:N"
        ),
        flows.mark_rule().encode(
            x,
            alt.StrokeWidth("thickness:Q", scale=None),
            alt.StrokeDash("dashes:N", scale=None),
            x2="x2:Q",
            description="tip:N",
        ),
        # The page's script lights these two up with their lines, and finds them by their names.
        flows.mark_point(filled=True, aria=False)
        .encode(
            alt.X("end:Q", scale=None),
            alt.Shape("shape:N", scale=None),
            alt.Size("size:Q", scale=None),
        )
        .properties(name="ends"),
        _chart(names)
        .mark_text(fontSize=11, fontWeight="bold", color=_INK, aria=False)
        .encode(x, y, text="text:N")
        .properties(name="names"),
    ).properties(height=math.ceil(tops[-1]))


def _prompt(columns: Sequence[Column], x_of: Mapping[str, float], room: float) -> list[Chart]:
    """Each column's words, and under them its position's name. Without room, both are upright."""
    is_upright, heads = room < 60, Records()
    has_words = any(column.words for column in columns)
    n_letters = 20 if is_upright else int(room / 6.2)
    for column in columns:
        words = _fitted(column.words, n_letters, 1 if is_upright else 2, column.place == 0)
        # A stretch's brackets tell it from a position of that name, and are left to its label.
        name = column.name[1:-1] if re.fullmatch(r"\[.+\]", column.name) else column.name
        place = wrap(name, 22 if is_upright else int(room / 5.2), max_lines=2, placeholder="…")
        main, under = (words or ["-"], place) if has_words else (place, [])
        x = x_of[column.name] - (6 if is_upright and under else 0)
        heads.append({"x": x, "main": main, "under": under, "tip": column.label})
    n_under = max(len(head["under"]) for head in heads)
    for head in heads:
        head["y"] = -6 if is_upright else -8 - 12 * n_under - 14 * (len(head["main"]) - 1)
    turned = {"angle": 270, "align": "left"} if is_upright else {"baseline": "bottom"}
    size: dict[str, Any] = {"fontSize": 12, "fontWeight": "bold"} if has_words else {"fontSize": 11}
    # Letters may be wider than was reckoned with.
    size["limit"] = 150 if is_upright else room
    beside = {"dy": 12} if is_upright else {"lineHeight": 12, "dy": 2}
    chart = _chart(heads).encode(alt.X("x:Q", scale=None))
    return [
        chart.mark_text(fontSize=11, color="#59636e", aria=False, **turned, **beside).encode(
            y=alt.value(-6 if is_upright else 3 - 12 * n_under), text="under:N"
        ),
        chart.mark_text(color=_INK, lineHeight=14, **size, **turned).encode(
            alt.Y("y:Q", scale=None), text="main:N", description="tip:N"
        ),
    ]


def _fitted(words: str, n_letters: int, n_lines: int, keeps_the_end: bool) -> list[str]:
    """As lines. Of a prompt's first stretch, what matters is what leads up to the next."""
    text = " ".join(words.replace("\n", " ↵ ").split()) or visible(words)
    lines = wrap(text, n_letters)
    if len(lines) <= n_lines:
        return lines
    if keeps_the_end:
        from_the_end = wrap(text[::-1], n_letters - 1)[:n_lines]
        first, *rest = (line[::-1] for line in reversed(from_the_end))
        return [f"…{first}", *rest]
    return [*lines[: n_lines - 1], f"{lines[n_lines - 1]}…"]


_CHARTS: dict[type, Callable[[Any], Chart]] = {
    kinds.Curves: _curves,
    kinds.Heatmap: _heatmap,
    kinds.Dots: _dots,
    kinds.Bars: _bars,
    kinds.Interaction: _interaction,
    kinds.Trend: _trend,
    kinds.SizeCurve: _sizes,
    kinds.Network: _network,
    Route: _route,
}
