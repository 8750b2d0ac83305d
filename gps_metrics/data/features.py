"""A feature of a sparse autoencoder, as a site."""

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import InSite, Site


@dataclass(frozen=True, repr=False, init=False)
class Feature(InSite):
    """What an SAE's encoder gives for one feature. It prints as `L8resid:f161`.

    Changing it adds the decoded change to the SAE's site, so the SAE's error is kept, and ablating
    a feature that is inactive does nothing.

    Patching all the features together patches the whole site, except for the SAE's error. A second
    call of `with_edits` encodes what the first has written.

    Args:
        sae: what `load_sae` gives.
        number: counted from 0. Without one, it is all the features together.
    """

    sae: Any
    number: int | None
    plural = "sae.features"

    def __init__(self, sae: Any, number: int | None = None) -> None:
        if not isinstance(getattr(sae, "site", None), Site) or not hasattr(sae, "digest"):
            raise CircuitError(
                f"Feature() got a {type(sae).__name__}. Pass what load_sae(it, site=...) gives."
            )
        if isinstance(number, bool) or not isinstance(number, Integral | None):
            raise CircuitError(
                f"{number!r:.60} is not a feature's number. Give an int; for several features,"
                " list a Feature for each."
            )
        self._place_in(sae.site, sae=sae, number=None if number is None else int(number))

    @property
    def name(self) -> str:
        return f"{self.within.name}:{'features' if self.number is None else f'f{self.number}'}"

    @property
    def unique_name(self) -> str:
        return f"{self.name} of {self.sae.digest}"

    @property
    def siblings(self) -> Hashable:
        return self if self.number is None else (self.sae, self.position)

    @property
    def index(self) -> int:
        return self.number or 0

    @property
    def joint(self) -> "Feature":
        return Feature(self.sae)

    @property
    def columns(self) -> slice:
        return slice(None) if self.number is None else slice(self.number, self.number + 1)

    @property
    def part_of(self) -> "Feature | None":
        return None if self.number is None else self.joint
