"""Reading texts of any length in windows, and the surprisal of stretches of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.engine.request import FINAL_STATE, Needs, Progress, Readout, Request, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import is_a_count
from gps_metrics.experiments.harness.loop import Loop, warn_of_no_break_spaces
from gps_metrics.experiments.metrics.log_probs import NextToken, log_probs_of
from gps_metrics.experiments.metrics.surprisal import Stretch
from gps_metrics.model import Model

_SMALLEST_WINDOW = 3  # a BOS, and two tokens of which one overlaps


class Window(NamedTuple):
    """An `item` that runs only a part of its text, and the `rows` that are wanted of its states.

    `numbers` are their places among all that are wanted of the text.
    """

    item: EncodedPair
    rows: list[int]
    numbers: list[int]


@dataclass(frozen=True)
class Windows:
    """Windows of `size` tokens over one text, each of which starts half a window after the last.

    A token's state comes from the first window that has the token. So it has all that is before
    it, or half a window at least, and does not depend on the text's length. A BOS is in each.
    """

    size: float
    n_bos: int

    @classmethod
    def over(cls, model: Model, item: EncodedPair, side: Side, context: int | None) -> "Windows":
        """Of `context` tokens, or else of the most that the model reads."""
        most = model.context or math.inf
        if context is not None and not (
            is_a_count(context) and _SMALLEST_WINDOW <= context <= most
        ):
            raise CircuitError(
                f"context={context!r} is no window for {model.source}, which reads {most} tokens."
                f" Give a number of tokens from {_SMALLEST_WINDOW} to that."
            )
        return cls(context or most, int(item.encoded(side).starts_with_bos))

    def skipped_for(self, index: int) -> int:
        """How many of the text's tokens are before the window that gives that token's state."""
        if index < self.size:
            return 0
        stride = (int(self.size) - self.n_bos) // 2
        return ((index - int(self.size)) // stride + 1) * stride

    def context_of(self, index: int) -> int:
        """How many tokens, apart from a BOS, the model sees as it predicts that one."""
        return max(index - self.n_bos - self.skipped_for(index - 1), 0)

    def covering(self, item: EncodedPair, side: Side, indices: Sequence[int]) -> Iterator[Window]:
        """Those that give the states of these tokens, each as far as the last that it gives."""
        prompt, by_start = item.prompt(side), defaultdict(list)
        for number, index in enumerate(indices):
            by_start[self.skipped_for(index)].append(number)
        for skipped, numbers in by_start.items():
            rows = [indices[number] - skipped for number in numbers]
            tokens = prompt[: self.n_bos] + prompt[self.n_bos + skipped : skipped + max(rows) + 1]
            yield Window(item.reading(side, tokens), rows, numbers)


def final_states(
    runs: Runs, batch: Sequence[EncodedPair], side: Side, progress: Progress
) -> list[Tensor]:
    """For each item, its unpatched final state at every token."""
    prompts = [item.prompt(side) for item in batch]
    requests = [Request(each, [Readout(FINAL_STATE, range(len(each)))]) for each in prompts]
    return [states for (states,) in runs.answer(requests, progress)]


@dataclass(kw_only=True)
class _WindowLoop(Loop):
    """Its items are windows, so that a batch never holds a whole long text."""

    texts: Sequence[EncodedPair]

    def _warn(self) -> None:
        warn_of_no_break_spaces(self.texts, self.sides)


def surprisals(
    model: Model,
    indices_of: Mapping[EncodedPair, Sequence[Sequence[int]]],
    side: Side,
    whole_word: Callable[[EncodedPair], bool],
    context: int | None = None,
) -> list[list[float]]:
    """For each item, the surprisal of each of its lists of adjacent tokens. No tokens have 0."""
    stretches = {
        item: [Stretch(model, item.encoded(side), each, whole_word(item)) for each in lists]
        for item, lists in indices_of.items()
    }
    outcomes = {
        item: [outcome for stretch in its for outcome in stretch.outcomes()]
        for item, its in stretches.items()
    }
    bits = []
    for item, log_probs in _log_probs(model, outcomes, side, context).items():
        parts = log_probs.split([len(stretch.outcomes()) for stretch in stretches[item]])
        bits.append([float(each) for each in map(Stretch.bits, stretches[item], parts)])
    return bits


def _log_probs(
    model: Model, outcomes: Mapping[EncodedPair, list[NextToken]], side: Side, context: int | None
) -> dict[EncodedPair, Tensor]:
    """Each item's outcomes' log probabilities. Windows that have no outcome are not run."""
    # For each window: its outcomes, and its item with their places among that item's.
    asked: dict[EncodedPair, list[NextToken]] = {}
    places: list[tuple[EncodedPair, list[int]]] = []
    for item, its in outcomes.items():
        windows = Windows.over(model, item, side, context)
        for window, rows, numbers in windows.covering(item, side, [row for row, _ in its]):
            asked[window] = [(row, its[n][1]) for row, n in zip(rows, numbers, strict=True)]
            places.append((item, numbers))

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[Tensor]:
        states = final_states(runs, batch, side, progress)
        yield from log_probs_of(
            model, list(zip(states, map(asked.__getitem__, batch), strict=True))
        )

    needs = Needs(only_final_states=True)
    loop = _WindowLoop(model, list(asked), [side], needs, texts=list(outcomes))
    # In double, since thousands of them may be summed.
    log_probs = {item: torch.zeros(len(its), dtype=torch.double) for item, its in outcomes.items()}
    for (item, numbers), found in zip(places, loop.run("surprisal", work), strict=True):
        log_probs[item][numbers] = found.double()
    return log_probs
