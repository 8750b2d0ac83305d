"""Circuits with the shape of a given one, in other places of the model."""

import random
from typing import Any

from gps_metrics.data.errors import Inconclusive, as_seed
from gps_metrics.data.results.circuit_parts import Edge
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.sites import OfHead, Site
from gps_metrics.experiments.circuits.remainders import require_circuit, shape_of
from gps_metrics.experiments.controls import DRAWS
from gps_metrics.experiments.harness.arguments import require_count
from gps_metrics.model import Model

_ATTEMPTS_PER_DRAW = 20


def random_circuits(
    model: Model, like: Circuit, *, draws: int = DRAWS, seed: int = SEED
) -> list[Circuit]:
    """Circuits with as many heads, MLPs, edges or flows as `like`, wired and positioned as it is.

    Its layers move to random ones, in the same order, and its heads to random ones of their layer.
    That is a harder control than random edges, which seldom join the input to the output. A draw
    may share parts with `like`, but is never the same. There are `draws` of them, in `model`, and
    the same `seed` gives the same ones.
    """
    require_circuit(model, like)
    require_count("draws", draws)
    generator, circuits = random.Random(as_seed(seed)), []
    for _ in range(draws * _ATTEMPTS_PER_DRAW):
        if (drawn := _moved(model, like, generator)) != like:
            circuits.append(drawn)
        if len(circuits) == draws:
            return circuits
    raise Inconclusive("The circuit fills its model, so there are no others of its shape to draw.")


def _moved(model: Model, circuit: Circuit, generator: random.Random) -> Circuit:
    layers = sorted({node.layer for node in circuit.nodes})
    heads = {n: [h.head for h in model.heads if h.layer == n] for n in range(model.n_layers)}
    are_alike = len(set(map(len, heads.values()))) == 1 and len(model.mlps) == model.n_layers
    places = sorted(generator.sample(range(model.n_layers), len(layers))) if are_alike else layers
    new_layer = dict(zip(layers, places, strict=True))
    new_head = {layer: generator.sample(heads[layer], len(heads[layer])) for layer in layers}

    def move(part: Any) -> Any:
        if isinstance(part, Edge):
            return Edge(move(part.source), move(part.target))
        if isinstance(part, OfHead):
            part = part._with(head=new_head[part.layer][part.head])
        return part._with(layer=new_layer[part.layer]) if isinstance(part, Site) else part

    return Circuit(map(move, circuit), shape=shape_of(model))
