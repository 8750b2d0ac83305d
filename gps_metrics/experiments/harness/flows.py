"""What experiments check about flows, which have a source as well as a position."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Flow, Site
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.model import Model


def marking_sources(model: Model, sites: Iterable[Site]) -> Model:
    """The model, as it has to read prompts for those sites: with each source marked."""
    sources = tuple(dict.fromkeys(site.source for site in sites if site.source is not None))
    return Model(model.backend.marking(sources)) if sources else model


def require_a_way(items: Sequence[EncodedPair], side: Side, sites: Sequence[Site]) -> None:
    """Raise if all the sites are flows that no item's tokens allow."""

    def is_backward(site: Site) -> bool:
        source, prompts = site.source, (item.positions(side) for item in items)
        return source is not None and not any(
            can_flow(each.as_keys(source), each.indices(position_of(site))) for each in prompts
        )

    if sites and all(map(is_backward, sites)):
        raise CircuitError(
            f"{sites[0]} has no token of its source before its target, so it carries nothing. Write"
            " Flow(head, source, target), with the source first."
        )


def can_flow(keys: Sequence[int], queries: Sequence[int]) -> bool:
    """Whether any of the keys is no later than one of the queries. Both are in order."""
    return bool(keys and queries) and keys[0] <= queries[-1]


def require_separate_flows(
    item: EncodedPair, side: Side, edited: Iterable[tuple[Site, Sequence[int]]]
) -> None:
    """Each edit adds to its head what it changes, so a key in two sources would count twice.

    `edited` are sites, each with its token indices.
    """
    flows = [(site.host, indices) for site, indices in edited if type(site.host) is Flow]
    for of_a_head in grouped(flows, key=lambda each: each[0].part_of):
        for (one, its), (other, theirs) in combinations(of_a_head, 2):
            keys = (set(item.positions(side).as_keys(each.source)) for each in (one, other))
            in_both = sorted(set.intersection(*keys)), sorted(set(its) & set(theirs))
            if one.source != other.source and can_flow(*in_both):
                raise item.error(
                    f"{one} and {other} have a token of their sources in common, so it would count"
                    " twice. Leave out one of them."
                )
