"""What `python -m gps_metrics.garden_path` measures, as the text that it prints."""

from pathlib import Path

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.results.views import Plot
from gps_metrics.experiments.observation import logit_diff
from gps_metrics.experiments.surprisal import surprisal_by_word
from gps_metrics.figures.kinds import Curve, Curves, Figure, finite
from gps_metrics.garden_path.curves import ByLayer, layer_curves
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import Control, Stimuli
from gps_metrics.model import Model

_LEVELS = "▁▂▃▄▅▆▇█"


def reading(model: Model, stimuli: Stimuli, sentence: str, word: str) -> str:
    """Whether the model calls the word a verb or a noun, and by what margin, in each phrasing."""
    lines = []
    for phrasing in stimuli.study.phrasings:
        asked = Prompts(stimuli, phrasing).controls([Control(sentence, word, "verb")])
        margin = logit_diff(model, asked).value
        preferred = "verb" if margin > 0 else "noun"
        lines.append(
            f'  reads "{word}" as a {preferred}, by {abs(margin):.2f} logits ({phrasing} phrasing)'
        )
    if word.lower() in {example.word.lower() for example in stimuli.study.solved}:
        lines.append(
            f'  But "{word}" is in a solved example of the prompt, which the model may copy.'
        )
    return "\n".join(lines)


def surprisals(model: Model, sentence: str) -> str:
    """A line for each word, with its surprisal when the sentence stands alone."""
    words = surprisal_by_word(model, [sentence])
    width = max(len(row.word) for row in words)
    lines = ["  surprisal, in bits:"]
    for row in words:
        bits = "    -  (nothing is before it)"
        if row.bits is not None:
            bits = f"{row.bits:5.1f}  {'█' * round(row.bits)}"
        lines.append(f"    {row.word:<{width}} {bits}")
    return "\n".join(lines)


def curves(model: Model, stimuli: Stimuli, figure: Path) -> str:
    """The layer curves of the set's one item, in brief. They are drawn in full in `figure`."""
    pairs = Prompts(stimuli).pairs(stimuli.items)
    try:
        by_position = layer_curves(model, pairs, "restore")
    except Inconclusive:
        raise Inconclusive(
            "The model reads the sentence and its twin almost alike, so there is no difference to "
            "trace. Try another twin."
        ) from None
    title = "Share recovered by patching each layer of the garden path into the twin"
    notes = [model.source, f"{stimuli.items[0].garden_path} / {stimuli.items[0].twin}"]
    drawn = [Curve(name=name, values=list(map(finite, row))) for name, row in by_position.items()]
    Plot.of(Figure(title, Curves(unit="share", curves=drawn), notes)).save(figure)
    lines = [f"  {position:<15}{_in_brief(curve)}" for position, curve in by_position.items()]
    (scores,) = by_position["last"][0].scores.values()
    if not scores.clean > 0 > (scores.corrupted or 0):
        lines.append(
            "The model does not read the first as a verb and the twin as a noun, so these curves "
            "trace some other difference between them."
        )
    return "\n".join([f"{title}:", *lines, f"figure: {figure}"])


def _in_brief(curve: ByLayer) -> str:
    shares = [point.value for point in curve]
    levels = [round(min(max(share, 0), 1) * (len(_LEVELS) - 1)) for share in shares]
    peak = max(shares)
    where = f"peak {peak:.0%} at layer {shares.index(peak)}" if peak >= 0.005 else "no rise"
    return f"{''.join(_LEVELS[level] for level in levels)}  {where}"
