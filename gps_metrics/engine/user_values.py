"""Tensors and functions that a user gives for a site, checked before they go in.

A function of the user's always gets float32 on the CPU, as `activations` and a metric's logits are.
So a suite that is written on a laptop runs unchanged on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Transform


def shape_of(tensor: Tensor) -> str:
    """As messages give it, such as "[3, 768]"."""
    return f"[{', '.join(str(size) if type(size) is int else '...' for size in tensor.shape)}]"


@torch.inference_mode(False)
def as_tensor(given: Any, site: Site) -> Tensor:
    """A float32 copy on the CPU, of a tensor, an array or a list."""
    try:
        tensor = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise CircuitError(
            f"{site} cannot be given {given!r:.60}. Give it a tensor, a function or Noise(std)."
        ) from None
    if not tensor.isfinite().all():
        raise CircuitError(f"The values for {site} have a NaN or an infinity. Give finite ones.")
    return tensor


def as_transform(function: Callable[[Tensor], Any], site: Site, sample: Tensor) -> Transform:
    """The function, once it is seen to act on each token alone. `sample` is [token, feature]."""

    def transform(activations: Tensor) -> Tensor:
        given = activations.to("cpu", torch.float32, copy=True)
        result = _call(function, given, site)
        if given.requires_grad and not result.requires_grad and not is_constant:
            raise CircuitError(
                f"The function for {site} has no gradient. Compute it with torch, without "
                ".detach(), .numpy() or a comparison; or measure with a plain sweep."
            )
        return result.to(activations.device)

    with torch.no_grad():
        try:
            together = transform(sample)
            # Backward, since a function that counts its calls or rows could pass in order.
            alone = torch.cat([transform(row[None]) for row in sample.flip(0)]).flip(0)
        except (RuntimeError, IndexError, TypeError) as error:
            raise CircuitError(
                f"The function for {site} fails on its activations, such as {shape_of(sample)} "
                f"({error}). Have it take and return a tensor of token by feature."
            ) from error
        is_constant = torch.equal(together, transform(sample + 1))
    if not together.isfinite().all():
        raise CircuitError(f"The function for {site} gives a NaN or an infinity. Keep it finite.")
    if (together - alone).abs().max() > 1e-3 * together.abs().max():
        raise CircuitError(
            f"The function for {site} gives a token another value alone than among others. Have it "
            "treat each row by itself; choose tokens with site.at(position), and add noise with "
            "Noise(std)."
        )
    return transform


def _call(function: Callable[[Tensor], Any], given: Tensor, site: Site) -> Tensor:
    """Its result, with a row for each token. It may give one vector for all."""
    result = function(given)
    if not isinstance(result, Tensor) or result.shape not in (given.shape, given.shape[1:]):
        what = shape_of(result) if isinstance(result, Tensor) else f"{result!r:.60}"
        raise CircuitError(
            f"The function for {site} is given {shape_of(given)}, and returns {what}. Have it "
            "return a tensor of the same shape."
        )
    return result.float().expand(given.shape)
