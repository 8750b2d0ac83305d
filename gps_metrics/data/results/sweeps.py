"""What a sweep gives: a measurement for each site."""

from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.views import data_frame, notebook_views


class Sweep(dict[Any, Measurement]):
    """A dict from each site, or tuple of sites, to its measurement. Names serve as keys too."""

    def __missing__(self, key: Any) -> Measurement:
        matches = self._keys_named(key)
        if len(matches) != 1:
            some = ", ".join(map(name_of, (matches or list(self))[:4]))
            raise KeyError(
                f"{name_of(key)} names {len(matches)} of the sweep's sites, such as {some}"
            )
        return self[matches[0]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._keys_named(key)) == 1

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def top(self, count: int | None = None) -> "Sweep":
        """The `count` largest in size, of either sign, from the largest down. By default, all."""
        if count is not None and count < 1:
            raise CircuitError(f"top({count}) would leave nothing. Ask for 1 or more.")
        ranked = sorted(self.items(), key=lambda entry: -abs(entry[1].value))
        return Sweep(ranked[:count])

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each site: its value and its 95% interval."""
        return data_frame([_row(key, measured) for key, measured in self.items()])

    def plot(self) -> Any:
        """A grid of heads or curves over layers, if it is complete; or else its largest sites."""
        return notebook_views().sweep(self)

    def _repr_html_(self) -> str:
        return str(notebook_views().sweep_table(self))

    def _keys_named(self, key: object) -> list[Any]:
        """A site's position need not be named, if that leaves no doubt."""
        name = name_of(key)
        exact = [own for own in self if name_of(own) == name]
        return exact or [own for own in self if name_of(own).partition("@")[0] == name]


def name_of(key: object) -> str:
    """How a sweep's key is shown."""
    return " + ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _row(key: Any, measured: Measurement) -> dict[str, Any]:
    low, high = measured.interval or (None, None)
    return {
        "site": name_of(key),
        "layer": getattr(key, "layer", None),
        "head": getattr(key, "head", None),
        "position": getattr(key, "position", None),
        "value": measured.value,
        "low": low,
        "high": high,
        "unit": measured.unit,
        "estimated": measured.estimated,
    }
