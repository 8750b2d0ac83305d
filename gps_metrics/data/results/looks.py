"""What a look inside gives: a lens, direct effects, and an attention pattern."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.results.views import notebook_views


class Lens(Sweep):
    """What `logit_lens` gives: a measurement for each layer, or for each at each position."""

    def _repr_html_(self) -> Any:
        """None, so that a notebook shows the picture and not a table."""

    def _repr_svg_(self) -> str:
        return str(self.plot().svg)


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
        views = notebook_views()
        return str(views.sweep_table(self) + views.measurement_summary(self.total))


@dataclass(frozen=True, eq=False)
class AttentionPattern:
    """What `attention_pattern` gives. `weights[query, key]` is a share, and each row adds up to 1.

    Both axes run over the `tokens`, of which the first may be an added BOS.
    """

    head: str
    tokens: list[str]
    weights: np.ndarray = field(repr=False)

    def plot(self) -> Any:
        """A heatmap with a row for each token that attends."""
        return notebook_views().attention(self)

    def _repr_svg_(self) -> str:
        return str(self.plot().svg)
