"""Reading activations out of a model."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.sweeps import BySite
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.reading import read_all
from gps_metrics.engine.request import Needs, Progress, Runs, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.experiments.harness.arguments import (
    check,
    located,
    position_of,
    require_side,
)
from gps_metrics.experiments.harness.flows import marking_sources
from gps_metrics.experiments.harness.loop import Loop
from gps_metrics.model import Model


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
        one feature for each of its vectors, once those are made orthonormal in their order. A
        `Pattern` has one for each token of the longest prompt, BOS included, and is 0 past its own.
    """
    require_side("on", on)
    placed = {site: located(model, site, at)[0] for site in as_sites(sites)}
    model = marking_sources(model, placed.values())
    items = model.backend.encode(as_pairs(pairs))
    positions = list(dict.fromkeys(map(position_of, placed.values())))
    check(items, [on], positions)

    wholes = list(dict.fromkeys(map(Whole.around, placed.values())))
    by_batch: dict[Site, list[Tensor]] = {key: [] for key in placed}

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Sequence[EncodedPair]:
        # A layer's heads are read together, with a row for each token of each item in turn.
        asked = {at: [(x.prompt(on), x.indices(at, on)) for x in batch] for at in positions}
        on_host = to_host([read_all(runs, whole, asked[position_of(whole)]) for whole in wholes])
        rows = dict(zip(wholes, on_host, strict=True))
        for key, site in placed.items():
            part = model.backend.part_of(site, rows[Whole.around(site)])
            by_batch[key].append(part.to(torch.float32, copy=True))
        progress(len(batch))
        return batch

    Loop(model, items, [on], Needs(wholes)).run("reading", work)
    by_site = BySite[Tensor]()
    for key, site in placed.items():
        rows = require_finite(torch.cat(by_batch.pop(key)), model.source)
        position = position_of(site)
        counts = [len(item.indices(position, on)) for item in items]
        by_site[key] = _by_item(rows, counts) if has_several_tokens(position) else rows
    return by_site


def _by_item(rows: Tensor, counts: list[int]) -> Tensor:
    """[item, token, feature], from the rows of items that have so many tokens each."""
    if len(set(counts)) == 1:
        return rows.unflatten(0, (len(counts), -1))
    return torch.nested.nested_tensor(list(rows.split(counts)), layout=torch.jagged)
