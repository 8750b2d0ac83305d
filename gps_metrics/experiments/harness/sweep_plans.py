"""A sweep's plans. A layer's heads, or its neurons, share one plan that has a run for each.

So Python plans once for each layer and item, and the cells are rows of tensors.
"""

from collections.abc import Callable, Hashable, Sequence

from gps_metrics.data.sites import Site
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.numerics.transfers import take
from gps_metrics.engine.request import Edit, Runs, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import SiteGroup
from gps_metrics.experiments.harness.scores import Intervention, Plan
from gps_metrics.model import Model


def plans_for_each(
    model: Model, groups: Sequence[SiteGroup], plan_for: Callable[[SiteGroup], Plan], alone: bool
) -> tuple[list[Plan], list[int]]:
    """Plans with a run for each group, and for each of those runs in turn the group's number.

    `plan_for(group)` must also take a `Whole`, unless each group is to be planned `alone`.
    """

    def plan_of(number: int) -> Hashable:
        site, *others = groups[number]
        is_a_part = site.part_of and not (site.joint or others)
        return site.siblings if is_a_part and not alone else number

    plans, rows = [], []
    for numbers in grouped(range(len(groups)), key=plan_of):
        group = groups[numbers[0]]
        if numbers[1:]:
            sites = [groups[number][0] for number in numbers]
            plans.append(_for_each_part(model, sites, plan_for((Whole.around(*group),))))
        else:
            plans.append(plan_for(group))
        rows += numbers
    return plans, rows


def _for_each_part(model: Model, sites: Sequence[Site], of_whole: Plan) -> Plan:
    """In each run, one of the `sites` gets its part of what their whole would."""
    n_parts, parts = model.backend.layout.address(sites[0]).n_parts, [site.part for site in sites]
    are_all = parts == list(range(n_parts))

    def of_each(edit: Edit) -> Edit:
        values = edit.values
        if not callable(values):
            by_part = values.view(len(edit.indices), n_parts, -1).transpose(0, 1)
            values = (by_part if are_all else take(by_part, parts)).flatten(0, 1)
        return Edit(sites[0], edit.indices, values, edit.adds, edit.only_in, sites)

    def plan(runs: Runs, item: EncodedPair) -> Intervention:
        return Intervention(list(map(of_each, of_whole(runs, item).edits)), n_runs=len(sites))

    return plan
