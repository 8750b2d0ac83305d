"""The share of a change that each part's old weights undo."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from gps_metrics.report.graphics.chart_parts import BLUE, GREY, INK, Chart, axis_of, chart_of
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.figures import Share

_MOST_BARS = 12


def share_bars(shares: Sequence[Share]) -> tuple[Chart, list[str]]:
    """A bar for each of the largest, and what the marks mean."""
    largest = sorted(shares, key=lambda each: -abs(each.value))[:_MOST_BARS]
    rows: list[dict[str, Any]] = [
        {"part": each.parts, "x": each.value, "low": low, "high": high}
        | {"colour": BLUE if each.is_culprit else GREY, "tip": _tip(each)}
        for each in sorted(largest, key=lambda each: -each.value)
        for low, high in [each.interval or (each.value, each.value)]
    ]
    x = alt.X("x:Q", title="share of the change undone", axis=axis_of("share"))
    y = alt.Y("part:N", title=None, scale=alt.Scale(domain=[row["part"] for row in rows]))
    y = y.axis(ticks=False, labelLimit=130)
    chart = alt.layer(
        chart_of([{"x": 1}]).mark_rule(color=GREY, strokeDash=[4, 3], aria=False).encode(x),
        chart_of(rows)
        .mark_bar()
        .encode(x, y, alt.Color("colour:N", scale=None), description="tip:N"),
        chart_of(rows).mark_rule(color=INK, aria=False).encode(alt.X("low:Q"), y, x2="high:Q"),
    )
    key = ["Blue: a culprit."] * any(each.is_culprit for each in shares)
    key += ["Line: the 95% interval. Dashed: the whole change."]
    key += [f"The {len(rows)} largest of {len(shares)}."] * (len(rows) < len(shares))
    return chart.properties(height=20 * len(rows)), [" ".join(key)]


def _tip(share: Share) -> str:
    return f"{share.parts}: {numbers.with_interval(share.value, share.interval, 'share')}"
