"""A direction, or a subspace, in a site's activations; and how it is stored."""

import hashlib
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import parse_json, read_text, save_json, validated
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import InSite, Site, as_sites, parse_site

DirectionMethod = Literal["das", "mean", "probe"]
ControlKind = Literal["task", "weights"]
Vectors = tuple[tuple[float, ...], ...]


class DirectionSearch(BaseModel):
    """How `find_direction` found it, and how it sorts prompts into two classes."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    method: DirectionMethod
    control: ControlKind | None = Field(default=None, exclude_if=operator.not_)
    # The component along the first vector that parts the classes.
    threshold: FiniteFloat
    # If all dev pairs had the same two answers: the one whose prompts lie above the threshold.
    # Otherwise those are the clean prompts.
    upper_answer: str | None = Field(default=None, exclude_if=operator.not_)
    # Dev's pairs came in both orders, so that "clean" was no class.
    counterbalanced: bool = Field(default=False, exclude_if=operator.not_)

    @property
    def has_classes(self) -> bool:
        """Whether it can tell which of a new pair's prompts should lie above the threshold."""
        return self.upper_answer is not None or not self.counterbalanced

    def require_classes(self, direction: object) -> None:
        """Raise unless it `has_classes`."""
        if not self.has_classes:
            raise CircuitError(
                f"{direction} has no probe accuracy: its pairs came in both orders, and did not all"
                " have the same two answers, so no prompt's class is known. Find it on pairs that"
                " put the same class first."
            )


class StoredDirection(BaseModel):
    model_config = ConfigDict(extra="forbid")
    format: int = 1
    site: str
    name: str
    search: DirectionSearch | None = Field(default=None, exclude_if=operator.not_)
    # A digest of each prompt that the search saw.
    chosen_on: list[str] = Field(default=[], exclude_if=operator.not_)
    vectors: list[list[FiniteFloat]]


@dataclass(frozen=True, repr=False, init=False)
class Direction(InSite):
    """A site's component along a vector. It prints as `L8resid:name`.

    The rest of the site is left as it is. The component is taken along the vector made one unit
    long. Several vectors, as rows, give the subspace that they span.
    """

    vectors: Vectors
    label: str

    def __init__(self, site: Site | str, vector: Any, name: str | None = None) -> None:
        (within,) = as_sites([site])
        if isinstance(within, InSite):
            raise CircuitError(f"{within} is a direction already. Pass the site that it is in.")
        vectors = _as_rows(vector, within)
        self._place_in(within, vectors=vectors, label=name or _digest(vectors)[:6])

    def __hash__(self) -> int:
        return hash((self.within, self.position, self.label))

    @property
    def name(self) -> str:
        return f"{self.within.name}:{self.label}"

    @cached_property
    def unique_name(self) -> str:
        return f"{self.within.name}:{_digest(self.vectors)}"

    @property
    def length(self) -> float:
        """Of its first vector. From `find_direction`, how far dev's two classes lie apart on it."""
        return math.hypot(*self.vectors[0])

    @property
    def interchange_accuracy(self) -> Measurement:
        """On the `holdout=` of `find_direction`: that of patching it, averaged over both ways."""
        return self._on_holdout("interchange_accuracy")

    @property
    def probe_accuracy(self) -> Measurement:
        """On the `holdout=` of `find_direction`: the share of pairs that it classifies right."""
        if self._search:
            self._search.require_classes(self)
        return self._on_holdout("probe_accuracy")

    def angle_to(self, other: "Direction") -> float:
        """In degrees, from 0 to 90. Between subspaces it is the largest principal angle."""
        import numpy as np
        from scipy.linalg import subspace_angles  # pytest loads this module in any project

        if len(self.vectors[0]) != len(other.vectors[0]):
            raise CircuitError(f"{self} and {other} are not equally wide, and so have no angle.")
        columns = (np.array(each.vectors).T for each in (self, other))
        return math.degrees(subspace_angles(*columns).max())

    def save(self, path: str | Path) -> None:
        """Write it as JSON, with a digest of the pairs that it was chosen on, and no accuracy."""
        save_json(Path(path).expanduser(), self._stored())

    @classmethod
    def load(cls, path: str | Path) -> "Direction":
        """Read what `save` wrote at `path`."""
        file = Path(path).expanduser()
        stored = validated(file, parse_json(file, read_text(file)), StoredDirection)
        try:
            return cls._from_stored(stored)
        except CircuitError as error:
            raise CircuitError(f"{path}: {error}") from None

    @property
    def _search(self) -> DirectionSearch | None:
        return vars(self).get("search")

    @property
    def _chosen_on(self) -> frozenset[str]:
        return vars(self).get("chosen_on", frozenset())

    @property
    def _measured(self) -> Mapping[str, Measurement]:
        return vars(self).get("measured", MappingProxyType({}))

    def _noting(self, **facts: Any) -> "Direction":
        """An equal direction that has a `search`, is `chosen_on` prompts, or was `measured`."""
        noted = self.at(self.position)
        vars(noted).update(facts)
        return noted

    def _on_holdout(self, measure: str) -> Measurement:
        if measure not in self._measured:
            raise CircuitError(
                f"{self} has no {measure}: only find_direction(..., holdout=) measures one, and"
                " neither a file nor a baseline keeps it. Use probe_accuracy(), or patch(...,"
                " metric=interchange_accuracy) on pairs with an answer and a foil."
            )
        return self._measured[measure]

    def _stored(self) -> StoredDirection:
        return StoredDirection(
            site=str(self.within.at(self.position)),
            name=self.label,
            search=self._search,
            chosen_on=sorted(self._chosen_on),
            vectors=list(map(list, self.vectors)),
        )

    @classmethod
    def _from_stored(cls, stored: StoredDirection) -> "Direction":
        direction = cls(parse_site(stored.site), stored.vectors, stored.name)
        return direction._noting(search=stored.search, chosen_on=frozenset(stored.chosen_on))

    def _repr_html_(self) -> str:
        facts = f"rank {len(self.vectors)}, length {self.length:.3g}"
        on_holdout = "".join(each._repr_html_() for each in self._measured.values())
        return f"<p><strong>{escape(str(self))}</strong>, {facts}</p>{on_holdout}"


def _digest(vectors: Vectors) -> str:
    return hashlib.sha256(repr(vectors).encode()).hexdigest()


def _as_rows(vector: Any, site: Site) -> Vectors:
    """From a list, an array or a tensor, with one axis or two."""
    try:
        listed = vector.tolist() if hasattr(vector, "tolist") else list(vector)
        given = listed if isinstance(listed[0], Iterable) else [listed]
        rows = tuple(tuple(map(float, row)) for row in given)
    except (TypeError, ValueError, IndexError):
        rows = ()
    is_usable = all(any(row) and all(map(math.isfinite, row)) for row in rows)
    if len(set(map(len, rows))) != 1 or not is_usable:
        raise CircuitError(
            f"A direction in {site.name} is all zeros, or not a vector of finite numbers. Pass "
            "one, or a matrix with a vector in each row."
        )
    return rows
