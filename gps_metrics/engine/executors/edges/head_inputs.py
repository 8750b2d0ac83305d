"""Running a layer's attention with a separate input for each head's queries, keys and values.

Attention's input projections are made to compute each range of their output from the input of the
head that uses it. Which head uses what is found from gradients, so fused and interleaved
projections need no special case. Heads that use the same range, as under grouped keys or a norm
across all heads, take turns in several rounds.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from gps_metrics.data.sites import Key, Query, Value
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.executors.passes import FarEnough, run_pass, visiting
from gps_metrics.engine.request import Prompt, Unsupported, Whole


class _Range(NamedTuple):
    """The columns of a projection's output that one target uses.

    A layer's targets are numbered through its heads' queries, then their keys, then their values.
    """

    target: int
    projection: nn.Module
    start: int
    stop: int

    def overlaps(self, other: "_Range") -> bool:
        is_beside = self.stop <= other.start or other.stop <= self.start
        return self.projection is other.projection and not is_beside


def weight_of(projection: Any) -> Tensor:
    """With a row for each output."""
    if not isinstance(projection, nn.Linear | Conv1D):
        raise Unsupported(f"its attention has a {type(projection).__name__} for a projection")
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight


class HeadInputs:
    """One layer's attention. `ranges` has, for each of its targets, all that it uses."""

    def __init__(self, layout: Layout, layer: int, ranges: Sequence[Sequence[_Range]]) -> None:
        self._attention: Any = layout.blocks[layer].attention
        self._places, self._n_targets = _places_of(layout, layer), len(ranges)
        self._projections = {each.projection for own in ranges for each in own}
        self._rounds: list[list[_Range]] = []
        for own in ranges:
            fitting = (r for r in self._rounds if not any(a.overlaps(b) for a in own for b in r))
            if (chosen := next(fitting, None)) is None:
                self._rounds.append(chosen := [])
            chosen.extend(own)

    def reading(self, inputs: Callable[[], Tensor]) -> AbstractContextManager[Any]:
        """Within this block, each target reads its own part of `inputs()`, which is normed."""
        forward = self._attention.forward

        def attend(*args: Any, **kwargs: Any) -> Any:
            by_target, found = inputs().unbind(), dict[Place, Tensor]()
            for ranges in self._rounds:
                with self._in_round(ranges, by_target, found), suppress(FarEnough):
                    output = forward(*args, **kwargs)
            return output

        return mock.patch.object(self._attention, "forward", attend)

    def _in_round(
        self, ranges: list[_Range], by_target: Sequence[Tensor], found: dict[Place, Tensor]
    ) -> ExitStack:
        """Hooks that add this round's targets to `found`. The last round attends with them all."""
        is_in_round = torch.zeros(self._n_targets, dtype=torch.bool)
        is_in_round[[each.target for each in ranges]] = True
        waiting = set(self._places)

        def collect(place: Place, is_own: Tensor, activation: Tensor) -> Tensor:
            is_own_column = is_own.repeat_interleave(activation.shape[2] // len(is_own))
            earlier = found.get(place, activation)
            found[place] = torch.where(is_own_column.to(activation.device), activation, earlier)
            waiting.remove(place)
            if not waiting and ranges is not self._rounds[-1]:
                raise FarEnough
            return found[place]

        by_kind = zip(self._places, is_in_round.chunk(3), strict=True)
        visits = {place: partial(collect, place, is_own) for place, is_own in by_kind}
        hooks = visiting(visits, PassShape(*by_target[0].shape[:2]))
        for projection in self._projections:
            own = [each for each in ranges if each.projection is projection]
            project = partial(_project, projection, own, by_target)
            hooks.enter_context(mock.patch.object(projection, "forward", project))
        return hooks


def _project(
    projection: Any, ranges: list[_Range], by_target: Sequence[Tensor], _: Tensor
) -> Tensor:
    """The projection's output, with zeros in the columns that no range has."""
    weight, bias, pieces, done = weight_of(projection), projection.bias, [], 0

    def zeros(width: int) -> Tensor:
        return weight.new_zeros(*by_target[0].shape[:2], width)

    for target, _projection, start, stop in sorted(ranges, key=lambda each: each.start):
        own_bias = None if bias is None else bias[start:stop]
        piece = nn.functional.linear(by_target[target].to(weight), weight[start:stop], own_bias)
        pieces += [zeros(start - done), piece]
        done = stop
    return torch.cat([*pieces, zeros(len(weight) - done)], dim=2)


def _places_of(layout: Layout, layer: int) -> list[Place]:
    return [layout.tap(Whole(layer, kind)).place for kind in (Query, Key, Value)]


@torch.enable_grad()
def find_head_inputs(module: Any, layout: Layout, sample: Prompt) -> list[HeadInputs]:
    """For each layer, from one pass and a gradient for each target."""
    layers = range(len(layout.blocks))
    projected: list[dict[nn.Module, Tensor]] = [{} for _ in layers]
    read: dict[int, Tensor] = {}
    handed_on: dict[Place, Tensor] = {}

    def cut(layer: int, projection: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if read.setdefault(layer, inputs[0]) is not inputs[0]:
            return output  # it does not read the attention's input
        projected[layer][projection] = output.detach().requires_grad_()
        return projected[layer][projection].clone()

    def note(place: Place, activation: Tensor) -> Tensor:
        handed_on[place] = activation.clone()
        return activation

    with ExitStack() as hooks:
        places = [_places_of(layout, layer) for layer in layers]
        for layer, block in enumerate(layout.blocks):
            for part in block.attention.modules() if block.attention else ():
                if isinstance(part, nn.Linear | Conv1D):
                    hooks.enter_context(part.register_forward_hook(partial(cut, layer)))
        run_pass(module, [sample], {at: partial(note, at) for own in places for at in own})

    found = []
    for layer, block in enumerate(layout.blocks):
        targets = [each for at in places[layer] for each in handed_on[at].chunk(block.n_heads, 2)]
        ranges = [_used_by(number, each, projected[layer]) for number, each in enumerate(targets)]
        found.append(HeadInputs(layout, layer, ranges))
    return found


def _used_by(target: int, activation: Tensor, projected: dict[nn.Module, Tensor]) -> list[_Range]:
    # Random weights, since a norm would cancel the gradient of a plain sum.
    weights = torch.randn(activation.shape, generator=torch.Generator().manual_seed(target))
    gradients = torch.autograd.grad(
        activation,
        list(projected.values()),
        weights.to(activation),
        retain_graph=True,
        materialize_grads=True,
    )
    ranges = []
    for projection, gradient in zip(projected, gradients, strict=True):
        used = gradient.flatten(0, -2).any(dim=0).nonzero()
        if len(used):
            ranges.append(_Range(target, projection, int(used[0]), int(used[-1]) + 1))
    return ranges
