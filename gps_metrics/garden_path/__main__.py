"""How a model reads one garden-path sentence, and with --twin, in which layers it decides."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.files import read_toml
from gps_metrics.garden_path.positions import require_twin, require_whole_sentence
from gps_metrics.garden_path.stimuli import Item, Stimuli, Study

if TYPE_CHECKING:
    from gps_metrics.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = Path(__file__).with_name("question.toml")


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    sentence, word = " ".join(options.sentence.split()), options.word.strip()
    item = Item(word, sentence, " ".join(options.twin.split()))
    try:
        # Before the model is loaded, which can take minutes.
        require_whole_sentence(sentence, word)
        if item.twin:
            require_twin(sentence, item.twin, word)
        stimuli = Stimuli("", read_toml(options.study, Study), [item], [], None)
        _show(_load(options), stimuli, options.figure)
    except (CircuitError, Inconclusive) as error:
        sys.exit(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gps_metrics.garden_path", description=__doc__)
    parser.add_argument("sentence", help='such as "The old man the boat."')
    parser.add_argument("--word", required=True, help="its word that may be a verb or a noun")
    parser.add_argument(
        "--twin", default="", help="a sentence that starts the same, in which the word is a noun"
    )
    parser.add_argument(
        "--figure",
        type=Path,
        default=Path("layer-curves.svg"),
        help="where the curves go: .svg, .png or .pdf (default: %(default)s)",
    )
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="an id or a folder (default: %(default)s)"
    )
    parser.add_argument("--dtype", help="bfloat16 or float32 (default: as for --circuit-dtype)")
    parser.add_argument("--device", help="such as cpu or cuda (default: the best available)")
    parser.add_argument(
        "--study",
        type=Path,
        default=QUESTION,
        help="a stimulus set's study.toml, to ask with its prompts",
    )
    return parser


def _load(options: argparse.Namespace) -> "Model":
    from gps_metrics.model import load_model  # --help needs no torch

    return load_model(options.model, dtype=options.dtype, device=options.device)


def _show(model: "Model", stimuli: Stimuli, figure: Path) -> None:
    from gps_metrics.garden_path import one_sentence

    (item,) = stimuli.items
    print(f"{model.source}, {model.dtype}")
    for sentence in filter(None, [item.garden_path, item.twin]):
        print(f"\n{sentence}")
        print(one_sentence.reading(model, stimuli, sentence, item.word))
        print(one_sentence.surprisals(model, sentence), flush=True)
    if item.twin:
        print(f"\n{one_sentence.curves(model, stimuli, figure)}")


if __name__ == "__main__":
    main()
