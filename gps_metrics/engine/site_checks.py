"""Whether a direction or an SAE's feature suits the model that it is used on."""

from torch import Tensor

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.features import Feature
from gps_metrics.data.sites import InSite
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.text.tokens import Encoder


def require_fit(site: InSite, sample: Tensor, layout: Layout, encoder: Encoder, model: str) -> None:
    """`sample` has the activations of the site that it is in, as [token, feature]."""
    if isinstance(site, Direction):
        _require_direction(site, sample.shape[1], model)
    elif isinstance(site, Feature):
        _require_feature(site, sample, layout, encoder, model)


def _require_direction(direction: Direction, width: int, model: str) -> None:
    if len(direction.vectors[0]) != width:
        raise CircuitError(
            f"{direction.name} has {len(direction.vectors[0])} numbers, and {direction.host} has"
            f" {width} in {model}. Give a vector of that length, or a matrix with such rows."
        )
    # On the real task and weights a control would do nothing, and so pass as any control.
    if direction._search and direction._search.control:
        raise CircuitError(
            f'{direction.name} was found with control="{direction._search.control}", so what it'
            " does in another experiment is no control. Claim its own .interchange_accuracy or"
            " .probe_accuracy. For its vectors alone, use Direction(found.host, found.vectors)."
        )


def _require_feature(
    feature: Feature, sample: Tensor, layout: Layout, encoder: Encoder, model: str
) -> None:
    sae = feature.sae
    # Its site must be one place, whether or not a norm that follows was meant to be in it.
    if (raw := sae.inputs.other_reading) and layout.address(sae.site) != layout.address(raw):
        after = layout.address(sae.site).place.lens_hook
        raise CircuitError(
            f"{sae.source}: sparsify trains on a module's own output, and in this model"
            f' {sae.site} comes after a norm of that. Load it with site="{raw}" for the'
            f" module's output, or with site=\"{after}\" for the norm's."
        )
    if not encoder.is_bos_chosen:
        sae.require_bos(encoder.bos, encoder.tokenizer.bos_token_id is not None, model)
    sae.require_fit(sample, model)
    if feature.number is not None and feature.number not in range(sae.n_features):
        raise CircuitError(
            f"{feature.name} is out of range for {sae.source}: it has features"
            f" 0-{sae.n_features - 1}. Choose one of them."
        )
