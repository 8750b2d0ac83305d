"""Time the surprisal of whole sentences beside minicons, on the CPU, and check that both agree.

python -m benchmarks.surprisal
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.meters import timed
from gps_metrics import Model, load_model, load_pairs, surprisal

_ITEMS = Path(__file__).parents[1] / "examples" / "npz" / "items.csv"
_BATCH_SIZES = (16, 64)
_TOLERANCE = 0.01  # bits, of a whole sentence
OURS = "gps_metrics"


def workloads() -> dict[str, list[str]]:
    """A suite's sentences share their first words, as a corpus's do not."""
    pairs = load_pairs(_ITEMS, columns={"clean": "ambiguous"})
    by_item = [[pair.clean, pair.comma, pair.intransitive, pair.both] for pair in pairs]
    suite = [sentence for sentences in by_item for sentence in sentences]
    # Numbered, so that they share nothing.
    return {"a suite": suite, "unrelated": [f"{n} {text}" for n, text in enumerate(suite)]}


def ours(model: Model, sentences: Sequence[str]) -> list[float]:
    return list(surprisal(model, sentences).by_item.values())


def with_minicons(model: Model, batch_size: int) -> Callable[[Sequence[str]], list[float]]:
    from minicons.scorer import IncrementalLMScorer

    with warnings.catch_warnings(action="ignore"):  # that it gives the tokenizer a pad token
        scorer = IncrementalLMScorer(model.module, tokenizer=copy.deepcopy(model.tokenizer))

    def measure(sentences: Sequence[str]) -> list[float]:
        starts = range(0, len(sentences), batch_size)
        options = {
            "reduction": lambda bits: -float(bits.sum()),
            "base_two": True,
            "bos_token": True,
        }
        batches = [list(sentences[start : start + batch_size]) for start in starts]
        return [bits for batch in batches for bits in scorer.sequence_score(batch, **options)]

    return measure


def compare(model: Model, sentences: Sequence[str], rounds: int) -> bool:
    """Print each contender's median time. They take turns in each round."""
    contenders = {f"minicons, {n} at once": with_minicons(model, n) for n in _BATCH_SIZES}
    contenders = {OURS: partial(ours, model), **contenders}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    found = {name: measure(sentences[:4]) for name, measure in contenders.items()}  # warms up
    for _ in range(rounds):
        for name, measure in contenders.items():
            elapsed, found[name] = timed(partial(measure, sentences))
            seconds[name].append(elapsed)
    errors = []
    for name, values in found.items():
        errors.append(max(abs(a - b) for a, b in zip(values, found[OURS], strict=True)))
        each = 1000 * median(seconds[name]) / len(sentences)
        ratio = median(seconds[name]) / median(seconds[OURS])
        print(f"  {name:<22}{each:6.1f} ms a sentence {ratio:5.2f}x   off by {errors[-1]:.1g} bits")
    return max(errors) <= _TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    options = parser.parse_args()
    model = load_model(options.model, dtype="float32", device="cpu", bos=True)
    agreed = []
    for name, sentences in workloads().items():
        print(f"surprisal, {name}: {model.source}, float32, {len(sentences)} sentences")
        agreed.append(compare(model, sentences, options.rounds))
    sys.exit(0 if all(agreed) else "The surprisals do not agree.")


if __name__ == "__main__":
    main()
