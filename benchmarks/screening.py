"""Time a screened sweep of the study's heads beside the full one, and compare their leaders.

python -m benchmarks.screening
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.meters import ROUNDING, timed
from gps_metrics import load_model, sweep
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import load_stimuli

_STIMULI = Path(__file__).parents[1] / "fixtures" / "english-2"
_TOP = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--pairs", type=int, default=12, help="the first so many of dev")
    options = parser.parse_args()
    model, stimuli = load_model(options.model, device="cpu"), load_stimuli(_STIMULI)
    pairs = Prompts(stimuli).pairs(stimuli.split("dev")[: options.pairs])
    of_heads = partial(sweep, model, at="quoted", unit="logits")
    of_heads(pairs[:1], model.heads[-1:], top=1)  # the executors' self-checks

    screened_seconds, screened = timed(partial(of_heads, pairs, model.heads, top=_TOP))
    full_seconds, full = timed(partial(of_heads, pairs, model.heads))
    print(f"screening: {model.source}, {model.dtype}, {len(full)} heads on {len(pairs)} pairs")
    for name, seconds, found in [
        ("full", full_seconds, full),
        ("screened", screened_seconds, screened),
    ]:
        leaders = ", ".join(f"{head} {each.value:.3f}" for head, each in found.top(_TOP).items())
        print(f"  {name:<10}{seconds:7.1f} s   {leaders}")
    print(f"  {full_seconds / screened_seconds:.1f}x; {next(iter(screened.values())).method}")
    error = max((screened[head] - full[head]).largest for head in screened)
    agree = set(screened) == set(full.top(_TOP)) and error <= ROUNDING[model.dtype]
    sys.exit(0 if agree else "The leaders or their values differ.")


if __name__ == "__main__":
    main()
