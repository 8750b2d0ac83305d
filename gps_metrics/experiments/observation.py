"""Measurements of unpatched runs."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Head, Position, as_sites
from gps_metrics.engine.batching import split
from gps_metrics.engine.numerics.transfers import take, to_device, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.reading import Tokens
from gps_metrics.engine.request import Needs, Pattern, Progress, Readout, Request, Runs, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import check, located, require_model, require_side
from gps_metrics.experiments.harness.loop import Loop, sample_of
from gps_metrics.experiments.harness.scores import score_items, scored_items, sides_for
from gps_metrics.experiments.metrics.answers import LogOdds
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for
from gps_metrics.experiments.metrics.scoring import how_read
from gps_metrics.model import Model

# Prompts that share their start add few tokens to a batch, and as many weights as any other.
_WEIGHTS_AT_ONCE = 2**20


def logit_diff(
    model: Model, pairs: Iterable[Pair], *, on: Side = "clean", whole_word: bool = False
) -> Measurement:
    """logit(answer) - logit(foil) after each pair's prompt: the clean one, unless `on` says so.

    It is in logits, and positive where the model prefers the answer. For several tokens it is
    ln P(answer) - ln P(foil), which for one is the same. A list of answers or of foils counts by
    its mean. `model` is what `load_model` gives, and `pairs` are the items.

    With `whole_word`, each probability is that of the text and then white space, punctuation or the
    end of the text or turn. `whole_word_logit_diff` is the same as a `metric=`. A pair is always
    scored so if one answer's tokens start another's, so that " swim" does not include " swims".
    """
    return score(model, pairs, metric=LogOdds(whole_word), on=on)


def score(
    model: Model, pairs: Iterable[Pair], *, metric: Metric | None = None, on: Side = "clean"
) -> Measurement:
    """`metric` of the unpatched run of each pair's `on` prompt, in the metric's own unit.

    Without a metric, this is `logit_diff`. `model` is what `load_model` gives, and `pairs` are the
    items.
    """
    require_side("on", on)
    require_model(model)
    scorer = scorer_for(metric)
    model, items = scored_items(model, pairs, scorer)
    sides = sides_for(on, scorer)
    check(items, sides, [], scorer)
    scores = score_items(model, items, sides, scorer, "scoring")
    by_item = {name: by_side[0] for name, by_side in scores.items()}
    prompts = name_of_side([item.pair for item in items], on)
    method = f"{scorer.name} on the {prompts} prompts{how_read(model, items, scorer)}"
    sample = sample_of(items, sides, answers=scorer.reads_answers)
    return Measurement(by_item, scorer.unit, method, _sample=sample, _range=scorer.range)


def unpatched_scores(model: Model, pairs: Iterable[Pair]) -> dict[str, list[float]]:
    """Each pair's clean and corrupted logit difference, from a run that shares their start."""
    items = model.backend.encode(pairs)
    check(items, ["clean", "corrupted"], [], LogOdds())
    return score_items(model, items, ["clean", "corrupted"], LogOdds(), "scoring")


def attention(
    model: Model, pairs: Iterable[Pair], head: Head | str, *, query: Position, key: Position
) -> Measurement:
    """The share of `head`'s attention, from 0 to 1, that goes from `query` to `key`.

    It is measured in `model`, on the clean prompts of the `pairs`. Where a position has several
    tokens, queries are averaged and keys are summed.
    """
    if len(heads := as_sites(head)) != 1:
        raise CircuitError(f"attention() takes one head, not {len(heads)}. Call it once for each.")
    (share,) = attention_by_head(model, pairs, [head], query=query, key=key).values()
    return share


def attention_by_head(
    model: Model,
    pairs: Iterable[Pair],
    heads: Iterable[Head | str],
    *,
    query: Position,
    key: Position,
) -> dict[Head | str, Measurement]:
    """`attention` for each of several `heads`, from one run. The other arguments are the same."""
    heads = list(heads)
    patterns, items = _patterns_of(model, heads, query), model.backend.encode(pairs)
    check(items, ["clean"], [query, key])

    def n_weights(item: EncodedPair, _: object) -> int:
        return len(patterns) * len(item.indices(query, "clean")) * len(item.prompt("clean"))

    def shares(
        runs: Runs, batch: Sequence[EncodedPair], progress: Progress
    ) -> Iterator[list[float]]:
        for some in split(batch, _WEIGHTS_AT_ONCE, n_weights):
            asked = [(item.prompt("clean"), item.indices(query, "clean")) for item in some]
            on_device = [
                take(weights.mean(dim=1).T, item.indices(key, "clean")).sum(dim=0)
                for item, weights in zip(some, _weights(runs, patterns, asked), strict=True)
            ]
            progress(len(some))
            yield from require_finite(torch.stack(to_host(on_device)), model.source).tolist()

    rows = Loop(model, items, ["clean"], Needs(patterns)).run("attention", shares)
    sample = sample_of(items, ["clean"], answers=False)
    least, most = zip(*(_possible_attention(item, query, key) for item in items), strict=True)
    possible = fmean(least), fmean(most)

    def measurement(column: int, pattern: Pattern) -> Measurement:
        by_item = {item.name: row[column] for item, row in zip(items, rows, strict=True)}
        method = f"attention of {Head(pattern.layer, pattern.head)} from {query} to {key}"
        return Measurement(by_item, "share", method, _sample=sample, _range=possible)

    return {head: measurement(column, patterns[column]) for column, head in enumerate(heads)}


def _possible_attention(item: EncodedPair, query: Position, key: Position) -> tuple[bool, bool]:
    """Whether the keys must get all of a head's attention, and whether they can get any."""
    keys, in_sight = set(item.indices(key, "clean")), range(max(item.indices(query, "clean")) + 1)
    return keys.issuperset(in_sight), not keys.isdisjoint(in_sight)


def attention_by_word(
    model: Model, pair: Pair, heads: Iterable[Head | str], *, query: Position, start: int = 0
) -> tuple[list[str], dict[Head, list[float]]]:
    """Where `heads` look from the position `query`, for `claim.plot_words`.

    It gives the words of the `pair`'s clean prompt up to `query`, and for each head of `model` its
    share of attention to each. The text before the character `start` counts as one word, and so
    does an added BOS.
    """
    patterns, (item,) = _patterns_of(model, list(heads), query), model.backend.encode(pair)
    check([item], ["clean"], [query])
    last = item.indices(query, "clean")[-1]
    words = [(text, tokens) for text, tokens in item.words("clean", start) if tokens[0] <= last]

    def shares(runs: Runs, item: EncodedPair) -> dict[Head, list[float]]:
        (on_device,) = _weights(runs, patterns, [(item.prompt("clean"), [last])])
        weights = require_finite(on_device.cpu(), model.source)
        return {
            Head(pattern.layer, pattern.head): [float(row[tokens].sum()) for _, tokens in words]
            for pattern, (row,) in zip(patterns, weights, strict=True)
        }

    (seen,) = Loop(model, [item], ["clean"], Needs(patterns)).observe("attention", shares)
    return [text for text, _ in words], seen


def attention_pattern(
    model: Model, pair: Pair | str, head: Head | str, *, on: Side = "clean"
) -> AttentionPattern:
    """How much `head` attends from each token to each, which a notebook shows as a picture.

    It is read in `model`, on the `on` prompt of one `pair`, or on a plain sentence. To claim a
    weight over many pairs, use `attention`.
    """
    require_side("on", on)
    if len(heads := as_sites(head)) != 1 or not isinstance(pair, Pair | str):
        raise CircuitError("attention_pattern() takes one pair and one head. Call it for each.")
    patterns, (item,) = _patterns_of(model, [head], "all"), model.backend.encode(as_pairs([pair]))
    check([item], [on], [])
    every_token = list(range(len(item.prompt(on))))

    def weights(runs: Runs, item: EncodedPair) -> Tensor:
        ((of_head,),) = _weights(runs, patterns, [(item.prompt(on), every_token)])
        return of_head.cpu()

    (seen,) = Loop(model, [item], [on], Needs(patterns)).observe("attention", weights)
    tokens = [model.backend.text_of([token]) for token in item.encoded(on).tokens]
    return AttentionPattern(heads[0].name, tokens, require_finite(seen, model.source).numpy())


def _patterns_of(model: Model, heads: list[Head | str], query: Position) -> list[Pattern]:
    sites = [site for site in located(model, heads, query) if isinstance(site, Head)]
    if len(sites) < len(heads):
        raise CircuitError(
            f"Only heads attend, and {heads} has another site. Pass Head(layer, head)."
        )
    return [Pattern(site.layer, site.head) for site in sites]


def _weights(runs: Runs, patterns: Sequence[Pattern], asked: Sequence[Tokens]) -> Iterator[Tensor]:
    """For some queries of each prompt, [head, query, key]. A layer's heads are read together."""
    layers = list(dict.fromkeys(map(Whole.around, patterns)))
    places = [(layers.index(Whole.around(pattern)), pattern.head) for pattern in patterns]
    requests = [
        Request(prompt, [Readout(at, queries) for at in layers]) for prompt, queries in asked
    ]
    for (prompt, _), by_layer in zip(asked, runs.answer(requests), strict=True):
        by_head = [each.unflatten(1, (-1, len(prompt))) for each in by_layer]
        device = by_head[0].device
        yield torch.stack([to_device(by_head[n][:, head], device) for n, head in places]).float()


def tokens_at(model: Model, pair: Pair, position: Position, *, on: Side = "clean") -> list[str]:
    """The tokens, as text, that `model` has for the word at `position` in the `pair`'s `on` prompt.

    A patch there uses the last of them, unless it is at "all of" that position.
    """
    return model.backend.encode(pair)[0].pieces_at(position, on)


def require_answers(model: Model, pairs: Iterable[Pair]) -> None:
    """Raise unless this model's tokens can spell every answer and foil. Runs nothing."""
    check(model.backend.encode(pairs), ["clean"], [], LogOdds())
