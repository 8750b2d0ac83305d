"""Measurements of the measuring tool itself."""

from collections.abc import Iterable
from functools import partial

from gps_metrics.data.measurement import Measurement
from gps_metrics.data.pairs import Pair
from gps_metrics.data.sites import Position, Sites
from gps_metrics.experiments.patching import OTHER, groups_by_key, measure_patches, transplant
from gps_metrics.experiments.running import Group, check, contents, describe, located, observe, position_of, read, write
from gps_metrics.models.architecture import measuring
from gps_metrics.models.engine import Edit, Runs, Variant
from gps_metrics.models.model import Model
from gps_metrics.models.plain import plain_logits, require_finite
from gps_metrics.models.tokens import Item


def log_odds(model: Model, pairs: Iterable[Pair]) -> Measurement:
    """ln P(answer) - ln P(foil) on the clean prompts, from the model's own forward pass: no engine."""
    items = model._items(pairs)
    check(items, ["clean"], [], answers=True)
    odds = {}
    with measuring(model.module):
        for item in items:
            logits = require_finite(plain_logits(model.module, item.prompt("clean")), model.source)
            answers, foils = (logits.log_softmax(dim=0)[tokens].mean() for tokens in item.answer_tokens)
            odds[item.name] = float(answers - foils)
    return Measurement(odds, "logits", "log odds from a plain forward pass", _contents=contents(items))


def self_patch(
    model: Model, pairs: Iterable[Pair], sites: Iterable[Sites], *, at: Position | None = None
) -> list[Measurement]:
    """The shift, in logits, when each site gets its own activations back: the engine's noise floor."""
    groups = groups_by_key(model, sites, at).values()

    def put_back(group: Group, runs: Runs, item: Item) -> list[Edit]:
        return [write(item, site, "clean", read(runs, item, site, "clean")) for site in group]

    plans = [(f"self-patch of {describe(group)}", partial(put_back, group)) for group in groups]
    return measure_patches(model, pairs, [site for group in groups for site in group], plans, "clean", "logits")


def footprint(
    model: Model, pairs: Iterable[Pair], sites: Sites, *, at: Position | None = None
) -> tuple[Measurement, Measurement]:
    """How far the two prompts' activations at the sites differ, and how far patching them moves the logits.

    Both are largest absolute values, the second over both directions. Exact zeros say something only
    on the transformer_lens engine: the fast one shares the tokens that prompts have in common.
    """
    group, items = located(model, sites, at), model._items(pairs)
    check(items, list(OTHER), [position_of(site) for site in group], answers=True)

    def look(runs: Runs, item: Item) -> tuple[float, float]:
        gaps = [read(runs, item, site, "clean") - read(runs, item, site, "corrupted") for site in group]
        variants = [Variant(item.prompt(side)) for side in OTHER]
        variants += [Variant(item.prompt(side), transplant(group, side, runs, item)) for side in OTHER]
        scores = model._logit_diffs(runs.finish(variants, lambda _: None), item)
        shifts = abs(scores[2] - scores[0]), abs(scores[3] - scores[1])
        return max(float(gap.abs().max()) for gap in gaps), max(shifts)

    seen = observe(model, items, list(OTHER), "comparing", look)
    gaps, shifts = (dict(zip([item.name for item in items], each, strict=True)) for each in zip(*seen, strict=True))
    return (
        Measurement(gaps, "number", f"activation difference at {describe(group)}"),
        Measurement(shifts, "logits", f"{describe(group)}, in both directions"),
    )
