"""From final states to logits, in float32: bfloat16 logits step by 0.125."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.stored_weights import is_quantised
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.anatomy.user_hooks import has_hooks, has_own_forward
from gps_metrics.engine.numerics.cpu_products import float32_linear
from gps_metrics.engine.numerics.transfers import is_cuda, take, to_device
from gps_metrics.engine.request import Unsupported


def logits_of(
    probe: Probe, states: Tensor, tokens: list[int] | None = None, on_device: bool = False
) -> Tensor:
    """The logits of `tokens`, or of the whole vocabulary, for each final state.

    They are on the CPU, unless `on_device` leaves them where they were computed. Those of `tokens`
    do not depend on the other states, so equal states give equal bits.
    """
    unembedding: Any = probe.unembedding
    if not has_hooks(unembedding) and _is_a_product(unembedding):
        logits = probe.finish_logits(_product(probe, states, tokens)).float()
    elif tokens is None:
        logits = probe.finish_logits(_called(probe, states)[..., : probe.n_logits])
    else:
        outputs = (
            take(_called(probe, row), tokens) for row in states.reshape(-1, states.shape[-1])
        )
        logits = torch.stack(list(map(probe.finish_logits, outputs))).view(*states.shape[:-1], -1)
    return logits if on_device else logits.cpu()


def unembedding_rows(probe: Probe, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Weights and biases on the CPU that give those tokens' logits, before any cap on them."""
    unembedding: Any = probe.unembedding
    if has_hooks(unembedding) or not _is_a_product(unembedding):
        raise Unsupported("its unembedding is not a plain product")
    rows, bias = take(unembedding.weight.detach(), tokens).float().cpu(), unembedding.bias
    biases = torch.zeros(len(tokens)) if bias is None else take(bias.detach(), tokens).float().cpu()
    return probe.logit_scale * rows, probe.logit_scale * biases


def _product(probe: Probe, states: Tensor, tokens: list[int] | None) -> Tensor:
    """The unembedding's output, from its weights."""
    unembedding: Any = probe.unembedding
    weight, bias = unembedding.weight, unembedding.bias
    if tokens is None:
        return float32_linear(to_device(states, weight.device), weight, bias)[..., : probe.n_logits]
    # The order of a product's sums depends on its shape. In float64, that is lost in the rounding
    # to float32.
    device = weight.device if is_cuda(weight.device) else torch.device("cpu")
    operands = [states, take(weight, tokens), *([] if bias is None else [take(bias, tokens)])]
    return nn.functional.linear(*(to_device(each, device).double() for each in operands))


def _called(probe: Probe, states: Tensor) -> Tensor:
    """The unembedding's output, from a call of it, which the user's hooks see."""
    unembedding: Any = probe.unembedding
    with product_in_float32(unembedding):
        like = probe.like_final_state if is_quantised(unembedding) else unembedding.weight
        one_token_each = states.to(like).reshape(-1, 1, states.shape[-1])
        return unembedding(one_token_each).float().reshape(*states.shape[:-1], -1)


@contextmanager
def product_in_float32(unembedding: Any) -> Iterator[None]:
    """Have the unembedding make its product in float32, which the user's hooks then see."""

    def forward(states: Tensor) -> Tensor:
        weight = unembedding.weight
        return float32_linear(states.to(weight.device), weight, unembedding.bias)

    with Temporary() as temporary:
        if _is_a_product(unembedding) and unembedding.weight.dtype != torch.float32:
            temporary.set(unembedding, "forward", forward)
        yield


def require_finite(values: Tensor, subject: str) -> Tensor:
    """`values`, unless one is NaN or infinite. The error names the model `subject`."""
    if not all(end.isfinite() for end in values.aminmax()):
        raise CircuitError(
            f"{subject}: the forward pass gave NaN or infinity. Check the checkpoint's weights, "
            "or try --circuit-dtype=float32."
        )
    return values


def _is_a_product(layer: nn.Module) -> bool:
    is_linear = type(layer).forward is nn.Linear.forward
    return is_linear and not has_own_forward(layer) and not is_quantised(layer)
