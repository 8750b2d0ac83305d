"""Results as figures outside a report: what their `.plot()` gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsFloat

import vl_convert

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.figures import Snapshot, dot_row
from gps_metrics.data.measurement import Measurement
from gps_metrics.data.word_surprisals import WordSurprisal
from gps_metrics.report import charts
from gps_metrics.report.drawing import finished, key_of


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


def series(
    title: str, values: Mapping[str, Sequence[SupportsFloat]], unit: str, notes: Sequence[str] = ()
) -> Plot:
    """Curves over layers, or a grid of heads if the series are named L0, L1 and so on."""
    plain = {name: list(map(float, row)) for name, row in values.items()}
    snapshot = Snapshot(series=plain, baseline=None, tolerance=0, unit=unit)
    chart = charts.grid(snapshot, []) if snapshot.is_grid else charts.curves(snapshot)
    return _plot(chart, title, notes)


def _plot(chart: charts.Chart, title: str, notes: Sequence[str] = ()) -> Plot:
    return Plot(title, finished(chart, title, list(notes), "").svg)
