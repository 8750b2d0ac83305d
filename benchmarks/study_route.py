"""Find the garden-path study's route on its dev pairs, and time that.

    python -m benchmarks.study_route

The sentences are those that the study chose, as its baseline records them. It leaves holdout alone.
"""

import argparse
import json
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.circuits import how_faithful
from benchmarks.meters import peak_resident, timed
from benchmarks.workloads import FIXTURES, STUDY_MODEL
from gps_metrics import Pair, find_circuit, load_model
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
    parser.add_argument("--flows", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("reports/speed/study-route.json"))
    options = parser.parse_args()
    choices = json.loads(_BASELINE.read_text(encoding="utf-8"))["choices"]
    model, dev = load_model(STUDY_MODEL), pairs_of(choices["sample"]["dev"])

    seconds, route = timed(partial(find_circuit, model, dev, flows=options.flows))
    route.save(options.out)
    print(f"{len(route)} flows of {model.source}, {model.dtype}, in {len(route.nodes)} heads")
    print(f"  {seconds:.0f} s, and a peak of {peak_resident() / 1e9:.1f} GB", flush=True)
    print(f"  {len(dev)} dev pairs: {how_faithful(model, dev, route)}")
    ways = Counter(f"{flow.source} to {flow.position}" for flow in route.flows)
    for way, count in ways.most_common():
        print(f"  {count} from {way}")


if __name__ == "__main__":
    main()
