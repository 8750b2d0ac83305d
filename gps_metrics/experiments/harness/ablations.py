"""What all ablations share, of sites, nodes and edges: the clean prompts, with values put in."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from statistics import fmean

import numpy as np

from gps_metrics.data.fills import MeanBy
from gps_metrics.data.inputs.pairs import Pair, Side, listed
from gps_metrics.data.results.item_mean import Scores
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.rows import row_views
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Edit, Needs, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    check,
    position_of,
    require_early_sites,
)
from gps_metrics.experiments.harness.flows import require_a_way
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.experiments.harness.scores import (
    Intervention,
    Plan,
    ScoreTable,
    ScoringLoop,
    scored_items,
)
from gps_metrics.experiments.harness.sweep_plans import plans_for_each
from gps_metrics.experiments.harness.values.choosing import Fill, values_for
from gps_metrics.experiments.harness.values.given import Given
from gps_metrics.experiments.harness.values.kinds import from_token
from gps_metrics.experiments.harness.values.means import Means
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for
from gps_metrics.experiments.metrics.scoring import how_read
from gps_metrics.model import Model


class Ablations:
    """Of some of the `sites`, or with `edges` of the edges from them.

    `to`, `over` and `metric` are as in `ablate`. `named` are other sites whose positions are used.
    """

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        sites: Sequence[Site],
        to: Fill,
        over: Iterable[Pair] | None,
        metric: Metric | None,
        *,
        named: Iterable[Site] = (),
        edges: bool = False,
    ) -> None:
        scorer = scorer_for(metric)
        model, items = scored_items(model, pairs, scorer, sites)
        check(items, ["clean"], map(position_of, [*sites, *named]), scorer)
        require_early_sites(items, "clean", sites, scorer)
        require_a_way(items, "clean", sites)
        over = None if over is None else listed(over)
        self.values = values = values_for(model, items, sites, to, over)
        needs = Needs(values.edited_for(sites), edges=edges)
        self.loop = ScoringLoop(
            model, values.items, ["clean"], needs, scorer=scorer, read_sides=values.read_sides
        )
        sides: list[Side] = ["clean", *values.read_sides]
        self.sample = sample_of(values.items, sides, answers=scorer.reads_answers)
        pool = to._over if isinstance(to, Means) else over
        if pool or isinstance(to, MeanBy):
            pool, column = pool or [item.pair for item in items], getattr(to, "column", None)
            # Only a resample depends on the pool's order.
            self.sample = self.sample.drawing_on(pool, column, bool(values.read_sides))
        # How a measurement's method ends.
        self.how = f"to {values.description}{values.alignment}{scorer.by_name}"
        self.how += how_read(model, items, scorer)

    def plan(self, sites: Sequence[Site], named: Sequence[Site] = (), only: bool = False) -> Plan:
        """To ablate the sites, except where they are among the `named`; or `only` there.

        A named site is that site at the tokens of its own position.
        """
        return partial(self._switch_off, sites, named, only)

    def of_all(self, runs: Runs, item: EncodedPair) -> list[Edit]:
        """The edits that ablate all its sites."""
        sites = self.loop.needs.sites
        edits = self.values.edits(runs, item, sites)
        return from_token(self.values.first_changed(item, sites), runs, edits)

    def changes(
        self, groups: Sequence[SiteGroup], kept: SiteGroup, methods: Sequence[str]
    ) -> list[Measurement]:
        """Of the score, when each group alone is ablated, except where it is `kept`."""
        # What is kept, and what the user gives, goes by the single site.
        alone = bool(kept) or isinstance(self.values, Given)
        plan_for, edited = partial(self.plan, named=kept), list(map(self.values.edited_for, groups))
        plans, rows = plans_for_each(self.loop.model, edited, plan_for, alone)
        table = self.loop.score_plans("ablating", plans, self.values, rows)
        intact, left_in = self._measurements(table)
        unpatched = np.array(table.unpatched["clean"])
        return row_views(
            len(groups),
            lambda row: change(intact, left_in(row), methods[row]),
            lambda row: fmean((table.patched[row] - unpatched).tolist()),
        )

    def scores(self, plans: Sequence[Plan]) -> list[Measurement]:
        """The intact score of each item, and then its score under each plan."""
        intact, left_in = self._measurements(self.loop.score_plans("ablating", plans, self.values))
        return [intact, *map(left_in, range(len(plans)))]

    def _measurements(self, table: ScoreTable) -> tuple[Measurement, Callable[[int], Measurement]]:
        """The intact score, and a function that gives a row's. Neither refers to the model."""
        intact, scorer, sample = table.unpatched["clean"], self.loop.scorer, self.sample
        names, unit, limits = [item.name for item in self.loop.items], scorer.unit, scorer.range

        def measurement(left: list[float]) -> Measurement:
            scores = dict(zip(names, map(Scores, intact, repeat(None), left), strict=True))
            by_item = dict(zip(names, left, strict=True))
            return Measurement(by_item, unit, scores=scores, _sample=sample, _range=limits)

        of_intact = measurement(intact)
        if scorer.is_0_when_clean:
            of_intact = replace(of_intact, _range=(0.0, 0.0))
        return of_intact, lambda row: measurement(table.patched[row].tolist())

    def _switch_off(
        self,
        sites: Sequence[Site],
        named: Sequence[Site],
        only: bool,
        runs: Runs,
        item: EncodedPair,
    ) -> Intervention:
        tokens_named: dict[str, set[int]] = defaultdict(set)
        for site in named:
            tokens_named[site.unique_name].update(item.indices(position_of(site), "clean"))
        edits: list[Edit] = []
        # A token is ablated once, by the last site that has it: noise or a function would add up.
        tokens_done: dict[str, set[int]] = defaultdict(set)
        for site in reversed(sites):
            name = site.unique_name
            tokens = set(item.indices(position_of(site), "clean")) - tokens_done[name]
            tokens = tokens & tokens_named[name] if only else tokens - tokens_named[name]
            if tokens:
                tokens_done[name] |= tokens
                edits += [edit.only_at(tokens) for edit in self.values.edits(runs, item, [site])]
        return Intervention(from_token(self.values.first_changed(item, sites), runs, edits[::-1]))


def change(intact: Measurement, left: Measurement, method: str) -> Measurement:
    """What is `left` of the score, less the `intact` one."""
    return replace(left - intact, method=method, scores=left.scores)
