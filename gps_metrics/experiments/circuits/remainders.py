"""Scoring items with only a circuit left in the model, or with a circuit taken out of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuits import Circuit, GraphShape
from gps_metrics.data.results.measurement import Measurement, Scores
from gps_metrics.data.sites import Site
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import Edit, Runs
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.circuits.edge_runs import EdgeRuns
from gps_metrics.experiments.harness.arguments import check, require_model
from gps_metrics.experiments.harness.loop import contents, intervene, progress_bar
from gps_metrics.experiments.harness.values import (
    DESCRIPTIONS,
    Fill,
    Filling,
    filling_for,
    require_fill,
)
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for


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
        model.require_site(node)


@dataclass(frozen=True)
class Trial:
    """A circuit, and how it is tested: the arguments that all its tests share."""

    model: Model
    pairs: Iterable[Pair]
    circuit: Circuit
    to: Fill
    over: Iterable[Pair] | None
    metric: Metric | None

    def __post_init__(self) -> None:
        require_circuit(self.model, self.circuit)
        require_fill(self.to, self.over)

    @property
    def how(self) -> str:
        """How a measurement's method ends."""
        return f", ablating to {DESCRIPTIONS[self.to]}{scorer_for(self.metric).by_name}"

    def scores(self, remainders: Sequence[Remainder]) -> list[Measurement]:
        """The intact model's score on each item, and then the score with each remainder."""
        items, scorer = self.model.encode(self.pairs), scorer_for(self.metric)
        distinct = list(dict.fromkeys(remainders))
        rows = (self._by_edges if self.circuit.edges else self._by_nodes)(items, distinct)
        row_of = {item.name: row for item, row in zip(items, rows, strict=True)}
        digests = contents(items)

        def column(number: int) -> Measurement:
            scores = {name: Scores(row[0], None, row[number]) for name, row in row_of.items()}
            by_item = {name: own.patched for name, own in scores.items()}
            return Measurement(by_item, scorer.unit, scores=scores, _contents=digests)

        return [column(0), *(column(1 + distinct.index(each)) for each in remainders)]

    def _by_edges(self, items: list[Item], remainders: list[Remainder]) -> list[list[float]]:
        bar = progress_bar("ablating edges", len(items) * len(remainders))
        with self.model.wired() as wiring, bar:
            runs = EdgeRuns(self.model, wiring, items, scorer_for(self.metric), self.to, self.over)
            rows = {item: [runs.intact[item]] for item in runs.items}
            for batch in runs.batches:
                for circuit, removed in remainders:
                    mask = wiring.graph.mask(circuit.edges)
                    scores = runs.scores(batch, 1 - mask if removed else mask)
                    for item, score in zip(batch, scores.tolist(), strict=True):
                        rows[item].append(score)
                    bar.update(len(batch))
        return list(rows.values())

    def _by_nodes(self, items: list[Item], remainders: list[Remainder]) -> list[list[float]]:
        model, scorer = self.model, scorer_for(self.metric)
        nodes: list[Site] = [node.at("all") for node in [*model.heads, *model.mlps]]
        placed = [node.position for each in remainders for node in each.circuit.nodes]
        check(items, ["clean"], [position for position in placed if position is not None], scorer)
        filling = filling_for(model, items, nodes, self.to, self.over)
        plans = [partial(_leave, remainder, nodes, filling) for remainder in remainders]
        return intervene(
            model,
            filling.items,
            ["clean"],
            "ablating",
            scorer,
            plans=plans,
            sites=nodes,
            sources=filling.sources,
        )


def _leave(
    remainder: Remainder, nodes: Sequence[Site], filling: Filling, runs: Runs, item: Item
) -> list[Edit]:
    """Edits that fill each node at the tokens where it is not part of the remainder."""
    in_circuit: dict[str, set[int]] = defaultdict(set)
    for node in remainder.circuit.nodes:
        position = "all" if node.position is None else node.position
        in_circuit[node.name].update(item.indices(position, "clean"))
    tokens, edits = item.indices("all", "clean"), []
    for node in nodes:
        own = in_circuit[node.name]
        rows = [row for row, token in enumerate(tokens) if (token in own) == remainder.removed]
        if rows:
            values = filling.values(runs, item, node)
            edits.append(Edit(node, [tokens[row] for row in rows], values[rows]))
    return edits
