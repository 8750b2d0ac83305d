"""Choosing each next token: the likeliest, or one drawn so that the batch does not matter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.numerics.unembedding import require_finite

_COLDEST = 1e-20  # as good as greedy, and float32 can still divide by it


@dataclass(frozen=True)
class Decoding:
    """At a `temperature` of 0 it is greedy. `model` is what errors call the model."""

    max_tokens: int
    temperature: float
    top_p: float
    model: str


class Chooser(LogitsProcessor):
    """It makes the token that a row is to take the largest, for a greedy loop.

    To sample, it adds Gumbel noise from a generator of that row's own.
    """

    def __init__(self, decoding: Decoding, seeds: Sequence[int]) -> None:
        self._decoding = decoding
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        decoding = self._decoding
        require_finite(scores, decoding.model)
        if not decoding.temperature:
            return scores
        below_best = scores - scores.amax(dim=1, keepdim=True)
        scores = below_best / max(decoding.temperature, _COLDEST)
        if decoding.top_p < 1:
            scores = TopPLogitsWarper(decoding.top_p)(input_ids, scores)
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        return scores - to_device(uniform.log().neg().log(), scores.device)
