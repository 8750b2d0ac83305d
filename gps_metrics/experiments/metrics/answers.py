"""The default metric: ln P(answer) - ln P(foil), with each answer's own tokens fed in turn.

It also notices answers that the model all but rules out: more likely a slip than a finding.
"""

import math
from collections.abc import Sequence
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gps_metrics.data.inputs.pairs import Side
from gps_metrics.engine.batching import grouped, split_evenly
from gps_metrics.engine.numerics.transfers import take, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.experiments.metrics.log_probs import (
    ROWS_AT_ONCE,
    WORD_END,
    NextToken,
    log_probs_of,
)
from gps_metrics.experiments.metrics.scoring import FinalStates, ScoredPass, Scorer
from gps_metrics.model import Model

TO_WORD_ENDS = "to the end of the word where one answer starts another"
# A token is all but impossible if it is this many times less likely than under a blind guess.
_BELOW_CHANCE = 100
# For each model's weights, the answers and foils that were seen to be possible after some prompt.
_PLAUSIBLE: WeakKeyDictionary[object, set[tuple[int, ...]]] = WeakKeyDictionary()


class LogOdds(Scorer):
    """For single tokens that is the logit difference. Several answers count by their mean."""

    unit, can_be_flat = "logits", False

    def __init__(self, whole_word: bool = False) -> None:
        self.name = "whole-word logit difference" if whole_word else "logit difference"
        self._whole_word = whole_word

    @property
    def by_name(self) -> str:
        return super().by_name if self._whole_word else ""

    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        return forced_passes(item, side, self._candidates(item))

    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        return [scores[0] for scores in self._of_each(model, runs)]

    def numbers(self, model: Model, runs: Sequence[FinalStates]) -> list[float]:
        return torch.cat(self._of_each(model, runs)).tolist()

    def _of_each(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        """For each of `runs`, the scores of its one or more runs."""
        candidates = {item: self._candidates(item) for item in {run.item for run in runs}}
        longer = [n for n, run in enumerate(runs) if run.states.shape[0] > run.n_runs]
        forced = [(one.states, candidates[one.item]) for n in longer for one in runs[n].apart()]
        log_probs = iter(forced_log_probs(model, forced))
        scores = {
            n: _log_odds(runs[n].item, torch.stack(list(islice(log_probs, runs[n].n_runs))))
            for n in longer
        }

        # Single tokens need only their own logits: one product for all runs with the same answers.
        keys = {item: (len(item.answers_and_foils[0]), *its) for item, its in candidates.items()}
        others = (number for number in range(len(runs)) if number not in scores)
        groups = grouped(others, key=lambda number: keys[runs[number].item])
        on_device = []  # each [run, candidate]
        for numbers in groups:
            firsts = [tokens[0] for tokens in candidates[runs[numbers[0]].item]]
            states = torch.cat([runs[number].states for number in numbers])
            on_device.append(model.backend.logits(states, firsts, on_device=True))
        for numbers, logits in zip(groups, to_host(on_device), strict=True):
            by_run = _log_odds(runs[numbers[0]].item, require_finite(logits, model.source))
            scores.update(
                zip(numbers, by_run.split([runs[n].n_runs for n in numbers]), strict=True)
            )
        return [scores[number] for number in range(len(runs))]

    def with_impossible_answers(
        self, model: Model, clean_runs: Sequence[FinalStates]
    ) -> list[EncodedPair]:
        return with_impossible_answers(model, clean_runs)

    def notes(self, items: Sequence[EncodedPair]) -> list[str]:
        return [TO_WORD_ENDS] if any(item.has_overlap for item in items) else []

    def _candidates(self, item: EncodedPair) -> list[Prompt]:
        answers, foils = item.answers_and_foils
        ending = (WORD_END,) if item.has_overlap or self._whole_word else ()
        return [tokens + ending for tokens in answers + foils]


# A `metric=`: the logit difference, with each answer and foil scored to the end of its word.
whole_word_logit_diff: Scorer = LogOdds(whole_word=True)


def _log_odds(item: EncodedPair, values: Tensor) -> Tensor:
    """From [..., candidate]. In float64, so that a row's bits do not depend on the other rows."""
    n_answers, wide = len(item.answers_and_foils[0]), values.double()
    return (wide[..., :n_answers].mean(dim=-1) - wide[..., n_answers:].mean(dim=-1)).float()


def forced_passes(item: EncodedPair, side: Side, candidates: Sequence[Prompt]) -> list[ScoredPass]:
    """Passes that predict each token of each continuation. The first state ends the prompt."""
    last = len(item.prompt(side)) - 1
    return [
        ScoredPass(item.continued(side, tokens), range(last, last + len(tokens)))
        for tokens in _needing_a_pass(candidates)
    ]


def forced_log_probs(
    model: Model, asked: Sequence[tuple[Tensor, Sequence[Prompt]]]
) -> list[Tensor]:
    """For the states of each run's `forced_passes`, ln P of each of its continuations."""
    by_token = log_probs_of(
        model, [(states, _outcomes(candidates)) for states, candidates in asked]
    )
    return [
        torch.stack([part.sum() for part in by_run.split(list(map(len, candidates)))])
        for by_run, (_, candidates) in zip(by_token, asked, strict=True)
    ]


def _needing_a_pass(candidates: Sequence[Prompt]) -> list[Prompt]:
    """The others are predicted on the way, as is any single token."""
    needed: list[Prompt] = []
    for tokens in sorted(candidates, key=len, reverse=True):
        if not any(longer[: len(tokens) - 1] == tokens[:-1] for longer in needed):
            needed.append(tokens)
    return needed


def _outcomes(candidates: Sequence[Prompt]) -> list[NextToken]:
    starts = [tokens[:n] for tokens in _needing_a_pass(candidates) for n in range(len(tokens))]
    return [
        (starts.index(tokens[:n]), token) for tokens in candidates for n, token in enumerate(tokens)
    ]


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
