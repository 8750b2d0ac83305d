"""Warnings about input that can be measured, but probably does not mean what was intended."""

import math
import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.data.pairs import Side
from gps_metrics.engine.items import Item
from gps_metrics.engine.model import Model
from gps_metrics.engine.user_hooks import has_hooks
from gps_metrics.experiments.arguments import and_more_pairs
from gps_metrics.experiments.metrics import ROWS_AT_ONCE

# A token is all but impossible if it is this many times less likely than under a blind guess.
_BELOW_CHANCE = 100
# For each model's weights, the answers and foils that were seen to be possible after some prompt.
_PLAUSIBLE: WeakKeyDictionary[object, set[tuple[int, ...]]] = WeakKeyDictionary()


def warn_of_hooks(model: Model) -> None:
    """Warn of a hook that no executor calls."""
    if has_hooks(model.module):
        problem = (
            "experiments run its layers, and do not call hooks on the model as a whole. Hook a"
            " layer, or lm_head."
        )
        warnings.warn(f"{model.source}: {problem}", CircuitWarning, stacklevel=2)


def warn_of_prompts(items: Sequence[Item], sides: Sequence[Side]) -> None:
    """Warn of text that the tokenizer lacks, and of a space that is cut off its word."""
    unknown = {
        item: text
        for item in items
        for side in sides
        if (text := item.unknown_text(side)) is not None
    }
    if unknown:
        text = next(iter(unknown.values()))
        _warn(
            list(unknown),
            f"the tokenizer has no token for {text!r}, so the model cannot read it. Reword the"
            " prompt.",
        )
    _warn(
        [item for item in items if any(_splits_a_word(item, side) for side in sides)],
        "its prompt ends in a space, which becomes a token of its own and changes the prediction."
        " End the prompt without it, and start the answer with it.",
    )


def _splits_a_word(item: Item, side: Side) -> bool:
    """Most tokenizers join a space to the word after it, but not to a digit."""
    answers = [item.pair.answer] if isinstance(item.pair.answer, str) else item.pair.answer
    starts_a_word = any(
        isinstance(text, str) and (text[:1] == " " or text[:1].isalpha()) for text in answers
    )
    return starts_a_word and getattr(item.pair, side).endswith(" ")


def with_impossible_answers(
    model: Model, items: Sequence[Item], clean_states: Tensor
) -> list[Item]:
    """The items whose answers and foils the model all but rules out.

    That takes all logits, so tokens that have once passed are not checked again.
    """
    plausible = _PLAUSIBLE.setdefault(model.module, set())
    tokens = [(*item.answer_tokens[0], *item.answer_tokens[1]) for item in items]
    unchecked = [row for row, own in enumerate(tokens) if own not in plausible]
    for start in range(0, len(unchecked), ROWS_AT_ONCE):
        rows = unchecked[start : start + ROWS_AT_ONCE]
        log_probs = model.logits(clean_states[rows]).log_softmax(dim=1)
        least = -math.log(_BELOW_CHANCE * log_probs.shape[1])
        for row, own in zip(rows, log_probs, strict=True):
            if own[list(tokens[row])].max() > least:
                plausible.add(tokens[row])
    return [items[row] for row in unchecked if tokens[row] not in plausible]


def warn_of_answers(impossible: Sequence[Item], items: Sequence[Item]) -> None:
    """A few rare words are no slip; half of all answers are."""
    if 2 * len(impossible) >= len(items):
        answer, foil = impossible[0].pair.answer, impossible[0].pair.foil
        _warn(
            impossible,
            f"the model finds both {answer!r} and {foil!r} all but impossible there, so their"
            " difference says little. Check that they are the next token's text, and not its id,"
            " and mind their leading space.",
        )


def _warn(items: Sequence[Item], problem: str) -> None:
    if items:
        more = and_more_pairs(len(items) - 1)
        warnings.warn(f"{items[0].subject}: {problem}{more}", CircuitWarning, stacklevel=2)
