"""A model's own layer, run in two halves.

Only the first half, up to the heads' outputs, lets tokens see each other. So the second half can
be run on just those tokens that need it, and needs no first half where the heads are known.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.engine.anatomy.attention_function import Attend, eager_function, wrap_attention
from gps_metrics.engine.anatomy.points import PassShape, first_tensor
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.packed.packing import Arguments
from gps_metrics.engine.executors.passes import Visits, run_until, visiting

# Queries that attend at once on a CPU. Each tile is spared the keys that none of its queries sees.
_TILE = 64


def up_to_heads(
    block: Any, hidden: Tensor, arguments: Arguments, visits: Visits, n_cached: int
) -> Tensor:
    """The heads' outputs, side by side, given the layer's input."""
    run_layer, shape = (
        partial(arguments.run, block.layer, hidden),
        PassShape(1, len(hidden), n_cached),
    )
    with Temporary() as temporary:
        if eager_function(block.attention) and hidden.is_cpu and len(hidden) > _TILE:
            wrap_attention(temporary, block.attention, _attend_in_tiles)
        return run_until(block.output_projection, run_layer, visits, shape)[0]


def from_heads(
    block: Any, hidden: Tensor, heads: Tensor, arguments: Arguments, visits: Visits
) -> Tensor:
    """The layer's output, given its input and its heads' outputs."""

    def project(*_: Any, **__: Any) -> tuple[Tensor, None]:
        return block.output_projection(heads[None]), None

    with Temporary() as temporary, visiting(visits, PassShape(1, len(hidden))):
        temporary.set(block.attention, "forward", project)
        return first_tensor(arguments.run(block.layer, hidden))[0]


def _attend_in_tiles(attend: Attend, caller: nn.Module, *tensors: Tensor, **options: Any) -> Any:
    # Any other tensor, such as a bias for each query and key, would have to be cut up too.
    if len(tensors) != 4 or any(map(_is_by_key, options.values())):
        return attend(caller, *tensors, **options)
    # The mask is [1, head, query, key], and the others are [1, head, token, feature].
    queries, keys, values, mask = tensors
    tiles = []
    for some, rows in zip(queries.split(_TILE, dim=2), mask.split(_TILE, dim=2), strict=True):
        is_seen = rows[0].amax(dim=(0, 1)) > torch.finfo(mask.dtype).min
        seen = is_seen.nonzero()[:, 0]
        inputs = keys.index_select(2, seen), values.index_select(2, seen)
        tiles.append(attend(caller, some, *inputs, rows.index_select(3, seen), **options)[0])
    return torch.cat(tiles, dim=1), None


def _is_by_key(option: Any) -> bool:
    return isinstance(option, Tensor) and option.ndim > 2
