"""Measurements of unpatched runs."""

from collections.abc import Iterable

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.measurement import Measurement
from gps_metrics.data.pairs import Pair, Side, name_of_side
from gps_metrics.data.sites import Head, Position, as_sites
from gps_metrics.experiments.metrics import Metric, name_of, unit_of
from gps_metrics.experiments.running import check, contents, intervene, located, observe, require_side
from gps_metrics.models.engine import Runs
from gps_metrics.models.model import Model
from gps_metrics.models.plain import require_finite
from gps_metrics.models.tokens import Item


def logit_diff(model: Model, pairs: Iterable[Pair], *, on: Side = "clean") -> Measurement:
    """logit(answer) - logit(foil) at the last token, in logits; a list counts by its mean logit."""
    return score(model, pairs, on=on)


def score(model: Model, pairs: Iterable[Pair], *, metric: Metric | None = None, on: Side = "clean") -> Measurement:
    """A metric of the unpatched runs."""
    require_side("on", on)
    items = model._items(pairs)
    sides: list[Side] = [on, "clean"] if metric and on != "clean" else [on]
    check(items, sides, [], answers=metric is None)
    scores = intervene(model, items, sides, "scoring", [], metric)
    by_item = {item.name: row[0] for item, row in zip(items, scores, strict=True)}
    prompts = name_of_side([item.pair for item in items], on)
    method = f"{name_of(metric)} on the {prompts} prompts"
    return Measurement(by_item, unit_of(metric), method, _contents=contents(items))


def unpatched_scores(model: Model, pairs: Iterable[Pair]) -> dict[str, list[float]]:
    """Each pair's clean and corrupted logit difference, from one run in which they share their start."""
    items = model._items(pairs)
    check(items, ["clean", "corrupted"], [], answers=True)
    scores = intervene(model, items, ["clean", "corrupted"], "scoring", [])
    return {item.name: both for item, both in zip(items, scores, strict=True)}


def attention(model: Model, pairs: Iterable[Pair], head: Head | str, *, query: Position, key: Position) -> Measurement:
    """The share of a head's attention that goes from `query` to `key`, on the clean prompts."""
    if len(heads := as_sites(head)) != 1:
        raise CircuitError(f"attention() takes one head, not {len(heads)}. Call it once for each.")
    (found,) = attention_by_head(model, pairs, [head], query=query, key=key).values()
    return found


def attention_by_head(
    model: Model, pairs: Iterable[Pair], heads: Iterable[Head | str], *, query: Position, key: Position
) -> dict[Head | str, Measurement]:
    """`attention` for several heads, from one run. Under "all", queries are averaged and keys summed."""
    heads = list(heads)
    sites, items = _heads(model, heads, query), model._items(pairs)
    check(items, ["clean"], [query, key], answers=False)

    def weights(runs: Runs, item: Item) -> list[float]:
        queries, keys = item.indices(query, "clean"), item.indices(key, "clean")
        patterns = [runs.attention(item.prompt("clean"), site)[queries][:, keys] for site in sites]
        return [float(require_finite(each.float().sum(dim=1).mean(), model.source)) for each in patterns]

    seen = observe(model, items, ["clean"], "attention", weights)
    digests = contents(items)
    return {
        head: Measurement(
            {item.name: row[number] for item, row in zip(items, seen, strict=True)},
            "share",
            f"attention of {sites[number].name} from {query} to {key}",
            _contents=digests,
        )
        for number, head in enumerate(heads)
    }


def attention_by_word(
    model: Model, pair: Pair, heads: Iterable[Head | str], *, query: Position, start: int = 0
) -> tuple[list[str], dict[Head, list[float]]]:
    """The clean prompt's words up to `query`, and each head's attention from there to each of them.

    The text before the character `start` counts as one word, and so does an added BOS.
    """
    sites, (item,) = _heads(model, list(heads), query), model._items(pair)
    check([item], ["clean"], [query], answers=False)
    last = item.indices(query, "clean")[-1]
    words = [(text, tokens) for text, tokens in item.words("clean", start) if tokens[0] <= last]

    def weights(runs: Runs, item: Item) -> dict[Head, list[float]]:
        rows = [runs.attention(item.prompt("clean"), site)[last].float() for site in sites]
        return {
            Head(site.layer, site.head): [float(require_finite(row[tokens].sum(), model.source)) for _, tokens in words]
            for site, row in zip(sites, rows, strict=True)
        }

    (seen,) = observe(model, [item], ["clean"], "attention", weights)
    return [text for text, _ in words], seen


def _heads(model: Model, heads: list[Head | str], query: Position) -> list[Head]:
    sites = [site for site in located(model, heads, query) if isinstance(site, Head)]
    if len(sites) < len(heads):
        raise CircuitError(f"Only heads attend, and {heads} has another site. Pass Head(layer, head).")
    return sites


def tokens_at(model: Model, pair: Pair, position: Position, *, on: Side = "clean") -> list[str]:
    """The tokens of the word at a position, as text. Experiments use the last of them."""
    return model._items(pair)[0].pieces_at(position, on)


def require_answers(model: Model, pairs: Iterable[Pair]) -> None:
    """Raise unless every answer and foil is one token of this model. Runs nothing."""
    check(model._items(pairs), ["clean"], [], answers=True)
