"""What a look inside gives: a lens, direct effects, and an attention pattern."""

from dataclasses import dataclass, field

import numpy as np

from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.results.views import Plottable
from gps_metrics.figures.kinds import Figure, HeatCell, Heatmap
from gps_metrics.figures.text import visible


class Lens(Sweep):
    """What `logit_lens` gives: a measurement for each layer, or for each at each position."""

    def _repr_html_(self) -> None:
        """None, so that a notebook shows the picture and not a table."""


class DirectEffects(Sweep):
    """What `direct_effects` gives. Those of the embedding, the heads and the MLPs, with `biases`
    and `rest`, add up to `total`.

    `total` is the logit difference before any cap on the logits. `biases` is what those of
    attention's output, of the norms and of the unembedding add. `rest` is 0, unless layers without
    heads or edits of the residual stream write to it too.
    """

    total: Measurement
    biases: Measurement
    rest: Measurement

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}{self.total._repr_html_()}"


@dataclass(frozen=True, eq=False)
class AttentionPattern(Plottable):
    """What `attention_pattern` gives. `weights[query, key]` is a share, and each row adds up to 1.

    Both axes run over the `tokens`, of which the first may be an added BOS.
    """

    head: str
    tokens: list[str]
    weights: np.ndarray = field(repr=False)

    def _figure(self) -> Figure:
        """A row for each token that attends. Of a long prompt, the last tokens."""
        last = slice(-Heatmap.MOST_ROWS, None)
        tokens = list(map(visible, self.tokens[last]))
        cells = [
            HeatCell(row=query, column=key, value=weight)
            for query, row in enumerate(self.weights[last, last].tolist())
            for key, weight in enumerate(row)
            if key <= query or weight
        ]
        cut = f"Only the last {len(tokens)} of {len(self.tokens)} tokens are drawn."
        heatmap = Heatmap(
            unit="share",
            measure="attention",
            row_title="from (query)",
            column_title="to (key)",
            rows=tokens,
            columns=tokens,
            cells=cells,
            note=cut if len(tokens) < len(self.tokens) else "",
        )
        return Figure(f"Attention of {self.head}", heatmap)
