"""Scoring items with only a circuit left in the model, or with a circuit taken out of it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.circuits import Circuit, GraphShape
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Embed, Head, Site
from gps_metrics.engine.request import KeptEdges, Whole
from gps_metrics.experiments.circuits.routes import (
    FlowTable,
    require_parts_that_add_up,
    require_route,
    target_of,
)
from gps_metrics.experiments.harness.ablations import Ablations
from gps_metrics.experiments.harness.arguments import require_model
from gps_metrics.experiments.harness.scores import Intervention, Plan
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.model import Model, after_document_start


class Remainder(NamedTuple):
    """What is left of the model: only a circuit's parts or, if they are `removed`, all others."""

    circuit: Circuit
    removed: bool = False


NOTHING = Remainder(Circuit([]))


def shape_of(model: Model) -> GraphShape:
    """What a circuit found in this model is marked with."""
    return GraphShape(model.n_layers, model.n_heads)


def require_circuit(model: Model, circuit: Circuit) -> None:
    """Raise unless it is a circuit that this model has."""
    require_model(model)
    if not isinstance(circuit, Circuit):
        raise CircuitError(f"{circuit!r:.60} is not a circuit. Make it one, with Circuit([...]).")
    if circuit.shape not in (None, shape_of(model)):
        raise CircuitError(
            f"The circuit is of a model with {circuit.shape}, and {model.source} has "
            f"{shape_of(model)}. Find one in this model."
        )
    for node in circuit.nodes:
        model.backend.require_site(node)


def nodes_by_layer(model: Model) -> list[Site]:
    """Every head and MLP at every token, with a layer's heads as one site."""
    layers = dict.fromkeys(head.layer for head in model.heads)
    return [site.at("all") for site in [*(Whole(layer, Head) for layer in layers), *model.mlps]]


def sources_of_edges(model: Model) -> list[Site]:
    """`nodes_by_layer`, and the embedding."""
    return [Embed().at("all"), *nodes_by_layer(model)]


class CircuitAblations:
    """The ablations that test a circuit. `to`, `over` and `metric` are as in `ablate`."""

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        circuit: Circuit,
        to: Fill,
        over: Iterable[Pair] | None,
        metric: Metric | None,
    ) -> None:
        require_circuit(model, circuit)
        if circuit._expects_bos:  # as EAP-IG's do, which always adds one
            model = after_document_start(model)
        self._graph = model.backend.graph if circuit._noun == "edge" else None
        self._flows = _table_of(model, circuit, to) if circuit._noun == "flow" else None
        nodes: list[Site] = [node.at("all") for node in [*model.heads, *model.mlps]]
        self._sites = sources_of_edges(model) if self._graph else nodes
        self._sites = self._flows.sites if self._flows else self._sites
        self._ablations = Ablations(
            model,
            pairs,
            self._sites,
            to,
            over,
            metric,
            named=_placed(circuit),
            edges=bool(self._graph),
        )
        if self._flows:
            sides: list[Side] = ["clean", *self._ablations.values.read_sides]
            require_route(circuit, self._ablations.loop.items, sides)
        self._ablations.sample = self._ablations.sample.testing(circuit)
        self.pairs = [item.pair for item in self._ablations.loop.items]
        # How a measurement's method ends.
        self.how = f", ablating {self._ablations.how}" + (
            ", with MLPs whole" if self._flows else ""
        )

    def scores(self, remainders: Sequence[Remainder]) -> list[Measurement]:
        """The intact model's score on each item, and then the score with each remainder."""
        plans = {each: self._plan(*each) for each in remainders}
        intact, *left = self._ablations.scores(list(plans.values()))
        left_with = dict(zip(plans, left, strict=True))
        return [intact, *(left_with[each] for each in remainders)]

    def _plan(self, circuit: Circuit, is_removed: bool) -> Plan:
        if table := self._flows:
            kept_flows = partial(
                table.keeping, table.cells(circuit.flows), torch.ones(len(circuit))
            )
            return lambda runs, item: kept_flows(
                [(item, self._ablations.of_all(runs, item))], is_removed
            )[0]
        if self._graph is None:
            return self._ablations.plan(self._sites, _placed(circuit), only=is_removed)
        cells = self._graph.cells(circuit.edges)
        kept = KeptEdges(cells, weights=0, others=1) if is_removed else KeptEdges(cells)
        return lambda runs, item: Intervention(self._ablations.of_all(runs, item), kept)


def _table_of(model: Model, route: Circuit, to: Fill) -> FlowTable:
    require_parts_that_add_up(to)
    return FlowTable(model, (flow.source for flow in route.flows), map(target_of, route.flows))


def _placed(circuit: Circuit) -> list[Site]:
    """Its nodes, each at every token unless it has a position."""
    return [node.at("all") if node.position is None else node for node in circuit.nodes]
