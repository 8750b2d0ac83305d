"""The colours, axes and data that charts share."""

from collections.abc import Sequence
from typing import Any

import altair as alt

Chart = Any
# In pixels, with axes and titles. A phone shows the first unscaled, so that text keeps its size.
WIDTH, PAGE_WIDTH = 360, 1100
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ["#8a8f98", "#0072b2", "#e69f00", "#009e73", "#cc4f8f", "#56b4e9", "#d55e00", "#000000"]
BLUE, RED, GREY, INK = "#0072b2", "#c2410c", "#8a8f98", "#1c2128"


def chart_of(rows: list[dict[str, Any]]) -> Chart:
    return alt.Chart({"values": rows})


def distinct(labels: Sequence[str]) -> list[str]:
    """A scale merges equal labels, so repeats get zero-width spaces."""
    return [label + "\u200b" * labels[:n].count(label) for n, label in enumerate(labels)]


def format_of(unit: str) -> str:
    return "~%" if unit == "share" else "~g"


def axis_of(unit: str, ticks: int = 5) -> Any:
    return alt.Axis(format=format_of(unit), tickCount=ticks)


def axis_title(unit: str) -> str | None:
    return {"share": "share of the effect", "number": None}.get(unit, unit)


def shades(values: Sequence[float], title: str, unit: str, signed: bool = True) -> Any:
    """The colour of a cell by its field "v": blue above 0 and, if `signed`, red below it."""
    reach = max(map(abs, values), default=0) or 1
    stops = {-reach: RED, 0: "#f8f8f8", reach: BLUE} if signed else {0: "#f8f8f8", reach: BLUE}
    scale = alt.Scale(domain=list(stops), range=list(stops.values()), interpolate="lab")
    legend = alt.Legend(
        orient="bottom", title=title, titleOrient="left", format=format_of(unit), tickCount=3
    )
    return alt.Color("v:Q", scale=scale, legend=legend)
