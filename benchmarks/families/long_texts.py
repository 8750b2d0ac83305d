"""A text that runs in pieces, through the model's own cache, held to one plain pass."""

import math
import random

import torch

from benchmarks.families.hooked import HookedModel
from benchmarks.families.prompts import TOLERANCE
from benchmarks.families.table import CheckResult
from benchmarks.families.tiny_models import WORDS
from gps_metrics import Model, surprisal_by_word
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.general import executor, unpatched

# Each of its three pieces is longer than a tiny model's windows.
_TEXT = random.Random(0).choices(WORDS, k=100)


def long_texts(model: Model, _: HookedModel) -> CheckResult:
    """It is right too if the library sees that the cache does not serve, and does without."""
    with Temporary() as temporary:
        for module in (executor, unpatched):  # a tiny model reads only 128 tokens
            temporary.set(module, "LONGEST_WHOLE", len(_TEXT) // 2)
        bits = torch.tensor([row.bits for row in surprisal_by_word(model, [_TEXT])])
    tokens = torch.tensor(model.tokenizer.encode(" ".join(_TEXT)))
    with torch.no_grad():
        logits = model.module(input_ids=tokens[None, :-1], use_cache=False).logits[0]
    expected = logits.log_softmax(dim=1)[range(len(_TEXT)), tokens[1:]]
    if not (error := float((bits * math.log(2) + expected).abs().max())) <= TOLERANCE:
        return CheckResult("wrong", f"it is off by {error:.2g}")
    return CheckResult("right", error=error)
