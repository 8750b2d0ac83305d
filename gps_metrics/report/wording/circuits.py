"""A circuit's nodes, ranked by what they write."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from gps_metrics.data.results.circuit_parts import Edge, in_order
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.sites import Site

Node = Site | str


class RankedNode(NamedTuple):
    """Its edges are from the strongest down. `weight` is its own, or the sum of its outputs'."""

    node: Node
    weight: float | None
    inputs: list[Edge]
    outputs: list[Edge]


def ranked_nodes(circuit: Circuit) -> list[RankedNode]:
    """By the size of their weights or, without any, by their number of edges."""
    weights = circuit.weights
    inputs, outputs = defaultdict[Node, list[Edge]](list), defaultdict[Node, list[Edge]](list)
    for edge in sorted(circuit.edges, key=lambda edge: -abs(weights.get(edge, 0))):
        source, target = edge.ends
        outputs[source].append(edge)
        inputs[target].append(edge)

    def weight_of(node: Node) -> float | None:
        parts: Sequence[Any] = outputs[node] if circuit.edges else [node]
        return sum(weights[part] for part in parts) if weights and parts else None

    nodes = sorted({*circuit.nodes, *inputs, *outputs}, key=in_order)
    ranked = [RankedNode(node, weight_of(node), inputs[node], outputs[node]) for node in nodes]
    return sorted(
        ranked, key=lambda each: (-abs(each.weight or 0), -len(each.inputs + each.outputs))
    )
