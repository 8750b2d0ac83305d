"""What a circuit is made of: nodes, which are heads and MLPs; the edges between them; or flows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.sites import (
    Embed,
    Flow,
    Head,
    HeadInput,
    MlpIn,
    MlpOut,
    Position,
    Site,
    parse_site,
)

EMBED, OUTPUT = "embed", "output"
_ARROW = "->"


@dataclass(frozen=True, repr=False)
class Edge:
    """What one part of a model writes, as one later part reads it. Prints as `L8H6->L9H9q`.

    `source` is "embed", a `Head` or an `MlpOut`. `target` is a head's `Query`, `Key` or `Value`,
    an `MlpIn`, or "output".
    """

    source: Site | str
    target: Site | str

    def __post_init__(self) -> None:
        if self.source == Embed():
            vars(self).update(source=EMBED)
        starts_well = self.source == EMBED or isinstance(self.source, Head | MlpOut)
        ends_well = self.target == OUTPUT or isinstance(self.target, HeadInput | MlpIn)
        is_placed = any(getattr(end, "position", None) is not None for end in self.ends)
        if is_placed or not (starts_well and ends_well):
            raise CircuitError(
                f"{self} is not an edge. One runs, at every token, from embed, L1H2 or L1mlp to "
                "L3H4q, L3H4k, L3H4v, L3mlp_in or output."
            )
        if depth_of(self.source) >= depth_of(self.target):
            raise CircuitError(
                f"{self} runs backward: {self.source} is computed after {self.target} is read. "
                "Choose an earlier source."
            )

    @property
    def ends(self) -> tuple[Site | str, Site | str]:
        """The nodes that it joins: embed, heads, MLPs or output."""
        target = self.target
        if isinstance(target, HeadInput):
            target = Head(target.layer, target.head, position=target.position)
        elif isinstance(target, MlpIn):
            target = MlpOut(target.layer, position=target.position)
        return self.source, target

    def __repr__(self) -> str:
        return f"{self.source}{_ARROW}{self.target}"


CircuitPart = Site | Edge


def depth_of(end: Site | str) -> tuple[float, int]:
    """`Site.depth`, also of embed and output."""
    return end.depth if isinstance(end, Site) else (-1 if end == EMBED else float("inf"), 0)


def as_parts(given: Iterable[CircuitPart | str]) -> list[CircuitPart]:
    """Nodes or edges, given as objects or by name."""
    parts, problems = [], []
    for each in [given] if isinstance(given, str | Site | Edge) else given:
        try:
            parts.append(_as_part(each))
        except CircuitError as error:
            problems.append(str(error))
    raise_all(problems)
    return parts


def _as_part(given: CircuitPart | str) -> CircuitPart:
    if isinstance(given, str) and _ARROW in given:
        source, _, target = (name.strip() for name in given.partition(_ARROW))
        return Edge(
            *(end if end in (EMBED, OUTPUT) else parse_site(end) for end in (source, target))
        )
    part = parse_site(given) if isinstance(given, str) else given
    if not isinstance(part, Head | MlpOut | Edge | Flow):
        raise CircuitError(
            f"{part!r:.60} cannot be in a circuit. Give heads (L9H9), MLPs (L8mlp), edges "
            "(L8H6->L9H9q) or flows (subject>L9H6@last)."
        )
    return part


def target_of(flow: Flow) -> Position:
    """In a route, a flow without a position is there at every token."""
    return "all" if flow.position is None else flow.position


def noun_of(part: CircuitPart) -> str:
    """Which of the three kinds it is."""
    return "edge" if isinstance(part, Edge) else "flow" if isinstance(part, Flow) else "node"


def in_order(part: CircuitPart | str) -> tuple[Any, ...]:
    """A key that sorts parts as a pass meets them."""
    if isinstance(part, Edge):
        return *in_order(part.target), *in_order(part.source)
    return depth_of(part), getattr(part, "part", 0), str(part)
