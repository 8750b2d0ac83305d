"""Running a layer's attention with a separate input for each head's queries, keys and values.

Each input projection is made to give a target's columns from that target's input. Where two
targets need the same columns from different inputs, they cannot both be served at once, and
attention runs in rounds. With an input for every target:

- On GPT-2 no two need the same, and there is one round.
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
from torch import Tensor, nn
from transformers import Cache

from gps_metrics.engine.anatomy.attention_function import Attend, wrap_attention
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.edges.head_columns import LayerColumns, weight_of
from gps_metrics.engine.executors.edges.projections import Projections
from gps_metrics.engine.executors.passes import FarEnough
from gps_metrics.engine.numerics.transfers import to_device


class HeadInputs:
    """One layer's attention, in which the `wired` targets have an input of their own."""

    def __init__(
        self, attention: Any, layer: int, columns: LayerColumns, wired: Sequence[int], device: Any
    ) -> None:
        self._attention, self._layer = attention, layer
        round_of = _into_rounds(columns.rivals, wired)
        self.projections = Projections(columns, wired, round_of, device)
        # [round, queries or keys or values, head]
        is_served = torch.arange(max(round_of) + 1)[:, None, None] == torch.tensor(round_of).view(
            3, -1
        )
        self._serves_any = is_served.any(dim=2).tolist()
        self._is_served = to_device(is_served, weight_of(columns.projections[0]).device)

    def attach(self, temporary: Temporary, project: Callable[[], Sequence[Tensor]]) -> None:
        """Until `temporary` ends, attention goes on from `project()`, and ignores its own input."""
        forward = self._attention.forward

        def attend(*args: Any, **options: Any) -> Any:
            by_round = self.projections.outputs(project())
            caches = [each for each in (*args, *options.values()) if isinstance(each, Cache)]
            collected: dict[int, Tensor] = {}
            for number, outputs in enumerate(by_round):
                with Temporary() as in_round, suppress(FarEnough):
                    for projection, projected in outputs.items():
                        in_round.set(projection, "forward", partial(_giving, projected))
                    for cache in caches if outputs is not by_round[-1] else ():
                        self._spare(in_round, cache)
                    if len(by_round) > 1:
                        collect = partial(self._collect, number, collected)
                        wrap_attention(in_round, self._attention, collect)
                    output = forward(*args, **options)
            return output

        temporary.set(self._attention, "forward", attend)

    def _spare(self, temporary: Temporary, cache: Any) -> None:
        """Have a round add its keys and values to a copy of the layer's cache."""
        layers = list(cache.layers)
        layers[self._layer] = copy.copy(layers[self._layer])
        temporary.set(cache, "layers", layers)

    def _collect(
        self,
        number: int,
        collected: dict[int, Tensor],
        attend: Attend,
        caller: nn.Module,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Add a round's queries, keys and values to those `collected` before, and at last attend.

        Heads that share one are a group. Each is kept as [prompt, group, head, token, feature].
        """
        for kind in (kind for kind in range(3) if self._serves_any[number][kind]):
            is_served = self._is_served[number, kind].view(args[kind].shape[1], -1, 1, 1)
            new = args[kind][:, :, None].expand(-1, -1, is_served.shape[1], -1, -1)
            earlier = collected.get(kind)
            collected[kind] = new if earlier is None else torch.where(is_served, new, earlier)
        if number < len(self._is_served) - 1:
            raise FarEnough
        by_head = [collected[kind].flatten(1, 2) for kind in range(3)]
        with Temporary() as ungrouped:
            ungrouped.set(caller, "num_key_value_groups", 1)
            return attend(caller, *by_head, *args[3:], **options)


def _into_rounds(rivals: Sequence[set[int]], wired: Sequence[int]) -> list[int]:
    """For each target, the first round in which no wired one has taken its columns."""
    round_of_wired: dict[int, int] = {}

    def first_free(target: int) -> int:
        taken = {round_of_wired[rival] for rival in rivals[target] if rival in round_of_wired}
        return min(set(range(len(taken) + 1)) - taken)

    for target in wired:
        round_of_wired[target] = first_free(target)
    return [round_of_wired[t] if t in round_of_wired else first_free(t) for t in range(len(rivals))]


def _giving(output: Tensor, _: Tensor) -> Tensor:
    return output
