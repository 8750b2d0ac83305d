"""The residual stream, as each target of edges reads it.

The embedding, each layer's attention and each MLP are the writers. With weight w(s) on the edge
from source s, a writer gives a target

    its output with those sources ablated  +  sum over s of  w(s) * (present(s) - ablated(s)).

The target reads the sum of those, in float32. That is never taken as the model's own stream less
what is cut: where it should be 0 it would be rounding noise, which a norm scales up to full size.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.executors.edges.table import Rows, Table
from gps_metrics.engine.executors.edges.wiring import Wiring

# From [token, target, feature] to the same, after the model's own edits at some place.
StreamEdit = Callable[[Tensor], Tensor]
# A reader that needs under this share of the table gathers its rows, at the cost of a copy.
_SHARE_TO_GATHER = 1 / 4


class NormOfSum:
    """An RMS norm that follows attention, as in Gemma and OLMo-2.

    A head is ablated before that norm, as a node is. So each target has a sum of heads of its own,
    and with it a scale of its own. Its square length comes from the heads' dot products, without
    the sum being formed.
    """

    _LARGE, _SMALL = 1e4, 1e-6

    def __init__(self, norm: Any, like: Tensor) -> None:
        # On a row of large numbers the norm shows its gain, and on small ones its epsilon.
        ones = like.new_ones(1, 1, like.shape[-1], dtype=torch.float32)
        self._gain, of_small = (norm.forward(x * ones).float() for x in (self._LARGE, self._SMALL))
        self._epsilon = self._SMALL**2 * (self._gain.square().sum() / of_small.square().sum() - 1)

    def apply(self, terms: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For sums of [prompt, token, term, feature]: the terms times the gain, and the scales.

        `weights` is [prompt, target, term], or has one prompt for all. The scales are
        [prompt, token, target].
        """
        # Terms cancel where a kept head is much smaller than its ablated value. MPS has no float64.
        exact = terms.to(torch.float32 if terms.device.type == "mps" else torch.float64)
        mean_products = (exact @ exact.mT).flatten(2) / terms.shape[3]
        weight_products = (weights[..., None] * weights[..., None, :]).flatten(2)
        mean_square = (mean_products @ weight_products.to(exact).mT).float()
        scales = (mean_square.clamp(min=0) + self._epsilon).rsqrt()
        return terms * self._gain, scales


@dataclass
class _Writer:
    rows: slice  # of the table
    is_normed: bool
    edit_of_output: StreamEdit | None
    edit_of_stream: StreamEdit | None


class Stream:
    """For a pass of `like`'s tokens, [prompt, token, feature].

    `kept` is the wiring's matrix for each prompt, or one for all. The table has a row for each of
    its columns. Readers and writers are numbered in their order. `cuts_others` says that all edges
    but the wired ones have no weight.
    """

    def __init__(self, wiring: Wiring, kept: Tensor, like: Tensor, cuts_others: bool) -> None:
        self._wiring, self._shape, self._cuts_others = wiring, like.shape[:2], cuts_others
        self._targets_of, self._rows_of = map(
            _slices, (wiring.rows_by_reader, wiring.columns_by_writer)
        )
        # Split once, since the gradient of each slice would be as large as the whole.
        self._by_reader = kept.split(wiring.rows_by_reader, dim=1)
        self._by_writer = kept.split(wiring.columns_by_writer, dim=2)
        self._table = Table(kept.new_empty(self._shape.numel(), kept.shape[2], like.shape[2]))
        self._writers: list[_Writer] = []

    @cached_property
    def _scales(self) -> Table:
        """[token, target, writer]: that of the norm which follows the writer, or else 1."""
        shape = self._shape.numel(), self._targets_of[-1].stop, len(self._rows_of)
        return Table(self._wiring.has_column.new_ones(shape))

    def weights_of_next(self) -> Tensor:
        """[prompt, target, term]: of the next writer's terms, for all that read after it."""
        number = len(self._writers)
        return self._by_writer[number][:, self._targets_of[number].start :]

    def write(
        self,
        terms: Tensor,
        scales: Tensor | None = None,
        edit_of_output: StreamEdit | None = None,
        edit_of_stream: StreamEdit | None = None,
    ) -> None:
        """Add the next writer.

        Args:
            terms: [prompt, token, term, feature] in float32. The first is its output with its wired
                sources ablated, and the others are what each of those changes.
            scales: if a norm follows, what it multiplies their sum by for each later target.
            edit_of_output: the model's own edit of the result.
            edit_of_stream: its edit of the stream, once the result has been added.
        """
        number, is_normed = len(self._writers), scales is not None
        self._table.write(terms.flatten(0, 1), self._rows_of[number])
        if scales is not None:
            later = slice(self._targets_of[number].start, None)
            self._scales.write(scales.flatten(0, 1)[..., None], later, slice(number, number + 1))
        self._writers.append(
            _Writer(self._rows_of[number], is_normed, edit_of_output, edit_of_stream)
        )

    def read(self, reader: int, targets: Tensor | slice, n_writers: int) -> Tensor:
        """[prompt, token, target, feature] after the first writers, for some of a reader's rows.

        With table(r) the term in row r of the table, and w(t, r) its weight for target t,

            output(t, k) = sum over writer k's rows r of  w(t, r) * table(r)
            stream(t, k) = edit_of_stream(stream(t, k - 1) + edit_of_output(output(t, k)))

        A model without edits has neither function, and the whole stream is one matrix product. So
        rows are left to wait, and are added together when an edit needs their sum, or at the end.
        """
        n_rows = self._rows_of[n_writers - 1].stop
        numbers, rows = self._rows_read(reader, n_rows)
        weights = self._weights(reader, targets, n_writers, rows)

        def sum_of(start: int, stop: int) -> Tensor:
            some = slice(bisect_left(numbers, start), bisect_left(numbers, stop))
            return self._table.sums(
                weights[:, :, some], some if isinstance(rows, slice) else rows[some]
            )

        parts: list[Tensor] = []  # with the rows that wait, they add up to the stream
        first_waiting = 0
        for writer in self._writers[:n_writers]:
            start, stop = writer.rows.start, writer.rows.stop
            if writer.edit_of_output:
                parts = [_total([*parts, writer.edit_of_output(sum_of(start, stop))])]
                if first_waiting < start:
                    parts.append(sum_of(first_waiting, start))
                first_waiting = stop
            if writer.edit_of_stream:
                if first_waiting < stop:
                    parts.append(sum_of(first_waiting, stop))
                parts, first_waiting = [writer.edit_of_stream(_total(parts))], stop
        if first_waiting < n_rows:
            parts.append(sum_of(first_waiting, n_rows))
        return _total(parts).unflatten(0, self._shape)

    def _rows_read(self, reader: int, n_rows: int) -> tuple[Sequence[int], Rows]:
        """Those of the table's first rows that a reader sums: their numbers, and an index."""
        numbers = self._wiring.columns_read[reader]
        count = bisect_left(numbers, n_rows)
        if self._cuts_others and count < _SHARE_TO_GATHER * n_rows:
            return numbers[:count], self._wiring.index_of_read[reader][:count]
        return range(n_rows), slice(n_rows)

    def _weights(self, reader: int, targets: Tensor | slice, n_writers: int, rows: Rows) -> Tensor:
        """w(t, r), as [token of any prompt, target, one of the `rows`].

        It is the weight of the edge, times the scale of any norm after that row's writer. The scale
        differs by token and by target.
        """
        weights = self._by_reader[reader][:, None, :, rows]  # [prompt, 1, target, row]
        if any(writer.is_normed for writer in self._writers[:n_writers]):
            scale_by_writer = self._scales.read(self._targets_of[reader], slice(n_writers))
            scale_by_row = scale_by_writer @ self._wiring.has_column[:n_writers, rows]
            weights = weights * scale_by_row.unflatten(0, self._shape)
        return weights[:, :, targets].expand(*self._shape, -1, -1).flatten(0, 1)


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _total(parts: list[Tensor]) -> Tensor:
    return reduce(torch.add, parts)
