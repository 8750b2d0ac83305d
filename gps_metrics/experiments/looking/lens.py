"""What a model predicts, and what it would if it ended at an earlier layer.

The logit lens is a patch: a layer's output is put in place of the last layer's. So the model's own
final norm and unembedding read it, whatever those are in its family.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.looks import Lens
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.texts import LikeliestTokens, TopTokens
from gps_metrics.data.sites import Position, ResidPost, Site
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Needs,
    Progress,
    Prompt,
    Readout,
    Request,
    Runs,
    no_progress,
)
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.experiments.harness.arguments import (
    check,
    located,
    position_of,
    require_count,
    require_side,
)
from gps_metrics.experiments.harness.loop import Loop, read, sample_of
from gps_metrics.experiments.harness.scores import (
    Intervention,
    Plan,
    ScoringLoop,
    Variant,
    scored_items,
    sides_for,
)
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE
from gps_metrics.experiments.metrics.predictions import Metric, Prediction, scorer_for
from gps_metrics.experiments.metrics.scoring import FinalStates, Scorer, how_read
from gps_metrics.model import Model

# As a share of a final state's length.
_ROUNDING = 0.05


def top_tokens(
    model: Model,
    pairs: Iterable[Pair | str],
    *,
    at: Position = "last",
    on: Side = "clean",
    count: int = 5,
    layer: int | None = None,
) -> TopTokens:
    """The likeliest next tokens after each prompt.

    Args:
        model: what `load_model` gives.
        pairs: the items, or plain sentences.
        at: the token after which they would come.
        on: which prompt of each pair is read.
        count: how many to give.
        layer: read them from this layer's output, as `logit_lens` does.

    Returns:
        For each prompt a list of tokens, as text, which has their `.probabilities` and says whether
        it `.has_answer`. `.count(condition)` makes of them a count to claim.
    """
    require_side("on", on)
    require_count("count", count, of="tokens")
    (site,) = located(model, ResidPost(0 if layer is None else layer), at)
    _require_single_tokens([site])
    items = model.backend.encode(as_pairs(pairs))
    check(items, [on], [at])
    if layer is None:
        loop = Loop(model, items, [on], Needs([site]))
        states = loop.observe("reading", partial(read, site=FINAL_STATE, side=on, at=at))
    else:
        states = _lens_states(model, items, [site], on)
    found = [
        _likeliest(model, item, state, count)[0]._following(
            item.name, item.pair, item.pair._plain(on)
        )
        for item, state in zip(items, states, strict=True)
    ]
    through = "" if layer is None else f", through the logit lens at layer {layer}"
    method = f"The likeliest tokens after {at} in {model.label}{through}{how_read(model, items)}"
    return TopTokens(found, method, sample_of(items, [on], answers=False))


def logit_lens(
    model: Model,
    pairs: Iterable[Pair | str],
    *,
    at: SweptPositions = "last",
    on: Side = "clean",
    metric: Metric | None = None,
) -> Lens:
    """Score each layer's output as if it were the last's: through the final norm and unembedding.

    An answer of several tokens can be read only at "last".

    Args:
        model: what `load_model` gives.
        pairs: the items, or plain sentences.
        at: a position, a list of them, or "each" for every token.
        on: which prompt of each pair is read.
        metric: by default the logit difference. Without foils that is the answer's probability,
            and without answers the probability of that layer's own likeliest token. A metric's
            `prediction.clean` is the model's own at that position of the clean prompt.

    Returns:
        A sweep with a measurement for each `ResidPost`, or for each at each position. For one
        prompt, its heatmap also names each cell's likeliest token.
    """
    require_side("on", on)
    swept = SweptSites(model, as_pairs(pairs), getattr(model, "layers", ()), at, on)
    _require_single_tokens(swept.sites)
    scorer = _scorer_for(metric, swept.pairs)
    model, items = scored_items(model, swept.pairs, scorer)
    sides = sides_for(on, scorer)
    check(items, sides, [], scorer)
    loop = _LensLoop(model, items, sides, swept.sites, scorer, is_users_metric=metric is not None)
    scores = loop.score_plans("looking", loop.plans)

    sample = sample_of(items, [on], answers=scorer.reads_answers)
    how = f"{scorer.name} on the {name_of_side(swept.pairs, on)} prompts, through the logit lens"
    notes = how_read(model, items, scorer)
    measured = swept.result(
        Measurement(
            {name: each.patched[column] for name, each in scores.items()},
            scorer.unit,
            f"{how} at {site}{notes}",
            _sample=sample,
        )
        for column, site in enumerate(swept.sites)
    )
    lens, cells = Lens(measured), {}
    if len(items) == 1 and len(swept.sites) > model.n_layers:
        (states,) = _lens_states(model, items, swept.sites, on)
        likeliest = _likeliest(model, items[0], states, 1)
        cells = {key: top[0] for key, top in zip(lens, likeliest, strict=True)}
    lens._labels = replace(measured._labels, title="Logit lens", measure=scorer.name, cells=cells)
    return lens


def _require_single_tokens(sites: Sequence[Site]) -> None:
    for position in filter(has_several_tokens, map(position_of, sites)):
        raise CircuitError(
            f'at="{position}" is several tokens, and a prediction is made at one. Name one; for'
            ' every token in turn, give logit_lens at="each".'
        )


def _scorer_for(metric: Metric | None, pairs: Sequence[Pair]) -> Scorer:
    if metric is not None or any(pair.foil != () for pair in pairs):
        return scorer_for(metric)
    has_answers = any(pair.answer != () for pair in pairs)
    scorer = scorer_for(_of_the_answer if has_answers else _of_the_likeliest)
    scorer.name = f"probability of the {'answer' if has_answers else 'likeliest token'}"
    scorer.unit = "share"
    return scorer


def _of_the_answer(prediction: Prediction) -> Tensor:
    return prediction._probability_of_any("answer")


def _of_the_likeliest(prediction: Prediction) -> Tensor:
    return prediction.log_probs.max().exp()


class _LensLoop(ScoringLoop):
    """Its `plans` read each of the `sites` through the lens, in the first of the `sides`."""

    def __init__(
        self,
        model: Model,
        items: Sequence[EncodedPair],
        sides: Sequence[Side],
        sites: Sequence[Site],
        scorer: Scorer,
        is_users_metric: bool = False,
    ) -> None:
        self._last_layer = model.layers[-1].at("all")
        super().__init__(model, items, sides, Needs([*sites, self._last_layer]), scorer=scorer)
        self.plans: list[Plan] = [partial(self._to_output, site, sides[0]) for site in sites]
        self._positions = list(map(position_of, sites))
        self._needs_clean_runs = is_users_metric and scorer.compares_with_clean
        self._is_checked = False
        check(items, sides[:1], self._positions)
        if set(self._positions) != {"last"}:
            self._require_next_token_scores()

    def run_items(
        self,
        runs: Runs,
        items: Sequence[EncodedPair],
        plans: Sequence[Plan] = (),
        progress: Progress = no_progress,
    ) -> list[list[FinalStates]]:
        if not self._is_checked:
            self._require_one_way_out(runs, self.scorer.passes(items[0], self.sides[0])[0].tokens)
        by_item = super().run_items(runs, items, plans, progress)
        # A metric compares a lens's prediction with the model's own at the same position.
        earlier = [at for at in dict.fromkeys(self._positions) if at != "last"]
        if not (earlier and self._needs_clean_runs):
            return by_item
        asked = list(product(items, earlier))
        variants = [
            Variant(item, "clean", self._to_output(self._last_layer.at(at), "clean", runs, item))
            for item, at in asked
        ]
        clean_at = dict(zip(asked, self.run_variants(runs, variants), strict=True))
        for item, its_runs in zip(items, by_item, strict=True):
            for number, at in enumerate(self._positions, start=len(self.sides)):
                if at != "last":
                    its_runs[number] = replace(its_runs[number], clean=clean_at[item, at])
        return by_item

    def _to_output(self, site: Site, side: Side, runs: Runs, item: EncodedPair) -> Intervention:
        """Put the site's activations in place of the last layer's, where the score is read."""
        position, edits = position_of(site), []
        for scored in self.scorer.passes(item, side):
            # At the end of the prompt, an answer's later tokens are read through the lens too.
            tokens = scored.indices if position == "last" else item.indices(position, side)
            values = runs.read(scored.tokens, site, tokens)
            edits.append(Edit(self._last_layer, scored.indices, values, only_in=scored.tokens))
        return Intervention(edits)

    def _require_next_token_scores(self) -> None:
        side = self.sides[0]
        for item in self.items:
            last = [len(item.prompt(side)) - 1]
            if any(list(each.indices) != last for each in self.scorer.passes(item, side)):
                raise item.error(
                    f"its {self.scorer.name} is over several tokens or within the prompt, which a"
                    ' lens reads only at="last". Use that, or answers of one token.'
                )

    def _require_one_way_out(self, runs: Runs, prompt: Prompt) -> None:
        """Given the first token's last output, the last token must get its final state."""
        last = [len(prompt) - 1]
        moved = Edit(self._last_layer, last, runs.read(prompt, self._last_layer, [0]))
        ((state,),) = runs.answer([Request(prompt, [Readout(FINAL_STATE, last)], [moved])])
        expected = runs.read(prompt, FINAL_STATE, [0]).float()
        if (state - expected).norm() > _ROUNDING * expected.norm():
            raise CircuitError(
                f"{self.model.source}: its prediction depends on more than its last layer's output"
                " at that token, so it has no logit lens. Patch its layers with sweep instead."
            )
        self._is_checked = True


def _lens_states(
    model: Model, items: Sequence[EncodedPair], sites: Sequence[Site], side: Side
) -> list[Tensor]:
    """For each item, [site, feature]: the final state that each site's activations would give."""
    items = model.backend.encode(replace(item.meant, answer=(), foil=()) for item in items)
    loop = _LensLoop(model, items, [side], sites, scorer_for(_of_the_likeliest))

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[Tensor]:
        for _, *through_lens in loop.run_items(runs, batch, loop.plans, progress):
            yield torch.cat([run.states for run in through_lens])

    return loop.run("looking", work, steps_per_item=1 + len(sites))


@torch.no_grad()
def _likeliest(
    model: Model, item: EncodedPair, states: Tensor, count: int
) -> list[LikeliestTokens]:
    """For each of the item's final states."""
    found, answers = [], _answers_of_one_token(item)
    for some in states.split(ROWS_AT_ONCE):
        by_token = model.backend.logits(some).softmax(dim=1)
        probabilities, numbers = by_token.topk(min(count, by_token.shape[1]))
        for its_numbers, its_probabilities in zip(numbers.tolist(), probabilities, strict=True):
            tokens = LikeliestTokens(model.backend.text_of([number]) for number in its_numbers)
            tokens.probabilities = its_probabilities.tolist()
            tokens._has_answer = not answers.isdisjoint(its_numbers) if answers else None
            found.append(tokens)
    return found


def _answers_of_one_token(item: EncodedPair) -> set[int]:
    """None, unless all are."""
    try:
        answers = item.continuations("answer")
    except CircuitError:
        return set()
    return {tokens[0] for tokens in answers} if max(map(len, answers)) == 1 else set()
