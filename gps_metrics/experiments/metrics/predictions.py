"""The `metric=` of an experiment: by default the logit difference, or a function of the user's."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.engine.numerics.transfers import take, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.answers import distinct_events
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.metrics.answers import (
    TO_WORD_ENDS,
    LogOdds,
    forced_log_probs,
    forced_passes,
    with_impossible_answers,
)
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE, WORD_END, kl_divergence
from gps_metrics.experiments.metrics.scoring import FinalStates, ScoredPass, Scorer
from gps_metrics.model import Model


class Prediction:
    """One run's prediction of what follows the prompt. Logits are computed only if a metric asks.

    `pair` is the pair that was run, and `clean` the prediction after its unpatched clean prompt.
    """

    def __init__(
        self,
        run: FinalStates,
        logits: Callable[[], Tensor],
        clean: "Prediction | None",
    ) -> None:
        self._run, self._item, self._logits = run, run.item, logits
        self.pair: Pair = run.item.pair
        self.clean: Prediction = clean or self

    @cached_property
    def logits(self) -> Tensor:
        """One for each token of the vocabulary as the next token, in float32."""
        return self._logits().clone()

    @cached_property
    def log_probs(self) -> Tensor:
        """The natural logarithm of each token's probability of being the next."""
        return self.logits.log_softmax(dim=0)

    @property
    def answer(self) -> list[int]:
        """The id of each answer, which must be one token."""
        return self._single_tokens("answer")

    @property
    def foil(self) -> list[int]:
        """The id of each foil, which must be one token."""
        return self._single_tokens("foil")

    @property
    def answer_log_probs(self) -> Tensor:
        """The natural logarithm of each answer's probability, over all its tokens."""
        return self._whole("answer")

    @property
    def foil_log_probs(self) -> Tensor:
        """The natural logarithm of each foil's probability, over all its tokens."""
        return self._whole("foil")

    def token(self, text: str) -> int:
        """The id of the one token that spells `text` after the prompt."""
        return self._item.next_token(text)

    def _single_tokens(self, field: str) -> list[int]:
        continuations = self._item.continuations(field)
        if max(map(len, continuations)) > 1:
            raise self._item.error(
                f"its {field} has several tokens, and prediction.{field} is for single ones. Use"
                f" prediction.{field}_log_probs, or make the {field} the token that you mean."
            )
        return [tokens[0] for tokens in continuations]

    def _whole(self, field: str) -> Tensor:
        continuations = _usable(self._item, self._run.side, field)
        if max(map(len, continuations)) == 1:
            return take(self.log_probs, [token for (token,) in continuations])
        return torch.stack([self._forced[tokens] for tokens in continuations])

    def _probability_of_any(self, field: str) -> Tensor:
        """Of the answers or the foils. One that repeats or continues another adds nothing."""
        enders = self._run.model.backend.encoder.word_enders if _has_overlap(self._item) else None
        distinct = distinct_events(self._item.continuations(field), enders)
        return take(self._whole(field), distinct).exp().sum()

    @cached_property
    def _forced(self) -> dict[Prompt, Tensor]:
        candidates = _forcible(self._item, self._run.side)
        (log_probs,) = forced_log_probs(self._run.model, [(self._run.states, candidates)])
        return dict(zip(candidates, log_probs, strict=True))


def _usable(item: EncodedPair, side: Side, field: str) -> list[Prompt]:
    """The tokens of each answer or foil, if they can all be run after that prompt."""
    ending = (WORD_END,) if _has_overlap(item) else ()
    continuations = [tokens + ending for tokens in item.continuations(field)]
    item.continued(side, max(continuations, key=len))
    return continuations


def _has_overlap(item: EncodedPair) -> bool:
    """A metric may do without answers, or without foils."""
    return () not in (item.pair.answer, item.pair.foil) and item.has_overlap


def _forcible(item: EncodedPair, side: Side) -> list[Prompt]:
    """The answers and foils that a metric might ask about. A fault in one shows only if it does."""
    usable: list[Prompt] = []
    for field in ("answer", "foil"):
        with suppress(CircuitError):
            usable += _usable(item, side, field)
    return usable


Metric = Callable[[Prediction], SupportsFloat] | Scorer


def prob_diff(prediction: Prediction) -> Tensor:
    """A metric of a `prediction`: the probability of any answer minus that of any foil, -1 to 1."""
    return prediction._probability_of_any("answer") - prediction._probability_of_any("foil")


def kl_from_clean(prediction: Prediction) -> Tensor:
    """A metric: KL(clean run || this `prediction`) of the next token, in nats. 0 is the least."""
    return kl_divergence(prediction.clean.log_probs, prediction.log_probs)


def interchange_accuracy(prediction: Prediction) -> float:
    """A `metric=` for `patch`, `sweep` and paths: the share of pairs that give the source's answer.

    Into the corrupted prompt a pair counts if the answer then beats the foil, and into the clean
    one if the foil beats the answer. The result is that share itself, and not its shift. In other
    experiments, a `prediction` scores 1 if its answer beats its foil, and otherwise 0.

    It compares the answer with the foil, and not with the whole vocabulary. If over a quarter of
    the prompts prefer the source's answer unpatched there is a warning, and if over half do, a
    patch in one direction is inconclusive.
    """
    return float(prediction.answer_log_probs.mean() > prediction.foil_log_probs.mean())


_RANGES = [
    (prob_diff, (-1.0, 1.0)),
    (kl_from_clean, (0.0, math.inf)),
    (interchange_accuracy, (0.0, 1.0)),
]


def scorer_for(metric: Metric | None) -> Scorer:
    """What scores runs by an experiment's `metric=`."""
    if metric is None:
        return LogOdds()
    if isinstance(metric, Scorer):
        return metric
    if not callable(metric) or not _takes_one_argument(metric):
        raise CircuitError(
            f"metric={getattr(metric, '__name__', metric)!r} is not a function of one prediction."
            " Pass prob_diff, kl_from_clean, surprisal_of(...) or one of your own, or leave it out"
            " for the logit difference."
        )
    return _OfPredictions(metric)


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


class _OfPredictions(Scorer):
    compares_with_clean = True

    def __init__(self, function: Callable[[Prediction], SupportsFloat]) -> None:
        self._function, self.name = function, getattr(function, "__name__", "the metric")
        self.unit = "nats" if function is kl_from_clean else "number"
        self.reads_answers = function is not kl_from_clean
        self.is_0_when_clean = function is kl_from_clean
        self.range = next((ends for ours, ends in _RANGES if ours is function), self.range)

    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        prompt = item.prompt(side)
        return forced_passes(item, side, _forcible(item, side)) or [
            ScoredPass(prompt, [len(prompt) - 1])
        ]

    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        # Each clean run stands before the others of its item, so blocks are needed in turn.
        in_order = {
            id(each): each for run in runs for each in (run.clean_run, run) if each.model is model
        }
        row_of = {key: row for row, key in enumerate(in_order)}
        states = torch.stack([run.states[0] for run in in_order.values()])

        # A function of the user's gets tensors on the CPU. Ours need no copy of all the logits.
        is_ours = self._function is prob_diff or self._function is kl_from_clean
        on_device = is_ours and all(run.clean_run.model is model for run in runs)

        @lru_cache(maxsize=2)
        def block(number: int) -> Sequence[Tensor]:
            some = states[number * ROWS_AT_ONCE :][:ROWS_AT_ONCE]
            return model.backend.logits(some, on_device=on_device).unbind()

        def logits(run: FinalStates) -> Tensor:
            if run.model is not model:
                return run.model.backend.logits(run.states[0])
            number, row = divmod(row_of[id(run)], ROWS_AT_ONCE)
            return block(number)[row]

        scores: list[Any] = []
        clean = None
        for run in runs:
            clean_run = run.clean_run
            if clean is None or clean._run is not clean_run:
                clean = Prediction(clean_run, partial(logits, clean_run), None)
            prediction = Prediction(run, partial(logits, run), clean)
            scores.append(self._function(prediction) if on_device else self._score(run, prediction))
        if not on_device:
            return scores
        return list(require_finite(torch.stack(to_host(scores)), model.source).double().unbind())

    def notes(self, items: Sequence[EncodedPair]) -> list[str]:
        candidates = (tokens for item in items for tokens in _forcible(item, "clean"))
        has_overlaps = self.reads_answers and any(WORD_END in tokens for tokens in candidates)
        return [TO_WORD_ENDS] if has_overlaps else []

    def with_impossible_answers(
        self, model: Model, clean_runs: Sequence[FinalStates]
    ) -> list[EncodedPair]:
        goes_by_answers = self._function is prob_diff
        return with_impossible_answers(model, clean_runs) if goes_by_answers else []

    def _score(self, run: FinalStates, prediction: Prediction) -> Tensor:
        returned = self._function(prediction)
        try:
            number = returned if isinstance(returned, Tensor) else float(returned)
            score = torch.as_tensor(number, dtype=torch.double).reshape(())
        except (TypeError, ValueError, RuntimeError):
            score = torch.tensor(math.nan)
        if not score.isfinite():
            raise run.item.error(
                f"{self.name} gave {returned!r:.80}. Have it return one finite number."
            )
        return score
