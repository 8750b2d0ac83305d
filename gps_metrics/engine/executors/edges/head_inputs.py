"""Running a layer's attention with a separate input for each head's queries, keys and values.

Each input projection is made to give a target's columns from that target's input. Where two
targets need the same columns, they cannot both be served at once, and attention runs in rounds:

- On GPT-2 no two do, and there is one round.
- Where four heads share keys and values, each of four rounds serves one head of every group.
- On OLMo-2 a norm spans all heads' queries, so each head has a round of its own.

Every round but the last stops as it has made its queries, keys and values. The last one attends,
with each target's taken from the round that served it.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.edges.head_columns import (
    ColumnRange,
    head_input_places,
    weight_of,
)
from gps_metrics.engine.executors.edges.projections import Projections, Round
from gps_metrics.engine.executors.passes import FarEnough, Hooks, hooking


class HeadInputs:
    """One layer's attention, given the columns that each of its targets depends on."""

    def __init__(
        self, layout: Layout, layer: int, by_target: Sequence[Sequence[ColumnRange]]
    ) -> None:
        self._attention: Any = layout.blocks[layer].attention
        self._layer, self._places = layer, head_input_places(layout, layer)
        self._projections = dict.fromkeys(c.projection for columns in by_target for c in columns)
        self.rounds = _into_rounds(by_target)
        # [round, queries or keys or values, head, 1]
        is_served = torch.zeros(len(self.rounds), len(by_target), dtype=torch.bool)
        for number, served in enumerate(self.rounds):
            is_served[number, [each.target for each in served]] = True
        device = weight_of(next(iter(self._projections))).device
        self._is_served = is_served.view(len(self.rounds), 3, -1, 1).to(device)

    def attach(
        self,
        temporary: Temporary,
        projections: Projections,
        project: Callable[[], Sequence[Tensor]],
        shape: PassShape,
    ) -> None:
        """Until `temporary` ends, attention goes on from `project()`, and ignores its own input."""
        forward = self._attention.forward

        def attend(*args: Any, **options: Any) -> Any:
            by_round = projections.outputs(self._projections, len(self.rounds), project())
            caches = [each for each in (*args, *options.values()) if isinstance(each, Cache)]
            collected: dict[Place, Tensor] = {}
            for number, outputs in enumerate(by_round):
                with Temporary() as in_round, suppress(FarEnough):
                    for projection, projected in outputs.items():
                        in_round.set(projection, "forward", partial(_giving, projected))
                    for cache in caches if outputs is not by_round[-1] else ():
                        self._spare(in_round, cache)
                    hooks = self._collecting(number, collected) if len(by_round) > 1 else {}
                    with hooking(hooks, shape):
                        output = forward(*args, **options)
            return output

        temporary.set(self._attention, "forward", attend)

    def _spare(self, temporary: Temporary, cache: Any) -> None:
        """Have a round add its keys and values to a copy of the layer's cache."""
        layers = list(cache.layers)
        layers[self._layer] = copy.copy(layers[self._layer])
        temporary.set(cache, "layers", layers)

    def _collecting(self, round_number: int, collected: dict[Place, Tensor]) -> Hooks:
        """Hooks that add a round's queries, keys and values to those `collected` before."""
        to_come = set(self._places)

        def collect(place: Place, is_served: Tensor, activation: Tensor) -> Tensor:
            by_head = activation.unflatten(2, (len(is_served), -1))
            earlier = collected.get(place)
            collected[place] = (
                by_head if earlier is None else torch.where(is_served, by_head, earlier)
            )
            to_come.remove(place)
            if not to_come and round_number < len(self.rounds) - 1:
                raise FarEnough
            return collected[place].flatten(2)

        by_place = zip(self._places, self._is_served[round_number], strict=True)
        return {place: partial(collect, place, is_served) for place, is_served in by_place}


def _into_rounds(by_target: Sequence[Sequence[ColumnRange]]) -> list[Round]:
    """Each target joins the first round in which its columns are still free."""
    rounds: list[Round] = []
    for wanted in by_target:
        for taken in rounds:
            if not any(one.overlap(other) for one in wanted for other in taken):
                taken.extend(wanted)
                break
        else:
            rounds.append(list(wanted))
    return rounds


def _giving(output: Tensor, _: Tensor) -> Tensor:
    """A copy, since attention may write into it, and another round be given the same."""
    return output.clone()
