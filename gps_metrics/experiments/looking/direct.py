"""Direct effects: what each part writes along the logit difference, past every later layer."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.results.looks import DirectEffects
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Embed, InHead, InSite, MlpIn, Site, Sites, is_summed_into
from gps_metrics.engine.direct_paths import DirectPaths
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.reading import read_all
from gps_metrics.engine.request import FINAL_STATE, Needs, Progress, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    check,
    describe,
    require_model,
    require_side,
)
from gps_metrics.experiments.harness.loop import Loop, sample_of
from gps_metrics.experiments.harness.swept_sites import SweptSites
from gps_metrics.experiments.metrics.answers import LogOdds
from gps_metrics.experiments.metrics.scoring import how_read
from gps_metrics.experiments.observation import logit_diff
from gps_metrics.model import Model

# A cap that changes the logit difference by more than this share of it gets a warning.
_NOTABLE_CAP = 0.05


def direct_effects(
    model: Model,
    pairs: Iterable[Pair],
    sites: Iterable[Sites] | None = None,
    *,
    on: Side = "clean",
) -> DirectEffects:
    """What each site adds to the logit difference at the last token, through no other part.

    The final norm keeps the scale that it has in the run, and so does any norm after attention. So
    the effects add up, and are not what ablating a site would do. What an edit of the residual
    stream takes out of an earlier site's output is no part of that site's effect.

    The sum is checked on the prompts, to 0.002 logits in float32 and 0.3 in bfloat16. The gates of
    an edit of the stream, as in a clamp or an SAE, stay as they are in the run. Neurons, directions
    and SAE features serve as sites.

    Args:
        model: what `load_model` gives.
        pairs: the items, with answers and foils of one token.
        sites: by default the embedding, every head and every MLP. A tuple's is that of its union.
        on: which prompt of each pair is read.

    Returns:
        A sweep in logits, positive where a site favours the answer. The default sites, `.biases`
        and `.rest` add up to `.total`, which is the logit difference before any cap on the logits.
    """
    require_model(model)
    require_side("on", on)
    entries = [Embed(), *model.heads, *model.mlps] if sites is None else sites
    swept = SweptSites(model, pairs, entries, "last", on)
    _require_writers(swept.sites)
    unions = list(map(_apart, swept.groups.values()))
    items = model.backend.encode(swept.pairs)
    check(items, [on], [], LogOdds())
    weights = {item: _weights_of_tokens(item) for item in items}
    paths = DirectPaths(model.backend, swept.sites, items[0].edited_sites)

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[list[float]]:
        asked = [(item.prompt(on), item.indices("last", on)) for item in batch]
        needed = [*paths.needed, FINAL_STATE]
        rows = to_host([read_all(runs, site, asked) for site in needed])
        seen = {site: its.float() for site, its in zip(needed, rows, strict=True)}
        last_tokens = [item.prompt(on)[-1] for item in batch]
        found = paths.decompose(seen, [weights[item] for item in batch], last_tokens)
        progress(len(batch))
        yield from torch.stack([found.total, found.biases, found.rest, *found.by_site], 1).tolist()

    by_item = Loop(model, items, [on], Needs([*paths.needed, *swept.sites])).run("looking", work)
    total, biases, rest, *by_site = zip(*by_item, strict=True)
    column_of = dict(zip(swept.sites, by_site, strict=True))
    cap = f", before the cap of {paths.logit_cap:g} on the logits" if paths.logit_cap else ""
    how = f"logit difference on the {name_of_side(swept.pairs, on)} prompts{cap}"
    how += how_read(model, items)
    names, sample = [item.name for item in items], sample_of(items, [on], answers=True)

    def measurement(values: Iterable[float], method: str) -> Measurement:
        return Measurement(dict(zip(names, values, strict=True)), "logits", method, _sample=sample)

    def effect(values: Iterable[float], writer: str) -> Measurement:
        return measurement(values, f"direct effect of {writer} on the {how}")

    measured = swept.result(
        effect(map(sum, zip(*map(column_of.__getitem__, union), strict=True)), describe(group))
        for group, union in zip(swept.groups.values(), unions, strict=True)
    )
    effects = DirectEffects(measured)
    effects._labels = replace(measured._labels, title=f"Each site's direct effect{cap}")
    effects.total, effects.biases = measurement(total, how), effect(biases, "the biases")
    effects.rest = effect(rest, "layers without heads, and of edits of the residual stream,")
    if paths.logit_cap:
        _warn_of_cap(effects.total, logit_diff(model, swept.pairs, on=on), model)
    return effects


def _require_writers(sites: Sequence[Site]) -> None:
    for site in sites:
        if isinstance(site.host, MlpIn | InHead) or site.position != "last":
            raise CircuitError(
                f"{site} does not write to the last token's residual stream, and so has no direct"
                " effect. Use path_patch for what goes through later parts."
            )


def _apart(group: SiteGroup) -> list[Site]:
    """Its sites, less those that are within another of them."""
    sites = list(dict.fromkeys(group))
    # One head or neuron stands for its layer's, since there may be thousands.
    totals = {(site.layer, type(site)): site for site in sites if not isinstance(site, InSite)}
    whole_sites = {site.name for site in sites if not isinstance(site, InSite)}

    def is_within_another(site: Site) -> bool:
        is_in_its_host = isinstance(site, InSite) and site.host.name in whole_sites
        return is_in_its_host or any(is_summed_into(site, total) for total in totals.values())

    apart = [site for site in sites if not is_within_another(site)]
    for total in (site for site in apart if isinstance(site, InSite)):
        for site in (site for site in apart if is_summed_into(site, total)):
            raise CircuitError(
                f"{total.name} has a part of what {site.name} writes, so the sum of their effects"
                " would count that twice. Leave out one of them."
            )
    return apart


def _weights_of_tokens(item: EncodedPair) -> dict[int, float]:
    """The logit difference, as a weight on each token's logit."""
    weights: dict[int, float] = {}
    for sign, candidates in zip((1, -1), item.answers_and_foils, strict=True):
        for token, *later in candidates:
            if later:
                raise item.error(
                    "its answer or foil has several tokens, whose log probability is no sum of"
                    " parts. Use answers of one token, or path_patch(direct=True)."
                )
            weights[token] = weights.get(token, 0) + sign / len(candidates)
    return weights


def _warn_of_cap(uncapped: Measurement, capped: Measurement, model: Model) -> None:
    if abs(uncapped.value - capped.value) > _NOTABLE_CAP * abs(uncapped.value):
        message = (
            f"{model.source} caps its logits. Direct effects add up to the {uncapped:.3g} logits"
            f" before the cap, and not to its logit difference of {capped:.3g}. Take shares of"
            " .total."
        )
        warnings.warn(message, CircuitWarning, stacklevel=3)
