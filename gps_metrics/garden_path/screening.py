"""Whether the measure works on a model (the gate), and which garden paths the model understands."""

from collections.abc import Collection, Iterable
from typing import Any

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.results.measurement import Count
from gps_metrics.experiments.observation import logit_diff, require_answers, unpatched_scores
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import SPLITS, Control, Item, Stimuli
from gps_metrics.model import Model

GATE = 18


def require_readable_answers(model: Model, stimuli: Stimuli) -> None:
    """Raise unless the model's tokens can spell the set's answers."""
    require_answers(model, Prompts(stimuli).pairs(stimuli.items[:1]))


def is_right(control: Control, score: float) -> bool:
    return score > 0 if control.reading == "verb" else score < 0


def score_controls(
    model: Model, prompts: Prompts, controls: Iterable[Control]
) -> dict[Control, float]:
    # Sorted, sentences that start alike meet in a batch and share those tokens.
    distinct = sorted(set(controls), key=lambda control: (control.sentence, control.word))
    return dict(
        zip(distinct, logit_diff(model, prompts.controls(distinct)).by_item.values(), strict=True)
    )


def name_of(control: Control) -> str:
    """Its id in a count."""
    return f"{control.sentence} ({control.word})"


def count_right(scores: dict[Control, float]) -> Count:
    return Count({name_of(control): is_right(control, score) for control, score in scores.items()})


class Screening:
    """Every item's logit differences, for garden path and twin, in every phrasing."""

    def __init__(self, model: Model, stimuli: Stimuli) -> None:
        self._model, self._stimuli = model, stimuli
        items = sorted(stimuli.items, key=lambda item: item.garden_path)
        self._scores = {
            phrasing: unpatched_scores(model, Prompts(stimuli, phrasing).pairs(items))
            for phrasing in stimuli.study.phrasings
        }

    def misreadings(self, item: Item) -> list[str]:
        results = []
        for phrasing, scores in self._scores.items():
            garden_path, twin = scores[item.garden_path]
            if not garden_path > 0:
                results.append(f"garden path read as a noun ({phrasing})")
            if not twin < 0:
                results.append(f"twin read as a verb ({phrasing})")
        return results

    def readings(self, garden_path: str) -> Count:
        """Whether an item's garden path and twin are read right, in each phrasing.

        All of them: understood.
        """
        right = {}
        for phrasing, scores in self._scores.items():
            if garden_path not in scores:
                raise Inconclusive(
                    f'The stimulus set lacks "{garden_path}". Add it, or leave this claim out.'
                )
            right[f"garden path read as a verb ({phrasing})"] = scores[garden_path][0] > 0
            right[f"twin read as a noun ({phrasing})"] = scores[garden_path][1] < 0
        return Count(right)

    def understood(self, split: str) -> Count:
        return Count(
            {item.garden_path: not self.misreadings(item) for item in self._stimuli.split(split)}
        )

    def first_understood(self, split: str) -> list[str]:
        understood = [
            sentence for sentence, right in self.understood(split).by_item.items() if right
        ]
        return understood[: getattr(self._stimuli.study.sample, split)]

    def sample(self) -> dict[str, list[str]]:
        """The first understood garden paths of each split, in file order."""
        sample = {split: self.first_understood(split) for split in SPLITS}
        needed = self._stimuli.study.sample.model_dump()
        if any(len(sample[split]) < needed[split] for split in SPLITS):
            counts = [f"{self.understood(s).value} in {s} (needs {needed[s]})" for s in SPLITS]
            raise Inconclusive(f"Too few garden paths are understood (F3): {', '.join(counts)}.")
        return sample

    def table(self, split: str, in_use: Collection[str] | None = None) -> list[dict[str, Any]]:
        """Each item's scores, what is misread, and why it is out of the sample `in_use` (default: a
        fresh one).
        """
        items, rows, first = self._stimuli.split(split), [], next(iter(self._scores))
        in_use = self.first_understood(split) if in_use is None else in_use
        alike_together = sorted((item for item in items if item.clear), key=lambda item: item.clear)
        pairs = Prompts(self._stimuli).pairs(alike_together, "clear")
        clear = logit_diff(self._model, pairs).by_item if pairs else {}
        for item in items:
            misread = self.misreadings(item)
            if item.clear and not clear[item.garden_path] > 0:
                misread.append(f"clear sentence read as a noun ({first})")
            row: dict[str, Any] = {
                "garden path": item.garden_path,
                "twin": item.twin,
                "clear": item.clear,
            }
            row["misread"] = "; ".join(misread) or None
            for phrasing, scores in self._scores.items():
                row[f"garden path, {phrasing}"], row[f"twin, {phrasing}"] = scores[item.garden_path]
            row[f"clear, {first}"] = clear.get(item.garden_path)
            why = "; ".join(self.misreadings(item)) or (
                "the sample was full" if in_use else "there is no sample"
            )
            rows.append(row | {"left out": None if item.garden_path in in_use else why})
        return rows
