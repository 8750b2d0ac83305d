"""Hypothesis properties over a model, which is fast only when its inputs come in batches."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from gps_metrics.data.errors import Inconclusive
from gps_metrics.data.results.intervals import SEED

Example = TypeVar("Example", bound=Hashable)
Outcome = TypeVar("Outcome")


def _find(
    strategy: SearchStrategy[Example], wanted: Callable[[Example], bool], *phases: Phase
) -> Example:
    options = settings(
        max_examples=5000,
        deadline=None,
        database=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )
    return find(strategy, wanted, settings=options, random=Random(SEED))


def draw_distinct(
    strategy: SearchStrategy[Example],
    count: int,
    keys: Callable[[Example], list[Hashable]] = lambda e: [e],
) -> list[Example]:
    """The same `count` examples on every run, no two of which share a key."""
    drawn: list[Example] = []
    seen: set[Hashable] = set()

    def enough(example: Example) -> bool:
        if len(drawn) < count and seen.isdisjoint(keys(example)):
            seen.update(keys(example))
            drawn.append(example)
        return len(drawn) == count

    with suppress(NoSuchExample):
        _find(strategy, enough, Phase.generate)
    if len(drawn) < count:
        raise Inconclusive(
            f"The strategy gives {len(drawn)} distinct examples of {count}. Add words to it."
        )
    return drawn


@dataclass
class Trial(Generic[Example, Outcome]):
    """Examples from `draw_distinct`, measured in one batch by `measure`."""

    strategy: SearchStrategy[Example]
    measure: Callable[[list[Example]], list[Outcome]]
    examples: list[Example]

    def __post_init__(self) -> None:
        self.outcomes = dict(zip(self.examples, self.measure(self.examples), strict=True))

    def smallest(self, is_wrong: Callable[[Outcome], bool]) -> Example | None:
        """A wrong example, shrunk by Hypothesis; None if none of the drawn ones is wrong."""
        known = dict(self.outcomes)
        if not any(map(is_wrong, known.values())):
            return None
        shrinking = False

        def wrong(example: Example) -> bool:
            nonlocal shrinking
            # The same seed replays the draws, so the model runs again only once shrinking has
            # begun.
            if example not in known and shrinking:
                (known[example],) = self.measure([example])
            is_known_wrong = example in known and is_wrong(known[example])
            shrinking = shrinking or is_known_wrong
            return is_known_wrong

        try:
            return _find(self.strategy, wrong, Phase.generate, Phase.shrink)
        except NoSuchExample:
            return next(example for example, outcome in known.items() if is_wrong(outcome))
