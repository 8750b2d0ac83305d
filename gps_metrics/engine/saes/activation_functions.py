"""How each kind of SAE turns its encoder's product, [token, feature], into features."""

import torch
from torch import Tensor

from gps_metrics.engine.saes.autoencoders import Weights


def relu(product: Tensor, weights: Weights) -> Tensor:
    return (product + weights["b_enc"]).relu()


def jump_relu(product: Tensor, weights: Weights) -> Tensor:
    """A feature counts only above its threshold (Rajamanoharan et al. 2024)."""
    inputs = product + weights["b_enc"]
    return inputs.relu() * (inputs > weights["threshold"])


def gated(product: Tensor, weights: Weights) -> Tensor:
    """One bias decides whether a feature is active, and another how strongly."""
    strength = product * weights["r_mag"].exp() + weights["b_mag"]
    return strength.relu() * (product + weights["b_gate"] > 0)


def top_k(k: int, product: Tensor, weights: Weights) -> Tensor:
    """Only a token's `k` largest features count (Gao et al. 2024)."""
    largest = relu(product, weights).topk(k, dim=-1)
    return torch.zeros_like(product).scatter(-1, largest.indices, largest.values)


def group_max(k: int, product: Tensor, weights: Weights) -> Tensor:
    """Only the largest counts, in each of `k` equal groups of features."""
    by_group = relu(product, weights).unflatten(-1, (k, -1))
    largest = by_group.max(dim=-1, keepdim=True)
    return torch.zeros_like(by_group).scatter(-1, largest.indices, largest.values).flatten(-2)
