"""Find 200 edges of GPT-2 for two tasks on dev, and measure them on holdout.

python -m benchmarks.circuits --auto-circuit=PYTHON
python -m benchmarks.circuits --task=ioi --faithfulness=0.9    # or --repeats=3
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.meters import timed
from examples.greater_than.years import probability_difference, year_pairs
from examples.ioi.ioi_prompts import ioi_pairs
from gps_metrics import (
    Circuit,
    Model,
    Pair,
    Span,
    faithfulness,
    faithfulness_error,
    find_circuit,
    load_model,
)

EDGES, N_DEV, N_HOLDOUT = 200, 160, 160
_PEER = Path(__file__).with_name("peers") / "with_auto_circuit.py"


class Task(NamedTuple):
    dev: list[Pair]
    holdout: list[Pair]
    metric: Any


def one_name_changed(count: int, seed: int) -> list[Pair]:
    """IOI as EAP-IG has it: a third name gives, and the rest of the prompt is the same."""
    pairs = []
    for pair in ioi_pairs(count, seed=seed):
        giver, third = pair.place("S2", "clean"), pair.place("S2", "corrupted")
        assert isinstance(giver, Span) and isinstance(third, Span) and pair.corrupted
        name = pair.corrupted[third.start : third.end]
        corrupted = pair.clean[: giver.start] + name + pair.clean[giver.end :]
        pairs.append(Pair(pair.clean, corrupted, pair.answer, pair.foil))
    return pairs


def tasks(model: Model) -> dict[str, Task]:
    """The years between dev and holdout, and IOI's seed 2, served to develop the search."""
    years = year_pairs(model.tokenizer, 480)
    return {
        "ioi": Task(one_name_changed(N_DEV, seed=0), one_name_changed(N_HOLDOUT, seed=1), None),
        "greater_than": Task(
            years[:N_DEV], years[224:][:N_HOLDOUT], probability_difference(model.tokenizer)
        ),
    }


def with_auto_circuit(model: Model, task: Task, python: str) -> tuple[float, Circuit]:
    """Its seconds, after loading, and its circuit."""
    years = model.tokenizer.convert_tokens_to_ids([f"{year:02}" for year in range(100)])
    rows = []
    for item in model.backend.encode(task.dev):
        if task.metric:
            answers, foils = years[item.pair.year + 1 :], years[: item.pair.year + 1]
        else:
            answers, foils = ([token for (token,) in each] for each in item.answers_and_foils)
        rows.append([item.prompt("clean"), item.prompt("corrupted"), answers, foils])
    asked = {"rows": rows, "edges": EDGES, "score": "prob" if task.metric else "logit"}
    done = subprocess.run(
        [python, _PEER], input=json.dumps(asked), stdout=subprocess.PIPE, text=True, check=True
    )
    found = json.loads(done.stdout.splitlines()[-1])
    return found["seconds"], Circuit(found["edges"])


def contenders(model: Model, task: Task, options: Any) -> Iterator[tuple[str, float, Circuit]]:
    search = partial(find_circuit, model, task.dev, edges=EDGES, metric=task.metric)
    if options.faithfulness:
        yield "its own size", *timed(partial(search, edges=None, faithfulness=options.faithfulness))
    elif options.repeats:
        yield "with repeats", *timed(partial(search, repeats=options.repeats))
    elif not options.peer_only:
        yield "find_circuit", *timed(search)
        yield "its gradients alone", *timed(partial(search, steps=0))
    if options.auto_circuit:
        yield "auto-circuit", *with_auto_circuit(model, task, options.auto_circuit)


def how_faithful(model: Model, pairs: list[Pair], circuit: Circuit, metric: Any = None) -> str:
    kept = faithfulness(model, pairs, keep=circuit, metric=metric)
    error = faithfulness_error(model, pairs, circuit, metric=metric)
    low, high = kept.interval or (0, 0)
    return f"faithfulness {kept:.1%} ({low:.1%} to {high:.1%}), error per item {error:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--auto-circuit", metavar="PYTHON", help="a Python that has it installed")
    parser.add_argument("--task", choices=["ioi", "greater_than"], help="default: both")
    parser.add_argument("--peer-only", action="store_true", help="leave out find_circuit")
    parser.add_argument("--faithfulness", type=float, help="have the size chosen to keep so much")
    parser.add_argument("--repeats", type=int, help="measure the circuit's stability")
    parser.add_argument("--out", type=Path, default=Path("reports/speed"), help="for the circuits")
    options = parser.parse_args()
    model = load_model("openai-community/gpt2", dtype="float32", device="cpu")
    for name, task in tasks(model).items():
        if options.task not in (None, name):
            continue
        print(f"{name}: {model.source}, {N_DEV} dev and {N_HOLDOUT} holdout pairs")
        for contender, seconds, circuit in contenders(model, task, options):
            circuit.save(options.out / f"{name}-{contender.replace(' ', '-')}.json")
            kept = how_faithful(model, task.holdout, circuit, task.metric)
            print(f"  {contender:<21}{len(circuit)} edges {seconds:5.0f} s   {kept}", flush=True)
            for size, on_dev in circuit.faithfulness_by_size.items():
                print(f"    {size} edges keep {on_dev:.1%} on dev")
            if contender == "with repeats":
                print(f"    {len(circuit.stable)} are stable: {circuit.stability}")


if __name__ == "__main__":
    main()
