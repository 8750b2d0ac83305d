"""Metrics: what a run is scored by. The default is the logit difference."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import SupportsFloat

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import Pair
from gps_metrics.engine.items import Item
from gps_metrics.engine.model import Model

ROWS_AT_ONCE = 64  # of the whole vocabulary's logits


class Prediction:
    """One run's prediction of the next token. All logits are computed only if a metric asks.

    `pair` is the pair that was run, and `clean` the prediction after its unpatched clean prompt.
    """

    def __init__(
        self, item: Item, logits: Callable[[], Tensor], clean: "Prediction | None" = None
    ) -> None:
        self._item, self._logits = item, logits
        self.pair: Pair = item.pair
        self.clean: Prediction = clean or self

    @cached_property
    def logits(self) -> Tensor:
        """One for each token of the vocabulary, in float32."""
        return self._logits().clone()

    @cached_property
    def log_probs(self) -> Tensor:
        """The natural logarithm of each token's probability."""
        return self.logits.log_softmax(dim=0)

    @property
    def answer(self) -> list[int]:
        """The ids of the pair's answers."""
        return self._item.tokens_of("answer")

    @property
    def foil(self) -> list[int]:
        """The ids of the pair's foils."""
        return self._item.tokens_of("foil")

    def token(self, text: str) -> int:
        """The id of the one token that spells `text` after the prompt."""
        return self._item.next_token(text)


Metric = Callable[[Prediction], SupportsFloat]


def prob_diff(prediction: Prediction) -> Tensor:
    """A metric: the answers' total probability minus the foils', from -1 to 1."""
    probabilities = prediction.log_probs.exp()
    return probabilities[prediction.answer].sum() - probabilities[prediction.foil].sum()


def kl_from_clean(prediction: Prediction) -> Tensor:
    """A metric: KL(clean run || this run) in nats, which is 0 where they predict the same."""
    clean = prediction.clean.log_probs
    return (clean.exp() * (clean - prediction.log_probs)).sum()


def name_of(metric: Metric | None) -> str:
    return "logit difference" if metric is None else getattr(metric, "__name__", "the metric")


def by_metric(metric: Metric | None) -> str:
    """How a measurement's method ends, if it has a metric of the user's choice."""
    return f", by {name_of(metric)}" if metric else ""


def unit_of(metric: Metric | None) -> str:
    return "logits" if metric is None else "number"


def require_metric(metric: Metric | None) -> None:
    if metric is not None and (not callable(metric) or not _takes_one_argument(metric)):
        raise CircuitError(
            f"metric={getattr(metric, '__name__', metric)!r} is not a function of one prediction."
            " Pass prob_diff, kl_from_clean or one of your own, or leave it out for the logit"
            " difference."
        )


def _takes_one_argument(metric: Metric) -> bool:
    try:
        inspect.signature(metric).bind(None)
    except TypeError:
        return False
    return True


def logit_diffs(model: Model, states: Tensor, item: Item) -> list[float]:
    """The item's logit difference at each final state."""
    answers, foils = item.answer_tokens
    # Row by row, so that equal states give equal bits wherever they stand in the batch.
    rows = [model.logits(state, answers + foils) for state in states]
    return [float(row[: len(answers)].mean() - row[len(answers) :].mean()) for row in rows]


def scores_of(
    model: Model, states: Tensor, items: Sequence[Item], clean_column: int, metric: Metric
) -> Iterator[list[float]]:
    """Each item's scores. `states` has as many runs for each item, among them its clean one."""

    @lru_cache(maxsize=2)
    def block(number: int) -> Tensor:
        some = states[number * ROWS_AT_ONCE : (number + 1) * ROWS_AT_ONCE]
        return model.logits(some)

    def logits(row: int) -> Tensor:
        return block(row // ROWS_AT_ONCE)[row % ROWS_AT_ONCE]

    width = len(states) // len(items)
    for number, item in enumerate(items):
        rows = range(number * width, (number + 1) * width)
        clean = Prediction(item, partial(logits, rows[clean_column]))
        yield [_score(metric, item, Prediction(item, partial(logits, row), clean)) for row in rows]


def _score(metric: Metric, item: Item, prediction: Prediction) -> float:
    found = metric(prediction)
    try:
        score = float(found)
    except (TypeError, ValueError, RuntimeError):
        score = math.nan
    if not math.isfinite(score):
        raise item.error(f"{name_of(metric)} gave {found!r:.80}. Have it return one finite number.")
    return score
