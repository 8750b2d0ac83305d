"""Reading activations out of a model."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.by_site import BySite
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.engine.model import Model
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Needs, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.experiments.harness.arguments import (
    as_pairs,
    check,
    located,
    position_of,
    require_side,
)
from gps_metrics.experiments.harness.loop import Loop, read


@torch.inference_mode(False)  # so that what it gives can be used with gradients
def activations(
    model: Model,
    pairs: Iterable[Pair | str],
    sites: Sites,
    *,
    at: Position | None = None,
    on: Side = "clean",
) -> BySite[Tensor]:
    """What the sites hold when the model reads each prompt.

    Args:
        model: what `load_model` gives.
        pairs: the items, or plain sentences.
        sites: one, or several.
        at: the position of each site that has none of its own.
        on: which prompt of each pair is read.

    Returns:
        A dict from each site, or its name, to a float32 tensor on the CPU, of item by feature.
        Under "all" and "all of NAME" it is item by token by feature, without an added BOS; if the
        items differ in their number of tokens, that is a jagged nested tensor. A `Direction` has
        one feature for each of its vectors, once those are made orthonormal in their order.
    """
    require_side("on", on)
    placed = {site: located(model, site, at)[0] for site in as_sites(sites)}
    items = model.encode(as_pairs(pairs))
    check(items, [on], map(position_of, placed.values()))

    def read_sites(runs: Runs, item: EncodedPair) -> dict[Site, Tensor]:
        return {key: read(runs, item, site, on).float().cpu() for key, site in placed.items()}

    by_item = Loop(model, items, [on], Needs(list(placed.values()))).observe("reading", read_sites)
    stacked = BySite[Tensor]()
    for key, site in placed.items():
        rows = [require_finite(of_item.pop(key), model.source) for of_item in by_item]
        stacked[key] = _by_token(rows) if has_several_tokens(position_of(site)) else torch.cat(rows)
    return stacked


def _by_token(rows: list[Tensor]) -> Tensor:
    are_equally_long = len(set(map(len, rows))) == 1
    return (
        torch.stack(rows)
        if are_equally_long
        else torch.nested.nested_tensor(rows, layout=torch.jagged)
    )
