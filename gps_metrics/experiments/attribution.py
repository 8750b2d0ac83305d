"""Attribution patching: every site's effect, estimated from gradients of the metric."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Position, Site, Sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Edit, Needs, Progress, Runs, Whole
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness import input_warnings as doubts
from gps_metrics.experiments.harness.arguments import (
    Group,
    check,
    describe,
    groups_by_key,
    is_a_count,
    position_of,
    require_side,
    sites_in,
)
from gps_metrics.experiments.harness.loop import (
    Variant,
    beside_clean,
    in_batches,
    read,
    run_variants,
    warn_of_late_sites,
)
from gps_metrics.experiments.metrics.predictions import Metric, kl_from_clean, scorer_for
from gps_metrics.experiments.metrics.scoring import Run, Scorer
from gps_metrics.experiments.patching import OTHER, Unit, as_shifts, require_unit

# A backward pass keeps every activation of its tokens, so this bounds the memory.
_TOKENS_AT_ONCE = 256
# For each place and position, a tensor for each item.
ByWhole = dict[Whole, list[Tensor]]


def attribute(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    steps: int = 1,
) -> Sweep:
    """Estimate what `sweep` would measure, for any number of sites, from gradients.

    The arguments, the sign and the unit are those of `sweep`. Each result is marked as `estimated`,
    and a tuple's is the sum of its sites'. The metric must be differentiable.

    With one step, a site's estimate is its change between the prompts times the gradient in the
    `into` run: one backward pass for all sites. With more `steps` the gradient is integrated along
    that change, for one layer's sites of one kind at a time. That is closer where the metric
    saturates, and takes `steps` passes for each layer.
    """
    if not is_a_count(steps):
        raise CircuitError(f"steps={steps!r} is not a number of steps. Use 1 or more.")
    groups = groups_by_key(model, sites, at)
    if metric is kl_from_clean and into == "clean" and steps == 1:
        raise CircuitError(
            "kl_from_clean is at its minimum in the clean run, where every gradient is 0. Use "
            'steps=5, or into="corrupted".'
        )
    estimates = estimate_each(model, pairs, groups.values(), into, unit, metric, steps)
    return Sweep(zip(groups, estimates, strict=True))


def estimate_each(
    model: Model,
    pairs: Iterable[Pair],
    groups: Collection[Group],
    into: Side,
    unit: Unit,
    metric: Metric | None,
    steps: int = 1,
) -> list[Measurement]:
    """`attribute` for groups that are located."""
    require_side("into", into)
    require_unit(unit)
    items, sides, scorer = model.encode(pairs), [into, OTHER[into]], scorer_for(metric)
    sites = sites_in(groups)
    check(items, sides, map(position_of, sites), scorer)
    warn_of_late_sites(items, into, sites, scorer)
    estimator = _Estimator(model, scorer, into, sites, steps)
    impossible: list[Item] = []

    def work(runs: Runs, batch: Sequence[Item], progress: Progress) -> Iterator[list[float]]:
        for some in estimator.few_at_a_time(runs, batch):
            with torch.no_grad():
                variants = [Variant(item, side) for item in some for side in sides]
                unpatched = run_variants(runs, variants, scorer)
                clean_runs = unpatched[sides.index("clean") :: 2]
                impossible.extend(scorer.with_impossible_answers(model, clean_runs))
                scores = scorer.scores(model, beside_clean(unpatched, clean_runs))
            effects = estimator.effects(runs, some, clean_runs)
            progress(len(some))
            for number in range(len(some)):
                target, source = map(float, scores[2 * number : 2 * number + 2])
                shifts = [sum(effects[site][number] for site in set(group)) for group in groups]
                yield [target, source, *(target + shift for shift in shifts)]

    needs = Needs(sites, gradients=True)
    rows = in_batches(model, items, sides, needs, "attributing", 1, work, scorer)
    doubts.warn_of_answers(list(dict.fromkeys(impossible)), items)
    how = "one gradient" if steps == 1 else f"gradients integrated over {steps} steps"
    descriptions = [f"estimate from {how}: {describe(group)}" for group in groups]
    shifts = as_shifts(items, rows, descriptions, into, unit, scorer)
    return [replace(each, estimated=True) for each in shifts]


@dataclass(frozen=True)
class _Estimator:
    model: Model
    scorer: Scorer
    into: Side
    sites: Sequence[Site]
    steps: int

    def few_at_a_time(self, runs: Runs, batch: Sequence[Item]) -> Iterator[list[Item]]:
        """The items, in lists that are small enough for one backward pass."""
        positions = set(map(position_of, self.sites))
        some: list[Item] = []
        n_tokens = 0
        for item in batch:
            first_edited = min(item.indices(position, self.into)[0] for position in positions)
            spared = first_edited if runs.shares_prefixes else 0
            own = sum(len(each.tokens) - spared for each in self.scorer.passes(item, self.into))
            if some and n_tokens + own > _TOKENS_AT_ONCE:
                yield some
                some, n_tokens = [], 0
            some.append(item)
            n_tokens += own
        yield some

    def effects(
        self, runs: Runs, items: Sequence[Item], clean_runs: Sequence[Run]
    ) -> dict[Site, list[float]]:
        """Each site's estimated effect on each item's score."""
        changes: ByWhole = {
            whole: [self._change(runs, item, whole) for item in items]
            for whole in dict.fromkeys(map(Whole.around, self.sites))
        }
        if self.steps == 1:
            gradients = self._gradients(runs, items, clean_runs, changes, fraction=0)
        else:
            midpoints = [(step + 0.5) / self.steps for step in range(self.steps)]
            gradients = {}
            for whole, own in changes.items():
                along = [
                    self._gradients(runs, items, clean_runs, {whole: own}, x) for x in midpoints
                ]
                gradients[whole] = torch.stack([each[whole] for each in along]).mean(dim=0)

        joined = {whole: torch.cat(own).cpu() for whole, own in changes.items()}
        item_of_row = {
            whole: torch.repeat_interleave(torch.tensor(list(map(len, own))))
            for whole, own in changes.items()
        }
        effects = {}
        for site in self.sites:
            whole = Whole.around(site)
            change, gradient = (self.model.part_of(site, x[whole]) for x in (joined, gradients))
            by_token = (change * gradient).sum(dim=1)
            effects[site] = (
                torch.zeros(len(items)).index_add(0, item_of_row[whole], by_token).tolist()
            )
        return effects

    def _change(self, runs: Runs, item: Item, whole: Whole) -> Tensor:
        source, target = (read(runs, item, whole, side) for side in (OTHER[self.into], self.into))
        return source.float() - target.float()

    def _gradients(
        self,
        runs: Runs,
        items: Sequence[Item],
        clean_runs: Sequence[Run],
        changes: ByWhole,
        fraction: float,
    ) -> dict[Whole, Tensor]:
        """With that fraction of each change added: a row for each token of each item in turn."""
        added = {
            whole: (fraction * torch.cat(own)).requires_grad_() for whole, own in changes.items()
        }
        edits: list[list[Edit]] = [[] for _ in items]
        for whole, own in changes.items():
            by_item = added[whole].split(list(map(len, own)))
            for item, its_edits, values in zip(items, edits, by_item, strict=True):
                indices = item.indices(position_of(whole), self.into)
                its_edits.append(Edit(whole, indices, values, adds=True))
        variants = [Variant(item, self.into, own) for item, own in zip(items, edits, strict=True)]
        done = beside_clean(run_variants(runs, variants, self.scorer), clean_runs)
        if not any(run.states.requires_grad for run in done):  # no site reaches what is scored
            return {whole: torch.zeros(values.shape) for whole, values in added.items()}
        total = self.scorer.differentiable_scores(self.model, done).sum()
        gradients = torch.autograd.grad(total, list(added.values()), materialize_grads=True)
        checked = [require_finite(each.cpu(), self.model.source) for each in gradients]
        return dict(zip(added, checked, strict=True))
