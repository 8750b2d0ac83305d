"""The edits of `Model.with_edits`, and the tokens of a prompt that carry them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.fills import Noise
from gps_metrics.data.sites import Position, Site
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.request import EditedToken, Prompt, TokenEdit, Transform
from gps_metrics.engine.text.positions import Positions
from gps_metrics.engine.text.prompts import EncodedPrompt
from gps_metrics.engine.user_values import UserFunction, as_function, as_tensor, shape_of


@dataclass(frozen=True)
class ModelEdit:
    """Without a position of its own, the site is edited at every token but a BOS."""

    site: Site
    change: Transform | Noise
    width: int
    call: int  # the same for those of one call of `with_edits`

    @classmethod
    def checked(cls, site: Site, given: Any, sample: Tensor, call: int) -> "ModelEdit":
        """From what the user gave. `sample` has some of the site's activations."""
        width = sample.shape[1]
        if isinstance(given, Noise):
            return cls(site, given, width, call)
        if (function := as_function(given)) is not None:
            return cls(site, UserFunction(function, site, sample), width, call)
        vector = as_tensor(given, site)
        if vector.shape not in ((width,), (1, width)):
            raise CircuitError(
                f"The values for {site} are {shape_of(vector)}, and it has [{width}] at each token."
                " Give one vector of that length."
            )
        return cls(site, lambda activations: vector.expand(activations.shape), width, call)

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


def require_features_in_a_row(sites: Sequence[Site]) -> None:
    """An SAE's features are set together, which leaves no moment for an edit between them."""
    for in_one_place in grouped(sites, key=lambda site: site.host.name):
        in_turn = [joint for joint, _ in groupby(site.joint for site in in_one_place)]
        if any(joint and in_turn.count(joint) > 1 for joint in in_turn):
            raise CircuitError(
                f"Another edit of {in_one_place[0].host.name} stands between features of one SAE,"
                " which are set together. Put those next to each other, or call with_edits twice."
            )


@dataclass(frozen=True)
class NoiseAtToken:
    """A `Transform` for one token. `key` is all that its draw depends on besides the noise."""

    noise: Noise
    key: tuple[object, ...]

    @classmethod
    def at(
        cls,
        noise: Noise,
        site: Site,
        encoded: EncodedPrompt,
        index: int,
        earlier: Sequence[TokenEdit],
    ) -> "NoiseAtToken":
        """For that token of a prompt, or one after it, which has had those `earlier` edits.

        Prompts that start alike get the same draws there, and noise that is added again new ones.
        """
        n_before = sum(
            edit.site.unique_name == site.unique_name and edit.transform.noise.seed == noise.seed
            for edit in earlier
            if isinstance(edit.transform, NoiseAtToken)
        )
        start = encoded.starts[min(index, len(encoded.tokens) - 1)]
        return cls(noise, (site.unique_name, start, index, n_before))

    def drawn(self, width: int) -> Tensor:
        """One number for each of the site's features."""
        return torch.from_numpy(self.noise._draw(self.key, width))

    def __call__(self, activations: Tensor) -> Tensor:
        return activations + self.drawn(activations.shape[1]).to(activations.device)


def marked(
    positions: Positions,
    edits: Sequence[ModelEdit],
    sources: Sequence[Position] = (),
    forced: Prompt = (),
) -> Prompt:
    """A prompt's tokens and any `forced` after it, each with its edits and the sources it is in."""
    encoded = positions.encoded
    tokens = encoded.tokens + forced
    if not (edits or sources):
        return tokens
    carried: list[list[TokenEdit]] = [[] for _ in tokens]
    for order, edit in enumerate(edits):
        site, change = edit.site, edit.change
        everywhere = range(encoded.starts_with_bos, len(tokens))
        for index in everywhere if site.position is None else positions.indices(site.position):
            transform = (
                NoiseAtToken.at(change, site, encoded, index, carried[index])
                if isinstance(change, Noise)
                else change
            )
            carried[index].append(TokenEdit(order, edit.call, site, transform))
    sources_at: list[list[Position]] = [[] for _ in tokens]
    for source in sources:
        for index in positions.as_keys(source):
            sources_at[index].append(source)
    return tuple(
        EditedToken(token, tuple(its), tuple(within)) if its or within else token
        for token, its, within in zip(tokens, carried, sources_at, strict=True)
    )
