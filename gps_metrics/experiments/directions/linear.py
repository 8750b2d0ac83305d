"""Directions from activations alone. The two classes are each [item, feature], paired by row."""

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.coordinates import orthonormal

_MOST_ITERATIONS = 2000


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
