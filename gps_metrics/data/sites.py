"""Places in a model where an activation can be read or replaced. All numbers count from 0."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from gps_metrics.data.errors import CircuitError

Position = str | int

# Each kind of site, by what follows the layer in its name. "{}" stands for a number.
_KINDS: dict[str, type["Site"]] = {}


@dataclass(frozen=True, repr=False)
class Site:
    """A kind of site is a subclass with a `suffix`, by which it prints and is parsed."""

    layer: int
    position: Position | None = field(default=None, kw_only=True)
    suffix: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "suffix" in vars(cls):
            _KINDS[cls.suffix] = cls

    def at(self, position: Position) -> Self:
        """This site at a position of its own, which overrides an experiment's `at=`."""
        return replace(self, position=position)

    @property
    def part(self) -> int:
        """Which of its layer's sites of this kind it is, such as the number of a head."""
        return 0

    @property
    def name(self) -> str:
        """How it prints, without its position."""
        return f"L{self.layer}{self.suffix.format(self.part)}"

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

    suffix = "H{}"


class ResidPost(Site):
    """The residual stream as it leaves a block. Prints as `L5resid`."""

    suffix = "resid"


class AttnOut(Site):
    """What attention adds to the residual stream, after any norm on it. Prints as `L5attn`."""

    suffix = "attn"


class MlpOut(Site):
    """What the MLP adds to the residual stream, after any norm on it. Prints as `L5mlp`."""

    suffix = "mlp"


@dataclass(frozen=True, repr=False)
class Neuron(Site):
    """One of an MLP's hidden units, as its last projection gets it. Prints as `L10N1234`."""

    neuron: int
    suffix = "N{}"

    @property
    def part(self) -> int:
        return self.neuron


class HeadInput(OfHead):
    """Where a path ends. It is that head's alone, even where heads share keys and values."""


class Query(HeadInput):
    """A head's queries, as the end of a path. Prints as `L9H9q`."""

    suffix = "H{}q"


class Key(HeadInput):
    """A head's keys, as the end of a path. Prints as `L9H9k`."""

    suffix = "H{}k"


class Value(HeadInput):
    """A head's values, as the end of a path. Prints as `L9H9v`."""

    suffix = "H{}v"


Sites = Site | str | Iterable[Site | str]


def parse_site(text: str) -> Site:
    """The site that prints as `text`, such as `L23H18`, `L5resid` or `L23H18@last`."""
    name, has_position, position = text.partition("@")
    layer_and_suffix = re.fullmatch(r"L\d+([a-zA-Z]\w*)", name)
    kind = layer_and_suffix and _KINDS.get(re.sub(r"\d+", "{}", layer_and_suffix[1]))
    if not kind or (has_position and not position):
        examples = ", ".join(f"L5{suffix.format(3)}" for suffix in _KINDS)
        raise CircuitError(f"{text!r} is not a site. Write it like {examples} or L5H3@last.")
    site = kind(*map(int, re.findall(r"\d+", name)))
    if not has_position:
        return site
    return site.at(int(position) if re.fullmatch(r"-?\d+", position) else position)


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
