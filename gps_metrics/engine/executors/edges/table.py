"""Every source's change in one table, whose rows each target sums with weights of its own.

Plain autograd would copy the table for each layer, and again for its gradient, which takes longer
than the model does. Here both are written in place, and an empty tensor that is handed from each
write to the next keeps the backward pass in order.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Changes:
    """Rows are added in the order of the sources, and each has a number for every activation."""

    def __init__(self, n_sources: int, like: Tensor) -> None:
        self._shape = like.shape
        self._table = _Table(like.new_empty(n_sources, like.numel(), dtype=torch.float32))
        self._n_rows, self._order = 0, self._table.values.new_empty(0)

    def add(self, changes: Tensor) -> None:
        """Those of the next sources, one in each row."""
        rows = slice(self._n_rows, self._n_rows + len(changes))
        flat = changes.flatten(1).to(self._table.values)
        self._order, self._n_rows = _Write.apply(self._order, flat, self._table, rows), rows.stop

    def sums(self, weights: Tensor) -> Tensor:
        """For each row of weights, the weighted sum of the first sources' changes."""
        flat = _Sum.apply(self._order, weights.to(self._table.values), self._table)
        return flat.unflatten(1, self._shape)


@dataclass
class _Table:
    values: Tensor
    gradients: Tensor | None = None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Tensor, changes: Tensor, table: _Table, rows: slice) -> Tensor:
        context.table, context.rows = table, rows
        table.values[rows] = changes
        return order.clone()

    @staticmethod
    def backward(context: Any, order: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return order, context.table.gradients[context.rows], None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Tensor, weights: Tensor, table: _Table) -> Tensor:
        context.table = table
        context.save_for_backward(weights)
        return weights @ table.values[: weights.shape[1]]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        table, (weights,) = context.table, context.saved_tensors
        if table.gradients is None:
            table.gradients = torch.zeros_like(table.values)
        n_sources = weights.shape[1]
        table.gradients[:n_sources].addmm_(weights.T, gradient)
        return gradient.new_empty(0), gradient @ table.values[:n_sources].T, None
