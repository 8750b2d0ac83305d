"""Telling where a metric is flat, so that its gradient says nothing of what a patch would do."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gps_metrics.engine.numerics.transfers import to_device, to_host
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.metrics.scoring import FinalStates, Scorer
from gps_metrics.model import Model

# The slope in a run is compared with that a little way off, where its final states have moved by
# this share of their spread. It is flat if it is this many times less steep.
_STEP, _LESS_STEEP = 0.1, 100


def flat_among(
    model: Model, scorer: Scorer, runs: Sequence[FinalStates], also_nearby: bool = False
) -> list[EncodedPair]:
    """The items in whose runs the metric is flat: at a minimum or maximum, or on a plateau.

    With `also_nearby`, only those in which it has no gradient at all around that point.
    """
    if not (runs and scorer.can_be_flat):
        return []
    states = [run.states.float() for run in runs]
    here, nearby = (_slopes(model, scorer, runs, at) for at in (states, list(map(_moved, states))))
    is_flat = (here + nearby == 0) if also_nearby else (_LESS_STEEP * here <= nearby)
    return [run.item for run, flat in zip(runs, is_flat, strict=True) if flat]


def _moved(states: Tensor) -> Tensor:
    # By the median, since a few features may be hundreds of times the size of the others.
    step = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    return states + _STEP * states.abs().median() * to_device(step, states.device)


def _slopes(
    model: Model, scorer: Scorer, runs: Sequence[FinalStates], states: Sequence[Tensor]
) -> Tensor:
    """For each run, the length of the metric's gradient if it had those final states."""
    leaves = [each.detach().requires_grad_() for each in states]
    at_leaves = [
        replace(run, states=leaf, clean=run.clean_run)
        for run, leaf in zip(runs, leaves, strict=True)
    ]
    total = scorer.differentiable_scores(model, at_leaves).sum()
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return torch.stack(to_host([each.norm() for each in gradients]))
