"""Warnings about input that can be measured, but probably does not mean what was intended."""

import math
import warnings
from collections.abc import Sequence

from torch import Tensor

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.data.pairs import Side
from gps_metrics.experiments.metrics import ROWS_AT_ONCE
from gps_metrics.models.architecture import logits_of
from gps_metrics.models.model import Model
from gps_metrics.models.tokens import Item

# A token is all but impossible if it is this many times less likely than under a blind guess.
_BELOW_CHANCE = 100


def warn_of_hooks(model: Model) -> None:
    if model.module._forward_hooks or model.module._forward_pre_hooks:
        problem = "experiments run its layers, and do not call hooks on the model as a whole. Hook a layer, or lm_head."
        warnings.warn(f"{model.source}: {problem}", CircuitWarning, stacklevel=2)


def warn_of_prompts(items: Sequence[Item], sides: Sequence[Side]) -> None:
    unknown = {item: text for item in items for side in sides if (text := item.unknown_text(side)) is not None}
    if unknown:
        text = next(iter(unknown.values()))
        _warn(
            list(unknown), f"the tokenizer has no token for {text!r}, so the model cannot read it. Reword the prompt."
        )
    _warn(
        [item for item in items if any(_splits_a_word(item, side) for side in sides)],
        "its prompt ends in a space, which becomes a token of its own and changes the prediction. End the prompt "
        "without it, and start the answer with it.",
    )


def _splits_a_word(item: Item, side: Side) -> bool:
    """Most tokenizers join a space to the word after it, but not to a digit."""
    answers = [item.pair.answer] if isinstance(item.pair.answer, str) else item.pair.answer
    starts_a_word = any(isinstance(text, str) and (text[:1] == " " or text[:1].isalpha()) for text in answers)
    return starts_a_word and getattr(item.pair, side).endswith(" ")


def with_impossible_answers(model: Model, items: Sequence[Item], clean_states: Tensor) -> list[Item]:
    """The items whose answers and foils the model all but rules out. Tokens that once passed are not checked again."""
    tokens = [(*item.answer_tokens[0], *item.answer_tokens[1]) for item in items]
    rows = [row for row, own in enumerate(tokens) if own not in model._plausible_answers]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[start : start + ROWS_AT_ONCE]
        for row, log_probs in zip(some, logits_of(model.module, clean_states[some]).log_softmax(dim=1), strict=True):
            if log_probs[list(tokens[row])].max() > -math.log(_BELOW_CHANCE * len(log_probs)):
                model._plausible_answers.add(tokens[row])
    return [items[row] for row in rows if tokens[row] not in model._plausible_answers]


def warn_of_answers(impossible: Sequence[Item], items: Sequence[Item]) -> None:
    """A few rare words are no slip; half of all answers are."""
    if 2 * len(impossible) >= len(items):
        answer, foil = impossible[0].pair.answer, impossible[0].pair.foil
        _warn(
            impossible,
            f"the model finds both {answer!r} and {foil!r} all but impossible there, so their difference says little. "
            "Check that they are the next token's text, and not its id, and mind their leading space.",
        )


def _warn(items: Sequence[Item], problem: str) -> None:
    if items:
        more = f" ({len(items) - 1} more pairs likewise.)" if len(items) > 1 else ""
        warnings.warn(f"{items[0].subject}: {problem}{more}", CircuitWarning, stacklevel=2)
