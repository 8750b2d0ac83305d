"""Which columns of attention's input projections make each head's queries, keys and values.

They are found from gradients, so fused and interleaved projections need no special case.
"""

from collections.abc import Iterable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from gps_metrics.data.sites import Key, Query, Value
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.numerics.settings import measuring
from gps_metrics.engine.request import Prompt, Unsupported, Whole


class ColumnRange(NamedTuple):
    """The columns `start:stop` of a projection's output, which one target depends on.

    A layer's targets are numbered through its heads' queries, then their keys, then their values.
    """

    target: int
    projection: nn.Module
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start

    def overlap(self, other: "ColumnRange") -> bool:
        """Whether the two have a column in common."""
        are_apart = self.stop <= other.start or other.stop <= self.start
        return self.projection is other.projection and not are_apart


class LayerColumns:
    """All the columns that each of a layer's targets depends on."""

    def __init__(self, by_target: list[list[ColumnRange]]) -> None:
        self.by_target = by_target
        ranges = [each for columns in by_target for each in columns]
        self.projections = list(dict.fromkeys(each.projection for each in ranges))
        # For each target, those that need some of the same columns.
        self.rivals: list[set[int]] = [set() for _ in by_target]
        for one, other in combinations(ranges, 2):
            if one.overlap(other):
                self.rivals[one.target].add(other.target)
                self.rivals[other.target].add(one.target)


def weight_of(projection: Any) -> Tensor:
    """[output, input]"""
    if not isinstance(projection, nn.Linear | Conv1D):
        raise Unsupported(f"its attention has a {type(projection).__name__} for a projection")
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight


def _head_input_places(layout: Layout, layer: int) -> list[Place]:
    """Where a layer's queries, keys and values are."""
    return [layout.address(Whole(layer, kind)).place for kind in (Query, Key, Value)]


def find_columns(module: Any, layout: Layout, sample: Prompt) -> list[list[list[ColumnRange]]]:
    """By layer and target, all the columns that it depends on. It takes a gradient for each."""
    with measuring(module, gradients=True):
        projected, head_inputs = _traced_pass(module, layout, sample)
        by_layer = []
        for layer, block in enumerate(layout.blocks):
            queries_keys_values = [
                head_inputs[place] for place in _head_input_places(layout, layer)
            ]
            targets = [
                part for each in queries_keys_values for part in each.chunk(block.n_heads, 2)
            ]
            by_layer.append([_used_by(*each, projected[layer]) for each in enumerate(targets)])
            _require_all_used(projected[layer], by_layer[-1])
    return by_layer


def _require_all_used(projections: Iterable[nn.Module], by_target: list[list[ColumnRange]]) -> None:
    """A gate, or what picks the keys of sparse attention, would go on reading the uncut stream.

    The latter only shows in prompts that are too long for a trial.
    """
    if set(projections) - {each.projection for columns in by_target for each in columns}:
        raise Unsupported("its attention reads more than queries, keys and values from its input")


def _traced_pass(
    module: Any, layout: Layout, sample: Prompt
) -> tuple[list[dict[nn.Module, Tensor]], dict[Place, Tensor]]:
    """By layer, its input projections' outputs; and the queries, keys and values made of those."""
    layers = range(len(layout.blocks))
    projected: list[dict[nn.Module, Tensor]] = [{} for _ in layers]
    attention_inputs: dict[int, Tensor] = {}
    head_inputs: dict[Place, Tensor] = {}

    def trace(layer: int, projection: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        # The first projection to run reads attention's input. Those that read another are later.
        if attention_inputs.setdefault(layer, inputs[0]) is not inputs[0]:
            return output
        projected[layer][projection] = output.detach().requires_grad_()
        return projected[layer][projection].clone()

    def note(place: Place, activation: Tensor) -> Tensor:
        head_inputs[place] = activation.clone()
        return activation

    places = [place for layer in layers for place in _head_input_places(layout, layer)]
    with Temporary() as temporary:
        for layer, block in enumerate(layout.blocks):
            for part in block.attention.modules() if block.attention else ():
                if isinstance(part, nn.Linear | Conv1D):
                    temporary.hook(part, partial(trace, layer))
        run_pass(module, [sample], {place: partial(note, place) for place in places})
    return projected, head_inputs


def _used_by(
    target: int, activation: Tensor, projected: dict[nn.Module, Tensor]
) -> list[ColumnRange]:
    # Random weights, since a norm would cancel the gradient of a plain sum.
    weights = torch.randn(activation.shape, generator=torch.Generator().manual_seed(target))
    gradients = torch.autograd.grad(
        activation,
        list(projected.values()),
        weights.to(activation),
        retain_graph=True,
        materialize_grads=True,
    )
    columns = []
    for projection, gradient in zip(projected, gradients, strict=True):
        used = gradient.flatten(0, -2).any(dim=0).nonzero()
        if len(used):
            columns.append(ColumnRange(target, projection, int(used[0]), int(used[-1]) + 1))
    return columns
