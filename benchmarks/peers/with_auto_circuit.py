"""auto-circuit's edge attribution with integrated gradients, and its largest edges by size.

It runs in an environment of its own, reads its task from stdin, and prints one line of JSON.
"""

import json
import re
import sys
import time
from collections import defaultdict
from typing import Any

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.graph_utils import patchable_model

# It takes one gradient more than this, for every pair.
_INTERVALS = 4
_BATCH = 8


def our_name(edge: Any) -> str:
    source = re.sub(r"MLP (\d+)", r"L\1mlp", edge.src.name).replace("Resid Start", "embed")
    target = re.sub(r"MLP (\d+)", r"L\1mlp_in", edge.dest.name).replace("Resid End", "output")
    target = re.sub(r"\.([QKV])$", lambda letter: letter[1].lower(), target)
    return re.sub(r"A(\d+)\.(\d+)", r"L\1H\2", f"{source}->{target}")


def batches(rows: list[Any]) -> list[Any]:
    """Of prompts that are equally long, so that none is padded."""
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(row[0])].append(list(map(torch.tensor, row)))
    found = []
    for alike in by_length.values():
        for start in range(0, len(alike), _BATCH):
            some = alike[start : start + _BATCH]
            dataset = PromptDataset(*map(list, zip(*some, strict=True)))
            found += list(
                PromptDataLoader(dataset, seq_len=None, diverge_idx=0, batch_size=len(some))
            )
    return found


def main() -> None:
    asked = json.load(sys.stdin)
    model = patchable_model(
        load_tl_model("gpt2", torch.device("cpu")),
        factorized=True,
        slice_output="last_seq",
        separate_qkv=True,
    )
    start = time.perf_counter()
    scores = mask_gradient_prune_scores(
        model,
        batches(asked["rows"]),
        None,
        asked["score"],
        "avg_diff",
        integrated_grad_samples=_INTERVALS,
    )
    ranked = sorted(model.edges, key=lambda edge: -abs(float(edge.prune_score(scores))))
    edges = list(map(our_name, ranked[: asked["edges"]]))
    print(json.dumps({"seconds": time.perf_counter() - start, "edges": edges}))


if __name__ == "__main__":
    main()
