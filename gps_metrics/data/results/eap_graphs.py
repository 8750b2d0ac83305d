"""The graphs that EAP-IG saves (Hanna, Pezzelle and Belinkov 2024), as our circuits."""

import math
import re
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.files import validated

_CONVENTIONS = (
    "EAP-IG scores a graph under other conventions, so its figures may not be these. It always adds"
    " a BOS: load the model with bos=True, where it has one. Its mean pools all positions, and its"
    ' input leaves out a learnt position embedding, which matters under to="mean" and "zero".'
)


class _Config(BaseModel):
    n_layers: int
    n_heads: int


class _EapPart(BaseModel):
    in_graph: bool
    score: float | None = None
    neurons: list[bool] = []


class _EapGraph(BaseModel):
    cfg: _Config
    nodes: dict[str, _EapPart | bool] = {}
    edges: dict[str, _EapPart]


def is_eap_graph(content: Any) -> bool:
    """Whether that JSON is one."""
    return isinstance(content, dict) and "cfg" in content


def from_eap_graph(path: Path, content: Any, size: int | None) -> tuple[list[str], tuple[int, int]]:
    """The edges that it has selected or, given a `size`, that many with the largest scores; and its
    model's numbers of layers and heads.
    """
    graph = validated(path, content, _EapGraph)
    edges = _selected(path, graph) if size is None else _highest_scoring(path, graph, size)
    message = f"{path}: {_CONVENTIONS}"
    if n_pruned := len(edges) - len(_on_a_path(edges)):
        message += (
            f" It would drop {n_pruned} of these {len(edges)} edges, which are on no path from the"
            " input to the logits, and they are kept here."
        )
    message += " Once you have checked that, .save() gives a file that loads without this warning."
    warnings.warn(message, CircuitWarning, stacklevel=3)
    return list(map(_our_edge, edges)), (graph.cfg.n_layers, graph.cfg.n_heads)


def _selected(path: Path, graph: _EapGraph) -> list[str]:
    for name, node in graph.nodes.items():
        if isinstance(node, _EapPart) and node.in_graph and not all(node.neurons):
            raise CircuitError(
                f"{path}: only some neurons of {name} are in the graph, and a circuit has whole "
                "nodes. Save a graph of edges."
            )
    edges = [name for name, edge in graph.edges.items() if edge.in_graph]
    if not edges or len(edges) == len(graph.edges) >= _n_edges(graph.cfg):
        which = f"all {len(edges):,} edges are" if edges else "no edge is"
        raise CircuitError(
            f"{path}: {which} in the graph, so no circuit has been selected. Give a size, as in"
            " Circuit.load(path, edges=200), to take that many by their scores."
        )
    return edges


def _n_edges(cfg: _Config) -> int:
    """The fewest that a whole graph has: with parallel attention, no head feeds its own MLP."""
    sources = [1 + layer * (cfg.n_heads + 1) for layer in range(cfg.n_layers + 1)]
    into_layers = sum((3 * cfg.n_heads + 1) * n for n in sources[:-1])
    return into_layers + sources[-1]


def _highest_scoring(path: Path, graph: _EapGraph, size: int) -> list[str]:
    """By absolute score, as its `apply_topn` ranks them."""
    scores = {name: abs(edge.score or 0) for name, edge in graph.edges.items()}
    scored = [name for name, score in scores.items() if score and not math.isnan(score)]
    if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= size <= len(scored):
        raise CircuitError(
            f"{path}: edges={size!r}, and {len(scored):,} of its edges have a score other than 0."
            " Ask for 1 or more of those, or save the graph after attribution."
        )
    return sorted(scored, key=lambda name: -scores[name])[:size]


def _on_a_path(edges: list[str]) -> list[str]:
    """Those that are left when nodes without an input, or without an output, go one by one."""
    ends = {name: re.sub(r"<[qkv]>$", "", name).partition("->")[::2] for name in edges}
    while True:
        fed = {"input", *(target for _, target in ends.values())}
        read = {"logits", *(source for source, _ in ends.values())}
        kept = {name: its for name, its in ends.items() if its[0] in fed and its[1] in read}
        if len(kept) == len(ends):
            return list(kept)
        ends = kept


def _our_edge(name: str) -> str:
    """From such as "input->a5.h5<q>", "a5.h5->m8" or "m8->logits"."""
    renamings = [
        (r"^input", "embed"),
        (r"logits$", "output"),
        (r"a(\d+)\.h(\d+)", r"L\1H\2"),
        (r"<([qkv])>$", r"\1"),
        (r"^m(\d+)", r"L\1mlp"),
        (r"m(\d+)$", r"L\1mlp_in"),
    ]
    for theirs, ours in renamings:
        name = re.sub(theirs, ours, name)
    return name
