"""The edits of `Model.with_edits`, and the tokens of a prompt that carry them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.noise import Noise
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import EditedToken, Prompt, TokenEdit, Transform
from gps_metrics.engine.text.positions import Positions
from gps_metrics.engine.user_values import UserFunction, as_function, as_tensor, shape_of


@dataclass(frozen=True)
class ModelEdit:
    """Without a position of its own, the site is edited at every token but an added BOS."""

    site: Site
    change: Transform | Noise
    width: int

    @classmethod
    def checked(cls, site: Site, given: Any, sample: Tensor) -> "ModelEdit":
        """From what the user gave. `sample` has some of the site's activations."""
        width = sample.shape[1]
        if isinstance(given, Noise):
            return cls(site, given, width)
        if (function := as_function(given)) is not None:
            return cls(site, UserFunction(function, site, sample), width)
        vector = as_tensor(given, site)
        if vector.shape not in ((width,), (1, width)):
            raise CircuitError(
                f"The values for {site} are {shape_of(vector)}, and it has [{width}] at each token."
                " Give one vector of that length."
            )
        return cls(site, lambda activations: vector.expand(activations.shape), width)

    @property
    def signature(self) -> str:
        """Its site, and a digest by which a baseline tells it from another edit there."""
        change = self.change
        effect = change if isinstance(change, Noise) else _on_fixed_inputs(change, self.width)
        digest = hashlib.sha256(repr((self.site.unique_name, effect)).encode()).hexdigest()
        return f"{self.site}#{digest[:6]}"


@torch.no_grad()
def _on_fixed_inputs(function: Transform, width: int) -> list[float]:
    """All that it makes of a small row, and the extremes for large and negative ones.

    They are few and coarse, so that another machine's rounding seldom changes one.
    """
    scales = torch.tensor([1, 1e2, 1e4, -1, -1e2, -1e4])
    results = function(torch.outer(scales, torch.linspace(0.1, 1, width)))  # [scale, feature]
    return torch.cat([results[0], *results.aminmax(dim=1)]).bfloat16().tolist()


@dataclass(frozen=True)
class _NoiseAtToken:
    noise: Noise
    site: str
    prompt: str
    index: int

    def __call__(self, activations: Tensor) -> Tensor:
        drawn = self.noise._draw(self.site, self.prompt, [self.index], activations.shape[1])
        return activations + torch.from_numpy(drawn).to(activations.device)


def with_edits(edits: Sequence[ModelEdit], positions: Positions, forced: Prompt = ()) -> Prompt:
    """A prompt's tokens and any `forced` after it, each with the edits that are made there."""
    encoded = positions.encoded
    tokens = encoded.tokens + forced
    if not edits:
        return tokens
    carried: list[list[TokenEdit]] = [[] for _ in tokens]
    for order, edit in enumerate(edits):
        site, change = edit.site, edit.change
        everywhere = range(encoded.own.start, len(tokens))
        for index in everywhere if site.position is None else positions.indices(site.position):
            transform = (
                _NoiseAtToken(change, site.unique_name, encoded.text, index)
                if isinstance(change, Noise)
                else change
            )
            carried[index].append(TokenEdit(order, site, transform))
    both = zip(tokens, carried, strict=True)
    return tuple(EditedToken(token, tuple(its)) if its else token for token, its in both)
