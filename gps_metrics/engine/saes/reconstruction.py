"""Whether an SAE reconstructs its site. If not, it is usually of another layer or model."""

import warnings
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.saes.autoencoders import Sae

_MOST_UNEXPLAINED = 0.5
_MOST_LENGTH_OVER_MEDIAN = 3
_MOST_PROMPTS, _MOST_TOKENS, _FEWEST_TOKENS = 16, 64, 8


def prompts_to_try(prompts: Iterable[Prompt], sample: Prompt) -> list[Prompt]:
    """The starts of a few of an experiment's prompts, without their edits."""
    starts = dict.fromkeys(tuple(map(int, prompt[:_MOST_TOKENS])) for prompt in prompts)
    chosen = list(islice(starts, _MOST_PROMPTS))
    n_tokens = sum(len(prompt) - 1 for prompt in chosen)
    return chosen if n_tokens >= _FEWEST_TOKENS else [*chosen, sample]


@torch.no_grad()
def warn_of_poor_reconstruction(sae: Sae, by_prompt: Iterable[Tensor], model: str) -> None:
    """`by_prompt` has the site's activations, each as [token, feature]."""
    # A prompt's first token is often far larger than the rest, and left out of an SAE's training.
    activations = torch.cat([rows[1:] for rows in by_prompt]).float()
    # A few later ones can be too, alike in every layer. They would be nearly all of the variance.
    lengths = activations.norm(dim=1)
    is_huge = lengths > _MOST_LENGTH_OVER_MEDIAN * lengths.median()
    activations = activations[~is_huge]
    variance = (activations - activations.mean(dim=0)).square().sum()
    unexplained = float(sae.error(activations).square().sum() / variance)
    if not unexplained <= _MOST_UNEXPLAINED:
        message = (
            f"{sae.source}: it reconstructs {sae.site} of {model} badly. Its squared error on these"
            f" prompts is {unexplained:.0%} of their variance. Check that it was trained on this"
            " model and this layer, and whether on a centred stream (centred=True)."
        )
        warnings.warn(message, CircuitWarning, stacklevel=2)
