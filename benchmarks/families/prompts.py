"""The survey's pairs, and what counts as agreement on them."""

import random
from functools import partial

from benchmarks.families.tiny_models import WORDS
from gps_metrics import Pair

TOLERANCE = 1e-4  # in logits
# Agreement on a smaller effect would say little.
LEAST_EFFECT = 10 * TOLERANCE
# The library tries a model on 10 tokens. The tiny models' windows and thresholds lie between that
# and the long prompts, so that only the engine's design, and not that trial, can get them right.
_SHORT, _LONG = 6, 40
INDEX: dict[object, int] = {"word": -2, "last": -1}


def _pair(n_clean: int, n_corrupted: int) -> Pair:
    """Prompts that start alike, with the position "word" shortly before the end of each."""
    draw = partial(random.Random(f"{n_clean} {n_corrupted}").choices, WORDS)
    clean, corrupted = (" ".join(WORDS[:2] + draw(k=n - 2)) for n in (n_clean, n_corrupted))
    return Pair(clean, corrupted, " w1", " w2", positions={"word": INDEX["word"]})


PAIRS = [_pair(_SHORT, _SHORT), _pair(_LONG, _LONG), _pair(_LONG, _SHORT), _pair(_SHORT + 2, _LONG)]
