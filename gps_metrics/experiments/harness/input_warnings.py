"""Warnings about input that can be measured, but probably does not mean what was intended."""

import math
import re
import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.data.inputs.pairs import Side, each_of
from gps_metrics.engine.anatomy.user_hooks import has_hooks
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness.arguments import and_more_pairs
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE
from gps_metrics.experiments.metrics.scoring import Run

# A token is all but impossible if it is this many times less likely than under a blind guess.
_BELOW_CHANCE = 100
# For each model's weights, the answers and foils that were seen to be possible after some prompt.
_PLAUSIBLE: WeakKeyDictionary[object, set[tuple[int, ...]]] = WeakKeyDictionary()
# Before punctuation or digits, as in French, it is meant.
_NO_BREAK = re.compile(r"[\xa0\u202f][^\W\d]")


def warn_of_hooks(model: Model) -> None:
    """Warn of a hook that no executor calls."""
    if has_hooks(model.module):
        problem = (
            "experiments run its layers, and do not call hooks on the model as a whole. Hook a"
            " layer, or lm_head."
        )
        warnings.warn(f"{model.source}: {problem}", CircuitWarning, stacklevel=2)


def warn_of_prompts(items: Sequence[Item], sides: Sequence[Side]) -> None:
    """Warn of text that the tokenizer lacks, and of spaces that it does not join to words."""
    unknown = {
        item: text
        for item in items
        for side in sides
        if (text := item.unknown_text(side)) is not None
    }
    if unknown:
        text = next(iter(unknown.values()))
        warn_about(
            list(unknown),
            f"the tokenizer has no token for {text!r}, so the model cannot read it. Reword the"
            " prompt.",
        )
    warn_about(
        [item for item in items if any(_splits_a_word(item, side) for side in sides)],
        "its prompt ends in a space, which becomes a token of its own and changes the prediction."
        " End the prompt without it, and start the answer with it.",
    )
    warn_about(
        [item for item in items if any(_NO_BREAK.search(item.text(side)) for side in sides)],
        "its prompt has a no-break space before a word, as pasted text often does, and the model"
        " reads other tokens than with a plain space. Replace it.",
    )


def _splits_a_word(item: Item, side: Side) -> bool:
    """Most tokenizers join a space to the word after it, but not to a digit."""
    answers = each_of(item.pair.answer)
    starts_a_word = any(
        isinstance(text, str) and (text[:1] == " " or text[:1].isalpha()) for text in answers
    )
    return starts_a_word and item.text(side).endswith(" ")


def with_impossible_answers(model: Model, clean_runs: Sequence[Run]) -> list[Item]:
    """The items whose answers and foils the model all but rules out, by their first tokens.

    That takes all logits, so tokens that have once passed are not checked again.
    """
    plausible = _PLAUSIBLE.setdefault(model.module, set())
    items, clean_states = [run.item for run in clean_runs], [run.states[0] for run in clean_runs]
    tokens = [tuple(each[0] for own in item.answers_and_foils for each in own) for item in items]
    unchecked = [row for row, own in enumerate(tokens) if own not in plausible]
    for start in range(0, len(unchecked), ROWS_AT_ONCE):
        rows = unchecked[start : start + ROWS_AT_ONCE]
        log_probs = model.logits(torch.stack([clean_states[row] for row in rows])).log_softmax(
            dim=1
        )
        least = -math.log(_BELOW_CHANCE * log_probs.shape[1])
        for row, own in zip(rows, log_probs, strict=True):
            if own[list(tokens[row])].max() > least:
                plausible.add(tokens[row])
    return [items[row] for row in unchecked if tokens[row] not in plausible]


def warn_of_answers(impossible: Sequence[Item], items: Sequence[Item]) -> None:
    """A few rare words are no slip; half of all answers are."""
    if 2 * len(impossible) >= len(items):
        answer, foil = impossible[0].pair.answer, impossible[0].pair.foil
        warn_about(
            impossible,
            f"the model finds both {answer!r} and {foil!r} all but impossible there, so their"
            " difference says little. Check that they are the text that follows, and not token ids,"
            " and mind their leading space.",
        )


def warn_of_first_token(field: str) -> None:
    """Warn that a metric sees only the start of an answer or a foil."""
    message = (
        f"A metric reads prediction.{field}, which is only the first of that {field}'s tokens. For "
        f"all of them, use prediction.{field}_log_probs."
    )
    warnings.warn(message, CircuitWarning, stacklevel=4)


def warn_about(items: Sequence[Item], problem: str) -> None:
    """One warning, which names the first of the items, if there are any."""
    if items:
        more = and_more_pairs(len(items) - 1)
        warnings.warn(f"{items[0].subject}: {problem}{more}", CircuitWarning, stacklevel=2)
