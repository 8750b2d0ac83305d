"""What a site can be given besides activations: a mean for each group of pairs, or noise."""

import hashlib
import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import SupportsFloat

import numpy as np

from gps_metrics.data.errors import CircuitError


@dataclass(frozen=True)
class MeanBy:
    """As `to="mean"`, but each pair gets the mean over the pairs that share its `column`.

    With `MeanBy("template")`, an ablated site keeps what the template says, and loses only what
    varies within it (Wang et al. 2022). The pairs in `over=` need the column too.
    """

    column: str


@dataclass(frozen=True, init=False)
class Noise:
    """Adds Gaussian noise to a site, as in causal tracing. Give it as `to=`, or to `with_edits`.

    Each number of each token gets a draw of its own, which depends on the tokens up to there and
    on no other prompt. Noise that is added to a site twice is drawn twice.

    Args:
        std: the standard deviation, in the activation's own unit.
        seed: the same one gives the same draws.
    """

    std: float
    seed: int

    def __init__(self, std: SupportsFloat, seed: int = 0) -> None:
        is_a_number = isinstance(std, Real) or getattr(std, "ndim", None) == 0
        if not (is_a_number and 0 < float(std) < math.inf and isinstance(seed, Integral)):
            raise CircuitError(
                f"Noise({std!r:.60}, seed={seed!r:.60}) cannot be drawn. Give one standard "
                "deviation above 0, and a whole number as the seed."
            )
        vars(self).update(std=float(std), seed=int(seed))

    def _draw(self, key: object, width: int) -> np.ndarray:
        """So many numbers, which are the same for the same seed and `key`."""
        digest = hashlib.sha256(ascii((self.seed, key)).encode()).digest()
        return self.std * np.random.default_rng(list(digest[:8])).standard_normal(width, np.float32)
