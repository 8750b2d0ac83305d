"""A circuit's parts as a figure and as a table: a network of edges, a route, or a grid of nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from gps_metrics.data.results.circuit_parts import CircuitPart, Edge, depth_of, in_order
from gps_metrics.data.results.route_figures import route_figure
from gps_metrics.data.sites import Flow, Head, Key, Query, Site, Value
from gps_metrics.figures.kinds import (
    Colour,
    HeatCell,
    Heatmap,
    Link,
    Network,
    NetworkNode,
    Tabular,
    by_position,
    layer_grid,
)
from gps_metrics.figures.text import number

_End = Site | str
_PartWeights = Mapping[CircuitPart, float]
_Fates = Mapping[CircuitPart, str]
_READ_AS: dict[type, str] = {Query: "query", Key: "key", Value: "value"}
_SIDE = {"query": -1, "value": 1}
_BY_READER: dict[str, Colour] = {
    "query": "orange",
    "key": "green",
    "value": "blue",
    "MLP, output": "grey",
}
_BY_FATE: dict[str, Colour] = {
    "lost": "red",
    "gained": "blue",
    "kept": "grey",
    "not stable": "pale",
}
_MOST_EDGES = 400


class _RankedNode(NamedTuple):
    """Its edges are from the strongest down. `weight` is its own, or the sum of its outputs'."""

    node: _End
    weight: float | None
    inputs: list[Edge]
    outputs: list[Edge]


def circuit_figure(
    parts: Sequence[CircuitPart],
    weights: _PartWeights,
    shape: tuple[int, int] | None,
    fates: _Fates | None = None,
    on_record: Collection[CircuitPart] = (),
    words: Mapping[str, str] | None = None,
) -> Network | Heatmap:
    """With `fates`, parts are coloured by those. Those `on_record` have a baseline's weights.

    `words` are those at a route's positions.
    """

    def label(part: CircuitPart) -> str:
        weight = _weight_in_words(weights.get(part))
        whose = " on record" if weight and part in on_record else ""
        return _label(part, weight + whose, fates[part] if fates else "")

    if flows := [part for part in parts if isinstance(part, Flow)]:
        n_layers, colours = shape[0] if shape else 0, _colours_of(fates or {})
        return route_figure(flows, weights, n_layers, words or {}, label, fates, colours)
    if edges := [part for part in parts if isinstance(part, Edge)]:
        network = _network(edges, weights, fates, label)
        if fates:
            return network.as_change((str(end), fates[x]) for x in edges for end in x.ends)
        return network
    at_position = defaultdict(list)
    for node in (part for part in parts if isinstance(part, Site)):
        at_position[node.position].append(node)
    if set(at_position) <= {None}:
        return _grid(at_position[None], weights, shape, fates, label)
    return by_position(
        {at: _grid(nodes, weights, shape, fates, label) for at, nodes in at_position.items()}
    )


def parts_table(parts: Sequence[CircuitPart], weights: _PartWeights) -> Tabular:
    """A row for each node or flow, from the strongest down."""
    has_edges, rows = any(isinstance(part, Edge) for part in parts), []
    for node, weight, inputs, outputs in _ranked(parts, weights):
        row: dict[str, Any] = {"part": str(node)} | ({"weight": weight} if weights else {})
        if has_edges:
            row |= {"edges in": len(inputs), "edges out": len(outputs)}
        if has_edges and weights:
            row |= {"strongest in": list(map(str, inputs[:1]))}
            row |= {"strongest out": list(map(str, outputs[:1]))}
        rows.append(row)
    note = "A weight estimates the share of the behaviour that the circuit loses without the part."
    return Tabular(rows=rows, units={"weight": "share"}, note=note if weights else "")


def _ranked(parts: Sequence[CircuitPart], weights: _PartWeights) -> list[_RankedNode]:
    """By the size of their weights or, without any, by their number of edges."""
    edges = [part for part in parts if isinstance(part, Edge)]
    inputs, outputs = defaultdict[_End, list[Edge]](list), defaultdict[_End, list[Edge]](list)
    for edge in sorted(edges, key=lambda edge: -abs(weights.get(edge, 0))):
        source, target = edge.ends
        outputs[source].append(edge)
        inputs[target].append(edge)

    def weight_of(node: _End) -> float | None:
        its: Sequence[Any] = outputs[node] if edges else [node]
        return sum(weights[part] for part in its) if weights and its else None

    nodes = {*inputs, *outputs, *(part for part in parts if isinstance(part, Site))}
    ranked = [
        _RankedNode(node, weight_of(node), inputs[node], outputs[node])
        for node in sorted(nodes, key=in_order)
    ]
    return sorted(
        ranked, key=lambda each: (-abs(each.weight or 0), -len(each.inputs + each.outputs))
    )


def _network(
    edges: list[Edge], weights: _PartWeights, fates: _Fates | None, label: Callable[[Edge], str]
) -> Network:
    from_the_output = edges[::-1]
    shown = sorted(from_the_output, key=lambda edge: -abs(weights.get(edge, 0)))[:_MOST_EDGES]
    links = [
        Link(
            source=str(edge.ends[0]),
            target=str(edge.ends[1]),
            side=_SIDE.get(reader, 0),
            category=fates[edge] if fates else reader,
            weight=weights.get(edge),
            label=label(edge),
        )
        for edge in shown
        for reader in [_READ_AS.get(type(edge.target), "MLP, output")]
    ]
    # A row for each layer's heads, and one for its MLP.
    ends = sorted({end for edge in shown for end in edge.ends}, key=in_order)
    places = {
        node: {"row": row, "place": place}
        for row, (_, in_row) in enumerate(groupby(ends, key=depth_of))
        for place, node in enumerate(in_row)
    }
    # The weights of two circuits do not add up to a node's.
    nodes = [
        NetworkNode(
            name=str(node),
            label=_label(node, f"{len(inputs)} in, {len(outputs)} out", _weight_in_words(weight)),
            **places[node],
        )
        for node, weight, inputs, outputs in _ranked(edges, {} if fates else weights)
        if node in places
    ]
    which = "the strongest" if weights else "those nearest the output, as it has no weights"
    cut = f"Only {len(shown)} of the {len(edges):,} edges are drawn: {which}."
    colours = _colours_of(fates) if fates else _BY_READER
    is_cut = len(shown) < len(edges)
    return Network(
        nodes=nodes, links=links, colours=colours, is_cut=is_cut, note=cut if is_cut else ""
    )


def _grid(
    nodes: list[Site],
    weights: _PartWeights,
    shape: tuple[int, int] | None,
    fates: _Fates | None,
    label: Callable[[Site], str],
) -> Heatmap:
    """A square for each head and MLP of the model, filled for those in the circuit."""
    n_layers = max([shape[0] if shape else 1, *(node.layer + 1 for node in nodes)])
    n_heads = max([shape[1] if shape else 1, *(node.part + 1 for node in nodes)])
    cells = [
        HeatCell(
            row=node.layer,
            column=node.head if isinstance(node, Head) else n_heads,
            value=weights.get(node, 0),
            label=label(node),
            is_outlined=True,
            category=fates[node] if fates else "in the circuit",
        )
        for node in nodes
    ]
    colours = _colours_of(fates) if fates else {} if weights else {"in the circuit": "blue"}
    note = "" if colours else "Outlined: in the circuit. Its weight is an estimate."
    columns = [*range(n_heads), "MLP"]
    return layer_grid(
        range(n_layers), columns, cells, unit="share", measure="weight", colours=colours, note=note
    )


def _colours_of(fates: _Fates) -> dict[str, Colour]:
    return {fate: colour for fate, colour in _BY_FATE.items() if fate in fates.values()}


def _weight_in_words(weight: float | None) -> str:
    return "" if weight is None else f"weight {number(weight, 'share')}"


def _label(part: object, *facts: str) -> str:
    return ": ".join(filter(None, [str(part), ", ".join(filter(None, facts))]))
