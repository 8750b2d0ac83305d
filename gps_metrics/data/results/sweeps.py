"""What a sweep gives: a measurement for each site."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.results.by_site import BySite, name_of
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.views import data_frame, notebook_views


@dataclass(frozen=True)
class Labels:
    """What its plot says besides the numbers."""

    title: str = "Each site's effect"
    measure: str = ""
    # The prompts' token at a position, and a text for a key's cell of a heatmap.
    tokens: Mapping[Any, str] = field(default_factory=dict)
    cells: Mapping[Any, str] = field(default_factory=dict)


class Sweep(BySite[Measurement]):
    """A dict from each site, or tuple of sites, to its measurement. Names serve as keys too."""

    _labels = Labels()

    def top(self, count: int | None = None) -> "Sweep":
        """The `count` largest in size, of either sign, from the largest down. By default, all."""
        if count is not None and count < 1:
            raise CircuitError(f"top({count}) would leave nothing. Ask for 1 or more.")
        sizes = {key: abs(measured.value) for key, measured in self.items()}
        undefined = [name_of(key) for key, size in sizes.items() if math.isnan(size)]
        raise_all([f"{name} is NaN, so it has no rank. Mend its value." for name in undefined])
        ranked = sorted(sizes, key=lambda key: -sizes[key])
        largest = Sweep((key, self[key]) for key in ranked[:count])
        largest._labels = self._labels
        return largest

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each site: its value and its 95% interval."""
        return data_frame([_row(key, name, self[key]) for key, name in self._names().items()])

    def plot(self, *, curves: bool = False) -> Any:
        """A heatmap of sites by positions, a grid of heads, or curves over layers; or else its
        largest sites. With `curves`, up to 8 positions get a curve each in place of the heatmap.
        """
        return notebook_views().sweep(self, curves)

    def _names(self) -> dict[Any, str]:
        """How each key is shown. Two directions may have one name, and are then numbered."""
        names, times_seen = {}, Counter[str]()
        for key, name in zip(self, map(name_of, self), strict=True):
            times_seen[name] += 1
            names[key] = name if times_seen[name] == 1 else f"{name} ({times_seen[name]})"
        return names

    def _repr_html_(self) -> str:
        return str(notebook_views().sweep_table(self))


def _row(key: Any, name: str, measured: Measurement) -> dict[str, Any]:
    low, high = measured.interval or (None, None)
    return {
        "site": name,
        "layer": getattr(key, "layer", None),
        "head": getattr(key, "head", None),
        "position": getattr(key, "position", None),
        "value": measured.value,
        "low": low,
        "high": high,
        "unit": measured.unit,
        "estimated": measured.estimated,
    }
