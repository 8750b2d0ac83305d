"""What a search chooses among: all heads and MLPs, all edges, or all flows. Parts go by number."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuit_parts import CircuitPart
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Edit, KeptEdges, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import stretches_between
from gps_metrics.experiments.circuits.remainders import nodes_by_layer, sources_of_edges
from gps_metrics.experiments.circuits.routes import FlowTable
from gps_metrics.experiments.harness.flows import can_flow
from gps_metrics.experiments.harness.scores import Intervention
from gps_metrics.model import Model

# Items, each with the edits that ablate all parts.
Ablating = Sequence[tuple[EncodedPair, Sequence[Edit]]]
# From some parts' weights, and those, to each item's intervention.
Keeping = Callable[[Tensor, Ablating], list[Intervention]]


class Space(ABC):
    """`sites` are those that get ablated values."""

    name: str
    sites: Sequence[Site]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def part(self, number: int) -> CircuitPart: ...

    @abstractmethod
    def keeping(self, numbers: Tensor) -> Keeping:
        """How to keep those parts by a weight for each, and to ablate all others."""

    def best(self, numbers: Tensor, ranks: Tensor, size: int) -> Tensor:
        """Where among those parts the circuit of that size is that ranks highest."""
        return ranks.topk(size).indices


class Nodes(Space):
    name = "nodes"

    def __init__(self, model: Model) -> None:
        self.sites = nodes_by_layer(model)
        self._nodes: list[Site] = [*model.heads, *model.mlps]
        # For a node, its number; and for a layer's heads together, all of theirs.
        self._numbers: dict[Site, list[int]] = {}
        for number, node in enumerate(self._nodes):
            for site in (node.at("all"), Whole.around(node.at("all"))):
                self._numbers.setdefault(site, []).append(number)

    def __len__(self) -> int:
        return len(self._nodes)

    def part(self, number: int) -> CircuitPart:
        return self._nodes[number]

    def keeping(self, numbers: Tensor) -> Keeping:
        def interventions(weights: Tensor, edits: Ablating) -> list[Intervention]:
            by_node = torch.zeros(len(self)).index_put((numbers,), weights)

            def weakened(edit: Edit) -> Edit:
                blend = partial(_blend, edit, by_node[self._numbers[edit.site]])
                return replace(edit, values=blend, adds=False)

            return [Intervention(list(map(weakened, of_item))) for _, of_item in edits]

        return interventions


def _blend(edit: Edit, kept: Tensor, present: Tensor) -> Tensor:
    """`present` is [token, feature], with the features of each node in `kept` side by side."""
    present = present.float()
    by_feature = kept.to(present).repeat_interleave(present.shape[1] // len(kept))
    return torch.lerp(edit.applied_to(present), present, by_feature)


class Edges(Space):
    name = "edges"

    def __init__(self, model: Model) -> None:
        self.sites, self._graph = sources_of_edges(model), model.backend.graph
        self._cells = self._graph.every_cell()

    def __len__(self) -> int:
        return len(self._cells)

    def part(self, number: int) -> CircuitPart:
        return self._graph.edge(int(self._cells[number]))

    def keeping(self, numbers: Tensor) -> Keeping:
        cells = self._cells[numbers]

        def interventions(weights: Tensor, edits: Ablating) -> list[Intervention]:
            kept = KeptEdges(cells, weights)
            return [Intervention(of_item, kept) for _, of_item in edits]

        return interventions

    def best(self, numbers: Tensor, ranks: Tensor, size: int) -> Tensor:
        """It grows back from the output, so that no edge leads nowhere.

        Each step takes the best edge into a node that already leads to the output. So the parts
        must themselves all lead there, as all edges do, and as what this gives does.
        """
        n_sources, by_rank = len(self._graph.sources), ranks.argsort(descending=True, stable=True)
        cells = self._cells[numbers[by_rank]]
        senders, receivers = cells % n_sources, self._graph.node_of_target[cells // n_sources]
        # For each node, the edges into it, by their places in `by_rank`. The output is the last.
        counts = torch.bincount(receivers, minlength=n_sources + 1).tolist()
        edges_into = receivers.argsort(stable=True).split(counts)

        chosen: list[int] = []
        leading_somewhere, eligible = {n_sources}, edges_into[n_sources][:size].tolist()
        while len(chosen) < size:
            chosen.append(heapq.heappop(eligible))
            if (sender := int(senders[chosen[-1]])) not in leading_somewhere:
                leading_somewhere.add(sender)
                for place in edges_into[sender][: size - len(chosen)].tolist():
                    heapq.heappush(eligible, place)
        return by_rank[chosen]


class Flows(Space):
    """Between the stretches into which the pairs' named positions divide their prompts."""

    name = "flows"

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        names = dict.fromkeys(name for pair in pairs for name in pair.positions)
        if not names:
            raise CircuitError(
                "A route runs between named positions, and these pairs have none. Name the words"
                " that matter, with positions=."
            )
        for name in (name for name in names if "@" in name or "->" in name):
            raise CircuitError(
                f'The position "{name}" cannot be part of a flow\'s name. Rename it.'
            )
        stretches = stretches_between(names)
        prompts = [item.positions("clean") for item in model.backend.encode(pairs)]
        ways = [
            (source, target)
            for source in stretches
            for target in stretches
            if any(can_flow(each.as_keys(source), each.within(target)) for each in prompts)
        ]
        self._table = table = FlowTable(model, *zip(*ways, strict=True))
        self.sites = table.sites
        by_way = [(table.sources.index(source), table.targets.index(to)) for source, to in ways]
        self._cells = torch.tensor([(x.layer, *way, x.head) for x in model.heads for way in by_way])

    def __len__(self) -> int:
        return len(self._cells)

    def part(self, number: int) -> CircuitPart:
        return self._table.flow(self._cells[number])

    def keeping(self, numbers: Tensor) -> Keeping:
        return partial(self._table.keeping, self._cells[numbers])
