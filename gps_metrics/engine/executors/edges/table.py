"""Tables that a pass adds rows to as it goes on, and reads in between.

With plain autograd each reading would first join all the rows so far into a new tensor, and its
gradient would be one more of that size. That takes longer than the model does. Here the rows, and
their gradients, each have one tensor that is written in place.

Autograd cannot see such writes, and so would not know that a row's gradient is complete only after
all the later readings have had their turn. An empty tensor, `order`, tells it: each write takes it
from the write before, and each reading from the latest write.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# Of a table: all its tokens, some rows and some columns.
Cells = tuple[slice, slice, slice]
# A tensor has none twice.
Rows = slice | Tensor


class Table:
    """It starts as those `values`, [token, row, column]. A cell is read only after its write."""

    def __init__(self, values: Tensor) -> None:
        self._storage, self._order = _Storage(values), values.new_empty(0)

    def write(self, new: Tensor, rows: slice, columns: slice = slice(None)) -> None:
        """`new` is [token, row, column]."""
        new, cells = new.to(self._storage.values), (slice(None), rows, columns)
        self._order = _Write.apply(self._order, new, self._storage, cells)

    def read(self, rows: slice, columns: slice) -> Tensor:
        """A copy of those cells."""
        return _Read.apply(self._order, self._storage, (slice(None), rows, columns))

    def sums(self, weights: Tensor, rows: Rows) -> Tensor:
        """[token, reader, column], from weights [token, reader, row] for those rows."""
        return _Sum.apply(self._order, weights.to(self._storage.values), self._storage, rows)


@dataclass
class _Storage:
    values: Tensor

    @cached_property
    def gradients(self) -> Tensor:
        return torch.zeros_like(self.values)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, order: Tensor, new: Tensor, storage: _Storage, cells: Cells
    ) -> Tensor:
        context.storage, context.cells = storage, cells
        context.set_materialize_grads(False)
        storage.values[cells] = new
        return order.new_empty(0)

    @staticmethod
    def backward(context: Any, _: None) -> tuple[None, Tensor, None, None]:
        return None, context.storage.gradients[context.cells], None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, storage: _Storage, cells: Cells) -> Tensor:
        context.storage, context.cells = storage, cells
        return storage.values[cells].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        context.storage.gradients[context.cells].add_(gradient)
        return None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, weights: Tensor, storage: _Storage, rows: Rows) -> Tensor:
        context.storage, context.rows = storage, rows
        context.save_for_backward(weights)
        return torch.bmm(weights, _take(storage.values, rows))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        storage, rows, (weights,) = context.storage, context.rows, context.saved_tensors
        of_rows = _take(storage.gradients, rows).baddbmm_(weights.mT, gradient)
        if isinstance(rows, Tensor):
            storage.gradients.index_copy_(1, rows, of_rows)
        values = _take(storage.values, rows)
        # On a CPU, each order is twice as fast as the other in its own case.
        is_one_reader = gradient.shape[1] == 1
        of_weights = gradient.bmm(values.mT) if is_one_reader else values.bmm(gradient.mT).mT
        return None, of_weights, None, None


def _take(table: Tensor, rows: Rows) -> Tensor:
    """A view for a slice, and a copy for a tensor."""
    return table[:, rows] if isinstance(rows, slice) else table.index_select(1, rows)
