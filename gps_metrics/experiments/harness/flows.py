"""What experiments check about flows, which have a source as well as a position."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Flow, Site
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.request import Edit
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.model import Model


def marking_sources(model: Model, sites: Iterable[Site]) -> Model:
    """The model, as it has to read prompts for those sites: with each source marked."""
    sources = tuple(dict.fromkeys(site.source for site in sites if site.source is not None))
    return Model(model.backend.marking(sources)) if sources else model


def require_a_way(items: Sequence[EncodedPair], side: Side, sites: Sequence[Site]) -> None:
    """Raise if all the sites are flows from a later token to an earlier one, in every item."""

    def is_backward(site: Site) -> bool:
        source, target = site.source, position_of(site)
        return source is not None and all(
            item.indices(source, side)[0] > item.indices(target, side)[-1] for item in items
        )

    if sites and all(map(is_backward, sites)):
        raise CircuitError(
            f"{sites[0]} goes from a later token to an earlier one, so it carries nothing. Write"
            " Flow(head, source, target), with the source first."
        )


def require_separate_flows(item: EncodedPair, side: Side, edits: Sequence[Edit]) -> None:
    """Each edit adds to its head what it changes, so a key in two sources would count twice."""
    replacing = [edit for edit in edits if type(edit.site.host) is Flow and not edit.adds]
    for of_a_head in grouped(replacing, key=lambda edit: edit.site.host.part_of):
        for one, other in combinations(of_a_head, 2):
            sources = {one.site.source, other.site.source}
            keys = [key for at in sources if at is not None for key in item.indices(at, side)]
            last_query = max(set(one.indices) & set(other.indices), default=-1)
            if any(keys.count(key) > 1 for key in keys if key <= last_query):
                raise item.error(
                    f"{one.site} and {other.site} have a token of their sources in common, so it"
                    " would count twice. Leave out one of them."
                )
