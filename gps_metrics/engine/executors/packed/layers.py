"""A model's own layer, run in two halves.

Only the first half, up to the heads' outputs, lets tokens see each other. So the second half can
be run on just those tokens that need it, and needs no first half where the heads are known.
"""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from gps_metrics.engine.anatomy.points import (
    ATTENTION_FUNCTION,
    PassShape,
    family_of,
    first_tensor,
)
from gps_metrics.engine.executors.packed.packing import Arguments
from gps_metrics.engine.executors.passes import FarEnough, Visits, visiting
from gps_metrics.engine.request import Unsupported

# Queries that attend at once on a CPU. Each tile is spared the keys that none of its queries sees.
_TILE = 64


def up_to_heads(
    block: Any, hidden: Tensor, arguments: Arguments, visits: Visits, n_cached: int
) -> Tensor:
    """The heads' outputs, side by side, given the layer's input."""
    found: list[Tensor] = []

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        found.append(inputs[0][0])
        raise FarEnough

    with ExitStack() as hooks:
        hooks.enter_context(block.output_projection.register_forward_pre_hook(stop))
        hooks.enter_context(_attending_in_tiles(block.attention))
        hooks.enter_context(visiting(visits, PassShape(1, len(hidden), n_cached)))
        with suppress(FarEnough):
            arguments.run(block.layer, hidden)
    if not found:
        raise Unsupported("a layer bypasses its attention's output projection")
    return found[0]


def from_heads(
    block: Any, hidden: Tensor, heads: Tensor, arguments: Arguments, visits: Visits
) -> Tensor:
    """The layer's output, given its input and its heads' outputs."""

    def project(*_: Any, **__: Any) -> tuple[Tensor, None]:
        return block.output_projection(heads[None]), None

    attention_skipped = mock.patch.object(block.attention, "forward", project)
    with attention_skipped, visiting(visits, PassShape(1, len(hidden))):
        return first_tensor(arguments.run(block.layer, hidden))[0]


def _attending_in_tiles(attention: nn.Module) -> AbstractContextManager[Any]:
    family = family_of(attention)
    attend: Any = getattr(family, ATTENTION_FUNCTION, None)
    if attend is None:
        return nullcontext()

    def attend_in_tiles(caller: nn.Module, *tensors: Tensor, **options: Any) -> Any:
        # Any other tensor, such as a bias for each query and key, would have to be cut up too.
        is_plain = len(tensors) == 4 and not any(_is_by_key(each) for each in options.values())
        if not (is_plain and tensors[0].is_cpu and tensors[0].shape[2] > _TILE):
            return attend(caller, *tensors, **options)
        queries, keys, values, mask = tensors
        tiles = []
        for some, rows in zip(queries.split(_TILE, dim=2), mask.split(_TILE, dim=2), strict=True):
            is_seen = rows[0].amax(dim=(0, 1)) > torch.finfo(mask.dtype).min
            seen = is_seen.nonzero()[:, 0]
            inputs = keys.index_select(2, seen), values.index_select(2, seen)
            tiles.append(attend(caller, some, *inputs, rows.index_select(3, seen), **options)[0])
        return torch.cat(tiles, dim=1), None

    return mock.patch.object(family, ATTENTION_FUNCTION, attend_in_tiles)


def _is_by_key(option: Any) -> bool:
    return isinstance(option, Tensor) and option.ndim > 2
