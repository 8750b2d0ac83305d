"""The loop under every experiment: run the items in batches, score them, and show progress."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.results.matching import Contents, contents_of
from gps_metrics.data.sites import Site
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
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness import input_warnings as doubts
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.experiments.metrics.scoring import Run, Scorer

T = TypeVar("T")
# The edits that one intervention makes to one item.
Plan = Callable[[Runs, Item], list[Edit]]

# Edits hold activations, so many plans leave room for fewer items at once.
_STATES_AT_ONCE = 4096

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
    scorer: Scorer | None = None,
) -> list[T]:
    """What `look` sees at `sites` in each item's runs. It may be called again for an item."""

    def work(runs: Runs, batch: Sequence[Item], progress: Progress) -> Iterator[T]:
        for item in batch:
            yield look(runs, item)
            progress(1)

    return in_batches(model, items, sides, Needs(sites), label, 1, work, scorer)


class Variant(NamedTuple):
    """One of an item's prompts, to be run with some edits."""

    item: Item
    side: Side
    edits: Sequence[Edit] = ()


def intervene(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    label: str,
    scorer: Scorer,
    *,
    plans: Sequence[Plan] = (),
    sites: Sequence[Site] = (),
    sources: Sequence[Side] = (),
    route: Route | None = None,
) -> list[list[float]]:
    """Each item's scores: unpatched on each of `sides`, and then on the first under each plan.

    `sites` are all that the plans read or edit, `sources` any further prompts that they read, and
    `label` names the progress bar.
    """
    scorer, n_runs = scorer if plans else scorer.without_edits(), len(sides) + len(plans)
    most_states = max(len(each.indices) for item in items for each in scorer.passes(item, sides[0]))
    at_once = max(1, _STATES_AT_ONCE // (n_runs * most_states))
    impossible: list[Item] = []

    def variants_of(runs: Runs, item: Item) -> list[Variant]:
        patched = [Variant(item, sides[0], plan(runs, item)) for plan in plans]
        return [Variant(item, side) for side in sides] + patched

    def work(runs: Runs, batch: Sequence[Item], progress: Progress) -> Iterator[list[float]]:
        for start in range(0, len(batch), at_once):
            some = batch[start : start + at_once]
            variants = [variant for item in some for variant in variants_of(runs, item)]
            done = run_variants(runs, variants, scorer, progress, route)
            if "clean" in sides:
                clean_runs = done[sides.index("clean") :: n_runs]
                impossible.extend(scorer.with_impossible_answers(model, clean_runs))
                done = beside_clean(done, clean_runs)
            scores = list(map(float, scorer.scores(model, done)))
            yield from (scores[first : first + n_runs] for first in range(0, len(done), n_runs))

    warn_of_late_sites(items, sides[0], sites, scorer)
    needs = Needs([*sites, *(route.sites if route else ())])
    scores = in_batches(model, items, sides, needs, label, n_runs, work, scorer, sources)
    doubts.warn_of_answers(list(dict.fromkeys(impossible)), items)
    return scores


def run_variants(
    runs: Runs,
    variants: Sequence[Variant],
    scorer: Scorer,
    progress: Progress = no_progress,
    route: Route | None = None,
) -> list[Run]:
    """Each variant's run, with the final states that the scorer asks for."""
    passes_of = cache(scorer.passes)
    planned = [
        (item, Request(tokens, [Readout(FINAL_STATE, indices)], edits))
        for item, side, edits in variants
        for tokens, indices in passes_of(item, side)
    ]
    requests = route.confine(runs, planned) if route else [request for _, request in planned]
    runs_per_request = len(variants) / len(requests)
    answers = iter(runs.answer(requests, lambda count: progress(count * runs_per_request)))
    return [
        Run(item, side, torch.cat([next(answers)[0] for _ in passes_of(item, side)]))
        for item, side, _ in variants
    ]


def beside_clean(runs: Sequence[Run], clean_runs: Sequence[Run]) -> list[Run]:
    """The runs, each knowing its item's among the unpatched `clean_runs`."""
    clean_of = {run.item: run for run in clean_runs}
    return [
        run if run is clean_of[run.item] else replace(run, clean=clean_of[run.item]) for run in runs
    ]


def warn_of_late_sites(
    items: Sequence[Item], side: Side, sites: Sequence[Site], scorer: Scorer
) -> None:
    """Warn if every site comes after all the states that the scorer reads."""
    positions = set(map(position_of, sites))

    def are_too_late(item: Item) -> bool:
        last_read = max(max(each.indices) for each in scorer.passes(item, side))
        return all(item.indices(position, side)[0] > last_read for position in positions)

    doubts.warn_about(
        list(filter(are_too_late, items)) if positions else [],
        f"no site is before the words that the {scorer.name} is of, so the effect can only be 0. "
        'A word is predicted at the token before it: use at="before NAME", or an earlier position.',
    )


def read(runs: Runs, item: Item, site: Site, side: Side) -> Tensor:
    """The site's unpatched activations in one of the item's prompts, at the site's position."""
    return runs.read(item.prompt(side), site, item.indices(position_of(site), side))


def write(item: Item, site: Site, side: Side, values: Tensor) -> Edit:
    """An edit that gives the site those values, at its position in one of the item's prompts."""
    return Edit(site, item.indices(position_of(site), side), values)


def contents(items: Sequence[Item]) -> Contents:
    """Digests by which measurements match items that have no id."""
    return contents_of({item.name: item.pair for item in items})


def in_batches(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    needs: Needs,
    label: str,
    steps_per_item: int,
    work: Callable[[Runs, Sequence[Item], Progress], Iterable[T]],
    scorer: Scorer | None = None,
    sources: Sequence[Side] = (),
) -> list[T]:
    """What `work` gives for each item. The scorer's passes of `sides` are among a batch's runs."""
    warn_of_doubts(model, items, sides, scorer, sources)

    def prompts_of(item: Item) -> list[Prompt]:
        scored = (
            [each.tokens for side in sides for each in scorer.passes(item, side)] if scorer else []
        )
        own = [item.prompt(side) for side in [*sides, *sources] if needs.sites or not scorer]
        return list(dict.fromkeys(own + scored))

    groups = list(map(prompts_of, items))
    with progress_bar(label, len(items) * steps_per_item) as bar:

        def work_on(runs: Runs, batch: range) -> Iterable[T]:
            bar.update(batch.start * steps_per_item - bar.n)  # back, if a batch is run again
            return work(runs, items[batch.start : batch.stop], bar.update)

        return model.run(groups, needs, work_on)


def warn_of_doubts(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    scorer: Scorer | None,
    sources: Sequence[Side] = (),
) -> None:
    """Give the warnings that need no run."""
    doubts.warn_of_hooks(model)
    doubts.warn_of_prompts(items, [*sides, *sources])
    if scorer:
        scorer.warn(items, sides)


def progress_bar(label: str, total: int) -> tqdm:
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
        bar_format="{desc}: {percentage:3.0f}% {bar:20} {n:.0f}/{total_fmt}, {remaining} left",
    )
