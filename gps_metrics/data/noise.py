"""Gaussian noise, as something to add to a site."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import SupportsFloat

import numpy as np

from gps_metrics.data.errors import CircuitError


@dataclass(frozen=True, init=False)
class Noise:
    """Adds Gaussian noise to a site, as in causal tracing. Give it as `to=`, or to `with_edits`.

    Each number of each token of each prompt gets a draw of its own, which depends on neither the
    other prompts nor their order.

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

    def _draw(self, site: str, prompt: str, indices: Sequence[int], width: int) -> np.ndarray:
        """Token by width, for those token indices of the prompt."""
        digest = hashlib.sha256(ascii((self.seed, site, prompt)).encode()).digest()
        generators = [np.random.default_rng([index, *digest[:8]]) for index in indices]
        return self.std * np.stack([each.standard_normal(width, np.float32) for each in generators])
