"""Time every experiment beside the plain way to get the same number, on the CPU in float32.

python -m benchmarks.breadth

It prints a Markdown table, and exits 1 if two answers differ by more than rounding.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.utils.logging import disable_progress_bar

from benchmarks.breadth.plain import Texts
from benchmarks.breadth.rows import ONE_HEAD, Row, as_pairs, every_row, one_text, sentences
from benchmarks.meters import timed
from gps_metrics import CircuitWarning, load_model, patch

# Shares of the largest number, or of 1. In one long text, float32 moves some of Pythia's attention
# weights by 0.01, in either way.
_ROUNDING, _ROUNDING_IN_ONE_TEXT = 0.002, 0.03
_NOTES = """
- Each ratio is the plain way's time over ours, so above 1 we are faster.
- † The same number cannot be had, so the plain way only makes the passes, and is not compared.
- ‡ The plain way is timed on the first few sites, and scaled."""


class Timing(NamedTuple):
    ours: float
    plain: float
    agrees: bool

    def __str__(self) -> str:
        verdict = "" if self.agrees else ", **answers differ**"
        return f"{1000 * self.ours:,.0f} ms | {self.plain / self.ours:.2f}x{verdict}"


def flattened(result: Any) -> list[Any]:
    """The numbers, or texts, in a result of any shape."""
    if isinstance(result, str):
        return [result.strip()]  # some tokenizers drop the space before a first word
    if hasattr(result, "tolist"):
        return result.reshape(-1).tolist()
    if isinstance(result, Iterable):
        members = result.values() if isinstance(result, Mapping) else result
        return [each for member in members for each in flattened(member)]
    return [float(result)]


def agree(ours: Sequence[Any], plain: Sequence[Any], rounding: float) -> bool:
    if len(ours) != len(plain) or isinstance(plain[0], str):
        return ours == plain
    bound = rounding * max(1, *map(abs, plain))
    return all(abs(one - other) <= bound for one, other in zip(ours, plain, strict=True))


def measure(row: Row, texts: Texts, rounds: int) -> Timing:
    """The best time of each way. They take turns."""
    texts = one_text(texts) if row.reads_one_text else texts
    ways: list[Callable[[], Any]] = [partial(row.ours, as_pairs(texts)), partial(row.plain, texts)]
    runs = [[timed(way) for way in ways] for _ in range(rounds)]
    ours, plain = (min(seconds for seconds, _ in each) for each in zip(*runs, strict=True))
    if not row.same_answer:
        return Timing(ours, row.scale * plain, agrees=True)
    found, expected = (flattened(result) for _, result in runs[-1])
    compared = found if row.scale == 1 else found[: len(expected)]
    rounding = _ROUNDING_IN_ONE_TEXT if row.reads_one_text else _ROUNDING
    return Timing(ours, row.scale * plain, agree(compared, expected, rounding))


def first_patch(source: str, texts: Texts) -> str:
    """The first pays for the model's checks."""
    model = load_model(source, dtype="float32", device="cpu", bos=True)
    run = partial(patch, model, as_pairs(texts), ONE_HEAD, unit="logits")
    (first, _), (second, _) = timed(run), timed(run)
    return f"| a model's first `patch`, beside its second | {Timing(first, second, True)} | | |"


def label(row: Row) -> str:
    marks = ("" if row.same_answer else " †") + ("" if row.scale == 1 else " ‡")
    return f"`{row.experiment}`{row.name.removeprefix(row.experiment)}{marks}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these experiments, or pytest")
    parser.add_argument("--pairs", nargs=2, type=int, default=(4, 200), metavar=("FEW", "MANY"))
    options = parser.parse_args(arguments)
    disable_progress_bar()
    warnings.simplefilter("ignore", CircuitWarning)  # these are no findings
    model = load_model(options.model, dtype="float32", device="cpu", bos=True)
    rows = every_row(model, options.model)
    if unknown := set(options.only or ()) - {row.experiment for row in rows}:
        parser.error(f"There is no row for {', '.join(sorted(unknown))}.")
    few, many = map(sentences, options.pairs)
    print(f"{model.source}, float32, {torch.get_num_threads()} threads\n")
    print(f"| experiment | {len(few)} pairs | ratio | {len(many)} pairs | ratio |")
    print("|---|--:|--:|--:|--:|")
    timings = []
    for row in rows:
        if not options.only or row.experiment in options.only:
            # The first small round makes the model's checks, and so is never the best.
            timings += [measure(row, few, rounds=3), measure(row, many, rounds=1)]
            print(f"| {label(row)} | {timings[-2]} | {timings[-1]} |", flush=True)
    print(first_patch(options.model, few), _NOTES, sep="\n")
    if not all(timing.agrees for timing in timings):
        sys.exit("Some answers do not agree.")


if __name__ == "__main__":
    main()
