"""Directions from activations alone, and whether one tells two classes of prompts apart.

The model need not use such a direction. The classes are each [item, feature], paired by row.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import SIDES, Pair, listed
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.data.sites import Position
from gps_metrics.engine.anatomy.coordinates import orthonormal
from gps_metrics.experiments.directions.contrast import Classes, PairedActivations, without_reverses
from gps_metrics.experiments.harness.arguments import located
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.model import Model

_MOST_ITERATIONS = 2000


def probe_accuracy(
    model: Model, pairs: Iterable[Pair], direction: Direction, *, at: Position | None = None
) -> Measurement:
    """The share of the pairs, from 0 to 1, in which a direction classifies both prompts right.

    A prompt's class is the side of dev's threshold on which its component along the first vector
    lies. Guessing gets 25% at best. A pair that is given both ways counts once.

    Args:
        model: what `load_model` gives.
        pairs: the items, each with a clean and a corrupted prompt.
        direction: what `find_direction` gave.
        at: the position to read, unless the direction has its own.
    """
    search = direction._search if isinstance(direction, Direction) else None
    if search is None:
        raise CircuitError(
            f"{direction!r:.60} is not from find_direction, and so has no threshold between its"
            " classes. Find it there, or read its components with activations."
        )
    search.require_classes(direction)
    (site,) = located(model, direction, at)
    given, classes = listed(pairs), Classes(search.upper_answer, search.counterbalanced)
    classes.require_clear_in(given)
    items = model.backend.encode(without_reverses(given, answers=False))
    upper, lower = PairedActivations(model, items, site).by_class(classes)
    are_right = (upper[:, 0] > search.threshold) & (lower[:, 0] < search.threshold)
    by_item = dict(zip((item.name for item in items), are_right.tolist(), strict=True))
    right = Count(by_item, sample_of(items, SIDES, answers=False).testing(direction))
    return right.share.named(f"pairs whose prompts {site} both classifies right")


def by_means(upper: Tensor, lower: Tensor, rank: int) -> Tensor:
    """Rows: the difference of the means, and then those along which the pairs differ most."""
    differences = (upper - lower).double()
    _, sizes, principal = torch.linalg.svd(
        _without(differences, differences.mean(dim=0, keepdim=True)), full_matrices=False
    )
    further = principal[sizes > 1e-5 * differences.norm()][: rank - 1]
    return torch.cat([differences.mean(dim=0, keepdim=True), further]).float()


def by_probes(upper: Tensor, lower: Tensor, rank: int) -> tuple[Tensor, float]:
    """Rows of unit length from logistic regression, and the component that the first decides at.

    Each later one is fitted to what the earlier ones leave (Ravfogel et al. 2020).
    """
    from sklearn.linear_model import LogisticRegression  # it takes a second to import

    activations = torch.cat([upper, lower]).double()
    centre = activations.mean(dim=0)
    # One scale for all features, so that the penalty favours none and does not depend on the unit.
    scale = (activations - centre).square().mean().sqrt()
    inputs, labels = (activations - centre) / scale, [1] * len(upper) + [0] * len(lower)
    rows, thresholds = [], []
    for _ in range(rank):
        probe = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(inputs.numpy(), labels)
        weights = torch.from_numpy(probe.coef_[0])
        if weights.norm() < 1e-6:
            break
        rows.append(weights / weights.norm())
        thresholds.append(centre @ rows[-1] - scale * probe.intercept_[0] / weights.norm())
        inputs = _without(inputs, weights[None])
    if not rows:
        return torch.empty(0, len(centre)), 0.0
    return torch.stack(rows).float(), float(thresholds[0])


def _without(rows: Tensor, vectors: Tensor) -> Tensor:
    basis = orthonormal(vectors).double()
    return rows - rows @ basis.T @ basis
