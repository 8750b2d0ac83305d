"""A table of vectors at each token, of which every reader takes a weighted sum of its own.

Rows are added as a pass goes on, and sums are taken in between. With plain autograd each sum would
first join all the rows so far into a new tensor, and its gradient would be one more of that size.
That takes longer than the model does. Here the rows, and their gradients, each have one tensor
that is written in place.

Autograd cannot see such writes, and so would not know that a row's gradient is complete only after
all the later sums have had their turn. An empty tensor, `order`, tells it: each write takes it from
the write before, and each sum from the latest write.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class SumTable:
    """Room for `n_rows` float32 rows at each token. `like` is [token, feature]."""

    def __init__(self, n_rows: int, like: Tensor) -> None:
        n_tokens, width = like.shape
        self._storage = _Storage(like.new_empty(n_tokens, n_rows, width, dtype=torch.float32))
        self._order = self._storage.values.new_empty(0)
        self._n_written = 0

    def append(self, vectors: Tensor) -> slice:
        """Write the next rows, from [token, row, feature]. It gives which they are."""
        rows = slice(self._n_written, self._n_written + vectors.shape[1])
        vectors = vectors.to(self._storage.values)
        self._order = _Write.apply(self._order, vectors, self._storage, rows)
        self._n_written = rows.stop
        return rows

    def sums(self, weights: Tensor, rows: slice) -> Tensor:
        """[token, reader, feature], from weights [token, reader, row] for those rows."""
        return _Sum.apply(self._order, weights.to(self._storage.values), self._storage, rows)


@dataclass
class _Storage:
    values: Tensor  # [token, row, feature]
    gradients: Tensor | None = None  # the same, made when the backward pass starts


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Tensor, new: Tensor, storage: _Storage, rows: slice) -> Tensor:
        context.storage, context.rows = storage, rows
        storage.values[:, rows] = new
        return order.clone()

    @staticmethod
    def backward(context: Any, order: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return order, context.storage.gradients[:, context.rows], None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, weights: Tensor, storage: _Storage, rows: slice) -> Tensor:
        context.storage, context.rows = storage, rows
        context.save_for_backward(weights)
        return torch.bmm(weights, storage.values[:, rows])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        storage, rows, (weights,) = context.storage, context.rows, context.saved_tensors
        if storage.gradients is None:
            storage.gradients = torch.zeros_like(storage.values)
        storage.gradients[:, rows].baddbmm_(weights.mT, gradient)
        values = storage.values[:, rows]
        # On a CPU, each order is twice as fast as the other in its own case.
        is_one_reader = gradient.shape[1] == 1
        of_weights = gradient.bmm(values.mT) if is_one_reader else values.bmm(gradient.mT).mT
        return gradient.new_empty(0), of_weights, None, None
