"""Find the garden-path study's own circuit on its dev pairs, and measure it on holdout.

    python -m benchmarks.study_circuit

The sentences and the top heads are those that the study chose, as its baseline records them.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.circuits import how_faithful
from benchmarks.meters import peak_resident, timed
from benchmarks.workloads import FIXTURES, STUDY_MODEL
from gps_metrics import Pair, find_circuit, load_model, parse_site
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import load_stimuli

_BASELINE = FIXTURES / "baselines" / "english-2" / STUDY_MODEL.replace("/", "--") / "baseline.json"


def pairs_of(sentences: list[str]) -> list[Pair]:
    """The study's pairs for those garden paths."""
    stimuli = load_stimuli(FIXTURES / "english-2")
    item_of = {item.garden_path: item for item in stimuli.items}
    return Prompts(stimuli).pairs([item_of[sentence] for sentence in sentences])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--edges", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("reports/speed/study-circuit.json"))
    options = parser.parse_args()
    choices = json.loads(_BASELINE.read_text(encoding="utf-8"))["choices"]
    samples = {split: pairs_of(sentences) for split, sentences in choices["sample"].items()}
    model = load_model(STUDY_MODEL)

    seconds, circuit = timed(partial(find_circuit, model, samples["dev"], edges=options.edges))
    circuit.save(options.out)
    print(f"{len(circuit)} edges of {model.source}, {model.dtype}: {len(circuit.nodes)} nodes")
    print(f"  {seconds:.0f} s, and a peak of {peak_resident() / 1e9:.1f} GB", flush=True)
    for split, pairs in samples.items():
        print(f"  {len(pairs)} {split} pairs: {how_faithful(model, pairs, circuit)}")
    for head in (parse_site(each["site"]) for each in choices["heads"]):
        n_edges = sum(edge.source == head for edge in circuit.edges)
        print(f"  {head}, of the study's top heads, is the source of {n_edges} edges")


if __name__ == "__main__":
    main()
