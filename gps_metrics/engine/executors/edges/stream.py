"""The residual stream, as each target of edges reads it.

The embedding, each layer's attention and each MLP are the writers. With weight w(s) on the edge
from source s, a writer gives a target

    its output with all its sources ablated  +  sum over s of  w(s) * (present(s) - ablated(s)).

The target reads the sum of those, in float32. That is never taken as the model's own stream less
what is cut: where it should be 0 it would be rounding noise, which a norm scales up to full size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gps_metrics.engine.executors.edges.table import SumTable

# From [token, target, feature] to the same, after the model's own edits at some place.
StreamEdit = Callable[[Tensor], Tensor]


class NormOfSum:
    """An RMS norm that follows attention, as in Gemma and OLMo-2.

    A head is ablated before that norm, as a node is. So each target has a sum of heads of its own,
    and with it a scale of its own. Its square length comes from the heads' dot products, without
    the sum being formed.
    """

    _LARGE, _SMALL = 1e4, 1e-6

    def __init__(self, norm: Any, present: Tensor, ablated: Tensor, bias: Tensor) -> None:
        """Outputs are [token, head, feature], and the bias is [token, 1, feature]."""
        # On a row of large numbers the norm shows its gain, and on small ones its epsilon.
        ones = present.new_ones(1, 1, present.shape[2])
        self.gain, of_small = (norm.forward(x * ones).float() for x in (self._LARGE, self._SMALL))
        self._epsilon = self._SMALL**2 * (self.gain.square().sum() / of_small.square().sum() - 1)
        terms = torch.cat([present, ablated, bias], dim=1)
        self._mean_products = terms @ terms.mT / terms.shape[2]  # [token, term, term]

    def scale(self, kept: Tensor) -> Tensor:
        """[token, target, 1], from the weights [token, target, head] of the heads' edges."""
        weights = pad(torch.cat([kept, 1 - kept], dim=2), (0, 1), value=1).to(self._mean_products)
        mean_square = ((weights @ self._mean_products) * weights).sum(dim=2, keepdim=True)
        return (mean_square.clamp(min=0) + self._epsilon).rsqrt().to(kept)


@dataclass
class _Writer:
    rows: slice  # of the table: its ablated output, and then each source's change
    norm: NormOfSum | None
    edit_of_output: StreamEdit | None
    edit_of_stream: StreamEdit | None


class Stream:
    """For a pass of `like`'s tokens, [token, feature], through so many writers and sources."""

    def __init__(self, n_writers: int, n_sources: int, like: Tensor) -> None:
        self._table = SumTable(n_writers + n_sources, like)
        self._writers: list[_Writer] = []
        # For each row of the table, the source whose edge weighs it. -1 is for a weight of 1.
        self._source_of_row: list[int] = []

    def write(
        self,
        present: Tensor,
        ablated: Tensor,
        bias: Tensor | None = None,
        norm: Any = None,
        edit_of_output: StreamEdit | None = None,
        edit_of_stream: StreamEdit | None = None,
    ) -> None:
        """Add the next writer.

        Args:
            present: its sources' outputs in this pass, [token, source, feature] in float32.
            ablated: the same, for an edge that is not kept.
            bias: what it adds to their sum, [feature].
            norm: the module that then norms that sum.
            edit_of_output: the model's own edit of the result.
            edit_of_stream: its edit of the stream, once the result has been added.
        """
        constant = torch.zeros_like(present[:, :1]) + (0 if bias is None else bias)
        rows = torch.cat([ablated.sum(dim=1, keepdim=True) + constant, present - ablated], dim=1)
        of_sum = norm and NormOfSum(norm, present, ablated, constant)
        written = self._table.append(rows * of_sum.gain if of_sum else rows)

        first_source = len(self._source_of_row) - len(self._writers)
        self._source_of_row += [-1, *range(first_source, first_source + present.shape[1])]
        self._writers.append(_Writer(written, of_sum, edit_of_output, edit_of_stream))

    def read(self, kept: Tensor, n_writers: int) -> Tensor:
        """[token, target, feature] after the first writers. `kept` is [token, target, source]."""
        weights = pad(kept, (0, 1), value=1)[:, :, self._source_of_row]
        total: Any = 0
        # Writers are summed in one product, as far as no edit comes between them.
        waiting: list[_Writer] = []
        for writer in self._writers[:n_writers]:
            if writer.edit_of_output:
                output = writer.edit_of_output(self._sum([writer], weights))
                total, waiting = total + self._sum(waiting, weights) + output, []
            else:
                waiting.append(writer)
            if writer.edit_of_stream:
                total, waiting = writer.edit_of_stream(total + self._sum(waiting, weights)), []
        rest = self._sum(waiting, weights)
        return total + rest if isinstance(total, Tensor) else rest

    def _sum(self, writers: Sequence[_Writer], weights: Tensor) -> Any:
        """What adjacent writers give. `weights` is [token, target, row of the table]."""
        if not writers:
            return 0
        rows = slice(writers[0].rows.start, writers[-1].rows.stop)
        weights = weights[:, :, rows]
        if any(writer.norm for writer in writers):
            by_writer = weights.split([each.rows.stop - each.rows.start for each in writers], dim=2)
            scaled = [
                part * writer.norm.scale(part[:, :, 1:]) if writer.norm else part
                for writer, part in zip(writers, by_writer, strict=True)
            ]
            weights = torch.cat(scaled, dim=2)
        return self._table.sums(weights, rows)
