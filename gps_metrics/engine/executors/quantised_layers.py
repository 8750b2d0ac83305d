"""Trials of quantised layers, which need not behave as the matrix products that they stand for."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.engine.anatomy.stored_weights import is_quantised, quantised_parts
from gps_metrics.engine.executors.trials import SLOPES
from gps_metrics.engine.request import Unsupported

_TOKENS = 4
_OUTLIER = 100


def require_true_gradients(module: Any) -> None:
    """Each quantised layer's gradient must predict what a step of its input does to its output.

    Rounding has no slope, so a layer that rounds its input gives a gradient of zero, or only that
    of its scale. The residual stream would carry on, and the estimates would look plausible.
    """
    for name, layer in quantised_parts(module):
        if isinstance(layer, nn.Embedding):  # no gradient has to pass through it
            continue
        if not hasattr(layer, "in_features"):
            raise Unsupported(f"{name} is quantised, and its gradient cannot be checked")
        start, step = _trial_inputs(layer, module)
        with torch.no_grad():
            change = layer(start + step).float() - layer(start).float()
        try:
            output = layer(start.requires_grad_()).float()
            (gradient,) = torch.autograd.grad(output, start, change)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unsupported(f"{name} is quantised, and gives no gradient") from error
        # The change along its own direction: as the gradient predicts it, and as it was.
        predicted, actual = (gradient.float() * step).sum(), change.square().sum()
        is_right = SLOPES.error(predicted[None], actual[None]) <= SLOPES.allowed(module.dtype)
        # A layer of zeros, as pruning leaves, rightly has no gradient.
        if change.any() and not is_right:
            raise Unsupported(f"{name} is quantised, and its gradient is wrong in a trial")


def check_rounding_across_tokens(module: Any, model_name: str) -> None:
    """Warn of a layer that lets later tokens affect earlier ones, and refuse such an unembedding.

    Logits are made from the final states of many prompts at once.
    """
    unembedding = module.get_output_embeddings()
    if is_quantised(unembedding) and _mixes_tokens(unembedding, module):
        raise Unsupported(
            "its unembedding is quantised in a way that makes a token's logits depend on other"
            " tokens, which they would not if that layer were left unquantised"
        )
    linear = (each for each in quantised_parts(module) if hasattr(each[1], "in_features"))
    if name := next((name for name, layer in linear if _mixes_tokens(layer, module)), None):
        warnings.warn(
            f"{model_name}: {name} rounds a token's activations in a way that depends on the other"
            " tokens, later ones too. So a word's surprisal can change with what follows it, and a"
            " patch can reach earlier tokens. To rule that out, quantise activations by token.",
            CircuitWarning,
            stacklevel=2,
        )


def _mixes_tokens(layer: nn.Module, module: Any) -> bool:
    inputs, _ = _trial_inputs(layer, module)
    beside_outlier = torch.cat([inputs[:, :-1], _OUTLIER * inputs[:, -1:]], dim=1)
    return not torch.equal(layer(inputs)[:, :-1], layer(beside_outlier)[:, :-1])


def _trial_inputs(layer: Any, module: Any) -> tuple[Tensor, Tensor]:
    """Two, each [1, token, feature]."""
    drawn = torch.randn(
        2, 1, _TOKENS, layer.in_features, generator=torch.Generator().manual_seed(0)
    )
    first, second = drawn.to(next(layer.parameters(), module).device, module.dtype)
    return first.clone(), second
