"""Running a route: a circuit of flows, outside which all that heads carry is ablated.

A head's flow from "all" is the whole head. So with a weight w on each flow, 1 to keep it, a head is

    head = ablated(head) + sum over flows of  w(flow) * (present(flow) - ablated(flow))

and needs no list of the flows that are left out. Each source's flows are one site for each layer,
at every token, and a flow's target says at which of those tokens its weight counts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.fills import MeanBy
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.results.circuit_parts import target_of
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.sites import Flow, Head, Position, Site
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Edit, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import is_a_stretch
from gps_metrics.experiments.harness.flows import can_flow, require_separate_flows
from gps_metrics.experiments.harness.scores import Intervention
from gps_metrics.model import Model

_WHOLE_HEAD = "all"


class FlowTable:
    """Every head's flow from each of the `sources` to each of the `targets`.

    A flow's cell is its place in a table of [layer, source, target, head].
    """

    def __init__(
        self, model: Model, sources: Iterable[Position], targets: Iterable[Position]
    ) -> None:
        self.sources = list(dict.fromkeys([_WHOLE_HEAD, *sources]))
        self.targets = list(dict.fromkeys(targets))
        self.shape = model.n_layers, len(self.sources), len(self.targets), model.n_heads
        self._n_heads = model.backend.heads_by_layer
        # Those that get ablated values.
        self.sites: list[Site] = [
            Whole(layer, Flow, source, position="all")
            for layer in dict.fromkeys(head.layer for head in model.heads)
            for source in self.sources
        ]

    def cells(self, flows: Iterable[Flow]) -> Tensor:
        """[flow, axis of the table]."""
        cells = [
            (x.layer, self.sources.index(x.source), self.targets.index(target_of(x)), x.head)
            for x in flows
        ]
        return torch.tensor(cells, dtype=torch.long).reshape(-1, len(self.shape))

    def flow(self, cell: Tensor) -> Flow:
        """The one in that cell."""
        layer, source, target, head = cell.tolist()
        return Flow(Head(layer, head), self.sources[source], self.targets[target])

    def keeping(
        self,
        cells: Tensor,
        weights: Tensor,
        ablating: Sequence[tuple[EncodedPair, Sequence[Edit]]],
        is_removed: bool = False,
    ) -> list[Intervention]:
        """For each item, given the edits that ablate all `sites`: to keep those flows, or not."""
        table = torch.zeros(self.shape).index_put(tuple(cells.T), weights)
        places: list[tuple[int, Position | None]] = list(
            product(range(self.shape[0]), self.sources)
        )
        used = {
            places[n] for n in (cells[:, 0] * len(self.sources) + cells[:, 1]).unique().tolist()
        }

        def intervention(item: EncodedPair, edits: Sequence[Edit]) -> Intervention:
            # Two targets may have a token in common, at which a flow is kept once.
            kept = torch.einsum("nt,lsth->lsnh", self._in_targets(item), table)
            kept = kept - (kept.detach() - 1).clamp(min=0)
            by_site, weighted = dict(zip(places, kept.flatten(0, 1).unbind(), strict=True)), []
            for edit in edits:
                layer, source = edit.site.layer, edit.site.source
                is_the_head = source == _WHOLE_HEAD and not is_removed
                if is_the_head or (layer, source) in used:
                    its = by_site[layer, source][list(edit.indices), : self._n_heads[layer]]
                    factors = -its if is_removed else its - int(is_the_head)
                    weighted.append(replace(edit, values=partial(_moved, edit, factors)))
            return Intervention(weighted)

        return [intervention(item, edits) for item, edits in ablating]

    def _in_targets(self, item: EncodedPair) -> Tensor:
        """[token, target]: 1 where the token is one of that target's."""
        within = torch.zeros(len(item.prompt("clean")), len(self.targets))
        for column, target in enumerate(self.targets):
            within[item.positions("clean").within(target), column] = 1
        return within


def _moved(ablating: Edit, factors: Tensor, present: Tensor) -> Tensor:
    """The flows, [token, feature], plus `factors`, [token, head], of present less ablated."""
    present = present.float()
    differences = (present - ablating.applied_to(present)).unflatten(1, (factors.shape[1], -1))
    return present + (to_device(factors, present.device)[..., None] * differences).flatten(1)


def require_parts_that_add_up(to: object) -> None:
    """Raise unless a head's ablated flows add up to its ablated output."""
    if not (isinstance(to, MeanBy) or (isinstance(to, str) and to != "blocked")):
        raise CircuitError(
            f'to={to!r:.60} cannot stand for all that is outside a route. Use "resample", "mean"'
            ' or "zero"; or give ablate the flows as its sites.'
        )


def require_the_routes_names(route: Circuit, item: EncodedPair) -> None:
    """Raise if the item's positions divide it into other stretches than the route's."""
    ends = (end for flow in route.flows for end in (flow.source, target_of(flow)))
    names = route._positions
    if names and names != item.pair.positions.keys() and any(map(is_a_stretch, ends)):
        raise item.error(
            f"its positions are {sorted(item.pair.positions)}, and the route's stretches lie"
            f" between {sorted(names)}. Name exactly those."
        )


def require_route(route: Circuit, items: Sequence[EncodedPair], sides: Sequence[Side]) -> None:
    """Raise unless its flows mean in these prompts what they did where it was found."""
    ways = {(flow.source, target_of(flow)) for flow in route.flows}
    for item in items:
        require_the_routes_names(route, item)
        for side in sides:
            within = item.positions(side).within
            require_separate_flows(item, side, ((x, within(target_of(x))) for x in route.flows))
    prompts = [item.positions("clean") for item in items]
    if ways and not any(can_flow(x.as_keys(a), x.within(b)) for x in prompts for a, b in ways):
        raise CircuitError(
            f"No flow of {route} has a token of its source before its target, so it carries"
            " nothing. Write Flow(head, source, target), with the source first."
        )
