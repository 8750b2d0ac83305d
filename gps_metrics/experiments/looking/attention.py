"""Where heads look: between two positions of many pairs, or all over one prompt."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.rows import row_views
from gps_metrics.data.results.sweeps import PlotLabels, Sweep
from gps_metrics.data.sites import Head, Position, Site, as_sites, require_position
from gps_metrics.engine.batching import split
from gps_metrics.engine.numerics.transfers import slice_or_index, take, to_device, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.reading import Tokens
from gps_metrics.engine.request import Needs, Progress, Readout, Request, Runs, Weights, Whole
from gps_metrics.engine.text.items import EncodedPair, and_more_pairs
from gps_metrics.experiments.harness.arguments import check, located, require_side
from gps_metrics.experiments.harness.loop import Loop, sample_of
from gps_metrics.model import Model

# Prompts that share their start add few tokens to a batch, and as many weights as any other.
_WEIGHTS_AT_ONCE = 2**20
_FROM_QUERY = re.compile(r"query(?: *- *(?P<distance>\d+))?")


def attention(
    model: Model,
    pairs: Iterable[Pair],
    head: Head | str,
    *,
    query: Position,
    key: Position,
    on: Side = "clean",
) -> Measurement:
    """The share of `head`'s attention, from 0 to 1, that goes from `query` to `key`.

    `model`, `pairs`, `on` and the two positions are as in `sweep_attention`.
    """
    if len(heads := as_sites(head)) != 1:
        raise CircuitError(f"attention() takes one head, not {len(heads)}. Use sweep_attention.")
    swept = sweep_attention(model, pairs, [heads[0].at(None)], query=query, key=key, on=on)
    (share,) = swept.values()
    return share


def sweep_attention(
    model: Model,
    pairs: Iterable[Pair],
    heads: Iterable[Site | str],
    *,
    query: Position,
    key: Position,
    on: Side = "clean",
) -> Sweep:
    """For each head, the share of its attention, from 0 to 1, that goes from `query` to `key`.

    One pass serves all the heads.

    Args:
        model: what `load_model` gives.
        pairs: the items. They need no answers.
        heads: such as `model.heads`.
        query: the position that attends. Where it has several tokens, they are averaged.
        key: the position that is attended to. Where it has several tokens, they are summed. It may
            be counted from each token of the query: "query-1" is the token before that one, and
            "query" that token itself. A BOS is never such a key. A token that has no key so far
            back is left out of the average, and a prompt in which none has one is refused.
        on: which prompt of each pair is run.
    """
    require_side("on", on)
    require_position(key)
    given = [heads] if isinstance(heads, str) or not isinstance(heads, Iterable) else list(heads)
    patterns = _patterns_of(model, given, query)
    for head in (head for head in as_sites(given) if head.position not in (None, query)):
        raise CircuitError(
            f"{head} has a position of its own, and the query is {query!r}. Pass {head.name}."
        )
    items = model.backend.encode(pairs)
    looks = _looks(items, query, key, on)
    by_head = _shares(model, looks, patterns, on).T.numpy()

    between = f"from {query} to {key}"
    if on != "clean":
        between += f" on the {name_of_side([item.pair for item in items], on)} prompts"
    leaves_some_out = any(len(looks[item].queries) < len(item.indices(query, on)) for item in items)
    how = f"{between}, of the tokens that have such a key" if leaves_some_out else between
    names, sample = [item.name for item in items], sample_of(items, [on], answers=False)
    sample = sample.testing(heads)
    least = fmean(look.must_get_all for look in looks.values())
    most = fmean(look.can_get_any for look in looks.values())

    def measurement(row: int) -> Measurement:
        by_item = dict(zip(names, by_head[row].tolist(), strict=True))
        method = f"attention of {Head(patterns[row].layer, patterns[row].head)} {how}"
        return Measurement(by_item, "share", method, _sample=sample, _range=(least, most))

    rows = row_views(len(patterns), measurement, lambda row: fmean(by_head[row].tolist()))
    swept = Sweep(zip(given, rows, strict=True))
    swept._labels = PlotLabels(f"Attention {between}", "attention")
    return swept


class _Look(NamedTuple):
    """In one prompt: the tokens that attend, and for each its keys, in order."""

    queries: list[int]
    keys: list[list[int]]

    @property
    def must_get_all(self) -> bool:
        """Whether the keys are all that each query can see."""
        both = zip(self.queries, self.keys, strict=True)
        return all(keys[: query + 1] == list(range(query + 1)) for query, keys in both)

    @property
    def can_get_any(self) -> bool:
        """Whether some query can see a key of its own."""
        return any(keys[0] <= query for query, keys in zip(self.queries, self.keys, strict=True))

    def shares(self, weights: Tensor) -> Tensor:
        """From [head, query, key], each head's share."""
        n_keys = weights.shape[2]
        cells = [row * n_keys + key for row, keys in enumerate(self.keys) for key in keys]
        return take(weights.flatten(1).T, cells).sum(dim=0) / len(self.queries)


def _looks(
    items: Sequence[EncodedPair], query: Position, key: Position, side: Side
) -> dict[EncodedPair, _Look]:
    """Each item's, with the positions checked."""
    distance = _distance_from_query(items, query, key)
    check(items, [side], [query, key] if distance is None else [query])

    def look(item: EncodedPair) -> _Look:
        queries = item.indices(query, side)
        if distance is None:
            return _Look(queries, [item.indices(key, side)] * len(queries))
        with_a_key = [token for token in queries if token - distance in item.encoded(side).own]
        return _Look(with_a_key, [[token - distance] for token in with_a_key])

    looks = {item: look(item) for item in items}
    if too_short := [item for item in items if not looks[item].queries]:
        raise too_short[0].error(
            f'key="{key}" lies before the start of the {side} prompt, counted from {query!r}. Use a'
            f" smaller distance, or a later query.{and_more_pairs(len(too_short) - 1)}"
        )
    return looks


def _distance_from_query(
    items: Sequence[EncodedPair], query: Position, key: Position
) -> int | None:
    """How many tokens the key lies before the query; or None, if it is a position like others."""
    counted = _FROM_QUERY.fullmatch(str(key))
    if not counted or all(key in item.pair.positions for item in items):
        return None
    naming_one = [item for item in items if "query" in item.pair.positions]
    if naming_one and query != "query":
        raise naming_one[0].error(
            f'key="{key}" may be counted from its position "query", or from query={query!r}. Give'
            f" that position another name.{and_more_pairs(len(naming_one) - 1)}"
        )
    return int(counted["distance"] or 0)


def _shares(
    model: Model, looks: dict[EncodedPair, _Look], patterns: Sequence[Weights], side: Side
) -> Tensor:
    """[item, head]"""

    def n_weights(item: EncodedPair, _: object) -> int:
        return len(patterns) * len(looks[item].queries) * len(item.prompt(side))

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[Tensor]:
        for some in split(batch, _WEIGHTS_AT_ONCE, n_weights):
            asked = [(item.prompt(side), looks[item].queries) for item in some]
            on_device = [
                looks[item].shares(weights)
                for item, weights in zip(some, _weights(runs, patterns, asked), strict=True)
            ]
            progress(len(some))
            yield from require_finite(torch.stack(to_host(on_device)), model.source)

    return torch.stack(Loop(model, list(looks), [side], Needs(patterns)).run("attention", work))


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


def _patterns_of(model: Model, heads: Sequence[Site | str], query: Position) -> list[Weights]:
    sites = located(model, heads, query)
    for other in (site for site in sites if not isinstance(site, Head)):
        raise CircuitError(f"Only heads attend, and {other.name} is none. Pass Head(layer, head).")
    return [Weights(site.layer, site.part) for site in sites]


def _weights(runs: Runs, patterns: Sequence[Weights], asked: Sequence[Tokens]) -> Iterator[Tensor]:
    """For some queries of each prompt, [head, query, key]. A layer's heads are read together."""
    neighbours = [
        (layer, [pattern.head for pattern in same])
        for layer, same in groupby(patterns, key=Whole.around)
    ]
    layers = list(dict.fromkeys(layer for layer, _ in neighbours))
    requests = [
        Request(prompt, [Readout(at, queries) for at in layers]) for prompt, queries in asked
    ]
    for (prompt, _), answers in zip(asked, runs.answer(requests), strict=True):
        of_layer, parts = dict(zip(layers, answers, strict=True)), []
        for layer, heads in neighbours:
            by_head = of_layer[layer].unflatten(1, (-1, len(prompt))).transpose(0, 1)
            parts.append(to_device(by_head[slice_or_index(by_head, heads)], answers[0].device))
        yield torch.cat(parts).float()
