"""Computing some of attention's projections' columns, each range from an input of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gps_metrics.engine.batching import grouped
from gps_metrics.engine.executors.edges.head_columns import ColumnRange, LayerColumns, weight_of
from gps_metrics.engine.numerics.transfers import to_device


class _Redirected(NamedTuple):
    """Equally wide `ranges` of one projection in one round. They take one product."""

    round: int
    projection: Any
    ranges: list[ColumnRange]
    columns: Tensor  # those of all the ranges, in turn

    def product(self, inputs: Tensor) -> Tensor:
        """[token, column], from [range, token, feature]."""
        weight, bias = weight_of(self.projection), self.projection.bias
        product = torch.matmul(inputs.to(weight), self._by_range(weight)).transpose(0, 1).flatten(1)
        return product if bias is None else product + bias[self.columns]

    def _by_range(self, weight: Tensor) -> Tensor:
        """[range, feature, column]. A copy costs less than a product for each range would."""
        start, width = self.ranges[0].start, self.ranges[0].width
        if all(each.start == start + n * width for n, each in enumerate(self.ranges)):
            return weight[start : self.ranges[-1].stop].unfold(0, width, width)
        if weight.is_contiguous():
            return weight.index_select(0, self.columns).unfold(0, width, width)
        # GPT-2's are transposed, and ten times as fast to copy in their own order.
        return torch.stack([weight[each.start : each.stop].T for each in self.ranges])


class Projections:
    """For those of a layer's targets that are `wired`, each of which is served in its round.

    `stream_rows` says which row of the wiring each input is of. The first serves all other targets.
    """

    def __init__(
        self, columns: LayerColumns, wired: Sequence[int], round_of: Sequence[int], device: Any
    ) -> None:
        self._projections, self._n_rounds = columns.projections, max(round_of) + 1
        row_of = {target: row for row, target in enumerate(wired, start=1)}
        in_order = sorted((c for t in wired for c in columns.by_target[t]), key=lambda c: c.start)
        self._redirected: list[_Redirected] = []
        rows = [0]
        for ranges in grouped(in_order, key=lambda c: (round_of[c.target], c.projection, c.width)):
            projection, number = ranges[0].projection, round_of[ranges[0].target]
            taken = torch.cat([torch.arange(each.start, each.stop) for each in ranges])
            taken = to_device(taken, weight_of(projection).device)
            self._redirected.append(_Redirected(number, projection, ranges, taken))
            rows += [row_of[each.target] for each in ranges]
        self.stream_rows = to_device(torch.tensor(rows), device)

    def project(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """From [prompt, token, input, feature]: the first input, and the others' columns."""
        counts = [len(each.ranges) for each in self._redirected]
        others, *parts = inputs.flatten(0, 1).transpose(0, 1).split([1, *counts])
        products = map(_Redirected.product, self._redirected, parts)
        by_token = (others.squeeze(0).clone(), *products)
        return tuple(each.unflatten(0, inputs.shape[:2]) for each in by_token)

    def outputs(self, projected: Sequence[Tensor]) -> list[dict[nn.Module, Tensor]]:
        """For each round, each projection's whole output, given what `project` gave."""
        others, *products = projected
        of_others = {each: each.forward(others) for each in self._projections}
        by_round = [dict(of_others) for _ in range(self._n_rounds)]
        for (number, projection, _, columns), product in zip(
            self._redirected, products, strict=True
        ):
            whole = by_round[number][projection].to(product)
            by_round[number][projection] = whole.index_copy(2, columns, product)
        # Attention may write into an output, so no two rounds have the same.
        for outputs in by_round[:-1]:
            outputs |= {p: each.clone() for p, each in outputs.items() if each is of_others[p]}
        return by_round
