"""Edges and gradients, each held to hooked passes on a short and a long pair."""

import warnings

import torch
from torch import Tensor

from benchmarks.families.hooked import HookedModel
from benchmarks.families.prompts import INDEX, LEAST_EFFECT, PAIRS, TOLERANCE
from benchmarks.families.table import CheckResult
from gps_metrics import (
    Circuit,
    Head,
    Model,
    Pair,
    ResidPost,
    ablate,
    attribute,
    find_circuit,
    kl_from_clean,
)

_EQUALLY_LONG = PAIRS[:2]
# Of a central difference. The smaller are for where the larger sends a token to another expert.
_STEPS = (0.03, 0.01, 0.003)
_SLOPE_TOLERANCE, _SLOPE_SHARE = 2e-4, 0.02


def gradients(model: Model, hooked: HookedModel) -> CheckResult:
    """`attribute` against finite differences, for the first two layers and the first head."""
    sites: list[Head | ResidPost] = [*model.layers[:2], *model.heads[:1]]
    estimates = attribute(model, _EQUALLY_LONG, sites, at="word", unit="raw")
    if max(each.largest for each in estimates.values()) < 10 * _SLOPE_TOLERANCE:
        return CheckResult("wrong", "no site has a slope to compare")

    def slope(site: Head | ResidPost, pair: Pair, step: float) -> float:
        patches = (
            hooked.patched(site, INDEX["word"], *tokens_of(model, pair), x) for x in (step, -step)
        )
        up, down = (logit_difference(model, logits) for logits in patches)
        return (up - down) / (2 * step)

    worst = 0.0
    for site in sites:
        for pair, estimate in zip(_EQUALLY_LONG, estimates[site].by_item.values(), strict=True):
            error = min(abs(slope(site, pair, step) - estimate) for step in _STEPS)
            if not error <= _SLOPE_TOLERANCE + _SLOPE_SHARE * abs(estimate):
                return CheckResult("wrong", f"the slope of {site} is off by {error:.2g}")
            worst = max(worst, error)
    return CheckResult("right", error=worst)


def edges(model: Model, hooked: HookedModel) -> CheckResult:
    """All the edges from a head against a patch of that head, in each layer; and a short search."""
    graph = model.backend.graph
    every_edge = [graph.edge(int(cell)) for cell in graph.exists.flatten().nonzero()]
    errors, effects = [], []
    for head in [head for head in model.heads if head.head == 1]:
        others = Circuit(edge for edge in every_edge if edge.source != head)
        ablated = ablate(model, _EQUALLY_LONG, keep=others, to="resample")
        effects.append(ablated.largest)
        for pair, scores in zip(_EQUALLY_LONG, ablated.scores.values(), strict=True):
            clean, corrupted = tokens_of(model, pair)
            logits = hooked.patched(head, slice(1, None), corrupted, clean)
            errors.append(abs(scores.patched - logit_difference(model, logits)))
    if max(effects) < LEAST_EFFECT:
        return CheckResult("wrong", "no head's edges have an effect to compare")
    if not (error := float(torch.tensor(errors).max())) <= TOLERANCE:
        return CheckResult("wrong", f"it is off by {error:.2g}")
    with warnings.catch_warnings():  # it need only run, and five edges keep little
        warnings.filterwarnings("ignore", "find_circuit: its 5 edges")
        find_circuit(model, PAIRS[:1], edges=5, metric=kl_from_clean, steps=1)
    return CheckResult("right", error=error)


def tokens_of(model: Model, pair: Pair) -> tuple[list[int], list[int]]:
    return model.tokenizer.encode(pair.clean), model.tokenizer.encode(pair.corrupted)


def logit_difference(model: Model, logits: Tensor) -> float:
    answer, foil = logits[model.tokenizer.encode("w1 w2", add_special_tokens=False)]
    return float(answer - foil)
