"""What all patches share: a target, a source, and the shift of the score toward the source's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.results.item_mean import Scores
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.rows import row_views
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import Needs, Progress, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    check,
    describe,
    position_of,
    require_early_sites,
    require_side,
)
from gps_metrics.experiments.harness.flows import marking_sources, require_a_way
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.experiments.harness.scores import (
    Intervention,
    Plan,
    Route,
    ScoreTable,
    ScoringLoop,
    Variant,
    scored_items,
    sides_for,
)
from gps_metrics.experiments.harness.sweep_plans import plans_for_each
from gps_metrics.experiments.harness.values.kinds import (
    OTHER,
    ActivationValues,
    OtherModel,
    OtherPrompt,
)
from gps_metrics.experiments.metrics.interchange import interchanged, require_a_task
from gps_metrics.experiments.metrics.predictions import Metric, interchange_accuracy, scorer_for
from gps_metrics.experiments.metrics.scoring import FinalStates, how_read
from gps_metrics.model import Model, after_document_start

Unit = Literal["share", "logits", "raw"]
Value = TypeVar("Value")


class Patches:
    """Of some of the `sites`, into one prompt of each pair. The arguments are those of `patch`."""

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        sites: Sequence[Site],
        into: Side,
        unit: Unit,
        metric: Metric | None = None,
        source: Model | None = None,
    ) -> None:
        require_side("into", into)
        _require_arguments(unit, source, metric)
        self._counts_interchanges = metric is interchange_accuracy
        self.scorer = scorer_for(None if self._counts_interchanges else metric)
        # What holds for a site holds for its siblings, so one of them stands for all.
        sites = list({site.siblings: site for site in sites}.values())
        model, self.items = scored_items(model, pairs, self.scorer, sites)
        source = after_document_start(source) if source and model.backend.document_start else source
        self.model, self._source = model, (source := source and marking_sources(source, sites))
        self.sites, self.into, self._unit = sites, into, unit
        self._sides = sides_for(into, self.scorer) if source else [into, OTHER[into]]
        check(self.items, [into] if source else self._sides, map(position_of, sites), self.scorer)
        self.values: ActivationValues = (
            OtherModel(model, source, self.items, sites, into, self.scorer)
            if source
            else OtherPrompt(model, self.items, sites, into)
        )
        require_early_sites(self.items, into, sites, self.scorer)
        require_a_way(self.items, into, sites)
        for item in self.items if unit == "share" and not source else ():
            self.scorer.require_one_measure(item)
        self._sources_scores = self._scores_of(source) if source else None

    def plan(self, group: SiteGroup) -> Plan:
        """To give those sites the source's values."""
        return lambda runs, item: Intervention(self.values.transplant(runs, item, group))

    def measure_each(
        self, groups: Iterable[SiteGroup], route: Route | None = None, end: str = ""
    ) -> list[Measurement]:
        """The shift when each group alone is patched. Its description has that `end`."""
        each = list(groups)
        if route:
            check(self.items, [self.into], map(position_of, route.sites))
        plans, rows = plans_for_each(self.model, each, self.plan, alone=False)
        table = self.loop(route).score_plans("patching", plans, self.values, rows)
        return self.as_shifts(table, lambda row: describe(each[row]) + end)

    def measure(self, plans: Sequence[tuple[str, Plan]]) -> list[Measurement]:
        """The shift under each plan, which comes with its description."""
        descriptions = [description for description, _ in plans]
        table = self.loop().score_plans("patching", [plan for _, plan in plans], self.values)
        return self.as_shifts(table, descriptions.__getitem__)

    def loop(self, route: Route | None = None, gradients: bool = False) -> ScoringLoop:
        """Over the items, with the target as the first side."""
        if gradients and self._counts_interchanges:
            raise CircuitError(
                "interchange_accuracy is a count, and has no gradient. Use a plain sweep."
            )
        needs = Needs([*self.sites, *(route.sites if route else ())], gradients)
        return ScoringLoop(
            self.model, self.items, self._sides, needs, scorer=self.scorer, route=route
        )

    def as_shifts(
        self, table: ScoreTable, description_of: Callable[[int], str], estimated: bool = False
    ) -> list[Measurement]:
        """A measurement for each row of patched scores.

        They outlive the model, so nothing that makes them later may refer to it.
        """
        into, unit, names = self.into, self.scorer.unit, [item.name for item in self.items]
        sample = sample_of(self.items, self._sides, answers=self.scorer.reads_answers)
        targets = table.unpatched[into]
        # Another model's score stands where the other prompt's would.
        sources = self._sources_scores or table.unpatched[OTHER[into]]
        clean, corrupted = (targets, sources) if into == "clean" else (sources, targets)
        how = f"{self._direction}{self.values.alignment}{self.scorer.by_name}"
        how += how_read(self.model, self.items, self.scorer)
        least, most = self.scorer.range
        unpatched = np.array(targets)

        def by_item(values: Iterable[Value]) -> dict[str, Value]:
            return dict(zip(names, values, strict=True))

        def shift(row: int) -> Measurement:
            patched = table.patched[row]
            return Measurement(
                by_item((patched - unpatched).tolist()),
                unit,
                f"{description_of(row)}, {how}",
                by_item(map(Scores, clean, corrupted, patched.tolist())),
                _sample=sample,
                _range=(least - most, most - least),
                estimated=estimated,
            )

        def mean_shift(row: int, divisor: float = 1) -> float:
            return fmean(((table.patched[row] - unpatched) / divisor).tolist())

        n_rows = len(table.patched)
        if self._counts_interchanges:
            require_a_task(shift(0), into)
            return [interchanged(shift(row), into) for row in range(n_rows)]
        if self._unit != "share":
            return row_views(n_rows, shift, mean_shift)
        between = "models" if self._source else "prompts"
        gaps = by_item((sources - unpatched).tolist())
        gap = Measurement(gaps, unit, f"The gap between the {between}", _sample=sample)
        gap._require_a_divisor()

        def share(row: int) -> Measurement:
            return replace(shift(row)._over(gap, sample), _divisor="gap")

        return row_views(n_rows, share, partial(mean_shift, divisor=gap.value))

    @property
    def _direction(self) -> str:
        pairs = [item.pair for item in self.items]
        target, other = (name_of_side(pairs, side) for side in (self.into, OTHER[self.into]))
        if self._source:
            return f"from {self._source.label} into {self.model.label}, on the {target} prompts"
        return f"from {other} into {target}"

    def _scores_of(self, source: Model) -> list[float]:
        """Another model's, on the same prompts. A metric's `prediction.clean` is the target's."""
        items = source.backend.encode(item.pair for item in self.items)
        loop = ScoringLoop(source, items, [self.into], scorer=self.scorer)
        clean_of = dict(zip(items, self._clean_runs(), strict=True))

        def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterable[float]:
            variants = [Variant(item, self.into, clean=clean_of[item]) for item in batch]
            done = loop.run_variants(runs, variants, progress)
            return self.scorer.numbers(source, done)

        return loop.run("scoring the source", work)

    def _clean_runs(self) -> Sequence[FinalStates | None]:
        """The target model's, if the metric has a use for them."""
        if not self.scorer.compares_with_clean:
            return [None] * len(self.items)
        loop = ScoringLoop(self.model, self.items, ["clean"], scorer=self.scorer)
        return loop.run_quietly(
            lambda runs, batch, _: [run for (run,) in loop.run_items(runs, batch)]
        )


def _require_arguments(unit: str, source: object, metric: object) -> None:
    if metric is interchange_accuracy and (unit != "share" or source is not None):
        raise CircuitError(
            "interchange_accuracy is the share of pairs that get the other prompt's answer. Leave"
            " out unit= and source=."
        )
    if unit not in ("share", "logits", "raw"):
        raise CircuitError(
            f'unit={unit!r} is not a unit. Use "share", or "logits" or "raw" for the shift itself.'
        )
    if not isinstance(source, Model | None):
        raise CircuitError(
            f"source={source!r:.60} is not a model. Pass what load_model gives; to choose the "
            "prompt that is patched, use into=."
        )
