# MOVED: this belongs in garden_path/one_sentence.py, its one caller.
from collections.abc import Mapping, Sequence
from typing import SupportsFloat

from gps_metrics.data.results.views import Plot
from gps_metrics.figures.kinds import Curve, Curves, Figure, finite


def series(
    title: str, values: Mapping[str, Sequence[SupportsFloat]], unit: str, notes: Sequence[str]
) -> Plot:
    curves = [Curve(name=name, values=list(map(finite, row))) for name, row in values.items()]
    return Plot.of(Figure(title, Curves(unit=unit, curves=curves), notes))
