"""Reading one site in many prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Prompt, Runs

# Some token indices of a prompt.
Tokens = tuple[Prompt, Sequence[int]]


def read_all(runs: Runs, site: Site, asked: Sequence[Tokens]) -> Tensor:
    """The site's unpatched activations, with a row for each of the tokens in turn."""
    return torch.cat([runs.read(prompt, site, indices) for prompt, indices in asked])
