"""Sparse autoencoders. Activations are [token, width], and features [token, feature]."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.features import Feature
from gps_metrics.data.sites import Site
from gps_metrics.engine.numerics.transfers import to_device

Weights = Mapping[str, Tensor]
# From the input times the encoder's matrix, to the features.
Activation = Callable[[Tensor, Weights], Tensor]
Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Inputs:
    """How the activations that an SAE was trained on were made, as far as it says."""

    # Each token's own mean was subtracted, as TransformerLens does to a model with layer norms.
    centred: bool = False
    # Whether the texts started with a BOS.
    bos: bool | None = None
    # A site that may be meant by its own, and that is another place in some models.
    other_reading: Site | None = None


class Sae(ABC):
    """What `load_sae` gives. `site` is what it encodes, and `source` where it is from."""

    site: Site
    source: str
    inputs: Inputs
    # It tells two SAEs apart, and is the same in every process.
    digest: str
    # None for an object that does not say, until it has met a model.
    n_features: int | None

    @property
    def features(self) -> list[Feature]:
        """Each of its features, to attribute or sweep."""
        if self.n_features is None:
            raise CircuitError(
                f"{self.source}: it has no W_dec that shows how many features it has. Write"
                " [Feature(sae, n) for n in range(...)]."
            )
        return [Feature(self, number) for number in range(self.n_features)]

    @abstractmethod
    def encode(self, activations: Tensor) -> Tensor:
        """The features, in float32 and on the activations' device."""

    @abstractmethod
    def error(self, activations: Tensor) -> Tensor:
        """What decoding their features leaves of the activations."""

    @abstractmethod
    def decoded_change(self, activations: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """What to add to the activations, whose features are `old`, for the `new` ones."""

    @abstractmethod
    def require_fit(self, sample: Tensor, model: str) -> None:
        """Raise unless it can encode the `sample` of that model's activations."""

    def require_bos(self, adds_bos: bool, has_bos_token: bool, model: str) -> None:
        """Raise unless the model starts prompts as its texts started. For when no user chose."""
        if self.inputs.bos in (None, adds_bos):
            return
        if adds_bos:
            fact = f"without a BOS, and {model} adds one"
            step = "Load the model with bos=False (--circuit-bos=no), or with bos=True to keep it"
        elif has_bos_token:
            fact = f"after a BOS, and {model} adds none"
            step = "Load the model with bos=True (--circuit-bos=yes), or with bos=False for none"
        else:
            fact = f"after a BOS, and {model} has none, so its end of text usually stood in"
            step = "Start your prompts with that, and load it with bos=False (--circuit-bos=no)"
        raise CircuitError(f"{self.source}: it was trained {fact}. {step}.")

    def _centred_as_trained(self, activations: Tensor) -> Tensor:
        rows = activations.float()
        return rows - rows.mean(dim=-1, keepdim=True) if self.inputs.centred else rows

    def __repr__(self) -> str:
        return f"<Sae {self.source}: {self.n_features or 'some'} features of {self.site}>"


def digest_of(tensors: Iterable[Tensor], *settings: object) -> str:
    """From a few entries of each tensor, since all would take seconds to read."""
    entries = [each.detach().flatten()[:: each.numel() // 64 + 1].tolist() for each in tensors]
    return hashlib.sha256(repr((entries, settings)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Encoding:
    """What is done to an activation before the encoder's matrix, in this order, and after it."""

    activation: Activation
    normalisation: Normalisation = "none"
    subtracts_decoder_bias: bool = True


class StoredSae(Sae):
    """One from a file. Its `weights` have `w_enc` [width, feature], `w_dec` and `b_dec`."""

    def __init__(
        self,
        source: str,
        site: Site,
        weights: Weights,
        encoding: Encoding,
        inputs: Inputs | None = None,
    ) -> None:
        self.source, self.site, self._encoding = source, site, encoding
        self.inputs = inputs or Inputs()
        self._by_device = {torch.device("cpu"): weights}
        self._width, self.n_features = weights["w_enc"].shape
        self.digest = digest_of((weights[name] for name in sorted(weights)), self.inputs.centred)

    def encode(self, activations: Tensor) -> Tensor:
        weights, (inputs, _) = self._weights_for(activations), self._normalised(activations)
        if self._encoding.subtracts_decoder_bias:
            inputs = inputs - weights["b_dec"]
        return self._encoding.activation(inputs @ weights["w_enc"], weights)

    def error(self, activations: Tensor) -> Tensor:
        weights, (inputs, scale) = self._weights_for(activations), self._normalised(activations)
        return scale * (inputs - self.encode(activations) @ weights["w_dec"] - weights["b_dec"])

    def decoded_change(self, activations: Tensor, old: Tensor, new: Tensor) -> Tensor:
        _, scale = self._normalised(activations)
        return scale * ((new - old) @ self._weights_for(activations)["w_dec"])

    def require_fit(self, sample: Tensor, model: str) -> None:
        if sample.shape[1] != self._width:
            raise CircuitError(
                f"{self.source}: it encodes {self._width} numbers, and {self.site} has"
                f" {sample.shape[1]} in {model}. Use the model and the site that it was trained on."
            )

    def _normalised(self, activations: Tensor) -> tuple[Tensor, Tensor | float]:
        """As it was trained on them, and the factor that takes its output back to their scale."""
        inputs, normalisation = self._centred_as_trained(activations), self._encoding.normalisation
        if normalisation == "layer_norm":
            inputs = inputs - inputs.mean(dim=-1, keepdim=True)
            spread = inputs.std(dim=-1, keepdim=True)
            return inputs / (spread + _LAYER_NORM_EPSILON), spread
        if normalisation == "constant_norm_rescale":
            size = inputs.norm(dim=-1, keepdim=True) / math.sqrt(self._width)
            size = size.where(size > 0, 1)
            return inputs / size, size
        return inputs, 1.0

    @torch.inference_mode(False)  # or else its copies would bar gradients later
    def _weights_for(self, activations: Tensor) -> Weights:
        device = activations.device
        if device not in self._by_device:
            on_host = self._by_device[torch.device("cpu")].items()
            self._by_device[device] = {name: to_device(each, device) for name, each in on_host}
        return self._by_device[device]
