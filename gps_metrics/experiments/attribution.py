"""Attribution patching: every site's effect, estimated from gradients of the metric."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import InSite, Site, Sites
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.numerics.transfers import as_index, to_device, to_host
from gps_metrics.engine.request import Edit, Progress, Runs, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    describe,
    require_count,
)
from gps_metrics.experiments.harness.patches import Patches, Unit
from gps_metrics.experiments.harness.scores import Intervention, ItemScores, ScoreTable, Variant
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.experiments.metrics.scoring import FinalStates, Scorer
from gps_metrics.model import Model

# For each place and position, [token, feature] for each item.
_ByWhole = dict[Site, list[Tensor]]
# The slope in a run is compared with that a little way off, where its final states have moved by
# this share of their spread. It is flat if it is this many times less steep.
_STEP, _LESS_STEEP = 0.1, 100


class FlatMetric(CircuitError):
    """The metric has next to no gradient where that is taken, whatever the sites' effects are."""


def attribute(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites],
    *,
    at: SweptPositions = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    steps: int = 1,
    source: Model | None = None,
) -> Sweep:
    """Estimate what `sweep` would measure, for any number of sites, from gradients.

    `model`, `pairs`, `sites`, `at`, `into`, `unit`, `metric` and `source`, and the sign, are those
    of `sweep`. Each result is marked as `estimated`. A tuple's is that of its joint patch, which
    takes a backward pass of its own unless its sites are of one layer and kind. The metric must be
    differentiable, and is refused if it is flat where the gradient is taken.

    With one step, a site's estimate is its change between the prompts times the gradient in the
    `into` run: one backward pass for all sites. With more `steps` the gradient is integrated along
    that change, for one layer's sites of one kind at a time. That is closer where the metric
    saturates, and takes `steps` passes for each layer.
    """
    require_count("steps", steps)
    swept = SweptSites(model, pairs, sites, at, into)
    patches = Patches(model, swept.pairs, swept.sites, into, unit, metric, source)
    return swept.result(estimate_each(patches, swept.groups.values(), steps))


def estimate_each(
    patches: Patches, groups: Collection[SiteGroup], steps: int = 1
) -> list[Measurement]:
    """`attribute`, for groups of the patches' sites. It may raise `FlatMetric`."""
    each = list(groups)
    table = _Estimator(patches, each, steps).scores()
    how = "one gradient" if steps == 1 else f"gradients integrated over {steps} steps"
    return patches.as_shifts(
        table, lambda row: f"estimate from {how}: {describe(each[row])}", estimated=True
    )


class _Estimator:
    """It adds a tensor to all of a layer's heads, say, and takes the gradient of that.

    So there is one edit for each layer, however many sites it has.
    """

    def __init__(self, patches: Patches, groups: Sequence[SiteGroup], steps: int) -> None:
        self._patches, self._groups, self._steps = patches, groups, steps
        self._model, self._into, self._values = patches.model, patches.into, patches.values
        self._loop = patches.loop(gradients=True)
        self._wholes = list(dict.fromkeys(map(Whole.around, patches.sites)))
        self._joint_rows = [row for row, group in enumerate(groups) if not _is_a_sum(group)]
        self._sums = _Sums(self._model, groups, leaving_out=set(self._joint_rows))

    def scores(self) -> ScoreTable:
        """Each item's unpatched scores, and its estimated one under each group's patch."""
        loop, rows = self._loop, slice(None)
        table = ScoreTable.empty(loop.sides, len(self._groups), len(loop.items))
        column_of = {item: column for column, item in enumerate(loop.items)}

        def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[None]:
            for item, scores in zip(batch, self._scores_of(runs, batch), strict=True):
                table.set_column(column_of[item], scores, rows)
                progress(1)
                yield

        loop.run("attributing", loop.in_backward_batches(work, self._first_edited))
        return table

    def _scores_of(self, runs: Runs, batch: Sequence[EncodedPair]) -> list[ItemScores]:
        with torch.no_grad():
            self._values.prepare(batch)
            unpatched = self._loop.run_items(runs, batch)
            scores = self._loop.scores_of(unpatched)
        targets = [of_item[0] for of_item in unpatched]
        effects = self._effects(runs, targets)
        for row in self._joint_rows:
            effects[:, row] = self._joint_effects(runs, targets, self._groups[row])
        return [
            each._replace(patched=each.unpatched[self._into] + shifts)
            for each, shifts in zip(scores, effects.numpy(), strict=True)
        ]

    def _first_edited(self, item: EncodedPair) -> int:
        return min(self._values.tokens(item, whole)[0].indices[0] for whole in self._wholes)

    def _require_slope(self, targets: Sequence[FinalStates]) -> None:
        """Several steps leave a flat point behind, so they only need a slope somewhere near."""
        scorer = self._patches.scorer
        if flat := flat_among(self._model, scorer, targets, also_nearby=self._steps > 1):
            remedy = (
                "Use steps=5, patch into the other prompt"
                if self._steps == 1
                else "Use another metric"
            )
            raise FlatMetric(
                f"{flat[0].subject}: {scorer.name} is flat in the {self._into} run, so its "
                f"gradient there says nothing of any site. {remedy}, or measure with sweep."
            )

    def _effects(self, runs: Runs, targets: Sequence[FinalStates]) -> Tensor:
        """[target, group]: the effect on each unpatched run's score, where a group is a sum."""
        changes: _ByWhole = {
            whole: [self._change(runs, target.item, whole) for target in targets]
            for whole in self._wholes
        }
        joined = {whole: torch.cat(by_item) for whole, by_item in changes.items()}
        joined = dict(zip(joined, to_host(list(joined.values())), strict=True))
        on_host = [joined[whole].split(list(map(len, rows))) for whole, rows in changes.items()]
        # Where no site differs, the effect is 0 whatever the slope.
        differs = [any(rows[n].any() for rows in on_host) for n in range(len(targets))]
        self._require_slope(list(compress(targets, differs)))
        if self._steps == 1:
            gradients = self._gradients(runs, targets, changes, fraction=0)
        else:
            gradients = {
                whole: self._integrated(runs, targets, whole, changes) for whole in changes
            }

        effects = torch.zeros(len(targets), len(self._groups), dtype=torch.double)
        for whole, by_item in changes.items():
            n_tokens = list(map(len, by_item))
            self._sums.add_to(effects, whole, joined[whole], gradients[whole], n_tokens)
        return effects

    @torch.no_grad()  # the weights of a user's SAE may ask for gradients
    def _change(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        target = self._values.own_rows(runs, item, site).float()
        return self._values.rows(runs, item, site).to(target) - target

    @property
    def _fractions(self) -> list[float]:
        """Of the change, at which gradients are taken: none of it, or else by the midpoint rule."""
        midpoints = [(step + 0.5) / self._steps for step in range(self._steps)]
        return midpoints if self._steps > 1 else [0]

    def _integrated(
        self, runs: Runs, targets: Sequence[FinalStates], whole: Site, changes: _ByWhole
    ) -> Tensor:
        """The mean gradient along one whole's change."""
        of_whole = {whole: changes[whole]}
        along = [self._gradients(runs, targets, of_whole, x)[whole] for x in self._fractions]
        return torch.stack(along).mean(dim=0)

    def _gradients(
        self, runs: Runs, targets: Sequence[FinalStates], changes: _ByWhole, fraction: float
    ) -> dict[Site, Tensor]:
        """With that fraction of each change added: a row for each token of each item in turn."""
        added = {at: (fraction * torch.cat(rows)).requires_grad_() for at, rows in changes.items()}
        edits: list[list[Edit]] = [[] for _ in targets]
        for whole, by_item in changes.items():
            parts = added[whole].split(list(map(len, by_item)))
            for its_edits, target, rows in zip(edits, targets, parts, strict=True):
                its_edits += self._values.placed(target.item, whole, rows, adds=True)
        gradients = self._slopes(runs, targets, edits, list(added.values()))
        return dict(zip(added, gradients, strict=True))

    def _joint_effects(
        self, runs: Runs, targets: Sequence[FinalStates], group: SiteGroup
    ) -> Tensor:
        """Each site is set, and not added to, so nothing counts again through a later one."""

        def moved(item: EncodedPair, site: Site, fraction: Tensor) -> list[Edit]:
            own = self._values.own_rows(runs, item, site).float()
            rows = own + fraction * self._change(runs, item, site)
            return self._values.placed(item, site, rows)

        slopes = []
        for fraction in self._fractions:
            by_item = torch.full((len(targets),), float(fraction), requires_grad=True)
            edits = [
                [edit for site in group for edit in moved(target.item, site, its_fraction)]
                for target, its_fraction in zip(targets, by_item, strict=True)
            ]
            slopes += self._slopes(runs, targets, edits, [by_item])
        return torch.stack(slopes).mean(dim=0)

    def _slopes(
        self,
        runs: Runs,
        targets: Sequence[FinalStates],
        edits: Sequence[list[Edit]],
        leaves: list[Tensor],
    ) -> list[Tensor]:
        """Of the sum of the targets' scores, each under its `edits`, by the `leaves` of those."""
        variants = [
            Variant(target.item, self._into, Intervention(its_edits), target.clean_run)
            for target, its_edits in zip(targets, edits, strict=True)
        ]
        return self._loop.gradients(runs, variants, leaves)


class _Sums:
    """A group's estimate is change times gradient, summed over its sites' tokens and columns."""

    def __init__(self, model: Model, groups: Sequence[SiteGroup], leaving_out: set[int]) -> None:
        self._backend = model.backend
        # Each site, with the number of its group.
        terms = [
            (site, row)
            for row, group in enumerate(groups)
            if row not in leaving_out
            for site in (dict.fromkeys(group) if group[1:] else group)
        ]
        # For each whole, its sets of siblings: one of them, and each one's index and group.
        self._by_whole: dict[Site, list[tuple[Site, Tensor, Tensor]]] = defaultdict(list)
        for alike in grouped(terms, key=lambda term: term[0].siblings):
            sites, rows = zip(*alike, strict=True)
            parts = as_index([site.index for site in sites])
            self._by_whole[Whole.around(sites[0])].append((sites[0], parts, as_index(rows)))

    def add_to(
        self, effects: Tensor, whole: Site, change: Tensor, gradient: Tensor, n_tokens: list[int]
    ) -> None:
        """`effects` is [item, group]. The others have a row for each token of each item in turn."""
        item_of_row = torch.repeat_interleave(torch.tensor(n_tokens))
        for site, parts, rows in self._by_whole[whole]:
            by_part = [self._backend.siblings_in(site, each) for each in (change, gradient)]
            by_token = (by_part[0] * by_part[1]).sum(dim=2)
            by_item = torch.zeros(len(n_tokens), by_token.shape[1]).index_add(
                0, item_of_row, by_token
            )
            effects.index_add_(1, rows, by_item.index_select(1, parts).double())


def _is_a_sum(group: SiteGroup) -> bool:
    """Whether its sites lie side by side, so that none is in another or passes on its effect."""
    if len(group) == 1:
        return True
    return len({(Whole.around(site), isinstance(site, InSite)) for site in group}) == 1


def flat_among(
    model: Model, scorer: Scorer, runs: Sequence[FinalStates], also_nearby: bool = False
) -> list[EncodedPair]:
    """The items in whose runs the metric is flat: at a minimum or maximum, or on a plateau.

    With `also_nearby`, only those in which it has no gradient at all around that point.
    """
    if not (runs and scorer.can_be_flat):
        return []
    states = [run.states.float() for run in runs]
    here, nearby = (_slopes(model, scorer, runs, at) for at in (states, list(map(_moved, states))))
    is_flat = (here + nearby == 0) if also_nearby else (_LESS_STEEP * here <= nearby)
    return [run.item for run, flat in zip(runs, is_flat, strict=True) if flat]


def _moved(states: Tensor) -> Tensor:
    # By the median, since a few features may be hundreds of times the size of the others.
    step = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    return states + _STEP * states.abs().median() * to_device(step, states.device)


def _slopes(
    model: Model, scorer: Scorer, runs: Sequence[FinalStates], states: Sequence[Tensor]
) -> Tensor:
    """For each run, the length of the metric's gradient if it had those final states."""
    leaves = [each.detach().requires_grad_() for each in states]
    at_leaves = [
        replace(run, states=leaf, clean=run.clean_run)
        for run, leaf in zip(runs, leaves, strict=True)
    ]
    total = scorer.differentiable_scores(model, at_leaves).sum()
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return torch.stack(to_host([each.norm() for each in gradients]))
