"""A design's conditions, as lines that are parallel where there is no interaction."""

import altair as alt

from gps_metrics.report.graphics.chart_parts import (
    COLOURS,
    Chart,
    axis_of,
    axis_title,
    chart_of,
)
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.figures import ConditionMean, Interaction


def interaction_lines(drawn: Interaction) -> Chart:
    rows = [
        {"line": each.line, "place": each.place, "y": each.mean, "low": low, "high": high}
        | {"tip": _tip(each, drawn.unit)}
        for each in drawn.means
        for low, high in [each.interval or (each.mean, each.mean)]
    ]
    lines = list(dict.fromkeys(each.line for each in drawn.means))
    places = list(dict.fromkeys(each.place for each in drawn.means))
    is_crowded = max(map(len, places)) * len(places) > 40
    x = alt.X("place:N", title=drawn.along, scale=alt.Scale(domain=places, paddingInner=0.8))
    y = alt.Y("y:Q", title=axis_title(drawn.unit), axis=axis_of(drawn.unit))
    legend = alt.Legend(orient="bottom", title=drawn.lines, columns=3) if drawn.lines else None
    by_line = alt.Scale(domain=lines)
    base = chart_of(
        rows
    ).encode(
        x.axis(labelAngle=-35 if is_crowded else 0, labelLimit=110),
        y.scale(zero=False, nice=False, padding=10),
        alt.XOffset("line:N", scale=by_line),  # side by side, so that no bar hides another
        alt.Color("line:N", scale=alt.Scale(domain=lines, range=COLOURS[1:]), legend=legend),
    )
    shape = alt.Shape("line:N", scale=by_line, legend=legend)
    return alt.layer(
        base.mark_line(strokeWidth=1.8, aria=False),
        base.mark_rule(strokeWidth=1.5, aria=False).encode(y="low:Q", y2="high:Q"),
        base.mark_point(filled=True, size=70, opacity=1).encode(shape, description="tip:N"),
    ).properties(height=200)


def interaction_key(drawn: Interaction) -> str:
    """What its marks mean."""
    averaged = f", averaged over {' and '.join(drawn.averaged)}" if drawn.averaged else ""
    return (
        f"Means of {drawn.n_items} items{averaged}. Bar: one mean's 95% interval. Bars may overlap"
        " where the paired difference is clear."
    )


def _tip(condition: ConditionMean, unit: str) -> str:
    name = ", ".join(filter(None, [condition.line, condition.place]))
    return f"{name}: {numbers.with_interval(condition.mean, condition.interval, unit)}"
