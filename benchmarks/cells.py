"""What a cell of a sweep costs on a model too small to cost anything, as any is on a GPU.

python -m benchmarks.cells

A cell is one site on one pair. It prints a Markdown table.
"""

import argparse
import random
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gps_metrics as gm
from benchmarks.families.tiny_models import WORDS, tiny_module, word_tokenizer
from benchmarks.meters import timed

# GPT-2's number of layers and of heads, with 4 features to a head.
_SHAPE = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 4,
    "hidden_size": 48,
}
_ROUNDS = 3


class Operations(TorchDispatchMode):
    """Counts those of torch that a GPU would launch. Views are none."""

    count = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        self.count += not operation.is_view
        return operation(*args, **named or {})


def random_pairs(count: int) -> list[gm.Pair]:
    """Of 14 tokens with the BOS. They differ in the tenth."""
    draw, pairs = random.Random(0), []
    for _ in range(count):
        words = draw.choices(WORDS[3:20], k=13)
        other = [*words[:8], draw.choice(WORDS[20:30]), *words[9:]]
        pairs.append(gm.Pair(" ".join(words), " ".join(other), " w1", " w2"))
    return pairs


def sweeps(model: gm.Model, pairs: list[gm.Pair]) -> dict[str, Callable[[], gm.Sweep]]:
    options: dict[str, Any] = {"at": "last", "unit": "logits"}
    patches = partial(gm.sweep, model, pairs, **options)
    paths = partial(gm.sweep_paths, model, pairs, model.heads, **options)
    return {
        "heads, at the last token": partial(patches, model.heads),
        "heads, 5 tokens from the end": partial(patches, model.heads, at="first_difference"),
        "heads, ablated": partial(gm.sweep_ablations, model, pairs, model.heads, at="last"),
        "heads, by `kl_from_clean`": partial(
            patches, model.heads, metric=gm.kl_from_clean, unit="raw"
        ),
        "paths to the output": paths,
        "direct paths": partial(paths, direct=True),
        "MLPs, one to a layer": partial(patches, model.mlps),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200, help="default: %(default)s")
    pairs = random_pairs(parser.parse_args(arguments).pairs)
    warnings.simplefilter("ignore", gm.CircuitWarning)  # these are no findings
    torch.set_num_threads(1)
    model = gm.load_model(tiny_module("llama", **_SHAPE), word_tokenizer())
    print("| a cell of | µs | operations |\n|---|--:|--:|")
    for name, sweep in sweeps(model, pairs).items():
        seconds = min(timed(sweep)[0] for _ in range(_ROUNDS))
        with Operations() as operations:
            n_cells = len(sweep()) * len(pairs)
        print(f"| {name} | {1e6 * seconds / n_cells:.0f} | {operations.count / n_cells:.1f} |")


if __name__ == "__main__":
    main()
