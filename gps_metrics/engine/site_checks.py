"""Whether a direction or a feature suits the model that it is used on."""

from torch import Tensor

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.features import Feature
from gps_metrics.data.sites import InSite


def require_fit(site: InSite, sample: Tensor, model: str) -> None:
    """`sample` has the activations of the site that it is in, as [token, feature]."""
    if isinstance(site, Direction):
        _require_width(site, sample.shape[1], model)
        _refuse_a_control(site)
    elif isinstance(site, Feature):
        site.sae.require_fit(sample, model)
        if site.number is not None and site.number not in range(site.sae.n_features):
            raise CircuitError(
                f"{site.name} is out of range for {site.sae.source}: it has features"
                f" 0-{site.sae.n_features - 1}. Choose one of them."
            )


def _require_width(direction: Direction, width: int, model: str) -> None:
    if len(direction.vectors[0]) != width:
        raise CircuitError(
            f"{direction.name} has {len(direction.vectors[0])} numbers, and {direction.host} has"
            f" {width} in {model}. Give a vector of that length, or a matrix with such rows."
        )


def _refuse_a_control(direction: Direction) -> None:
    """On the real task and weights it would do nothing, and so pass as any control."""
    if direction._search and direction._search.control:
        raise CircuitError(
            f'{direction.name} was found with control="{direction._search.control}", so what it'
            " does in another experiment is no control. Claim its own .interchange_accuracy or"
            " .probe_accuracy. For its vectors alone, use Direction(found.host, found.vectors)."
        )
