"""Metrics: what a run is scored by. The default is the logit difference."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import SupportsFloat

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import Pair
from gps_metrics.models.architecture import logits_of
from gps_metrics.models.model import Model
from gps_metrics.models.plain import require_finite
from gps_metrics.models.tokens import Item

ROWS_AT_ONCE = 64  # of the whole vocabulary's logits


class Prediction:
    """One run's prediction of the next token. The whole vocabulary is computed only if a metric asks for it.

    `pair` is the pair that was run, and `clean` the prediction after its unpatched clean prompt.
    """

    def __init__(self, item: Item, logits: Callable[[], Tensor], clean: "Prediction | None" = None) -> None:
        self._item, self._logits = item, logits
        self.pair: Pair = item.pair
        self.clean: Prediction = clean or self

    @cached_property
    def logits(self) -> Tensor:
        """One for each token of the vocabulary, in float32."""
        return self._logits().clone()

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(dim=0)

    @property
    def answer(self) -> list[int]:
        """The ids of the pair's answers."""
        return self._item.tokens_of("answer")

    @property
    def foil(self) -> list[int]:
        return self._item.tokens_of("foil")

    def token(self, text: str) -> int:
        """The id of the one token that spells `text` after the prompt."""
        return self._item.next_token(text)


Metric = Callable[[Prediction], SupportsFloat]


def prob_diff(prediction: Prediction) -> Tensor:
    """The answers' total probability minus the foils'."""
    probabilities = prediction.log_probs.exp()
    return probabilities[prediction.answer].sum() - probabilities[prediction.foil].sum()


def kl_from_clean(prediction: Prediction) -> Tensor:
    """KL(clean run || this run), in nats."""
    clean = prediction.clean.log_probs
    return (clean.exp() * (clean - prediction.log_probs)).sum()


def name_of(metric: Metric | None) -> str:
    return "logit difference" if metric is None else getattr(metric, "__name__", "the metric")


def unit_of(metric: Metric | None) -> str:
    return "logits" if metric is None else "number"


def require_metric(metric: Metric | None) -> None:
    if metric is not None and (not callable(metric) or not _takes_one_argument(metric)):
        raise CircuitError(
            f"metric={getattr(metric, '__name__', metric)!r} is not a function of one prediction. Pass prob_diff, "
            "kl_from_clean or one of your own, or leave it out for the logit difference."
        )


def _takes_one_argument(metric: Metric) -> bool:
    try:
        inspect.signature(metric).bind(None)
    except TypeError:
        return False
    return True


def scores_of(
    model: Model, states: Tensor, items: Sequence[Item], clean_column: int, metric: Metric
) -> Iterator[list[float]]:
    """Each item's scores. `states` has as many runs for each item, among them its clean one."""

    @lru_cache(maxsize=2)
    def block(number: int) -> Tensor:
        some = states[number * ROWS_AT_ONCE : (number + 1) * ROWS_AT_ONCE]
        return require_finite(logits_of(model.module, some), model.source)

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
