"""The part of a model's graph that some edges touch, laid out as a pass computes it.

A large model has millions of edges, and a circuit a few hundred. All others have one weight, so the
targets that none of the edges ends at read the same stream, and the sources that none starts at
count only by their sum. A pass therefore takes a matrix with these rows and columns:

    for each reader (a layer's heads, an MLP, the output): "any other target", then its targets
    for each writer (the embedding, a layer's heads, an MLP): "all the rest", then its sources
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from gps_metrics.engine.executors.edges.graph import EdgeGraph
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import KeptEdges


class _Endpoints(NamedTuple):
    """The edges' targets, or their sources. A group is those of one reader, or one writer."""

    by_group: list[list[int]]  # those that an edge touches, numbered within their group
    place_of_edge: Tensor  # its row of the matrix, or its column

    @classmethod
    def of(cls, ends: Tensor, group_sizes: list[int]) -> "_Endpoints":
        is_touched = torch.zeros(sum(group_sizes), dtype=torch.bool).index_fill(0, ends, True)
        places = is_touched.cumsum(0) + torch.repeat_interleave(torch.tensor(group_sizes))
        by_group = [each.nonzero()[:, 0].tolist() for each in is_touched.split(group_sizes)]
        return cls(by_group, places[ends])

    @property
    def sizes(self) -> list[int]:
        """How many rows, or columns, each group has."""
        return [1 + len(touched) for touched in self.by_group]

    @property
    def group_of_place(self) -> Tensor:
        """For each row, or column, its group."""
        return torch.repeat_interleave(torch.tensor(self.sizes))


class Wiring:
    """For the edges in all those tensors of `cells`. Its tensors are on the `device`."""

    def __init__(self, graph: EdgeGraph, cells: Sequence[Tensor], device: torch.device) -> None:
        self._cells, self.device, every_cell = cells, device, torch.cat(list(cells))
        n_sources = len(graph.sources)
        targets = _Endpoints.of(every_cell // n_sources, graph.reader_sizes)
        sources = _Endpoints.of(every_cell % n_sources, graph.writer_sizes)
        self.targets, self.sources = targets.by_group, sources.by_group
        self.rows_by_reader, self.columns_by_writer = targets.sizes, sources.sizes
        self._shape = sum(targets.sizes), sum(sources.sizes)
        in_matrix = targets.place_of_edge * self._shape[1] + sources.place_of_edge
        by_tensor = to_device(in_matrix, device).split(list(map(len, cells)))
        self._in_matrix = dict(zip(cells, by_tensor, strict=True))
        self._is_of_the_rest = torch.cat([torch.arange(size) == 0 for size in sources.sizes])
        # [writer, column]. It serves as an index would, whose gradient CUDA sums in no fixed order.
        self.has_column = to_device(one_hot(sources.group_of_place).T.float(), device)

        is_read = self._is_of_the_rest.repeat(len(targets.sizes), 1)
        is_read[targets.group_of_place[targets.place_of_edge], sources.place_of_edge] = True
        # For each reader, the columns that count if all other edges are cut, and those as an index.
        self.columns_read = [each.nonzero()[:, 0].tolist() for each in is_read]
        counts = list(map(len, self.columns_read))
        self.index_of_read = to_device(is_read.nonzero()[:, 1], device).split(counts)

    def is_for(self, cells: Sequence[Tensor]) -> bool:
        """Whether it was made for those very tensors."""
        return list(map(id, cells)) == list(map(id, self._cells))

    def matrix(self, kept: KeptEdges) -> Tensor:
        """[row, column]. A writer's "all the rest" counts in full."""
        places, device = self._in_matrix[kept.cells], self.device
        background = to_device(torch.where(self._is_of_the_rest, 1.0, kept.others), device)
        weights = to_device(torch.as_tensor(kept.weights, dtype=torch.float32), device)
        flat = background.repeat(self._shape[0]).index_put((places,), weights)
        return flat.view(self._shape)
