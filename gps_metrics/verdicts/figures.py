"""What a claim's attachments hold, by kind."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, SupportsFloat

from pydantic import BaseModel, Field

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.designs import conditions_of, levels_of, require_factor
from gps_metrics.data.results.blame import Blame, Outcome, as_weight_parts, parts_in_words
from gps_metrics.data.results.by_site import name_of
from gps_metrics.data.results.circuit_files import StoredCircuit
from gps_metrics.data.results.contrasts import require_design
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Site
from gps_metrics.verdicts.heatmaps import Heatmap

Series = dict[str, list[float]]


def finite(number: SupportsFloat) -> float | None:
    """A plain float, as JSON and xdist need; None stands for NaN and infinity."""
    return float(number) if math.isfinite(number) else None


def weights_of(share: Measurement) -> list[float] | None:
    return list(map(float, share._weights)) if share._weights else None


def marked(title: str, values: Iterable[object]) -> str:
    """The title, which says so if any of the values is an estimate."""
    has_estimates = any(getattr(each, "estimated", False) for each in values)
    return f"{title} (estimate)".lstrip() if has_estimates else title


def as_series(data: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A sweep's {site: value} as its `whole_rows`, or else as a series of one value for each."""
    if any(hasattr(value, "__iter__") for value in data.values()):
        return data
    series = whole_rows(data) or {name_of(key): [value] for key, value in data.items()}
    if sum(map(len, series.values())) < len(data):
        raise CircuitError("Two of the snapshot's sites have one name. Pass {name: value}.")
    return series


def whole_rows(data: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """{site: value} as a grid of heads, or as a curve for each kind of site and position.

    It is empty unless the sites fill those rows from their start, each in a place of its own.
    """
    if not all(isinstance(site, Site) for site in data):
        return {}
    rows: dict[str, dict[int, Any]] = defaultdict(dict)
    for site, value in sorted(data.items(), key=lambda entry: entry[0].layer):
        # Kinds of which a layer has many get a row for each layer, and the others one row.
        if "{}" in site.suffix:
            name, place = site.name.removesuffix(str(site.part)).removesuffix("H"), site.part
        else:
            name, place = site.suffix or f"{site.host.suffix} direction", site.layer
        placed = site.position is not None and len({each.position for each in data}) > 1
        rows[f"{name}@{site.position}" if placed else name][place] = value
    has_gaps = any(set(range(max(row))) - set(row) for row in rows.values())
    if has_gaps or sum(map(len, rows.values())) < len(data):
        return {}
    return {name: [row[place] for place in sorted(row)] for name, row in rows.items()}


class Cell(NamedTuple):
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
        return all(re.fullmatch(r"L[0-9]+", name) for name in self.series)

    def along(self, name: str) -> str:
        """What that series runs over. Beside curves, a sweep may have rows of heads or neurons."""
        row_of_layer = re.fullmatch(r"L[0-9]+(N?)(@.*)?", name)
        return ("neuron" if row_of_layer[1] else "head") if row_of_layer else self.over

    @property
    def is_of_single_values(self) -> bool:
        return not self.is_grid and all(len(values) == 1 for values in self.series.values())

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

    def cells(self) -> list[Cell]:
        """Every value that the baseline has too."""
        shared = [name for name in self.series if self.baseline and name not in self.mismatched()]
        return [
            Cell(name, place, now, recorded)
            for name in shared
            for place, (now, recorded) in enumerate(
                zip(self.series[name], (self.baseline or {})[name], strict=True)
            )
        ]

    def departures(self) -> list[Cell]:
        return [cell for cell in self.cells() if abs(cell.change) > self.tolerance]

    def worst_departure(self) -> Cell | None:
        return max(self.departures(), key=lambda cell: abs(cell.change), default=None)


class DotRow(BaseModel):
    """A dot for each item of a measurement, with its mean; or for each of several measurements."""

    label: str
    of: Literal["items", "draws"]
    dots: list[tuple[str, float | None]]
    mean: float | None = None
    interval: tuple[float, float] | None = None
    # For shares: what they are divided by, and that for each dot, scaled to a mean of 1.
    divisor: str = "total"
    weights: list[float] | None = None


def dot_row(label: str, row: Measurement | Sequence[Measurement]) -> DotRow:
    """A measurement's items, or several measurements' means, as they are drawn."""
    label = marked(label, [row] if isinstance(row, Measurement) else row)
    if not isinstance(row, Measurement):
        return DotRow(label=label, of="draws", dots=[(draw.method, finite(draw)) for draw in row])
    mean = finite(row)
    return DotRow(
        label=label,
        of="items",
        dots=[(str(item), finite(value)) for item, value in row.by_item.items()],
        mean=mean,
        interval=None if mean is None else row.interval,
        divisor=row._divisor,
        weights=None if row._from_gaps else weights_of(row),
    )


class Dots(BaseModel):
    unit: str
    axis: str | None
    rows: list[DotRow]


class ConditionMean(BaseModel):
    """`line` and `place` are its levels of an interaction plot's two factors."""

    line: str
    place: str
    mean: float | None
    interval: tuple[float, float] | None


class Interaction(BaseModel):
    """A mean for each condition: a line for each level of one factor, along those of another."""

    unit: str
    lines: str  # empty if there is one factor
    along: str
    averaged: list[str]
    n_items: int
    means: list[ConditionMean]


def interaction_of(measured: Measurement, factors: Sequence[str]) -> Interaction:
    """For those factors of its design, as in `Measurement.plot`."""
    cells = measured._sample.cells
    require_design(cells, list(measured.by_item))
    levels = levels_of(cells.values())
    shown = [require_factor(name, levels) for name in factors or list(levels)[:2]]
    if len(shown) > 2 or len(set(shown)) < len(shown):
        raise CircuitError("An interaction plot shows one factor, or two that differ. Name those.")
    lines, along = ["", *shown][-2:]
    means = []
    for condition in conditions_of({name: levels[name] for name in shown}):
        in_it = measured.contrast(**condition)
        mean = finite(in_it)
        interval = None if mean is None else in_it.interval
        line, place = condition.get(lines, ""), condition[along]
        means.append(ConditionMean(line=line, place=place, mean=mean, interval=interval))
    return Interaction(
        unit=measured.unit,
        lines=lines,
        along=along,
        averaged=[name for name in levels if name not in shown and len(levels[name]) > 1],
        n_items=len({cell.item for cell in cells.values()}),
        means=means,
    )


class Words(BaseModel):
    """For each name, a share for each word."""

    words: list[str]
    shares: dict[str, list[float | None]]


class Share(BaseModel):
    """Of a change, what some parts' old weights undo."""

    parts: str
    value: float
    interval: tuple[float, float] | None
    is_culprit: bool


class Blamed(BaseModel):
    """What --circuit-blame found for a claim. It has no `outcome` if something stopped it."""

    # For a snapshot, which of its values.
    subject: str = ""
    summary: str
    outcome: Outcome | None = None
    runs: int = 0
    shares: list[Share] = []


def shares_of(found: Blame) -> list[Share]:
    return [
        Share(
            parts=parts_in_words(parts),
            value=share.value,
            interval=share.interval,
            is_culprit=as_weight_parts(parts)[0] in found.culprits,
        )
        for parts, share in found.items()
    ]


SCHEMAS: dict[str, Any] = {
    "table": list[dict[str, Any]],
    "snapshot": Snapshot,
    "dots": Dots,
    "interaction": Interaction,
    "words": Words,
    "circuit": StoredCircuit,
    "heatmap": Heatmap,
}
