"""The loop under every experiment: check the input, run the items in batches, show progress."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.matching import Contents, contents_of
from gps_metrics.data.pairs import Side
from gps_metrics.data.sites import HeadInput, Position, Site, Sites, as_sites
from gps_metrics.experiments import doubts
from gps_metrics.experiments.metrics import Metric, prob_diff, require_metric, scores_of
from gps_metrics.models.engine import Edit, Engine, Runs, Variant
from gps_metrics.models.hardware import is_out_of_memory
from gps_metrics.models.model import Model
from gps_metrics.models.tokens import Item

T = TypeVar("T")
Group = tuple[Site, ...]
Done = Callable[[int], object]

# Where progress is drawn; None is stderr. The pytest plugin points it past pytest's capture.
progress_stream: Any = None


def located(model: Model, sites: Sites, at: Position | None) -> Group:
    """The sites, checked against the model, each with its position."""
    if not isinstance(model, Model):
        raise CircuitError(f"The model is a {type(model).__name__}. Pass first what load_model gives, and then pairs.")
    group = []
    for site in as_sites(sites):
        model._require_site(site)
        if isinstance(site, HeadInput):
            raise CircuitError(f"{site.name} can only be the end of a path. Pass it to path_patch as to=.")
        position = at if site.position is None else site.position
        if position is None:
            raise CircuitError(f'{site} has no position. Pass at=, for example at="last".')
        if not isinstance(position, str | Integral):
            raise CircuitError(f"{position!r} is not one position. For several, list each site as site.at(position).")
        group.append(site.at(position))
    return tuple(group)


def position_of(site: Site) -> Position:
    assert site.position is not None, "sites go through located() first"
    return site.position


def contents(items: Sequence[Item]) -> Contents:
    return contents_of({item.name: item.pair for item in items})


def describe(group: Group) -> str:
    shown = ", ".join(map(str, group[:6]))
    return shown if len(group) <= 6 else f"{shown} and {len(group) - 6} more"


def require_side(argument: str, side: str) -> None:
    if side not in ("clean", "corrupted"):
        raise CircuitError(f'{argument}={side!r} is not a prompt of the pair. Use "clean" or "corrupted".')


def check(items: Sequence[Item], sides: Sequence[Side], positions: Sequence[Position], answers: bool) -> None:
    """Find all bad input before the model runs. A fault that many items share is reported once."""
    problems: dict[str, list[str]] = {}
    for item in items:
        try:
            for side in sides:
                item.prompt(side)
                for position in dict.fromkeys(positions):
                    item.indices(position, side)
                    if len(sides) == 2:
                        item.require_aligned(position)
            if answers:
                _ = item.answer_tokens
        except CircuitError as error:
            problems.setdefault(str(error).removeprefix(str(item.error(""))), []).append(str(error))
    raise_all([first + (f" ({len(rest)} more pairs likewise.)" if rest else "") for first, *rest in problems.values()])


def _progress(label: str, total: int) -> tqdm:
    """A bar with the time left, once work has taken a few seconds. A log gets a line now and then."""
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


def _in_batches(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    label: str,
    steps: int,
    work: Callable[[Runs, list[Item], Done], Iterable[T]],
) -> list[T]:
    """What `work` yields for each item, in `steps` steps of progress. Short of GPU memory, it does less at once."""
    results: list[T] = []
    doubts.warn_of_hooks(model)
    doubts.warn_of_prompts(items, sides)

    def go_on(engine: Engine, done: Done) -> None:
        rest = items[len(results) :]
        groups = [[item.prompt(side) for side in sides] for item in rest]
        for batch, runs in engine.run(groups, model._memory if model._memory.limit else None):
            for result in work(runs, [rest[index] for index in batch], done):
                results.append(result)

    with model._running() as engine, _progress(label, len(items) * steps) as bar:
        while True:
            try:
                go_on(engine, bar.update)
                return results
            except RuntimeError as error:
                if not (is_out_of_memory(error) and (model._memory.forget() or engine.shrink())):
                    raise
            # Only outside the handler are the failed attempt's tensors let go.
            gc.collect()
            torch.cuda.empty_cache()  # cuBLAS cannot use what torch keeps
            bar.update(len(results) * steps - bar.n)


def observe(
    model: Model, items: Sequence[Item], sides: Sequence[Side], label: str, look: Callable[[Runs, Item], T]
) -> list[T]:
    """What `look` sees in each item's unpatched runs. It may be called again for an item."""

    def work(runs: Runs, batch: list[Item], done: Done) -> Iterator[T]:
        for item in batch:
            yield look(runs, item)
            done(1)

    return _in_batches(model, items, sides, label, 1, work)


def intervene(
    model: Model,
    items: Sequence[Item],
    sides: Sequence[Side],
    label: str,
    plans: Sequence[Callable[[Runs, Item], list[Edit]]],
    metric: Metric | None = None,
    receivers: Group = (),
) -> list[list[float]]:
    """Each item's scores: unpatched on each of `sides`, then on the first under each plan."""
    require_metric(metric)
    width = len(sides) + len(plans)
    # Edits hold activations, so many plans leave room for fewer items at once.
    at_once = max(1, 4096 // width)
    reads_answers = metric in (None, prob_diff) and "clean" in sides
    impossible: list[Item] = []

    def work(runs: Runs, batch: list[Item], done: Done) -> Iterator[list[float]]:
        for start in range(0, len(batch), at_once):
            chunk, variants = batch[start : start + at_once], []
            for item in chunk:
                variants += [Variant(item.prompt(side)) for side in sides]
                ends = [(site, item.indices(position_of(site), sides[0])) for site in receivers]
                variants += [Variant(item.prompt(sides[0]), plan(runs, item), ends) for plan in plans]
            states = runs.finish(variants, done)
            if reads_answers:
                impossible.extend(doubts.with_impossible_answers(model, chunk, states[sides.index("clean") :: width]))
            if metric is None:
                yield from map(model._logit_diffs, states.split(width), chunk)
            else:
                yield from scores_of(model, states, chunk, sides.index("clean"), metric)

    scores = _in_batches(model, items, sides, label, width, work)
    doubts.warn_of_answers(list(dict.fromkeys(impossible)), items)
    return scores


def read(runs: Runs, item: Item, site: Site, side: Side) -> Any:
    return runs.read(item.prompt(side), site, item.indices(position_of(site), side))


def write(item: Item, site: Site, side: Side, values: Any) -> Edit:
    return Edit(site, item.indices(position_of(site), side), values)
