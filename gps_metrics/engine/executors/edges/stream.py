"""The residual stream, as each target of edges reads it.

The embedding, each layer's attention and each MLP are the writers. With weight w(s) on the edge
from source s, a writer gives a target

    its output with those sources ablated  +  sum over s of  w(s) * (present(s) - ablated(s)).

The target reads the sum of those, in float32. That is never taken as the model's own stream less
what is cut: where it should be 0 it would be rounding noise, which a norm scales up to full size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from gps_metrics.engine.executors.edges.table import SumTable
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.numerics.transfers import to_device

# From [token, target, feature] to the same, after the model's own edits at some place.
StreamEdit = Callable[[Tensor], Tensor]
# Calls a function on tensors. It may leave what the gradient needs to be computed again.
Call = Callable[..., Any]


class NormOfSum:
    """An RMS norm that follows attention, as in Gemma and OLMo-2.

    A head is ablated before that norm, as a node is. So each target has a sum of heads of its own,
    and with it a scale of its own. Its square length comes from the heads' dot products, without
    the sum being formed.
    """

    _LARGE, _SMALL = 1e4, 1e-6

    def __init__(self, norm: Any, like: Tensor) -> None:
        # On a row of large numbers the norm shows its gain, and on small ones its epsilon.
        ones = like.new_ones(1, 1, like.shape[-1])
        self.gain, of_small = (norm.forward(x * ones).float() for x in (self._LARGE, self._SMALL))
        self._epsilon = self._SMALL**2 * (self.gain.square().sum() / of_small.square().sum() - 1)

    def scale(self, terms: Tensor, weights: Tensor) -> Tensor:
        """[prompt, token, target], for sums of [prompt, token, term, feature].

        `weights` is [prompt, target, term], or has one prompt for all.
        """
        # Terms cancel where a kept head is much smaller than its ablated value. MPS has no float64.
        terms = terms.to(torch.float32 if terms.device.type == "mps" else torch.float64)
        mean_products = (terms @ terms.mT).flatten(2) / terms.shape[3]
        weight_products = (weights[..., None] * weights[..., None, :]).flatten(2)
        mean_square = (mean_products @ weight_products.to(terms).mT).float()
        return (mean_square.clamp(min=0) + self._epsilon).rsqrt()


@dataclass
class _Writer:
    rows: slice  # of the table
    # If a norm follows it, its scale for the targets of each reader: [prompt, token, target].
    scales: dict[int, Tensor] | None
    edit_of_output: StreamEdit | None
    edit_of_stream: StreamEdit | None


class Stream:
    """For a pass of `like`'s tokens, [prompt, token, feature].

    `kept` is the wiring's matrix for each prompt, or one for all. The table has a row for each of
    its columns. Readers and writers are numbered in their order.
    """

    def __init__(self, wiring: Wiring, kept: Tensor, like: Tensor, call: Call) -> None:
        self._wiring, self._call, self._shape = wiring, call, like.shape[:2]
        # Split once, since the gradient of each slice would be as large as the whole.
        self._by_reader = kept.split(wiring.rows_by_reader, dim=1)
        self._by_writer = kept.split(wiring.columns_by_writer, dim=2)
        self._table = SumTable(kept.shape[2], like.flatten(0, 1))
        self._writers: list[_Writer] = []
        writer_of_row = torch.repeat_interleave(torch.tensor(wiring.columns_by_writer))
        # [writer, row]. It serves as an index would, whose gradient CUDA sums in no fixed order.
        self._has_row = to_device(one_hot(writer_of_row).T.float(), kept.device)

    def write(
        self,
        terms: Tensor,
        norm: Any = None,
        edit_of_output: StreamEdit | None = None,
        edit_of_stream: StreamEdit | None = None,
    ) -> None:
        """Add the next writer.

        Args:
            terms: [prompt, token, term, feature] in float32. The first is its output with its wired
                sources ablated, and the others are what each of those changes.
            norm: the module that then norms their sum.
            edit_of_output: the model's own edit of the result.
            edit_of_stream: its edit of the stream, once the result has been added.
        """
        scales, number = None, len(self._writers)
        if norm:
            of_sum, later_rows = NormOfSum(norm, terms), self._wiring.rows_by_reader[number:]
            weights = self._by_writer[number][:, -sum(later_rows) :].to(terms)
            by_target = self._call(of_sum.scale, terms, weights)
            scales = dict(enumerate(by_target.split(later_rows, dim=2), start=number))
            terms = terms * of_sum.gain
        rows = self._table.append(terms.flatten(0, 1))
        self._writers.append(_Writer(rows, scales, edit_of_output, edit_of_stream))

    def read(self, reader: int, targets: Tensor | slice, n_writers: int) -> Tensor:
        """[prompt, token, target, feature] after the first writers, for some of a reader's rows.

        With table(r) the term in row r of the table, and w(t, r) its weight for target t,

            output(t, k) = sum over writer k's rows r of  w(t, r) * table(r)
            stream(t, k) = edit_of_stream(stream(t, k - 1) + edit_of_output(output(t, k)))

        A model without edits has neither function, and the whole stream is one matrix product. So
        rows are left to wait, and are added together when an edit needs their sum, or at the end.
        """
        weights = self._weights(reader, targets, n_writers)

        def sum_of(start: int, stop: int) -> Tensor:
            return self._table.sums(weights[:, :, start:stop], slice(start, stop))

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
        if first_waiting < weights.shape[2]:
            parts.append(sum_of(first_waiting, weights.shape[2]))
        return _total(parts).unflatten(0, self._shape)

    def _weights(self, reader: int, targets: Tensor | slice, n_writers: int) -> Tensor:
        """w(t, r), as [token of any prompt, target, row of the table].

        It is the weight of the edge, times the scale of any norm after that row's writer. The scale
        differs by token and by target.
        """
        writers = self._writers[:n_writers]
        n_rows = writers[-1].rows.stop
        weights = self._by_reader[reader][:, None, targets, :n_rows]  # [prompt, 1, target, row]
        if any(writer.scales for writer in writers):
            ones = weights.new_ones(*self._shape, self._wiring.rows_by_reader[reader])
            scales = [each.scales[reader].to(ones) if each.scales else ones for each in writers]
            scale_by_writer = torch.stack(scales, dim=3)[:, :, targets]
            scale_by_row = scale_by_writer @ self._has_row[:n_writers, :n_rows]
            weights = weights * scale_by_row
        return weights.expand(*self._shape, -1, -1).flatten(0, 1)


def _total(parts: list[Tensor]) -> Tensor:
    return reduce(torch.add, parts)
