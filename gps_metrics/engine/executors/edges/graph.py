"""All the edges of a model, as a matrix with a row for each target and a column for each source."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuit_parts import EMBED, OUTPUT, Edge
from gps_metrics.data.sites import Head, Key, MlpIn, MlpOut, Query, Site, Value


class EdgeGraph:
    """Sources and targets are in the order in which a pass meets them.

    `is_parallel` says that an MLP reads what its layer's heads read, and so not their output.
    """

    @torch.inference_mode(False)
    def __init__(self, heads_by_layer: Sequence[int], is_parallel: bool) -> None:
        self.is_parallel = is_parallel
        self.sources: list[Site | str] = [EMBED]
        self.targets: list[Site | str] = []
        n_before: list[int] = []  # for each target, how many sources it reads
        feeds: list[int] = []  # and the source whose input it is
        for layer, n_heads in enumerate(heads_by_layer):
            heads = range(n_heads)
            self.targets += [kind(layer, head) for kind in (Query, Key, Value) for head in heads]
            self.targets.append(MlpIn(layer))
            n_before += [len(self.sources)] * 3 * n_heads
            n_before.append(len(self.sources) + (0 if is_parallel else n_heads))
            nodes = range(len(self.sources), len(self.sources) + n_heads + 1)
            feeds += [*nodes[:-1]] * 3 + [nodes[-1]]
            self.sources += [*(Head(layer, head) for head in heads), MlpOut(layer)]
        self.targets.append(OUTPUT)
        n_before.append(len(self.sources))
        # For each target, the column of the head or MLP that it feeds. The output's is the next.
        self.node_of_target = torch.tensor([*feeds, len(self.sources)])
        self.exists = torch.arange(len(self.sources)) < torch.tensor(n_before)[:, None]
        self._n_before = n_before
        # How many targets read the stream at one place, and how many sources write to it at one.
        self.reader_sizes = [*(size for n in heads_by_layer for size in (3 * n, 1)), 1]
        self.writer_sizes = [1, *(size for n in heads_by_layer for size in (n, 1))]
        self._row_of = {target: row for row, target in enumerate(self.targets)}
        self._column_of = {source: column for column, source in enumerate(self.sources)}

    def cells(self, edges: Iterable[Edge]) -> Tensor:
        """Each edge's index in the flattened matrix."""
        cells = []
        for edge in edges:
            row, column = self._row_of[edge.target], self._column_of[edge.source]
            if column >= self._n_before[row]:
                raise CircuitError(
                    f"{edge} is not in this model, whose MLPs run beside their layers' heads. "
                    "Leave it out."
                )
            cells.append(row * len(self.sources) + column)
        return torch.tensor(cells, dtype=torch.long)

    def every_cell(self) -> Tensor:
        """`cells`, for all its edges."""
        return self.exists.flatten().nonzero()[:, 0]

    def edge(self, cell: int) -> Edge:
        """The edge at that index of the flattened matrix."""
        row, column = divmod(cell, len(self.sources))
        return Edge(self.sources[column], self.targets[row])
