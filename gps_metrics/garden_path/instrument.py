"""Measurements of the measuring tool itself, for the study's claims I1 to I3."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import SupportsFloat

from gps_metrics.data.inputs.pairs import Pair, TokenId
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Position, Sites
from gps_metrics.engine.request import Needs, Prompt, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    check,
    describe,
    groups_by_key,
    located,
    position_of,
    sites_in,
)
from gps_metrics.experiments.harness.loop import read, sample_of, write
from gps_metrics.experiments.harness.patches import Patches
from gps_metrics.experiments.harness.scores import Intervention, ScoringLoop, Variant
from gps_metrics.experiments.harness.values.kinds import OTHER, OtherPrompt
from gps_metrics.experiments.metrics.answers import LogOdds
from gps_metrics.experiments.metrics.predictions import Prediction
from gps_metrics.experiments.patching import patch
from gps_metrics.model import Model


def log_odds(model: Model, pairs: Iterable[Pair]) -> Measurement:
    """ln P(answer) - ln P(foil) on the clean prompts, from the model's own forward pass."""
    items = model.backend.encode(pairs)
    check(items, ["clean"], [], LogOdds())

    def log_prob(item: EncodedPair, continuation: Prompt) -> float:
        forced = item.continued("clean", continuation)
        logits = model.backend.plain_logits(forced, len(continuation))
        return float(logits.log_softmax(dim=1)[range(len(continuation)), continuation].sum())

    odds = {}
    for item in items:
        answers, foils = (
            [log_prob(item, each) for each in kind] for kind in item.answers_and_foils
        )
        odds[item.name] = fmean(answers) - fmean(foils)
    method = "log odds from a plain forward pass"
    return Measurement(odds, "logits", method, _sample=sample_of(items, ["clean"], answers=True))


def self_patch(
    model: Model, pairs: Iterable[Pair], sites: Iterable[Sites], *, at: Position | None = None
) -> list[Measurement]:
    """The shift, in logits, when each site gets its own activations back: the noise floor."""
    groups = groups_by_key(model, sites, at).values()

    def put_back(group: SiteGroup, runs: Runs, item: EncodedPair) -> Intervention:
        edits = [write(item, site, "clean", read(runs, item, site, "clean")) for site in group]
        return Intervention(edits)

    plans = [(f"self-patch of {describe(group)}", partial(put_back, group)) for group in groups]
    return Patches(model, pairs, sites_in(groups), "clean", "logits").measure(plans)


def left_by_last_state(model: Model, pairs: Iterable[Pair]) -> float:
    """How far from the clean run a patch of the last token's final state stays, at worst.

    It goes by ln P of the answer's first token, since later ones read the rest of the prompt too.
    """

    def first_token(prediction: Prediction) -> SupportsFloat:
        return prediction.answer_log_probs[0]

    shortened = [
        replace(item.pair, answer=TokenId(item.continuations("answer")[0][0]), foil=())
        for item in model.backend.encode(pairs)
    ]
    last_state = model.layers[-1].at("last")
    patched = patch(model, shortened, last_state, unit="logits", metric=first_token)
    return max(abs(scores.patched - scores.clean) for scores in patched.scores.values())


def footprint(
    model: Model, pairs: Iterable[Pair], sites: Sites, *, at: Position | None = None
) -> tuple[Measurement, Measurement]:
    """How far the two prompts' activations at the sites differ, and how far a patch moves logits.

    Both are largest absolute values, the second over both directions. Exact zeros say something
    only on the transformer_lens engine: the fast one shares the tokens that prompts start with.
    """
    group, items, sides = located(model, sites, at), model.backend.encode(pairs), list(OTHER)
    scorer = LogOdds()
    check(items, sides, map(position_of, group), scorer)

    loop = ScoringLoop(model, items, sides, Needs(group), scorer=scorer)
    sources = [OtherPrompt(model, items, group, side) for side in sides]

    def difference_and_effect(runs: Runs, item: EncodedPair) -> tuple[float, float]:
        differences, effects = [], []
        for source in sources:
            for site in group:
                change = source.rows(runs, item, site) - read(runs, item, site, source.side)
                differences.append(float(change.abs().max()))
            patched = Variant(item, source.side, Intervention(source.transplant(runs, item, group)))
            both = loop.run_variants(runs, [Variant(item, source.side), patched])
            before, after = map(float, scorer.scores(model, both))
            effects.append(abs(after - before))
        return max(differences), max(effects)

    seen = loop.observe("comparing", difference_and_effect)
    by_item = {item.name: both for item, both in zip(items, seen, strict=True)}
    differences = {name: difference for name, (difference, _) in by_item.items()}
    effects = {name: effect for name, (_, effect) in by_item.items()}
    return (
        Measurement(differences, "number", f"activation difference at {describe(group)}"),
        Measurement(effects, "logits", f"{describe(group)}, in both directions"),
    )
