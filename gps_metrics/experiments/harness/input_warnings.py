"""Warnings about input that can be measured, but probably does not mean what was intended."""

import re
import warnings
from collections.abc import Sequence

from gps_metrics.data.errors import CircuitWarning
from gps_metrics.data.inputs.pairs import Side, each_of
from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.user_hooks import has_hooks
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.experiments.metrics.scoring import Scorer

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


def warn_of_prompts(items: Sequence[EncodedPair], sides: Sequence[Side]) -> None:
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
        [
            item
            for item in items
            if any(_NO_BREAK.search(item.encoded(side).text) for side in sides)
        ],
        "its prompt has a no-break space before a word, as pasted text often does, and the model"
        " reads other tokens than with a plain space. Replace it.",
    )


def _splits_a_word(item: EncodedPair, side: Side) -> bool:
    """Most tokenizers join a space to the word after it, but not to a digit."""
    answers = each_of(item.pair.answer)
    starts_a_word = any(
        isinstance(text, str) and (text[:1] == " " or text[:1].isalpha()) for text in answers
    )
    return starts_a_word and item.encoded(side).text.endswith(" ")


def warn_of_late_sites(
    items: Sequence[EncodedPair], side: Side, sites: Sequence[Site], scorer: Scorer
) -> None:
    """Warn if every site comes after all the states that the scorer reads."""
    positions = set(map(position_of, sites))

    def are_too_late(item: EncodedPair) -> bool:
        last_read = max(max(each.indices) for each in scorer.passes(item, side))
        return all(item.indices(position, side)[0] > last_read for position in positions)

    warn_about(
        list(filter(are_too_late, items)) if positions else [],
        f"no site is before the words that the {scorer.name} is of, so the effect can only be 0. "
        'A word is predicted at the token before it: use at="before NAME", or an earlier position.',
    )
