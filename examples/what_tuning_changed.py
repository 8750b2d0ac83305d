"""What instruction tuning changed in SmolLM2-1.7B, for the garden-path study.

python examples/what_tuning_changed.py weights    # which weights make the base model pass the gate
python examples/what_tuning_changed.py heads      # whether the four heads write or are read anew
"""

import argparse
import json
from itertools import product
from pathlib import Path
from typing import Any

from gps_metrics import (
    Measurement,
    Model,
    ablate,
    activations,
    blame,
    load_model,
    parse_site,
    patch,
)
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.screening import GATE, count_right, name_of, score_controls
from gps_metrics.garden_path.stimuli import READINGS, load_stimuli

BASE, TUNED = "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FIXTURES = Path(__file__).parents[1] / "fixtures"
STIMULI = load_stimuli(FIXTURES / "english-2")
BASELINE = FIXTURES / "baselines" / "english-2" / TUNED.replace("/", "--") / "baseline.json"


def control_scores(model: Model, reading: str = "noun", phrasing: str = "post") -> dict:
    controls = [control for control in STIMULI.controls if control.reading == reading]
    return score_controls(model, Prompts(STIMULI, phrasing), controls)


def noun_margin(model: Model) -> Measurement:
    """The logits behind the count that fails, which itself has too few steps to share out."""
    return Measurement({name_of(each): -score for each, score in control_scores(model).items()})


def weights() -> None:
    base = load_model(BASE)
    found = blame(base, TUNED, noun_margin, evaluations=31)
    print(f"{base.dtype}, {found.evaluations} evaluations: {found.change}\n{found}")
    print(found.to_frame()[["site", "value", "low", "high"]].to_string(), flush=True)
    parts: list[Any] = []
    for key in found:  # from the largest share down
        parts += key if isinstance(key, tuple) else [key]
        hybrid = base.with_weights(TUNED, parts)
        n_right = count_right(control_scores(hybrid)).value
        print(f"{hybrid.label}: {n_right} noun controls", flush=True)
        if n_right >= GATE:
            break
    for reading, phrasing in product(READINGS, STIMULI.study.phrasings):
        n_right = count_right(control_scores(hybrid, reading, phrasing)).value
        print(f"  {phrasing}-{reading}: {n_right}")


def heads() -> None:
    choices = json.loads(BASELINE.read_text(encoding="utf-8"))["choices"]
    sites = [parse_site(each["site"]).at("quoted") for each in choices["heads"]]
    holdout = [item for item in STIMULI.items if item.garden_path in choices["sample"]["holdout"]]
    pairs = Prompts(STIMULI).pairs(holdout)
    twins = Prompts(STIMULI).pairs(holdout, "twin")
    models = {"base": load_model(BASE), "tuned": load_model(TUNED)}

    effects = {}
    for writer in models:
        written = [
            activations(models[writer], pairs, sites, on=on) for on in ("clean", "corrupted")
        ]
        for reader in models:
            as_verb, as_noun = (ablate(models[reader], twins, sites, to=each) for each in written)
            effects[writer, reader] = (as_verb - as_noun).named(f"{writer} writes, {reader} reads")
            print(effects[writer, reader], flush=True)
    for fixed in models:
        print((effects["tuned", fixed] - effects["base", fixed]).named(f"writing, {fixed} reads"))
        print((effects[fixed, "tuned"] - effects[fixed, "base"]).named(f"reading, {fixed} writes"))
    for side in ("clean", "corrupted"):
        print(patch(models["base"], pairs, sites, into=side, source=models["tuned"], unit="logits"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", choices=["weights", "heads"])
    {"weights": weights, "heads": heads}[parser.parse_args().question]()
