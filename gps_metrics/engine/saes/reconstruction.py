"""Whether an SAE reconstructs its site. If not, it is usually of another layer or model."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from weakref import WeakSet

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.data.features import Feature
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Prompt, without_edits
from gps_metrics.engine.saes.autoencoders import Sae

# For each prompt, the sites' activations.
ReadSites = Callable[[Sequence[Prompt], Sequence[Site]], list[dict[Site, Tensor]]]

_MOST_UNEXPLAINED = 0.5
_MOST_LENGTH_OVER_MEDIAN = 3
_MOST_PROMPTS, _MOST_TOKENS, _FEWEST_TOKENS = 16, 64, 8


class ReconstructionCheck:
    """Of the SAEs that are used on one `model`. `sample` is a prompt to add to too few others."""

    def __init__(self, model: str, sample: Prompt) -> None:
        self._model, self._sample = model, sample
        self._checked: WeakSet[Sae] = WeakSet()

    def advise(self, sites: Sequence[Site], prompts: Iterable[Prompt], read: ReadSites) -> None:
        """Check each SAE of those sites once, on some of the prompts of its first experiment."""
        saes = dict.fromkeys(site.sae for site in sites if isinstance(site, Feature))
        if not (new := [sae for sae in saes if sae not in self._checked]):
            return
        tried = _prompts_to_try(prompts, self._sample)
        for sae in new:
            by_prompt = [by_site[sae.site] for by_site in read(tried, [sae.site])]
            warn_of_poor_reconstruction(sae, by_prompt, self._model)
            self._checked.add(sae)


def _prompts_to_try(prompts: Iterable[Prompt], sample: Prompt) -> list[Prompt]:
    """The starts of a few of an experiment's prompts, without their edits."""
    starts = dict.fromkeys(tuple(map(without_edits, each[:_MOST_TOKENS])) for each in prompts)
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
