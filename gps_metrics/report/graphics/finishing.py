"""From a chart to a finished figure: SVG that needs no script, and says by itself what it shows."""

import re
from itertools import chain, count
from textwrap import wrap
from typing import Any, NamedTuple

import vl_convert

from gps_metrics.report.graphics.chart_parts import WIDTH, Chart
from gps_metrics.verdicts.record import Group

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


class Figure(NamedTuple):
    name: str  # for a file
    svg: str
    caption: str
    group: Group | None = None
    is_wide: bool = False  # than a phone


def with_own_names(figures: list[Figure]) -> list[Figure]:
    """Figures that would share a file name are numbered."""
    named: dict[str, Figure] = {}
    for figure in figures:
        candidates = chain([figure.name], (f"{figure.name}-{number}" for number in count(2)))
        name = next(name for name in candidates if name not in named)
        named[name] = figure._replace(name=name)
    return list(named.values())


def finished(
    chart: Chart, title: str, notes: list[str], caption: str, width: int = WIDTH
) -> Figure:
    """The chart as SVG, under its title and notes."""
    # Vega does not wrap text. A letter is up to 7.5 px wide in a title, and 6.3 px below it.
    subtitle = [line for note in notes for line in wrap(note, int(width / 6.3))]
    heading = {"text": wrap(title, int(width / 7.5)) or "", "subtitle": subtitle or ""}
    frame = {
        "width": width,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "padding": 6,
        "background": "white",
    }
    spec = chart.to_dict(validate=False) | frame | {"title": heading, "config": _STYLE}
    svg = vl_convert.vegalite_to_svg(_renderable(spec), allowed_base_urls=[])
    # Where the reader has none of those fonts, a wider stand-in is scaled to the room that was
    # measured.
    svg = svg.replace("<svg ", '<svg style="font-size-adjust: ch-width 0.556" ', 1)
    name = "-".join(re.findall(r"\w+", title.lower()))[:80] or "figure"
    return Figure(name, svg, caption, is_wide=width > WIDTH)


def _renderable(spec: Any) -> Any:
    """A control character aborts the renderer's whole process, and Vega takes some titles for its
    own signals.
    """
    if isinstance(spec, dict):
        return {key: _renderable(value) for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return list(map(_renderable, spec))
    if isinstance(spec, str):
        return (
            spec + "\u2060"
            if _IN_EVERY_JS_OBJECT.fullmatch(spec)
            else _NOT_IN_XML.sub("\ufffd", spec)
        )
    return spec
