"""Telling a shortcut's fault from the rounding of the model at hand.

A GPU sums a product in an order that depends on its shape, so two right passes round differently,
and a deep model makes much of that. No fixed tolerance suits every model. So where one is exceeded,
we measure how far a plain pass moves when its first layer's output is rounded otherwise.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import ResidPost
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.request import Prompt

# An error may be this many times the rounding that was measured.
_ROUNDINGS = 2
# But no more than this share of the spread, or else a wrong pass could meet it too.
_LARGEST_ERROR = 0.5


class Rounding:
    """Of one model."""

    def __init__(self, module: Any, layout: Layout) -> None:
        self._module, self._layout = module, layout

    @torch.no_grad()
    def explains(self, error: float, prompt: Prompt) -> bool:
        """Whether rounding can give that `largest_error` on the `prompt`."""
        if not error <= _LARGEST_ERROR:
            return False
        edits, first_output = TokenEdits(self._layout, prompt), self._layout.tap(ResidPost(0)).place
        (plain,) = run_pass(self._module, [prompt], edits.before({}))
        (nudged,) = run_pass(self._module, [prompt], edits.before({first_output: _nudged}))
        return error <= _ROUNDINGS * largest_error(nudged, plain)


def largest_error(states: Tensor, expected: Tensor) -> float:
    """Of any token, as a share of the spread of the `expected`."""
    states, expected = states.float().flatten(0, -2), expected.float().flatten(0, -2)
    # Feature by feature, since a few may be hundreds of times the size of the others.
    spread = expected.std(dim=0)
    errors = ((states - expected) / (spread + spread.median())).square().mean(dim=1).sqrt()
    return 2 * float(errors.max())


def _nudged(activation: Tensor) -> Tensor:
    """With half of its numbers one step up or down in their dtype."""
    drawn = torch.randint(4, activation.shape, generator=torch.Generator().manual_seed(0))
    toward = torch.tensor([-math.inf, math.inf])[drawn % 2].to(activation)
    return torch.where(drawn.to(activation.device) < 2, activation.nextafter(toward), activation)
