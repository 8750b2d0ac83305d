"""What a figure can show, as plain data. `run.json` stores these as they are.

A mark's `label` is what a reader is told on pointing at it. A value of None is NaN, or unknown.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, SupportsFloat

from pydantic import BaseModel, ConfigDict, Field

from gps_metrics.figures.text import Ends, marks

Colour = Literal["blue", "red", "green", "orange", "grey", "pale"]
# In pixels, with axes and titles. A phone shows the first unscaled, so that text keeps its size.
WIDTH, PAGE_WIDTH = 360, 1100


def finite(number: SupportsFloat) -> float | None:
    """A plain float, as JSON and xdist need; None stands for NaN and infinity."""
    return float(number) if math.isfinite(number) else None


def _optional(default: Any) -> Any:
    """A field that a record leaves out while it is empty."""
    return Field(default=default, exclude_if=operator.not_)


class _Data(BaseModel):
    model_config = ConfigDict(defer_build=True)  # pytest loads this module in every project


class Content(_Data):
    """A kind of figure. `kind` is its name in a record, and `about` its caption by default."""

    kind: ClassVar[str]
    about: ClassVar[str] = ""
    # Written under the title.
    note: str = _optional("")

    @property
    def key(self) -> str:
        """What its marks mean, where no axis or legend says it."""
        return ""

    @property
    def width(self) -> int:
        """In pixels."""
        return WIDTH

    def for_a_phone(self) -> "Content | None":
        """The same in less width, if it is too wide for a phone and can do with less."""
        return None


@dataclass(frozen=True)
class Figure:
    """A chart or a table. `notes` go under its title, such as the model that it is of."""

    title: str
    content: Content
    notes: Sequence[str] = ()
    caption: str = ""
    # Its values come from gradients.
    estimated: bool = False

    @property
    def heading(self) -> str:
        """The title, which says so if the values are estimates."""
        return (self.title + marks(self.estimated)).lstrip()


class Tabular(Content):
    """A table. `units` are those of some columns.

    The column `flag` says what is wrong with a row, and is empty in the others.
    """

    kind = "table"
    rows: list[dict[str, Any]]
    units: dict[str, str] = {}
    flag: str | None = None

    @property
    def flagged(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if self.flag is not None and row.get(self.flag)]


class Curve(_Data):
    name: str
    # What it runs over, from 0.
    over: str = "layer"
    values: list[float | None]
    on_record: list[float] | None = None


class Curves(Content):
    """`measure` names the values, where their unit does not. `tolerance` is around the record."""

    kind, about = "curves", "Each curve's value by layer."
    unit: str
    measure: str = ""
    curves: list[Curve]
    tolerance: float = 0


class HeatCell(_Data):
    row: int
    column: int
    value: float
    # Written in it, such as the token that a lens reads there.
    text: str = ""
    # By default its row, its column and its value.
    label: str = _optional("")
    is_outlined: bool = _optional(False)
    # One of the heatmap's `colours`.
    category: str = _optional("")


class Heatmap(Content):
    """`measure` names the colour scale. A cell that was not measured is left out."""

    kind, about = "heatmap", "Each square is one value. A stronger colour is larger."
    # More rows or columns would be too small to read, and slow to draw.
    MOST_ROWS: ClassVar[int] = 150
    # In pixels: a cell without text and with it, and the rows' names.
    CELL: ClassVar[int] = 18
    CELL_WITH_TEXT: ClassVar[int] = 62
    MARGIN: ClassVar[int] = 100

    unit: str
    measure: str
    row_title: str
    column_title: str
    rows: list[str]
    columns: list[str]
    cells: list[HeatCell]
    # Columns are counted, as heads are, and rows may be, so not each needs room for its name.
    is_numbered: bool = _optional(False)
    # The value of the strongest colour. By default it is the largest in size.
    full: float | None = _optional(None)
    # If there are any, a cell is coloured by its category and not by its value.
    colours: dict[str, Colour] = _optional({})

    @property
    def width(self) -> int:
        if self.is_numbered:
            return WIDTH
        column = self.CELL_WITH_TEXT if any(cell.text for cell in self.cells) else self.CELL
        return min(PAGE_WIDTH, max(WIDTH, self.MARGIN + column * len(self.columns)))


def layer_grid(
    layers: Sequence[int], columns: Sequence[object], cells: list[HeatCell], **fields: Any
) -> Heatmap:
    """A heatmap with a row for each of the `layers`, and a column for each head."""
    return Heatmap(
        row_title="layer",
        column_title="head",
        rows=list(map(str, layers)),
        columns=list(map(str, columns)),
        cells=cells,
        is_numbered=True,
        **fields,
    )


def by_position(grids: Mapping[str | int | None, Heatmap]) -> Heatmap:
    """A `layer_grid` for each position, joined into one that has only their rows with cells."""
    widest = max(grids.values(), key=lambda grid: len(grid.columns))
    rows: dict[str, int] = {}
    cells = []
    for position in sorted(grids, key=_along_the_prompt):
        grid = grids[position]
        for cell in sorted(grid.cells, key=lambda cell: cell.row):
            name = f"L{grid.rows[cell.row]}" + ("" if position is None else f"@{position}")
            column = widest.columns.index(grid.columns[cell.column])
            place = {"row": rows.setdefault(name, len(rows)), "column": column}
            cells.append(cell.model_copy(update=place))
    everywhere = " A row without @ is at every token." if None in grids else ""
    joined = {"rows": list(rows), "cells": cells, "note": (widest.note + everywhere).lstrip()}
    return widest.model_copy(update=joined | {"row_title": ""})


def _along_the_prompt(position: str | int | None) -> tuple[int, int]:
    """Only a prompt knows the order of named positions, so those stay as they were given."""
    if position is None:
        return 0, 0
    if isinstance(position, str):
        return 2, 0
    return (1 if position >= 0 else 3), position


class DotRow(_Data):
    """A dot for each item of a measurement, with its mean; or for each of several measurements."""

    label: str
    of: Literal["items", "draws"]
    dots: list[tuple[str, float | None]]
    mean: float | None = None
    interval: Ends | None = None
    # For shares: what they are divided by, and that for each dot, scaled to a mean of 1.
    divisor: str = "total"
    weights: list[float] | None = None
    # Values to mark on this row alone.
    bounds: list[float] = _optional([])


class Dots(Content):
    kind, about = "dots", "Each row is one measurement."
    unit: str
    axis: str | None = None
    rows: list[DotRow]

    @property
    def key(self) -> str:
        of_items, sentences = [row for row in self.rows if row.of == "items"], []
        if of_items:
            divisors = [row.divisor for row in of_items if row.weights]
            scale = f", as a share of the mean {divisors[0]}" if divisors else ""
            sentences += [f"Blue: one item each{scale}."]
            sentences += ["Diamond: their mean. Bar: the mean's 95% interval."]
        if len(of_items) < len(self.rows):
            sentences += ["Grey: the mean of one draw each."]
        return " ".join(sentences)


class Bar(_Data):
    name: str
    value: float | None
    interval: Ends | None = None
    colour: Colour = "blue"


class Bars(Content):
    """From the top down. `whole` is a value to mark with a dashed line."""

    kind, about = "bars", "Each bar is one value."
    unit: str
    axis: str | None = None
    bars: list[Bar]
    whole: float | None = None


class ConditionMean(_Data):
    """`line` and `place` are its levels of an interaction plot's two factors."""

    line: str
    place: str
    mean: float | None
    interval: Ends | None


class Interaction(Content):
    """A mean for each condition: a line for each level of one factor, along those of another."""

    kind, about = "interaction", "Each point is the mean of one condition."
    unit: str
    lines: str  # empty if there is one factor
    along: str
    averaged: list[str]
    n_items: int
    means: list[ConditionMean]

    @property
    def key(self) -> str:
        averaged = f", averaged over {' and '.join(self.averaged)}" if self.averaged else ""
        return (
            f"Means of {self.n_items} items{averaged}. Bar: one mean's 95% interval. Bars may"
            " overlap where the paired difference is clear."
        )


class TrendPoint(_Data):
    model: str
    label: str = ""
    value: float | None = None
    interval: Ends | None = None
    bound: float | None = None
    fails: bool = False


class Trend(Content):
    """One claim from model to model. A model without a value leaves a gap."""

    kind = "trend"
    unit: str
    points: list[TrendPoint]

    @property
    def key(self) -> str:
        return "Dashed: the bound. Bar: the 95% interval. Triangle: it fails."

    @property
    def width(self) -> int:
        return 260


class SizeCurve(Content):
    """A share for each number of `parts`, on a logarithmic axis, with a ring at the `chosen`."""

    kind = "sizes"
    parts: str
    measure: str
    shares: dict[int, float]
    chosen: int


class NetworkNode(_Data):
    name: str
    # Its row, counted from the bottom, and its place in that row, from the left.
    row: int
    place: int
    label: str


class Link(_Data):
    source: str
    target: str
    # Left of its target's middle (-1), or right of it (1).
    side: int = 0
    category: str
    weight: float | None
    label: str


class Network(Content):
    """Links are drawn thicker by their weight. Both lists go from the strongest down."""

    kind, about = "network", "The input is at the bottom. Choose a node to see and list its edges."
    noun: ClassVar[str] = "edge"  # what a reader knows a link as
    nodes: Sequence[NetworkNode]
    links: Sequence[Link]
    colours: dict[str, Colour]
    # It is of two versions, and a link's category says what became of it.
    is_change: bool = _optional(False)
    # Some links were left out.
    is_cut: bool = _optional(False)

    def as_change(self, fates: Iterable[tuple[str, str]]) -> "Network":
        """With each node's links counted by category, since their sum is of neither version.

        `fates` has a node and a category for each end of each link, drawn or not.
        """
        counts, nodes = Counter(fates), []
        for node in self.nodes:
            own = [f"{n} {fate}" for fate in self.colours if (n := counts[node.name, fate])]
            label = f"{node.name}: {', '.join(own) or f'no {self.noun}s'}"
            nodes.append(node.model_copy(update={"label": label}))
        return self.model_copy(update={"nodes": nodes, "is_change": True})

    def links_by_node(self) -> list[list[tuple[str, list[int]]]]:
        """For each node, some headings, and under each the indices of some of its links."""
        indices = defaultdict(list)
        for index, link in enumerate(self.links):
            for node, way in (link.target, "in"), (link.source, "out"):
                indices[node, link.category if self.is_change else way].append(index)
        groups = list(self.colours) if self.is_change else ["in", "out"]
        which = " (of those drawn)" if self.is_cut else ""
        return [
            [
                (f"{node.name}, {group}{which}", indices[node.name, group])
                for group in groups
                if (node.name, group) in indices
            ]
            for node in self.nodes
        ]

    @property
    def key(self) -> str:
        has_weights = any(link.weight is not None for link in self.links)
        return (
            "Thicker: a larger weight (an estimate). Dashed: a negative one." if has_weights else ""
        )

    @property
    def width(self) -> int:
        return WIDTH if len(self.nodes) <= 10 else PAGE_WIDTH


KINDS = {kind.kind: kind for kind in Content.__subclasses__()}
