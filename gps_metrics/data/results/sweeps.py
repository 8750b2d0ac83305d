"""What a sweep gives: a measurement for each site, and the figure that suits those sites."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.results.measurement import Measurement, dot_row, has_estimates
from gps_metrics.data.results.views import Plot, Plottable, data_frame
from gps_metrics.data.sites import Flow, Head, Site
from gps_metrics.figures import text
from gps_metrics.figures.drawing import draw
from gps_metrics.figures.kinds import (
    Content,
    Curve,
    Curves,
    Dots,
    Figure,
    HeatCell,
    Heatmap,
    Tabular,
    finite,
    layer_grid,
)

Result = TypeVar("Result")
_MOST_CURVES, _MOST_ROWS_OF_DOTS, _MOST_IN_A_TABLE = 8, 32, 12
# Fewer sites are better seen item by item.
_FEWEST_FOR_ROWS = 5


class BySite(dict[Any, Result]):
    """A dict from each site, or tuple of sites, to a result. Names serve as keys too."""

    def __missing__(self, key: Any) -> Result:
        matches = self._keys_named(key)
        if len(matches) != 1:
            some = ", ".join(map(name_of, (matches or list(self))[:4]))
            raise KeyError(f"{name_of(key)} names {len(matches)} of the sites here, such as {some}")
        return self[matches[0]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._keys_named(key)) == 1

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _keys_named(self, key: object) -> list[Any]:
        """A site's position need not be named, if that leaves no doubt."""
        name, keys = name_of(key), [each for each in self if not _are_other_sites(each, key)]
        exact = [each for each in keys if name_of(each) == name]
        return exact or [each for each in keys if name_of(each).partition("@")[0] == name]


def _are_other_sites(one: object, other: object) -> bool:
    if isinstance(one, Site) and isinstance(other, Site):
        return one.unique_name != other.unique_name
    return False


def name_of(key: object) -> str:
    """How a key is shown."""
    return " + ".join(map(str, key)) if isinstance(key, tuple) else str(key)


@dataclass(frozen=True)
class PlotLabels:
    """What its plot says besides the numbers."""

    title: str = "Each site's effect"
    measure: str = ""
    # The prompts' token at a position, and a text for a key's cell of a heatmap.
    tokens: Mapping[Any, str] = field(default_factory=dict)
    cells: Mapping[Any, str] = field(default_factory=dict)


class Sweep(BySite[Measurement], Plottable):
    """A dict from each site, or tuple of sites, to its measurement. Names serve as keys too."""

    _labels = PlotLabels()

    def top(self, count: int | None = None) -> "Sweep":
        """The `count` largest in size, of either sign, from the largest down. By default, all."""
        if count is not None and count < 1:
            raise CircuitError(f"top({count}) would leave nothing. Ask for 1 or more.")
        self._require_numbers()
        ranked = sorted(self, key=lambda key: -abs(self[key].value))
        largest = Sweep((key, self[key]) for key in ranked[:count])
        largest._labels = self._labels
        return largest

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each site: its value and its 95% interval."""
        return data_frame([_row(key, name, self[key]) for key, name in self._names().items()])

    def plot(self, *, curves: bool = False) -> Plot:
        """A heatmap of sites by positions, a grid of heads, or curves over layers; or else its
        largest sites. With `curves`, up to 8 positions get a curve each in place of the heatmap.
        """
        return Plot.of(self._figure(curves))

    def _require_numbers(self) -> None:
        """In a picture a NaN would look like no effect."""
        undefined = [name_of(key) for key, measured in self.items() if math.isnan(measured.value)]
        raise_all([f"{name} is NaN, so it has no rank. Mend its value." for name in undefined])

    def _name_of(self, key: Any) -> str:
        return name_of(key)

    def _names(self) -> dict[Any, str]:
        """How each key is shown. Two directions may have one name, and are then numbered."""
        return dict(zip(self, text.distinct_names(list(map(self._name_of, self))), strict=True))

    def _figure(self, curves: bool = False) -> Figure:
        self._require_numbers()
        units = {each.unit for each in self.values()}
        if len(units) != 1:
            raise CircuitError(
                f"The sweep has measurements in {len(units)} units, and a figure has one. Pass"
                " those of one unit."
            )
        unit = units.pop()
        by_position = None if curves else _by_position(self, unit)
        content = by_position or _by_layer(self, unit) or _largest(self, unit)
        return Figure(self._labels.title, content, estimated=has_estimates(self.values()))

    def _repr_html_(self) -> str | None:
        names, largest = self._names(), self.top(_MOST_IN_A_TABLE)
        rows = [
            {
                "site": names[key],
                "effect": text.with_unit(each.value, each.unit),
                "95% CI": text.from_to(each.interval, each.unit),
            }
            for key, each in largest.items()
        ]
        of_all = f": the {len(rows)} largest of {len(self)}" if len(rows) < len(self) else ""
        title, is_estimate = self._labels.title + of_all, has_estimates(self.values())
        return draw(Figure(title, Tabular(rows=rows), estimated=is_estimate))


def _row(key: Any, name: str, measured: Measurement) -> dict[str, Any]:
    low, high = measured.interval or (None, None)
    return {
        "site": name,
        "layer": getattr(key, "layer", None),
        "head": getattr(key, "head", None),
        "position": getattr(key, "position", None),
        "value": measured.value,
        "low": low,
        "high": high,
        "unit": measured.unit,
        "estimated": measured.estimated,
    }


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


def _by_position(swept: Sweep, unit: str) -> Heatmap | None:
    """Its sites by their positions, if there are several of each."""
    sites, labels = list(swept), swept._labels
    if not all(isinstance(site, Site) and site.position is not None for site in sites):
        return None
    # A search finds another direction at each position, so those share the row of their site.
    is_one_in_each = len({(site.host.name, site.position) for site in sites}) == len(sites)
    row_of = {site: (site.host if is_one_in_each else site).name for site in sites}
    rows = list(dict.fromkeys(row_of[site] for site in sorted(sites, key=lambda x: x.depth)))
    positions = list(dict.fromkeys(site.position for site in sites))
    are_apart = len({(row_of[site], site.position) for site in sites}) == len(sites)
    if not (are_apart and all(1 < len(axis) <= Heatmap.MOST_ROWS for axis in (rows, positions))):
        return None
    cells = [
        HeatCell(
            row=rows.index(row_of[site]),
            column=positions.index(site.position),
            value=measured.value,
            text=text.visible(labels.cells.get(site, "")),
        )
        for site, measured in swept.items()
        if math.isfinite(measured.value)
    ]
    return Heatmap(
        unit=unit,
        measure=labels.measure or {"number": "value"}.get(unit, unit),
        row_title="site",
        column_title="position",
        rows=rows,
        columns=[
            f"{at} {text.visible(labels.tokens[at])}"
            if labels.tokens.get(at) is not None
            else str(at)
            for at in positions
        ],
        cells=cells,
        note="In each cell: its likeliest token." if labels.cells else "",
    )


def _by_layer(swept: Sweep, unit: str) -> Content | None:
    """A grid of heads, or a few curves, if its sites fill those."""
    rows, measure = whole_rows(swept), swept._labels.measure
    if not rows or len(swept) < _FEWEST_FOR_ROWS:
        return None
    is_of_heads = all(isinstance(site, Head | Flow) for site in swept)
    if is_of_heads and len({(site.source, site.position) for site in swept}) == 1:
        return head_grid({site: each.value for site, each in swept.items()}, unit, measure)
    if len(rows) > _MOST_CURVES or any("{}" in site.host.suffix for site in swept):
        return None
    curves = [Curve(name=name, values=list(map(finite, row))) for name, row in rows.items()]
    return Curves(unit=unit, measure=measure, curves=curves)


def _largest(swept: Sweep, unit: str) -> Dots:
    """All its sites in their own order or, of too many, the largest from the top down."""
    is_cut, names = len(swept) > _MOST_ROWS_OF_DOTS, swept._names()
    shown = swept.top(_MOST_ROWS_OF_DOTS) if is_cut else swept
    return Dots(
        unit=unit,
        axis=swept._labels.measure or None,
        rows=[dot_row(names[key], each) for key, each in shown.items()],
        note=f"The {len(shown)} largest of {len(swept)}." if is_cut else "",
    )


def head_grid(
    values: Mapping[Head, float],
    unit: str,
    measure: str = "",
    *,
    labels: Mapping[Head, str] | None = None,
    outlined: Sequence[Head] = (),
) -> Heatmap:
    """A square for each head. Pointing at one gives its value, or else its `labels`."""
    layers = sorted({head.layer for head in values})
    cells = [
        HeatCell(
            row=layers.index(head.layer),
            column=head.head,
            value=value,
            label=f"{head.name}: {labels[head] if labels else text.number(value, unit)}",
            is_outlined=head in outlined,
        )
        for head, value in values.items()
        if math.isfinite(value)
    ]
    n_heads = max((head.head for head in values), default=0) + 1
    return layer_grid(layers, range(n_heads), cells, unit=unit, measure=measure)
