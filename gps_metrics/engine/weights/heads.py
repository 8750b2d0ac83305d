"""Which rows of attention's projections each head uses.

They are found from gradients, so fused, interleaved and shared projections need no special case.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from gps_metrics.engine.anatomy.architecture import Block, is_norm
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.numerics.settings import measuring
from gps_metrics.engine.request import Prompt

_PROJECTIONS = nn.Linear | Conv1D


class HeadUse(NamedTuple):
    """`is_used` is [head, index along the `axis` of a projection's `attribute`]."""

    projection: nn.Module
    attribute: str
    axis: int
    is_used: Tensor


def uses_by_layer(module: Any, blocks: list[Block], sample: Prompt) -> dict[int, list[HeadUse]]:
    """For each layer whose heads have weights that can be told apart."""
    uses: dict[int, list[HeadUse]] = {}
    with measuring(module, gradients=True), Temporary() as temporary:
        for layer, block in enumerate(blocks):
            if block.attention and isinstance(block.output_projection, _PROJECTIONS):
                _trace(temporary, block, uses.setdefault(layer, []))
        run_pass(module, [sample], {})
    return {layer: its for layer, its in uses.items() if its}


def _trace(temporary: Temporary, block: Any, uses: list[HeadUse]) -> None:
    """Have the next pass fill in `uses`.

    Projections give random numbers, since a zeroed or saturated head would have no gradient. Norms
    are passed over, since one that spans all heads would make each seem to use the others' rows.
    """
    projected: dict[nn.Module, Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def randomised(projection: nn.Module, _: object, output: Tensor) -> Tensor:
        drawn = 0.3 * torch.randn(output.shape, generator=generator)
        projected[projection] = drawn.to(output).requires_grad_()
        return projected[projection].clone()

    def note_uses(output_projection: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        heads = inputs[0]
        if heads.requires_grad and projected:
            by_head = [_used_by(each, projected) for each in heads.chunk(block.n_heads, dim=-1)]
            for projection, is_used in zip(projected, zip(*by_head, strict=True), strict=True):
                uses.extend(_of_outputs(projection, torch.stack(is_used)))
            head_width = heads.shape[-1] // block.n_heads
            is_read = torch.eye(block.n_heads, dtype=torch.bool).repeat_interleave(head_width, 1)
            input_axis = 1 - _output_axis(output_projection)
            uses.append(HeadUse(output_projection, "weight", input_axis, is_read))
        return heads.detach()

    temporary.pre_hook(block.output_projection, note_uses)
    for part in block.attention.modules():
        if isinstance(part, _PROJECTIONS) and part is not block.output_projection:
            temporary.hook(part, randomised)
        elif is_norm(part):
            temporary.set(part, "forward", _first)


def _used_by(head: Tensor, projected: dict[nn.Module, Tensor]) -> list[Tensor]:
    """For each projection, which of its outputs that head's output depends on."""
    gradients = torch.autograd.grad(
        head.sum(), list(projected.values()), retain_graph=True, materialize_grads=True
    )
    return [gradient.flatten(0, -2).any(dim=0).cpu() for gradient in gradients]


def _of_outputs(projection: Any, is_used: Tensor) -> list[HeadUse]:
    of_bias = [] if projection.bias is None else [HeadUse(projection, "bias", 0, is_used)]
    return [HeadUse(projection, "weight", _output_axis(projection), is_used), *of_bias]


def _output_axis(projection: nn.Module) -> int:
    return 1 if isinstance(projection, Conv1D) else 0


def _first(inputs: Tensor, *_: object, **__: object) -> Tensor:
    return inputs
