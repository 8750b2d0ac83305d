"""The loop under every experiment: run the items in batches, score them, and show progress."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gps_metrics.data.matching import Contents, contents_of
from gps_metrics.data.pairs import Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.items import Item
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Needs,
    Progress,
    Prompt,
    Readout,
    Request,
    Runs,
    no_progress,
)
from gps_metrics.experiments import doubts
from gps_metrics.experiments.arguments import position_of
from gps_metrics.experiments.metrics import (
    Metric,
    logit_diffs,
    prob_diff,
    require_metric,
    scores_of,
)

T = TypeVar("T")
# The edits that one intervention makes to one item.
Plan = Callable[[Runs, Item], list[Edit]]

# Edits hold activations, so many plans leave room for fewer items at once.
_REQUESTS_AT_ONCE = 4096

# Where progress is drawn; None is stderr. The pytest plugin points it past pytest's capture.
progress_stream: Any = None


class Route(Protocol):
    """Confines edits to some of the paths that lead on from them."""

    @property
    def sites(self) -> Sequence[Site]:
        """Those that it reads, edits or holds."""

    def confine(self, runs: Runs, requests: list[tuple[Item, Request]]) -> list[Request]:
        """For each item's request, one that has the effect of its edits along the route alone."""


def observe(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    label: str,
    look: Callable[[Runs, Item], T],
    sites: Sequence[Site],
) -> list[T]:
    """What `look` sees at `sites` in each item's runs. It may be called again for an item."""

    def work(runs: Runs, batch: Sequence[Item], progress: Progress) -> Iterator[T]:
        for item in batch:
            yield look(runs, item)
            progress(1)

    return _in_batches(model, items, sides, Needs(sites), label, 1, work)


def intervene(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    label: str,
    *,
    plans: Sequence[Plan] = (),
    sites: Sequence[Site] = (),
    metric: Metric | None = None,
    route: Route | None = None,
) -> list[list[float]]:
    """Each item's scores: unpatched on each of `sides`, and then on the first under each plan.

    `sites` are all that the plans read or edit, and `label` names the progress bar.
    """
    require_metric(metric)
    n_runs = len(sides) + len(plans)
    at_once = max(1, _REQUESTS_AT_ONCE // n_runs)
    reads_answers = metric in (None, prob_diff) and "clean" in sides
    impossible: list[Item] = []

    def requests_of(runs: Runs, item: Item) -> list[Request]:
        unpatched = [at_last_token(item.prompt(side)) for side in sides]
        patched = [at_last_token(item.prompt(sides[0]), plan(runs, item)) for plan in plans]
        return unpatched + patched

    def work(runs: Runs, batch: Sequence[Item], progress: Progress) -> Iterator[list[float]]:
        for start in range(0, len(batch), at_once):
            some = batch[start : start + at_once]
            planned = [(item, request) for item in some for request in requests_of(runs, item)]
            requests = route.confine(runs, planned) if route else [each for _, each in planned]
            states = final_states(runs, requests, progress)
            if reads_answers:
                clean_states = states[sides.index("clean") :: n_runs]
                impossible.extend(doubts.with_impossible_answers(model, some, clean_states))
            if metric is None:
                for item, own_states in zip(some, states.split(n_runs), strict=True):
                    yield logit_diffs(model, own_states, item)
            else:
                yield from scores_of(model, states, some, sides.index("clean"), metric)

    needs = Needs([*sites, *(route.sites if route else ())])
    scores = _in_batches(model, items, sides, needs, label, n_runs, work)
    doubts.warn_of_answers(list(dict.fromkeys(impossible)), items)
    return scores


def at_last_token(prompt: Prompt, edits: Sequence[Edit] = ()) -> Request:
    """Asks for the state from which the model predicts the token after the prompt."""
    return Request(prompt, [Readout(FINAL_STATE, [len(prompt) - 1])], edits)


def final_states(
    runs: Runs, requests: Sequence[Request], progress: Progress = no_progress
) -> Tensor:
    """A row for each request that `at_last_token` made."""
    return torch.cat([state for (state,) in runs.answer(requests, progress)])


def read(runs: Runs, item: Item, site: Site, side: Side) -> Tensor:
    """The site's unpatched activations in one of the item's prompts, at the site's position."""
    return runs.read(item.prompt(side), site, item.indices(position_of(site), side))


def write(item: Item, site: Site, side: Side, values: Tensor) -> Edit:
    """An edit that gives the site those values, at its position in one of the item's prompts."""
    return Edit(site, item.indices(position_of(site), side), values)


def contents(items: Sequence[Item]) -> Contents:
    """Digests by which measurements match items that have no id."""
    return contents_of({item.name: item.pair for item in items})


def _in_batches(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    needs: Needs,
    label: str,
    steps_per_item: int,
    work: Callable[[Runs, Sequence[Item], Progress], Iterable[T]],
) -> list[T]:
    doubts.warn_of_hooks(model)
    doubts.warn_of_prompts(items, sides)
    groups = [[item.prompt(side) for side in sides] for item in items]
    with _progress_bar(label, len(items) * steps_per_item) as bar:

        def work_on(runs: Runs, batch: range) -> Iterable[T]:
            bar.update(batch.start * steps_per_item - bar.n)  # back, if a batch is run again
            return work(runs, items[batch.start : batch.stop], bar.update)

        return model.run(groups, needs, work_on)


def _progress_bar(label: str, total: int) -> tqdm:
    """A bar with the time left, once work has taken a few seconds. A log gets a few lines."""
    live = progress_stream is None or progress_stream.isatty()
    return tqdm(
        desc=label,
        total=total,
        file=progress_stream,
        disable="PYTEST_XDIST_WORKER" in os.environ,
        delay=3 if live else 20,
        mininterval=0.5 if live else 20,
        maxinterval=60,
        smoothing=0,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}% {bar:20} {n_fmt}/{total_fmt}, {remaining} left",
    )
