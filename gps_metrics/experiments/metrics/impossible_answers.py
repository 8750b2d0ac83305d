"""Answers that the model all but rules out, which are more likely a slip than a finding."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.numerics.transfers import take, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE
from gps_metrics.experiments.metrics.scoring import FinalStates
from gps_metrics.model import Model

# A token is all but impossible if it is this many times less likely than under a blind guess.
_BELOW_CHANCE = 100
# For each model's weights, the answers and foils that were seen to be possible after some prompt.
_PLAUSIBLE: WeakKeyDictionary[object, set[tuple[int, ...]]] = WeakKeyDictionary()


def with_impossible_answers(model: Model, clean_runs: Sequence[FinalStates]) -> list[EncodedPair]:
    """The items whose answers and foils the model all but rules out, by their first tokens.

    That takes all logits, so tokens that have once passed are not checked again.
    """
    plausible = _PLAUSIBLE.setdefault(model.module, set())
    unchecked = [run for run in clean_runs if _first_tokens(run.item) not in plausible]
    for some in split_evenly(unchecked, ROWS_AT_ONCE, size=1):
        states = torch.stack([run.states[0] for run in some])
        log_probs = model.backend.logits(states, on_device=True).log_softmax(dim=1)
        least = -math.log(_BELOW_CHANCE * log_probs.shape[1])
        firsts = [_first_tokens(run.item) for run in some]
        for tokens, picked in zip(firsts, to_host(list(map(take, log_probs, firsts))), strict=True):
            if require_finite(picked, model.source).max() > least:
                plausible.add(tokens)
    return [run.item for run in unchecked if _first_tokens(run.item) not in plausible]


def _first_tokens(item: EncodedPair) -> tuple[int, ...]:
    answers, foils = item.answers_and_foils
    return tuple(tokens[0] for tokens in answers + foils)


def warn_of_answers(impossible: Sequence[EncodedPair], items: Sequence[EncodedPair]) -> None:
    """A few rare words are no slip; half of all answers are."""
    if 2 * len(impossible) >= len(items):
        answer, foil = impossible[0].pair.answer, impossible[0].pair.foil
        warn_about(
            impossible,
            f"the model finds both {answer!r} and {foil!r} all but impossible there, so their"
            " difference says little. Check that they are the text that follows, and not token ids,"
            " and mind their leading space.",
        )
