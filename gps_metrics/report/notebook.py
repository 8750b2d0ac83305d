"""Results outside a report: what their `.plot()` gives, and how Jupyter shows them."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import SupportsFloat

import vl_convert

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.blame import Blame
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.results.word_surprisals import WordSurprisal
from gps_metrics.report.graphics import charts
from gps_metrics.report.graphics.blame_chart import share_bars
from gps_metrics.report.graphics.chart_parts import WIDTH
from gps_metrics.report.graphics.circuit_chart import circuit_drawn, sizes_drawn
from gps_metrics.report.graphics.drawing import key_of
from gps_metrics.report.graphics.finishing import finished
from gps_metrics.report.graphics.heatmap_chart import heatmap_drawn
from gps_metrics.report.graphics.interaction_chart import interaction_key, interaction_lines
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.figures import (
    Snapshot,
    dot_row,
    interaction_of,
    marked,
    shares_of,
    whole_rows,
)
from gps_metrics.verdicts.heatmaps import Heatmap, heatmap_of_attention, heatmap_of_sweep

_MOST_ROWS = 12


@dataclass(frozen=True)
class Plot:
    """A figure. Jupyter shows it, and `save` writes it."""

    title: str
    svg: str = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Write it as SVG, PNG or PDF, by the path's ending."""
        path = Path(path).expanduser()
        converters: dict[str, Callable[[str], bytes]] = {
            ".svg": str.encode,
            ".png": lambda svg: vl_convert.svg_to_png(svg, scale=3),
            ".pdf": vl_convert.svg_to_pdf,
        }
        if path.suffix.lower() not in converters:
            raise CircuitError(
                f"{path}: a plot is not saved like that. End it in .svg, .png or .pdf."
            )
        try:
            path.write_bytes(converters[path.suffix.lower()](self.svg))
        except OSError as error:
            raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None

    def _repr_svg_(self) -> str:
        return self.svg


def word_bars(words: Sequence[WordSurprisal]) -> Plot:
    """A bar for each word of one sentence."""
    chart = charts.bars([row.word for row in words], [row.bits for row in words], "bits")
    return _plot(chart, f"Surprisal by word, item {words[0].item}")


def dots(title: str, rows: Mapping[str, Measurement], notes: Sequence[str] = ()) -> Plot:
    """A row of dots for each measurement. They have one unit."""
    drawn = [dot_row(label, row) for label, row in rows.items()]
    chart = charts.dots(drawn, next(iter(rows.values())).unit, None, [])
    return _plot(chart, title, [*notes, *key_of(drawn)])


def interaction(measured: Measurement, factors: Sequence[str]) -> Plot:
    """Each condition's mean, with a line for each level of the first of two factors."""
    drawn, title = interaction_of(measured, factors), measured.method or "A measurement"
    return _plot(interaction_lines(drawn), marked(title, [measured]), [interaction_key(drawn)])


def series(
    title: str,
    values: Mapping[str, Sequence[SupportsFloat]],
    unit: str,
    notes: Sequence[str] = (),
    measure: str = "",
) -> Plot:
    """Curves over layers, or a grid of heads if the series are named L0, L1 and so on."""
    plain = {name: list(map(float, row)) for name, row in values.items()}
    snapshot = Snapshot(series=plain, baseline=None, tolerance=0, unit=unit)
    chart = charts.grid(snapshot, []) if snapshot.is_grid else charts.curves(snapshot, measure)
    return _plot(chart, title, notes)


def sweep(measured: Sweep, curves: bool = False) -> Plot:
    """A heatmap, a grid or curves where the sites make one, and else dots for the largest."""
    first, title = next(iter(measured.values())), marked(measured._labels.title, measured.values())
    if not curves and (by_position := heatmap_of_sweep(measured)):
        return _heatmap(by_position, title)
    rows = whole_rows(measured)
    if rows and len(measured) > 4 and _is_drawable(rows):
        return series(title, rows, first.unit, measure=measured._labels.measure)
    largest = _largest_by_name(measured)
    return dots(_title_of(largest, measured), largest)


def _largest_by_name(measured: Sweep) -> dict[str, Measurement]:
    names = measured._names()
    return {names[key]: each for key, each in measured.top(_MOST_ROWS).items()}


def _title_of(shown: Sized, measured: Sweep) -> str:
    of_all = f": the {len(shown)} largest of {len(measured)}" * (len(shown) < len(measured))
    return measured._labels.title + of_all


def _is_drawable(rows: Mapping[str, Sequence[object]]) -> bool:
    """As a grid that starts at layer 0, or as a few curves."""
    is_grid = list(rows) == [f"L{layer}" for layer in range(len(rows))]
    return is_grid or (len(rows) <= 8 and not any(name.startswith("L") for name in rows))


def attention(pattern: AttentionPattern) -> Plot:
    """A row for each token that attends."""
    return _heatmap(heatmap_of_attention(pattern), f"Attention of {pattern.head}")


def _heatmap(drawn: Heatmap, title: str) -> Plot:
    chart, key, width = heatmap_drawn(drawn)
    return _plot(chart, title, key, width)


def circuit(drawn: Circuit) -> Plot:
    """Its graph, or its grid of nodes."""
    chart, key, width = circuit_drawn(drawn)
    return _plot(chart, str(drawn).capitalize(), key, width)


def circuit_sizes(drawn: Circuit) -> Plot:
    """Faithfulness against size."""
    chart, key, width = sizes_drawn(drawn)
    return _plot(chart, "Faithfulness by size", key, width)


def blame(found: Blame) -> Plot:
    """A bar for each of the largest shares."""
    chart, key = share_bars(shares_of(found))
    return _plot(chart, "What each part's old weights undo", key)


def measurement_summary(measured: Measurement) -> str:
    """HTML: the value, its interval and how it was found."""
    value, interval = _value_and_interval(measured)
    spread = f" (95% CI {interval})" if interval else ""
    return (
        f"<p><strong>{marked(value, [measured])}</strong>{spread}, {len(measured.by_item)} items"
        f"<br><small>{escape(measured.method)}</small></p>"
    )


def sweep_table(measured: Sweep) -> str:
    """HTML: its largest effects."""
    largest = _largest_by_name(measured)
    rows = [(escape(name), *_value_and_interval(each)) for name, each in largest.items()]
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return (
        f"<table><caption>{_title_of(largest, measured)}</caption><tr><th>site</th>"
        f"<th>{marked('effect', measured.values())}</th><th>95% CI</th></tr>{body}</table>"
    )


def text_table(method: str, rows: Sequence[Mapping[str, str]]) -> str:
    """HTML: texts as they are, with their line breaks and spaces."""
    # Jupyter would read what stands between dollar signs as maths, but not within <pre>.
    cell = (
        '<td style="text-align: left"><pre style="white-space: pre-wrap; margin: 0">{}</pre></td>'
    )
    header = "".join(f'<th style="text-align: left">{escape(name)}</th>' for name in rows[0])
    body = "".join(
        f"<tr>{''.join(cell.format(escape(text)) for text in row.values())}</tr>" for row in rows
    )
    return f"<table><caption>{escape(method)}</caption><tr>{header}</tr>{body}</table>"


def direction_summary(direction: Direction) -> str:
    """HTML: where it is, and what was measured of it on holdout."""
    facts = f"rank {len(direction.vectors)}, length {direction.length:.3g}"
    measured = "".join(map(measurement_summary, direction._measured.values()))
    return f"<p><strong>{escape(str(direction))}</strong>, {facts}</p>{measured}"


def _value_and_interval(measured: Measurement) -> tuple[str, str]:
    unit = measured.unit
    value = numbers.with_unit(measured.value, unit)
    return escape(value), " to ".join(numbers.number(end, unit) for end in measured.interval or ())


def _plot(chart: charts.Chart, title: str, notes: Sequence[str] = (), width: int = WIDTH) -> Plot:
    return Plot(title, finished(chart, title, list(notes), "", width).svg)
