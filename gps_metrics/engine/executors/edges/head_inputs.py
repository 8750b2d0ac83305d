"""Running a layer's attention with a separate input for each head's queries, keys and values.

Each input projection is made to compute a target's columns from that target's input. Where two
targets need the same columns, they cannot both be served at once, and attention runs in rounds:

- On GPT-2 no two do, and there is one round.
- Where four heads share keys and values, each of four rounds serves one head of every group.
- On OLMo-2 a norm spans all heads' queries, so each head has a round of its own.

Every round but the last stops as it has made its queries, keys and values. The last one attends,
with each target's taken from the round that served it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.edges.head_columns import (
    ColumnRange,
    head_input_places,
    weight_of,
)
from gps_metrics.engine.executors.passes import FarEnough, Visits, visiting

Round = list[ColumnRange]
# For each target, its normed input: [prompt, token, feature].
Inputs = Sequence[Tensor]


class HeadInputs:
    """One layer's attention, given the columns that each of its targets depends on."""

    def __init__(
        self, layout: Layout, layer: int, by_target: Sequence[Sequence[ColumnRange]]
    ) -> None:
        self._attention: Any = layout.blocks[layer].attention
        self._places, self._n_targets = head_input_places(layout, layer), len(by_target)
        self._projections = {each.projection for columns in by_target for each in columns}
        self._rounds = _into_rounds(by_target)

    def attach(self, temporary: Temporary, get_inputs: Callable[[], Inputs]) -> None:
        """Until `temporary` ends, attention reads `get_inputs()` in place of its own input."""
        forward = self._attention.forward

        def attend(*args: Any, **options: Any) -> Any:
            inputs, collected = get_inputs(), dict[Place, Tensor]()
            shape = PassShape(*inputs[0].shape[:2])
            for served in self._rounds:
                with Temporary() as in_round, suppress(FarEnough):
                    self._redirect_projections(in_round, served, inputs)
                    with visiting(self._collecting(served, collected), shape):
                        output = forward(*args, **options)
            return output

        temporary.set(self._attention, "forward", attend)

    def _redirect_projections(self, temporary: Temporary, served: Round, inputs: Inputs) -> None:
        for projection in self._projections:
            columns = [each for each in served if each.projection is projection]
            temporary.set(projection, "forward", partial(_project, projection, columns, inputs))

    def _collecting(self, served: Round, collected: dict[Place, Tensor]) -> Visits:
        """Visits that add a round's queries, keys and values to those `collected` before."""
        is_served = torch.zeros(self._n_targets, dtype=torch.bool)
        is_served[[each.target for each in served]] = True
        heads_served = dict(zip(self._places, is_served.chunk(3), strict=True))
        to_come = set(self._places)

        def collect(place: Place, activation: Tensor) -> Tensor:
            head_width = activation.shape[2] // len(heads_served[place])
            is_new = heads_served[place].repeat_interleave(head_width).to(activation.device)
            collected[place] = torch.where(is_new, activation, collected.get(place, activation))
            to_come.remove(place)
            if not to_come and served is not self._rounds[-1]:
                raise FarEnough
            return collected[place]

        return {place: partial(collect, place) for place in self._places}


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


def _project(projection: Any, columns: list[ColumnRange], inputs: Inputs, _: Tensor) -> Tensor:
    """[prompt, token, output]: those columns, each from its target's input, and zeros elsewhere."""
    weight, bias = weight_of(projection), projection.bias

    def zeros(width: int) -> Tensor:
        return weight.new_zeros(*inputs[0].shape[:2], width)

    pieces, n_filled = [], 0
    for target, _projection, start, stop in sorted(columns, key=lambda each: each.start):
        piece_bias = None if bias is None else bias[start:stop]
        piece = nn.functional.linear(inputs[target].to(weight), weight[start:stop], piece_bias)
        pieces += [zeros(start - n_filled), piece]
        n_filled = stop
    return torch.cat([*pieces, zeros(len(weight) - n_filled)], dim=2)
