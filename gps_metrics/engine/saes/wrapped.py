"""An SAE that is the user's own object, with `encode` and `decode`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.saes.autoencoders import Inputs, Sae, digest_of
from gps_metrics.engine.user_values import shape_of

# What rounding may do to a token's features, as a share of their length.
_ROUNDING = 0.02


class WrappedSae(Sae):
    """It runs on the device and in the dtype of the object's own weights, or else on the CPU."""

    def __init__(self, inner: Any, site: Site, inputs: Inputs) -> None:
        self._given, self.site, self.source = inner, site, type(inner).__name__
        self.inputs = inputs
        self.digest = digest_of(self._tensors, self.source, inputs.centred)
        decoder = getattr(inner, "W_dec", None)
        self.n_features = len(decoder) if isinstance(decoder, Tensor) else None
        self._widths_that_fit: set[int] = set()

    def encode(self, activations: Tensor) -> Tensor:
        encoded = self._encoded(activations)
        if _is_sparsifys(encoded):
            zeros = torch.zeros_like(encoded.pre_acts)
            encoded = zeros.scatter(-1, encoded.top_indices, encoded.top_acts)
        return encoded.to_dense().to(activations.device, torch.float32)

    def error(self, activations: Tensor) -> Tensor:
        decoded = self._decoded(activations, self.encode(activations))
        return self._centred_as_trained(activations) - decoded

    def decoded_change(self, activations: Tensor, old: Tensor, new: Tensor) -> Tensor:
        return self._decoded(activations, new) - self._decoded(activations, old)

    @torch.no_grad()
    def require_fit(self, sample: Tensor, model: str) -> None:
        if sample.shape[1] in self._widths_that_fit:
            return
        try:
            features = self.encode(sample)
            alone = torch.cat([self.encode(row[None]) for row in sample])
            decoded = self._decoded(sample, features)
        except (RuntimeError, AttributeError, TypeError, ValueError) as error:
            raise CircuitError(
                f"{self.source}: it fails on {self.site} of {model}, which is {shape_of(sample)}"
                f" ({error}). Check the site; encode and decode each take and give one tensor."
            ) from error
        if decoded.shape != sample.shape or features.shape != alone.shape or features.ndim != 2:
            raise CircuitError(
                f"{self.source}: it encodes {shape_of(sample)} as {shape_of(features)}, and decodes"
                f" that as {shape_of(decoded)}. Use an SAE that gives back what it is given."
            )
        if not ((features - alone).norm(dim=1) <= _ROUNDING * features.norm(dim=1)).all():
            raise CircuitError(
                f"{self.source}: it gives a token other features alone than among others, as a"
                " BatchTopK does while it is trained. Pass its form for inference."
            )
        self.n_features = features.shape[1]
        self._widths_that_fit.add(sample.shape[1])

    def _encoded(self, activations: Tensor) -> Any:
        return self._inner.encode(self._centred_as_trained(activations).to(self._like, copy=True))

    def _decoded(self, activations: Tensor, features: Tensor) -> Tensor:
        # An SAE that normalises its input keeps the scale for one call of decode.
        encoded = self._encoded(activations)
        arguments = [features.to(self._like, copy=True)]
        if _is_sparsifys(encoded):
            numbers = torch.arange(features.shape[1], device=self._like.device)
            arguments.append(numbers.expand(features.shape).contiguous())
        return self._inner.decode(*arguments).to(activations.device, torch.float32)

    @property
    def _inner(self) -> Any:
        """The object, or for SAELens's of `hook_z` a view that takes the heads side by side."""
        if not getattr(self._given, "hook_z_reshaping_mode", False):
            return self._given
        view = copy.copy(self._given)
        view.turn_off_forward_pass_hook_z_reshaping()
        return view

    @property
    def _tensors(self) -> list[Tensor]:
        inner = self._given
        held = (
            inner.state_dict() if isinstance(inner, nn.Module) else getattr(inner, "__dict__", {})
        )
        return [x for x in held.values() if isinstance(x, Tensor) and x.is_floating_point()]

    @property
    def _like(self) -> Tensor:
        return next(iter(self._tensors), torch.empty(0))


def _is_sparsifys(encoded: object) -> bool:
    """That library gives the active features with their numbers, and decodes from both."""
    return hasattr(encoded, "top_indices")
