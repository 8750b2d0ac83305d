"""What experiments are given: sites, positions and sides, checked before the model runs on them."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from numbers import Integral
from operator import attrgetter
from typing import Any

import torch
from torch.nn.functional import normalize

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import (
    InSite,
    MlpHidden,
    Neuron,
    Position,
    Site,
    Sites,
    as_sites,
    require_position,
)
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.text.items import EncodedPair, and_more_pairs
from gps_metrics.experiments.metrics.scoring import Scorer
from gps_metrics.figures.text import listed
from gps_metrics.model import Model

# Sites that are patched or ablated together, each with its position.
SiteGroup = tuple[Site, ...]
_MOST_SITES_NAMED = 6


def require_model(model: object) -> None:
    """Raise unless an experiment's first argument is a model."""
    if not isinstance(model, Model):
        raise CircuitError(
            f"The model is a {type(model).__name__}. "
            "Pass first what load_model gives, and then pairs."
        )


def located(model: Model, sites: Sites, at: Position | None) -> SiteGroup:
    """The sites, checked against the model, each with its own position or else with `at`."""
    require_model(model)
    group = []
    for site in as_sites(sites):
        placed = _placed(site, at)
        require_position(placed.position)
        model.backend.require_editable(site)
        if placed.position is None:
            raise CircuitError(f'{site} has no position. Pass at=, for example at="last".')
        group.append(placed)
    _require_independent([site for site in group if isinstance(site, Direction)])
    _require_apart(group)
    _require_one_encoding([site for site in group if isinstance(site, InSite)])
    return tuple(group)


def _require_apart(group: Sequence[Site]) -> None:
    """A neuron beside all of its layer's would be changed, or counted, twice."""
    wholes = {(site.layer, site.position): site for site in group if isinstance(site, MlpHidden)}
    for site in group:
        if isinstance(site, Neuron) and (whole := wholes.get((site.layer, site.position))):
            raise CircuitError(f"{site} is a part of {whole}. Leave out one of them.")


def _require_one_encoding(sites: Sequence[InSite]) -> None:
    """The parts of one `joint` are set together, and with nothing else in their site.

    Anything else there would be encoded along with them.
    """
    for alike in grouped(sites, key=lambda site: (site.host, site.position)):
        if any(site.joint for site in alike):
            first, *others = grouped(
                alike, key=lambda site: ("part", site.part_of) if site.part_of else site
            )
            if others:
                raise CircuitError(
                    f"{first[0].name} and {others[0][0].name} are in one site, and are not single"
                    " features of one loaded SAE. So they overlap: leave out one of them."
                )


def _require_independent(directions: Sequence[Direction]) -> None:
    """Written one after the other, two that are not at right angles would disturb each other."""
    for first, second in combinations(directions, 2):
        if (first.host, first.position) == (second.host, second.position) and first != second:
            one, other = (normalize(torch.tensor(each.vectors)) for each in (first, second))
            if (one @ other.T).abs().max() > 1e-4:
                raise CircuitError(
                    f"{first.name} and {second.name} overlap, so they cannot be set one by one. "
                    "Give their vectors as the rows of one Direction."
                )


def groups_by_key(
    model: Model, entries: Iterable[Sites], at: Position | None
) -> dict[Hashable, SiteGroup]:
    """A sweep's groups, each under the key that its result will have: a site, or a tuple."""
    given = [entries] if isinstance(entries, Site | str) else list(entries)
    if not given:
        as_sites([])  # which says that there are none
    keys = [entry if isinstance(entry, Site | str) else as_sites(entry) for entry in given]
    # Of siblings, only the first and the last need a check against the model.
    sites = (key for key in keys if isinstance(key, Site))
    numbered = [site for site in sites if type(site.layer) is type(site.index) is int]
    for site in numbered:
        require_position(site.position)
    for siblings in grouped(numbered, key=attrgetter("siblings")):
        for end in (min, max):
            located(model, end(siblings, key=attrgetter("index")), at)
    is_checked = set(map(id, numbered))
    return {
        key: (_placed(key, at),) if id(key) in is_checked else located(model, key, at)
        for key in keys
    }


def _placed(site: Any, at: Position | None) -> Site:
    return site.at(at) if site.position is None else site


def sites_in(groups: Iterable[SiteGroup]) -> list[Site]:
    """All the groups' sites, once each."""
    return list(dict.fromkeys(site for group in groups for site in group))


def position_of(site: Site) -> Position:
    """The position of a site that `located` has given."""
    assert site.position is not None, "sites go through located() first"
    return site.position


def describe(group: SiteGroup) -> str:
    """The first few sites by name, and how many more there are."""
    return listed(list(map(str, group)), _MOST_SITES_NAMED)


def is_a_count(number: object) -> bool:
    """Whether it is a whole number from 1 up."""
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 1


def require_count(argument: str, number: object, of: str = "", least: int = 1) -> None:
    """Raise unless what the user passed as `argument` is a whole number, and at least `least`."""
    if not (is_a_count(number) or (least == 0 and number == 0)):
        raise CircuitError(
            f"{argument}={number!r} is not a number of {of or argument}. Use {least} or more."
        )


def require_side(argument: str, side: str) -> None:
    """Raise unless `side`, which the user passed as `argument`, is one of a pair's prompts."""
    if side not in ("clean", "corrupted"):
        raise CircuitError(
            f'{argument}={side!r} is not a prompt of the pair. Use "clean" or "corrupted".'
        )


def check(
    items: Sequence[EncodedPair],
    sides: Sequence[Side],
    positions: Iterable[Position],
    scorer: Scorer | None = None,
) -> None:
    """Raise for all that is wrong with these prompts and positions, or with scoring them.

    A fault that many items share is reported once.
    """
    distinct = list(dict.fromkeys(positions))
    alike: dict[str, list[str]] = {}
    for item in items:
        try:
            _check_item(item, sides, distinct, scorer)
        except CircuitError as error:
            fault = str(error).removeprefix(f"{item.subject}: ")
            alike.setdefault(fault, []).append(str(error))
    raise_all([messages[0] + and_more_pairs(len(messages) - 1) for messages in alike.values()])


def _check_item(
    item: EncodedPair, sides: Sequence[Side], positions: Sequence[Position], scorer: Scorer | None
) -> None:
    for side in sides:
        item.prompt(side)
        for position in positions:
            item.indices(position, side)
        for position in [*positions, *item.sources] if len(sides) == 2 else ():
            item.require_same_place(position)
        if scorer:
            scorer.passes(item, side)


def require_early_sites(
    items: Sequence[EncodedPair], side: Side, sites: Sequence[Site], scorer: Scorer
) -> None:
    """Raise if in some item every site comes after all the states that the scorer reads."""
    places = {(site.source, position_of(site)) for site in sites}

    def first_changed(item: EncodedPair, source: Position | None, position: Position) -> int:
        keys = [] if source is None else item.positions(side).as_keys(source)
        return max([item.indices(position, side)[0], *keys[:1]])

    def are_too_late(item: EncodedPair) -> bool:
        last_read = max(max(each.indices) for each in scorer.passes(item, side))
        return all(first_changed(item, *place) > last_read for place in places)

    if places and (late := list(filter(are_too_late, items))):
        raise late[0].error(
            f"no site is before the words that the {scorer.name} is of, so the effect can only be"
            ' 0. A word is predicted at the token before it: use at="before NAME", or an earlier'
            f" position.{and_more_pairs(len(late) - 1)}"
        )
