"""Places in a model where an activation can be read or replaced. All numbers count from 0."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, Self, cast

from gps_metrics.data.errors import CircuitError

Position = str | int

# Each kind of site, by its name with "{}" in place of each number.
_KINDS: dict[str, type["Site"]] = {}


@dataclass(frozen=True, repr=False)
class Site:
    """A kind of site is a subclass with a `suffix`, by which it prints and is parsed."""

    layer: int
    position: Position | None = field(default=None, kw_only=True)
    prefix: ClassVar[str] = "L{}"
    suffix: ClassVar[str] = ""
    # When in its layer it is computed: what heads read is 0, and the layer's output 5.
    step: ClassVar[int] = 1
    # For a kind that is `part_of` another: what a message calls them all.
    plural: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "suffix" in vars(cls):
            _KINDS[cls.prefix + cls.suffix] = cls

    def at(self, position: Position | None) -> Self:
        """This site at a position of its own, which overrides an experiment's `at=`."""
        return self._with(position=position)

    def _with(self, **fields: Any) -> Self:
        changed = object.__new__(type(self))  # a sweep may place 50,000, and `replace` is slow
        vars(changed).update(vars(self), **fields)
        return changed

    @property
    def part(self) -> int:
        """Which of its layer's sites of this kind it is, such as the number of a head."""
        return 0

    @property
    def source(self) -> Position | None:
        """For a flow, the position that it comes from."""
        return None

    @property
    def siblings(self) -> Hashable:
        """It is equal for sites that lie side by side at one position, as a layer's heads do.

        Those differ only in their `index`, so a sweep checks and computes them together.
        """
        return cast(Hashable, (type(self), self.layer, self.position, self.source))

    @property
    def index(self) -> int:
        """Which of its `siblings` it is."""
        return self.part

    @property
    def host(self) -> "Site":
        """The site that it is a direction or a feature in, or else itself."""
        return self

    @property
    def joint(self) -> "Site | None":
        """All that is computed at once with it, such as every feature of its SAE; else None.

        It has no position. The site is some `columns` of it, and is read and set through it.
        """
        return None

    @property
    def columns(self) -> slice:
        """Where it is in its `joint`."""
        return slice(None)

    @property
    def part_of(self) -> "Site | None":
        """The larger site, without a position, that cannot be replaced and leave this one."""
        return None

    @property
    def depth(self) -> tuple[int, int]:
        """A site can only reach sites of greater depth."""
        return self.layer, self.host.step

    @property
    def name(self) -> str:
        """How it prints, without its position."""
        return (self.prefix + self.suffix).format(self.layer, self.part)

    @property
    def unique_name(self) -> str:
        """Unlike its `name`, which a user may give to two directions, no other site has this."""
        return self.name

    def __repr__(self) -> str:
        return self.name if self.position is None else f"{self.name}@{self.position}"


@dataclass(frozen=True, repr=False)
class OfHead(Site):
    head: int

    @property
    def part(self) -> int:
        return self.head


class Head(OfHead):
    """A head's output: its slice of the input of attention's projection. Prints as `L23H18`."""

    suffix, plural = "H{}", "heads"

    @property
    def part_of(self) -> Site:
        return AttnOut(self.layer)


@dataclass(frozen=True, repr=False)
class Embed(Site):
    """What enters the first layer, with any embedding of the position. Prints as `embed`.

    Gemma-3n and Gemma-4 also give each layer an embedding of the token, which is no part of it.
    """

    layer: int = 0
    prefix = ""
    suffix = "embed"
    step = -1


class ResidPost(Site):
    """The residual stream as it leaves a block. Prints as `L5resid`.

    Where a block has several streams, it is all of them.
    """

    suffix, step = "resid", 5


class AttnOut(Site):
    """What attention adds to the residual stream, after any norm on it. Prints as `L5attn`."""

    suffix = "attn"


class MlpIn(Site):
    """What the MLP reads, after any norm on it. Paths can end here. Prints as `L5mlp_in`."""

    suffix, step = "mlp_in", 2


class MlpOut(Site):
    """What the MLP adds to the residual stream, after any norm on it. Prints as `L5mlp`."""

    suffix, step = "mlp", 4


class RawAttnOut(Site):
    """The attention module's own output: `AttnOut` before any norm. Prints as `L5attn_raw`."""

    suffix = "attn_raw"


class RawMlpOut(Site):
    """The MLP module's own output: `MlpOut` before any norm. Prints as `L5mlp_raw`."""

    suffix, step = "mlp_raw", 4


@dataclass(frozen=True, repr=False)
class Neuron(Site):
    """One of an MLP's hidden units, as its last projection gets it. Prints as `L10N1234`."""

    neuron: int
    suffix, plural = "N{}", "neurons"
    step = 3

    @property
    def part(self) -> int:
        return self.neuron

    @property
    def part_of(self) -> Site:
        return MlpHidden(self.layer)


class MlpHidden(Site):
    """All of an MLP's neurons together. Prints as `L10mlp_hidden`."""

    suffix, step = "mlp_hidden", 3


class InHead(OfHead):
    """What a head's output is computed from. It writes nothing to the residual stream itself."""

    step = 0

    @property
    def part_of(self) -> Site:
        return Head(self.layer, self.head)


class Pattern(InHead):
    """A head's attention weights, from the token at its position. Prints as `L9H9pattern`.

    It has a weight for each of the prompt's tokens, with the BOS. It takes values only from the
    same token index of other prompts, so each row stays a distribution over the keys that it sees.
    """

    suffix, plural = "H{}pattern", "patterns"


class HeadInput(InHead):
    """What a head reads, as attention multiplies it: after any norm and rotary embedding.

    It is that head's alone, even where heads share keys and values. Paths can end here.
    """


class Query(HeadInput):
    """A head's query, which decides where that token looks. Prints as `L9H9q`."""

    suffix, plural = "H{}q", "queries"


class Key(HeadInput):
    """A head's key, by which that token and later ones find it. Prints as `L9H9k`."""

    suffix, plural = "H{}k", "keys"


class Value(HeadInput):
    """A head's value, which that token and later ones take from it. Prints as `L9H9v`."""

    suffix, plural = "H{}v", "values"


@dataclass(frozen=True, repr=False, init=False)
class Flow(OfHead):
    """What one head carries from one position's tokens to another's. Prints as `subject>L9H6@last`.

    It is the part of the head's output at `target` that comes from `source`: the sum, over those
    tokens, of attention weight times value. An edit of it changes the head by as much, and leaves
    what the head takes from other tokens.

    Args:
        head: a `Head`, or its name.
        source: a position. As everywhere, a word is its last token unless it is "all of" it.
            Here "all" and "[start]" include a BOS.
        target: its position. Without one it takes the head's own, or an experiment's `at=`.
    """

    origin: Position
    prefix, suffix, plural = "NAME>L{}", "H{}", "flows"

    def __init__(
        self, head: "Head | str", source: Position, target: Position | None = None
    ) -> None:
        given = parse_site(head) if isinstance(head, str) else head
        if not isinstance(given, Head):
            raise CircuitError(
                f"{head!r:.60} is not a head. Write Flow(Head(9, 6), source, target)."
            )
        if not isinstance(source, str | Integral):
            raise CircuitError(
                f"{source!r:.60} is not one position. For several sources, list a flow from each."
            )
        position = given.position if target is None else target
        vars(self).update(layer=given.layer, head=given.head, origin=source, position=position)

    @property
    def source(self) -> Position:
        return self.origin

    @property
    def part_of(self) -> Head:
        return Head(self.layer, self.head)

    @property
    def name(self) -> str:
        return f"{self.source}>{self.part_of.name}"


@dataclass(frozen=True, repr=False, init=False)
class InSite(Site):
    """What is computed from another site's activations: a direction, or an SAE's feature."""

    within: Site

    def _place_in(self, site: Site, **fields: Any) -> None:
        within = site if site.position is None else site.at(None)
        vars(self).update(layer=site.layer, position=site.position, within=within, **fields)

    @property
    def siblings(self) -> Hashable:
        return self

    @property
    def index(self) -> int:
        return 0

    @property
    def host(self) -> Site:
        return self.within

    @property
    def source(self) -> Position | None:
        return self.within.source

    @property
    def part(self) -> int:
        return self.within.part


Sites = Site | str | Iterable[Site | str]


def parse_site(text: str) -> Site:
    """The site that prints as `text`, such as `L23H18`, `L5resid` or `L23H18@last`."""
    if flow := re.fullmatch(r"([^@]+)>(L\d+H\d+(@.+)?)", text):
        return Flow(flow[2], _parse_position(flow[1]))
    name, has_position, position = text.partition("@")
    kind = "{" not in name and _KINDS.get(re.sub(r"\d+", "{}", name))
    if not kind or (has_position and not position):
        examples = ", ".join(pattern.format(5, 3) for pattern in _KINDS)
        raise CircuitError(f"{text!r} is not a site. Write it like {examples} or L5H3@last.")
    site = kind(*map(int, re.findall(r"\d+", name)))
    if not has_position:
        return site
    return site.at(_parse_position(position))


def _parse_position(text: str) -> Position:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def require_position(position: object) -> None:
    """Raise unless it is one position, or None."""
    if not (position is None or isinstance(position, (str, Integral))):
        raise CircuitError(
            f"{position!r} is not one position. For several, list each site as site.at(position)."
        )


def is_summed_into(part: Site, total: Site) -> bool:
    """Whether at one token, all that the first site writes goes through the second, which differs.

    So it is with a head and its layer's attention, or anything and a later residual stream. A
    direction or a feature counts here as the site that it is in.
    """
    part, total = part.host, total.host
    if part.name == total.name or isinstance(total, ResidPost):
        return part.depth < total.depth
    if part.layer != total.layer:
        return False
    routes = [Head, RawAttnOut, AttnOut], [MlpIn, Neuron, MlpHidden, RawMlpOut, MlpOut]
    return any(
        route.index(type(part)) < route.index(type(total))
        for route in routes
        if {type(part), type(total)} <= set(route)
    )


def as_sites(sites: Sites) -> tuple[Site, ...]:
    """One site or several, given as objects or names."""
    given = [sites] if isinstance(sites, str) or not isinstance(sites, Iterable) else list(sites)
    if not given:
        raise CircuitError(
            "No sites were given, so there is nothing to measure. Pass at least one."
        )
    for site in given:
        if not isinstance(site, Site | str):
            raise CircuitError(
                f"{site!r} is not a site. Use Head(layer, head), ResidPost(layer) or the like."
            )
    return tuple(parse_site(site) if isinstance(site, str) else site for site in given)
