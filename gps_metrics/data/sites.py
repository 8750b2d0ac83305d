"""Places in a model where an activation can be read or replaced. Layers and heads count from 0."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from gps_metrics.data.errors import CircuitError

Position = str | int


@dataclass(frozen=True, repr=False)
class Site:
    layer: int
    position: Position | None = field(default=None, kw_only=True)

    def at(self, position: Position) -> Self:
        """This site at a position of its own, which overrides an experiment's `at=`."""
        return replace(self, position=position)

    @property
    def name(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name if self.position is None else f"{self.name}@{self.position}"


@dataclass(frozen=True, repr=False)
class Head(Site):
    """A head's output: its slice of the attention output projection's input. Prints as `L23H18`."""

    head: int

    @property
    def name(self) -> str:
        return f"L{self.layer}H{self.head}"


@dataclass(frozen=True, repr=False)
class ResidPost(Site):
    """The residual stream as it leaves a block. Prints as `L5resid`."""

    @property
    def name(self) -> str:
        return f"L{self.layer}resid"


Sites = Site | str | Iterable[Site | str]


def parse_site(text: str) -> Site:
    """The site that prints as `text`: `L23H18`, `L5resid`, or either with `@position`."""
    match = re.fullmatch(r"L(\d+)(?:H(\d+)|resid)(?:@(.+))?", text)
    if not match:
        raise CircuitError(f"{text!r} is not a site. Write it like L23H18, L5resid or L23H18@last.")
    layer, head, position = match.groups()
    site = ResidPost(int(layer)) if head is None else Head(int(layer), int(head))
    if position is None:
        return site
    return site.at(int(position) if re.fullmatch(r"-?\d+", position) else position)


def as_sites(sites: Sites) -> tuple[Site, ...]:
    """One site or several, given as objects or names."""
    given = [sites] if isinstance(sites, str) or not isinstance(sites, Iterable) else list(sites)
    if not given:
        raise CircuitError("No sites were given, so there is nothing to measure. Pass at least one.")
    for site in given:
        if not isinstance(site, Site | str):
            raise CircuitError(f"{site!r} is not a site. Use Head(layer, head) or ResidPost(layer).")
    return tuple(parse_site(site) if isinstance(site, str) else site for site in given)
