"""A snapshot: series of values beside those on record, and its figures."""

import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.sweeps import Sweep, head_grid, name_of, whole_rows
from gps_metrics.data.sites import Head, Neuron, Site, parse_site
from gps_metrics.figures.kinds import Bar, Bars, Curve, Curves, Figure, Heatmap
from gps_metrics.figures.text import distance, listed, number

Series = dict[str, list[float]]
_MOST_NAMED = 8


def as_series(data: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A sweep's {site: value} as its `whole_rows`, or else as a series of one value for each."""
    if any(hasattr(value, "__iter__") for value in data.values()):
        return data
    name = data._name_of if isinstance(data, Sweep) else name_of
    series = whole_rows(data) or {name(key): [value] for key, value in data.items()}
    if sum(map(len, series.values())) < len(data):
        raise CircuitError("Two of the snapshot's sites have one name. Pass {name: value}.")
    return series


@cache
def _first_site(series: str) -> Site | None:
    """A series named for a layer, as "L5" or "L5@last", has its heads, and "L5N" its neurons."""
    name, at, position = series.partition("@")
    try:
        site = parse_site(f"{name}{'0' if name.endswith('N') else 'H0'}{at}{position}")
    except CircuitError:
        return None
    return site if isinstance(site, Head | Neuron) else None


def by_head(grid: Series) -> dict[Head, float]:
    """Each head's value in those series that are a layer's heads."""
    return {
        Head(first.layer, head): value
        for name, values in grid.items()
        if isinstance(first := _first_site(name), Head)
        for head, value in enumerate(values)
    }


class ComparedValue(NamedTuple):
    """One value of a series, beside that on record."""

    series: str
    place: int
    now: float
    recorded: float

    @property
    def change(self) -> float:
        return self.now - self.recorded


class Snapshot(BaseModel):
    """Curves, or a grid of heads if the series are named L0, L1 and so on."""

    series: Series
    baseline: Series | None
    tolerance: float
    unit: str = "share"
    # What a curve runs over.
    over: str = "layer"
    # Of the change in its `worst_departure`, paired by item, if the baseline has the same items.
    worst_interval: tuple[float, float] | None = Field(default=None, exclude_if=operator.not_)

    @property
    def is_grid(self) -> bool:
        """One value under "L5" may as well be that layer's, and so is not called a head's."""
        firsts = map(_first_site, self.series)
        are_layers = all(isinstance(site, Head) and site.position is None for site in firsts)
        return are_layers and not self.is_of_single_values

    def along(self, name: str) -> str:
        """What that series runs over. Beside curves, a sweep may have rows of heads or neurons."""
        first = _first_site(name)
        return self.over if first is None else "head" if isinstance(first, Head) else "neuron"

    @property
    def is_of_single_values(self) -> bool:
        return all(len(values) == 1 for values in self.series.values())

    def mismatched(self) -> list[str]:
        """The series that only one side has, or that differ in length."""
        if self.baseline is None:
            return []
        new, old = self.series, self.baseline
        return [
            name
            for name in old | new
            if name not in old or name not in new or len(old[name]) != len(new[name])
        ]

    def cells(self) -> list[ComparedValue]:
        """Every value that the baseline has too."""
        was = self._comparable
        return [
            ComparedValue(name, place, now, recorded)
            for name, values in self.series.items()
            if name in was
            for place, (now, recorded) in enumerate(zip(values, was[name], strict=True))
        ]

    def departures(self) -> list[ComparedValue]:
        return [cell for cell in self.cells() if abs(cell.change) > self.tolerance]

    def worst_departure(self) -> ComparedValue | None:
        return max(self.departures(), key=lambda cell: abs(cell.change), default=None)

    def name_of(self, cell: ComparedValue) -> str:
        """Such as "L6H7", or "quoted, layer 12"."""
        if self.is_grid:
            return f"{cell.series}H{cell.place}"
        if self.is_of_single_values:
            return cell.series
        return f"{cell.series}, {self.along(cell.series)} {cell.place}"

    def figures(self, title: str, caption: str, chosen: Sequence[Head]) -> list[Figure]:
        """Bars, curves, or a grid with the `chosen` heads outlined and then any change in it."""
        worst_first = sorted(self.departures(), key=lambda cell: -abs(cell.change))
        moved = listed(list(map(self.name_of, worst_first)), _MOST_NAMED)
        tolerance = distance(self.tolerance, self.unit)
        if self.is_of_single_values:
            bars = [Bar(name=name, value=value) for name, (value,) in self.series.items()]
            note = f"Moved by over {tolerance}, {moved}" if moved else ""
            return [Figure(title, Bars(unit=self.unit, bars=bars, note=note), caption=caption)]
        if not self.is_grid:
            rings = "; rings: outside it" if moved else ""
            curves = self._curves(f"Shaded: the baseline ± {tolerance}{rings}")
            return [Figure(title, curves, caption=caption or f"Each curve's value by {self.over}.")]

        now, was = by_head(self.series), by_head(self._comparable)
        grid = self._grid(now, "", chosen)
        if chosen:
            grid.note = f"Outlined: the chosen heads, {listed(list(map(str, chosen)), _MOST_NAMED)}"
        figures = [Figure(title, grid, caption=caption or "Each square is one head's value.")]
        if moved:
            changes = {head: now[head] - recorded for head, recorded in was.items()}
            outside = [head for head, change in changes.items() if abs(change) > self.tolerance]
            grid = self._grid(changes, "change", outside)
            grid.note = f"Outlined: moved by over {tolerance}, {moved}"
            about = "Each head's value now, less its value on record."
            figures.append(Figure(f"{title}: change from the baseline", grid, caption=about))
        return figures

    @property
    def _comparable(self) -> Series:
        """The baseline's series that this run has too, and at the same length."""
        mismatched = self.mismatched()
        return {name: row for name, row in (self.baseline or {}).items() if name not in mismatched}

    def _curves(self, about_the_baseline: str) -> Curves:
        was = self._comparable
        curves = [
            Curve(name=name, over=self.along(name), values=list(values), on_record=was.get(name))
            for name, values in self.series.items()
        ]
        note = about_the_baseline if was else ""
        return Curves(unit=self.unit, curves=curves, tolerance=self.tolerance, note=note)

    def _grid(self, values: Mapping[Head, float], measure: str, marked: Sequence[Head]) -> Heatmap:
        labels = {head: number(now, self.unit) for head, now in by_head(self.series).items()}
        for head, recorded in by_head(self._comparable).items():
            labels[head] += f" (on record: {number(recorded, self.unit)})"
        return head_grid(values, self.unit, measure, labels=labels, outlined=marked)
