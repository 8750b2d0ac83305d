"""Circuits: edges as a graph with the input at the bottom, and nodes as a grid.

The page's script lights up a node's edges by their descriptions, which start with their names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import altair as alt

from gps_metrics.data.results.circuit_changes import CircuitChange
from gps_metrics.data.results.circuit_parts import Edge, Part, depth_of, in_order
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.sites import Head, Key, Query, Value
from gps_metrics.report.graphics.chart_parts import (
    BLUE,
    GREY,
    INK,
    PAGE_WIDTH,
    RED,
    WIDTH,
    Chart,
    axis_of,
    chart_of,
)
from gps_metrics.report.wording import numbers
from gps_metrics.report.wording.circuits import Node, RankedNode, ranked_nodes

_READ_AS: dict[type, str] = {Query: "query", Key: "key", Value: "value"}
_BY_READER = {"query": "#e69f00", "key": "#009e73", "value": BLUE, "MLP, output": GREY}
_BY_FATE = {"lost": RED, "gained": BLUE, "kept": GREY, "not stable": "#cfd3d8"}
# In pixels: a row's height, and how far beside a head its queries and values end.
_ROW_HEIGHT, _BESIDE = 32, {"query": -9, "value": 9}
_MOST_EDGES = 400
_MOST_NODES_IF_NARROW, _MOST_IN_A_LINE = 10, 20


class Drawn(NamedTuple):
    """A chart, what its marks mean, and its width in pixels."""

    chart: Chart
    key: list[str]
    width: int = WIDTH


def circuit_drawn(circuit: Circuit) -> Drawn:
    """Its edges are coloured by what reads them."""
    if not circuit.edges:
        return _grid(circuit, None)
    return _graph(circuit.edges, circuit.weights, ranked_nodes(circuit), _reader_of, _BY_READER)


def change_drawn(change: CircuitChange) -> Drawn:
    """The parts of both circuits, coloured by what became of them."""
    recorded, fresh = change.recorded, change.fresh
    fates = dict.fromkeys([*recorded, *fresh], "not stable") | dict.fromkeys(
        recorded & fresh, "kept"
    )
    fates |= dict.fromkeys(change.lost, "lost") | dict.fromkeys(change.gained, "gained")
    both = Circuit(fates, shape=recorded.shape)
    if not both.edges:
        return _grid(both, fates)
    colours = {fate: colour for fate, colour in _BY_FATE.items() if fate in fates.values()}
    weights = fresh.weights | recorded.weights
    return _graph(both.edges, weights, ranked_nodes(both), fates.__getitem__, colours)


def sizes_drawn(circuit: Circuit) -> Drawn:
    """Its `faithfulness_by_size`."""
    parts = "edges" if circuit.edges else "nodes"
    rows = [
        {"x": size, "y": kept, "tip": f"{size} {parts}: {numbers.number(kept, 'share')} on dev"}
        for size, kept in circuit.faithfulness_by_size.items()
    ]
    x = alt.X("x:Q", title=parts, scale=alt.Scale(type="log", nice=False, padding=10))
    x, y = x.axis(tickCount=4), alt.Y("y:Q", title="faithfulness on dev", axis=axis_of("share"))
    chosen = chart_of([row for row in rows if row["x"] == len(circuit)])
    chart = alt.layer(
        chart_of(rows).mark_line(color=BLUE, strokeWidth=1.3, aria=False).encode(x, y),
        chart_of(rows)
        .mark_circle(color=BLUE, size=45, opacity=1)
        .encode(x, y, description="tip:N"),
        chosen.mark_point(color=INK, size=190, opacity=1, aria=False).encode(x, y),
    )
    key = "One search for each size, which stops once it keeps enough. Ring: the one chosen."
    return Drawn(chart.properties(height=200), [key])


def _graph(
    edges: Sequence[Edge],
    weights: Mapping[Part, float],
    nodes: Sequence[RankedNode],
    kind_of: Callable[[Edge], str],
    colours: Mapping[str, str],
) -> Drawn:
    from_the_output = edges[::-1]
    shown = sorted(from_the_output, key=lambda edge: -abs(weights.get(edge, 0)))[:_MOST_EDGES]
    places = _places({end for edge in shown for end in edge.ends})
    width = WIDTH if len(places) <= _MOST_NODES_IF_NARROW else PAGE_WIDTH
    strongest = abs(weights.get(shown[0], 0)) or math.inf
    lines = [
        _line(edge, places, width, weights.get(edge), strongest, kind_of(edge))
        for edge in reversed(shown)
    ]
    labels = [
        places[each.node] | {"name": str(each.node), "tip": _node_tip(each)}
        for each in nodes
        if each.node in places
    ]
    n_rows = round(max(place["y"] for place in places.values())) + 1
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1]))
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[-0.5, n_rows - 0.5], nice=False))
    legend = alt.Legend(orient="top", title=None, symbolOpacity=1, symbolStrokeWidth=3)
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    names = chart_of(labels).encode(x, y, text="name:N")
    chart = alt.layer(
        chart_of(lines)
        .mark_rule()
        .encode(
            x,
            y,
            alt.Color("kind:N", scale=scale, legend=legend),
            alt.StrokeWidth("thickness:Q", scale=None),
            alt.StrokeOpacity("opacity:Q", scale=None),
            alt.StrokeDash("dashes:N", scale=None),
            x2="x2:Q",
            y2="y2:Q",
            description="tip:N",
        ),
        # A white outline keeps a name legible where edges cross it.
        names.mark_text(fontSize=12, stroke="white", strokeWidth=6, strokeJoin="round", aria=False),
        names.mark_text(fontSize=12, color=INK).encode(description="tip:N"),
    )
    key = ["Thicker: a larger weight (an estimate). Dashed: a negative one."] * bool(weights)
    if len(shown) < len(edges):
        which = "the strongest" if weights else "those nearest the output, as it has no weights"
        key.append(f"Only {len(shown)} of the {len(edges):,} edges are drawn: {which}.")
    return Drawn(chart.properties(height=n_rows * _ROW_HEIGHT), key, width)


def _places(nodes: set[Node]) -> dict[Node, dict[str, Any]]:
    """A row for each layer's heads, and one for its MLP."""
    places = {}
    for row, (_, grouped) in enumerate(groupby(sorted(nodes, key=in_order), key=depth_of)):
        in_row = list(grouped)
        # Rows are staggered by the golden ratio, so that edges seldom lie on top of each other.
        shift = 0.2 + 0.6 * (0.5 + row * 0.618) % 0.6
        zigzag = 0.4 * (len(in_row) > _MOST_IN_A_LINE)
        for number, node in enumerate(in_row):
            x = 0.03 + 0.94 * (number + shift) / len(in_row)
            places[node] = {"x": x, "y": row + zigzag * (number % 2 - 0.5)}
    return places


def _reader_of(edge: Edge) -> str:
    return _READ_AS.get(type(edge.target), "MLP, output")


def _line(
    edge: Edge,
    places: Mapping[Node, dict[str, Any]],
    width: int,
    weight: float | None,
    strongest: float,
    kind: str,
) -> dict[str, Any]:
    start, end = (places[node] for node in edge.ends)
    strength = 0.15 if weight is None else math.sqrt(abs(weight) / strongest)
    facts = [_weight_in_words(weight), kind if kind in _BY_FATE else ""]
    return {
        **start,
        "x2": end["x"] + _BESIDE.get(_reader_of(edge), 0) / width,
        "y2": end["y"],
        "kind": kind,
        "thickness": round(0.6 + 5.4 * strength, 2),
        "opacity": round(0.4 + 0.6 * strength, 2),
        "dashes": [5, 3] if weight and weight < 0 else [1, 0],
        "tip": _tip(edge, facts),
    }


def _node_tip(ranked: RankedNode) -> str:
    counts = f"{len(ranked.inputs)} in, {len(ranked.outputs)} out"
    return _tip(ranked.node, [counts, _weight_in_words(ranked.weight)])


def _weight_in_words(weight: float | None) -> str:
    return "" if weight is None else f"weight {numbers.number(weight, 'share')}"


def _tip(part: object, facts: Sequence[str]) -> str:
    return ": ".join(filter(None, [str(part), ", ".join(filter(None, facts))]))


def _grid(circuit: Circuit, fates: Mapping[Part, str] | None) -> Drawn:
    """A square for each head and MLP of the model, filled for those in the circuit."""
    weights, cells = circuit.weights, dict[tuple[int, str], dict[str, Any]]()
    for node in circuit.nodes:
        column = str(node.head) if isinstance(node, Head) else "MLP"
        cell = cells.setdefault((node.layer, column), {"layer": node.layer, "head": column})
        fate = fates[node] if fates else ""
        tip = _tip(node, [_weight_in_words(weights.get(node)), fate])
        # One node may be there at several positions.
        tip = f"{cell['tip']}; {tip}" if "tip" in cell else tip
        cell |= {"weight": weights.get(node, 1), "fate": fate, "tip": tip}
    n_layers, n_heads = circuit.shape or (
        max((node.layer for node in circuit.nodes), default=0) + 1,
        max((node.part for node in circuit.nodes), default=0) + 1,
    )
    columns = [*map(str, range(n_heads)), "MLP"]
    ticks = [*columns[: max(1, n_heads - 1) : 1 if n_heads <= 12 else 4], "MLP"]
    x = alt.X("head:O", scale=alt.Scale(domain=columns)).axis(labelAngle=0, values=ticks)
    y = alt.Y("layer:O", scale=alt.Scale(domain=list(range(n_layers)))).axis(labelOverlap=True)
    empty = [{"layer": layer, "head": column} for layer in range(n_layers) for column in columns]
    chart = alt.layer(
        chart_of(empty).mark_rect(fill="#f1f3f5", stroke="white", aria=False).encode(x, y),
        chart_of(list(cells.values()))
        .mark_rect(stroke=INK, strokeWidth=0.7)
        .encode(x, y, _fill(weights, fates), description="tip:N"),
    )
    key = ["Outlined: in the circuit. Its weight is an estimate."] * bool(weights)
    return Drawn(chart.properties(height=min(n_layers * 18, max(200, n_layers * 9))), key)


def _fill(weights: Mapping[Part, float], fates: Mapping[Part, str] | None) -> Any:
    if fates:
        shown = [fate for fate in _BY_FATE if fate in fates.values()]
        scale = alt.Scale(domain=shown, range=[_BY_FATE[fate] for fate in shown])
        return alt.Fill("fate:N", scale=scale, legend=alt.Legend(orient="bottom", title=None))
    reach = max(map(abs, weights.values()), default=1) or 1
    scale = alt.Scale(domain=[-reach, 0, reach], range=[RED, "white", BLUE], interpolate="lab")
    legend = alt.Legend(
        orient="bottom", title="weight", titleOrient="left", format="~%", tickCount=3
    )
    return alt.Fill("weight:Q", scale=scale, legend=legend if weights else None)
