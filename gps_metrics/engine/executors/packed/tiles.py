"""Attention within a pack, at a cost that grows with the pack's length and not with its square.

A token sees only its own prompt and run, which are few of a pack's keys. So the queries are cut
into tiles of neighbours, each tile gets the keys that any of its queries sees, and the tiles go
through the model's own attention function as the prompts of a batch. Which keys those are is known
on the host, so nothing waits for a GPU.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gps_metrics.engine.anatomy.attention_function import Attend
from gps_metrics.engine.numerics.transfers import index_for

# A tile has about as many queries as each has keys, since those are copied for it. The executor's
# trial has more tokens than the smallest, and so shows that the model's function takes tiles.
_SMALLEST, _LARGEST = 16, 64
# One call computes about this many scores for each of the pack's tokens and heads.
_SCORES_AT_ONCE = 256


class Tiles:
    """`visible[i, j]` says whether the pack's token i sees key j. Cached keys come first."""

    def __init__(self, visible: NDArray[np.bool_]) -> None:
        n_queries, n_keys = visible.shape
        self.size = int(np.clip(np.count_nonzero(visible) / n_queries, _SMALLEST, _LARGEST))
        starts = range(0, n_queries, self.size)
        self._sees = np.stack([visible[start : start + self.size].any(axis=0) for start in starts])
        self._n_cached = n_keys - n_queries
        # By the number of tokens under way, and their device.
        self._calls: dict[tuple[int, torch.device], list[tuple[Tensor, Tensor]]] = {}

    def attend(self, attend: Attend, caller: nn.Module, *tensors: Tensor, **options: Any) -> Any:
        """In place of `attend(caller, ...)`, for the pack's first tokens."""
        # Any other tensor, such as a bias for each query and key, would have to be cut up too.
        if len(tensors) != 4 or any(map(_is_by_key, options.values())):
            return attend(caller, *tensors, **options)
        # The mask is [1, head, query, key], and the others are [1, head, token, feature].
        queries, keys, values, mask = tensors
        n_queries, outputs = queries.shape[2], []
        if (n_queries, mask.device) not in self._calls:
            self._calls[n_queries, mask.device] = self._plan_calls(n_queries, mask)
        for asking, seen in self._calls[n_queries, mask.device]:
            by_tile = _by_tile(queries, asking), _by_tile(keys, seen), _by_tile(values, seen)
            its_mask = mask[0, :, asking[:, :, None], seen[:, None, :]].transpose(0, 1)
            outputs.append(attend(caller, *by_tile, its_mask, **options)[0].flatten(0, 1))
        joined = torch.cat(outputs) if outputs[1:] else outputs[0]
        return joined[None, :n_queries], None

    def _plan_calls(self, n_queries: int, like: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each call, its [tile, query] and its [tile, key], on the device of `like`."""
        n_tiles = -(-n_queries // self.size)
        # The last tile is filled up with its last query, and any tile with keys that it masks.
        asking = np.arange(n_tiles * self.size).clip(max=n_queries - 1).reshape(n_tiles, -1)
        sees = self._sees[:n_tiles, : self._n_cached + n_queries]
        n_seen, seen_first = sees.sum(axis=1), np.argsort(~sees, axis=1, kind="stable")
        at_once = max(1, n_tiles * _SCORES_AT_ONCE // int(n_seen.max()))
        calls = []
        for some in (slice(start, start + at_once) for start in range(0, n_tiles, at_once)):
            indices = asking[some], seen_first[some, : n_seen[some].max()].copy()
            of_queries, of_keys = (index_for(like, torch.from_numpy(each)) for each in indices)
            calls.append((of_queries, of_keys))
        return calls


def _by_tile(by_token: Tensor, tokens: Tensor) -> Tensor:
    """From [1, head, token, feature] to [tile, head, token, feature], given [tile, token]."""
    return by_token[0].index_select(1, tokens.flatten()).unflatten(1, tokens.shape).transpose(0, 1)


def _is_by_key(option: Any) -> bool:
    return isinstance(option, Tensor) and option.ndim > 2
