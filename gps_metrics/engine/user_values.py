"""Tensors and functions that a user gives for a site, checked before they go in.

A function of the user's always gets float32 on the CPU, as `activations` and a metric's logits are.
So a suite that is written on a laptop runs unchanged on a GPU.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site

# A function is tried on this many copies of the sample at once, as a pass has hundreds of tokens.
_COPIES = 64
# What rounding may do to a row: these shares of its length, and of the change that is made to it.
_OF_LENGTH, _OF_CHANGE = 1e-5, 0.02


def shape_of(tensor: Tensor) -> str:
    """As messages give it, such as "[3, 768]"."""
    return f"[{', '.join(str(size) if type(size) is int else '...' for size in tensor.shape)}]"


def as_function(given: Any) -> Callable[[Tensor], Any] | None:
    """What was given for a site, if that is a function or stands for one."""
    if isinstance(given, str) and given == "zero":
        return torch.zeros_like
    return given if callable(given) else None


@torch.inference_mode(False)
def as_tensor(given: Any, site: Site) -> Tensor:
    """A float32 copy on the CPU, of a tensor, an array, a list or a number."""
    try:
        tensor = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise CircuitError(
            f'{site} cannot be given {given!r:.60}. Give it a tensor, a function, "zero" or '
            "Noise(std)."
        ) from None
    if not tensor.isfinite().all():
        raise CircuitError(f"The values for {site} have a NaN or an infinity. Give finite ones.")
    return torch.atleast_1d(tensor)


class UserFunction:
    """A `Transform`, from a function that is seen to act on each token alone.

    `sample` has some of the site's activations, as [token, feature].
    """

    def __init__(self, function: Callable[[Tensor], Any], site: Site, sample: Tensor) -> None:
        self._function, self._site, self._sample = function, site, sample.float().cpu()
        self._require_each_token_alone()

    def __call__(self, activations: Tensor) -> Tensor:
        if activations.requires_grad and self._why_no_gradient:
            raise CircuitError(
                f"The function for {self._site} has no gradient ({self._why_no_gradient}). Compute "
                "it with torch, outside inference_mode, without .detach(), .numpy() or a "
                "comparison; or measure with a plain sweep."
            )
        on_host = activations.to("cpu", torch.float32)
        result = self._call(on_host)
        self._require_no_mixing(on_host.detach(), result.detach())
        return result.to(activations.device)

    def _call(self, activations: Tensor) -> Tensor:
        """Its result, with a row for each token. It may give one vector for all."""
        given = activations.to("cpu", torch.float32, copy=True)
        result = self._function(given)
        if not isinstance(result, Tensor) or result.shape not in (given.shape, given.shape[1:]):
            what = shape_of(result) if isinstance(result, Tensor) else f"{result!r:.60}"
            raise CircuitError(
                f"The function for {self._site} is given {shape_of(given)}, and returns {what}. "
                "Have it return a tensor of the same shape."
            )
        return result.to("cpu", torch.float32).expand(given.shape)

    @torch.no_grad()
    def _require_each_token_alone(self) -> None:
        sample, subject = self._sample, f"The function for {self._site}"
        try:
            first, again = self._call(sample), self._call(sample)
            alone = torch.cat([self._call(row[None]) for row in sample])
            # [copy, token, feature]
            together = self._call(sample.repeat(_COPIES, 1)).unflatten(0, (_COPIES, -1))
        except (RuntimeError, IndexError, TypeError) as error:
            raise CircuitError(
                f"{subject} fails on its activations, such as {shape_of(sample)} ({error}). Have "
                "it take and return a tensor of token by feature."
            ) from error
        if not first.isfinite().all():
            raise CircuitError(f"{subject} gives a NaN or an infinity. Keep it finite.")
        if not first.equal(again):
            raise CircuitError(
                f"{subject} gives another value each time. For noise, use Noise(std)."
            )
        self._require_same(together, alone, sample)

    @torch.no_grad()
    def _require_no_mixing(self, rows: Tensor, result: Tensor) -> None:
        """On the activations that it really gets, since a sparse feature is 0 all over the sample.

        The smaller rows must not depend on the larger, nor the reverse. The shape stays, so that a
        product rounds as before, and tips no threshold.
        """
        if len(rows) < 2:
            return
        smaller, larger = rows.norm(dim=1).argsort().tensor_split(2)
        for kept, others, stand_in in (smaller, larger, smaller[0]), (larger, smaller, larger[-1]):
            among_their_like = rows.clone()
            among_their_like[others] = rows[stand_in]
            self._require_same(result[kept], self._call(among_their_like)[kept], rows[kept])

    def _require_same(self, together: Tensor, alone: Tensor, given: Tensor) -> None:
        """Row by row, since a prompt's first token may be a thousand times the size of others."""
        rounding = _OF_LENGTH * given.norm(dim=1) + _OF_CHANGE * (alone - given).norm(dim=1)
        is_mixed = ~((together - alone).norm(dim=-1) <= rounding)
        # A NaN in the result gets an error of its own, at the logits.
        if (is_mixed & together.isfinite().all(dim=-1)).any():
            raise CircuitError(
                f"The function for {self._site} gives a token another value alone than among"
                " others. Its rows are tokens of any prompts, so treat each by itself, and choose"
                ' tokens with site.at(position), such as site.at("last").'
            )

    @cached_property
    def _why_no_gradient(self) -> str | None:
        """A constant rightly has none. It is asked only where gradients are being taken."""
        leaf = self._sample.clone().requires_grad_()
        try:
            result = self._call(leaf)
        except RuntimeError as error:
            return str(error).partition(". ")[0]
        if result.requires_grad:  # which it also does for weights of its own
            (gradient,) = torch.autograd.grad(result.sum(), leaf, allow_unused=True)
            if gradient is not None:
                return None
        is_constant = result.equal(self._call(self._sample + 1))
        return None if is_constant else "its result is cut off from its input"
