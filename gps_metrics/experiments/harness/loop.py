"""The loop under every experiment: warn of odd input, run items in batches, show progress."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sample import Sample
from gps_metrics.data.sites import Position, Site
from gps_metrics.engine.request import Edit, Needs, Progress, Prompt, Runs, Transform, no_progress
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.experiments.harness.progress import progress_bar
from gps_metrics.model import Model

# Before punctuation or digits, as in French, it is meant.
_NO_BREAK = re.compile(r"[\xa0\u202f][^\W\d]")

Result = TypeVar("Result")
# Given a batch of items and their runs, it yields a result for each in turn. After running out of
# memory, or on another executor, it is called again for the items that it has not yielded yet.
ItemWork = Callable[[Runs, Sequence[EncodedPair], Progress], Iterable[Result]]


@dataclass
class Loop:
    """Runs those `sides` of each item."""

    model: Model
    items: Sequence[EncodedPair]
    sides: Sequence[Side]
    needs: Needs = field(default_factory=Needs)

    def run(self, label: str, work: ItemWork[Result], steps_per_item: int = 1) -> list[Result]:
        """What `work` gives for each item. A bar called `label` shows the steps that it reports."""
        self._warn()
        number_of = {item: number for number, item in enumerate(self.items)}
        with progress_bar(label, len(self.items) * steps_per_item) as bar:

            def shown(runs: Runs, batch: Sequence[EncodedPair], _: Progress) -> Iterable[Result]:
                bar.update(number_of[batch[0]] * steps_per_item - bar.n)  # back, if it is run again
                return work(runs, batch, bar.update)

            return self.run_quietly(shown)

    def run_quietly(self, work: ItemWork[Result]) -> list[Result]:
        """`run` with neither warnings nor a bar, as one step of something that has those."""

        def on_items(runs: Runs, numbers: list[int]) -> Iterable[Result]:
            return work(runs, [self.items[number] for number in numbers], no_progress)

        groups = [list(dict.fromkeys(self._prompts_of(item))) for item in self.items]
        return self.model.backend.run(groups, self.needs, on_items)

    def observe(self, label: str, look: Callable[[Runs, EncodedPair], Result]) -> list[Result]:
        """`run`, for work that takes one item at a time."""

        def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[Result]:
            for item in batch:
                yield look(runs, item)
                progress(1)

        return self.run(label, work)

    def _prompts_of(self, item: EncodedPair) -> list[Prompt]:
        return [item.prompt(side) for side in self.sides]

    def _warn(self) -> None:
        warn_of_no_break_spaces(self.items, self.sides)


def warn_of_no_break_spaces(items: Sequence[EncodedPair], sides: Sequence[Side]) -> None:
    """Warn of prompts that have one before a word."""
    texts = ((item, item.encoded(side).text) for item in items for side in sides)
    warn_about(
        list(dict.fromkeys(item for item, text in texts if _NO_BREAK.search(text))),
        "its prompt has a no-break space before a word, as pasted text often does, and the model"
        " reads other tokens than with a plain space. Replace it.",
    )


def read(
    runs: Runs, item: EncodedPair, site: Site, side: Side, at: Position | None = None
) -> Tensor:
    """The site's unpatched activations in one of the prompts, `at` a position or else at its own.

    They are [token, feature].
    """
    indices = item.indices(position_of(site) if at is None else at, side)
    return runs.read(item.prompt(side), site, indices)


def write(item: EncodedPair, site: Site, side: Side, values: Tensor | Transform) -> Edit:
    """An edit that gives the site those values, at its position in one of the item's prompts."""
    return Edit(site, item.indices(position_of(site), side), values)


def sample_of(items: Sequence[EncodedPair], sides: Sequence[Side], *, answers: bool) -> Sample:
    """What a result keeps of its items, if it depends on those prompts, and on their `answers`."""
    sample = Sample.of({item.name: item.meant for item in items}, sides, answers)
    return sample.testing(*items[0].edited_sites)


def testing(measured: Measurement, *choices: object) -> Measurement:
    """The result for those sites, which knows on which of its pairs they were chosen."""
    sample = measured._sample.testing(*choices)
    return measured if sample is measured._sample else replace(measured, _sample=sample)
