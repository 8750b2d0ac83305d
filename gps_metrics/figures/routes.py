"""A route as a figure: a column for each position, a band for each layer, an arrow for each flow.

Also where each arrow lies, so that none hides another.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from gps_metrics.figures.kinds import PAGE_WIDTH, WIDTH, Link, Network, NetworkNode

# In pixels: the least height of a layer, and that of a name, a loop and the space around a line.
_BAND, _NAME, _LOOP, _GAP = 14, 12, 6, 1.4


class Column(NetworkNode):
    """A position, with its words in some prompt if those are known."""

    row: int = 0
    words: str = ""


class Arrow(Link):
    """A flow from one column to another, or to the same. `name` is written on it."""

    layer: int
    name: str = ""


class Lane(NamedTuple):
    """An arrow's distance from the top, its thickness, and its strength from 0 to 1."""

    y: float
    thickness: float
    strength: float


class Route(Network):
    """Columns go from left to right, and arrows from the strongest down, named ones first."""

    kind, noun = "route", "flow"
    about = "Choose a word or a layer to see and list its flows."
    MARGIN: ClassVar[int] = 36  # pixels, for the layers' names

    nodes: Sequence[Column]
    links: Sequence[Arrow]
    n_layers: int
    # It is as wide as a phone, however many columns it has.
    is_narrow: bool = False

    @property
    def key(self) -> str:
        marks = "An arrow is what one head carries between words, and a loop within them."
        return f"{marks} {super().key}".strip()

    @property
    def width(self) -> int:
        column = 32 if self.is_narrow else 78
        return min(PAGE_WIDTH, max(WIDTH, self.MARGIN + column * len(self.nodes)))

    def for_a_phone(self) -> "Route | None":
        return self.model_copy(update={"is_narrow": True}) if self.width > WIDTH else None

    def by_layer(self) -> dict[int, list[int]]:
        """For every layer, the indices of its arrows."""
        indices: dict[int, list[int]] = {layer: [] for layer in range(self.n_layers)}
        for index, arrow in enumerate(self.links):
            indices[arrow.layer].append(index)
        return indices

    def links_by_node(self) -> list[list[tuple[str, list[int]]]]:
        """For each column, and then for each layer that has arrows."""
        of_layers = [[(f"layer {n}", its)] for n, its in self.by_layer().items() if its]
        return [*super().links_by_node(), *of_layers]

    def layout(self) -> tuple[list[float], dict[int, Lane]]:
        """The top of each layer and the foot of the last; and each arrow's lane, by its index.

        Within a layer, an arrow lies just below those stronger ones that it would cross.
        """
        place = {column.name: column.place for column in self.nodes}
        strongest = max(abs(arrow.weight or 0) for arrow in self.links) or math.inf
        tops, lanes = [0.0], {}
        for indices in self.by_layer().values():
            # How far down the space to the right of each column is taken.
            taken = defaultdict[int, float](lambda: tops[-1] + 2)
            for index in indices:
                arrow = self.links[index]
                strength = 0.2 if arrow.weight is None else abs(arrow.weight) / strongest
                thickness = round(0.7 + 5.3 * strength, 2)
                left, right = sorted([place[arrow.source], place[arrow.target]])
                spaces = range(left, max(right, left + 1))
                if arrow.name and right - left < (2 if self.is_narrow else 1):
                    spaces = range(left - 1, right + 1)  # its name is wider than it is
                top = max(taken[space] for space in spaces) + (_NAME if arrow.name else 0)
                height = _GAP + (_LOOP if left == right else thickness)
                lanes[index] = Lane(round(top + height / 2, 1), thickness, strength)
                # More room below a named arrow tells it from those that are not.
                taken.update(dict.fromkeys(spaces, top + height + (2 if arrow.name else 0)))
            tops.append(max([tops[-1] + _BAND, *(y + 2 for y in taken.values())]))
        return tops, lanes
