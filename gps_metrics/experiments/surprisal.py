"""Surprisal of words and sentences, and the test suites that are judged by it."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Literal

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.formulas import FormulaRegion
from gps_metrics.data.inputs.pairs import SIDES, Pair, Side, Span, name_of_side
from gps_metrics.data.inputs.suites import Suite
from gps_metrics.data.inputs.texts import Texts, as_pairs
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.data.results.sample import Sample, digest
from gps_metrics.data.results.word_surprisals import WordSurprisal, WordSurprisals
from gps_metrics.data.sites import Position
from gps_metrics.engine.text.answers import overlap
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import check, require_model, require_side
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.experiments.harness.scores import score_items
from gps_metrics.experiments.harness.windows import Windows, surprisals
from gps_metrics.experiments.metrics.scoring import how_read
from gps_metrics.experiments.metrics.surprisal import Surprisal
from gps_metrics.model import Model, after_document_start


def surprisal(
    model: Model,
    pairs: Texts,
    *,
    of: Position = "all",
    on: Side = "clean",
    whole_word: bool = False,
    context: int | None = None,
    per_token: bool = False,
) -> Measurement:
    """How unexpected some words of each prompt are: -log2 P, in bits, summed over their tokens.

    A space at the end of a whole text does not count.

    Args:
        model: what `load_model` gives. If the words include a prompt's first token and the model
            adds no BOS, the pair is read after the token that starts a document. Only under
            `bos=False` is that first token left out.
        pairs: the items, plain sentences or lists of words; or a dict of those by their ids.
        of: a position of the pairs, which may be several words long, or "all".
        on: which prompt of each pair to measure.
        whole_word: count the probability that the last word ends where it does, and not that the
            word before the first one does (Pimentel and Meister 2024; Oh and Schuler 2024). A first
            word without a space is divided by the probability of no space. There is no factor
            within a word, nor after white space, a special token or a script without spaces.
        context: the most tokens to read at once; by default, the model's. A longer text is read in
            windows of that size, in which each token has at least half as many before it. Each
            window starts with the BOS, if there is one.
        per_token: give each item's mean over those tokens, in place of their sum.
    """
    scorer, items = Surprisal(of, whole_word), _encoded(model, pairs, on)
    reader, items = _with_starts(model, items, list(map(scorer.lacks_a_start, items)))
    check(items, [on], [], scorer)
    indices = {item: [scorer.indices(item, on)] for item in items}
    measured = surprisals(model, indices, on, scorer.reads_word_end, context)
    by_item = {item.name: bits for item, (bits,) in zip(items, measured, strict=True)}
    if per_token:
        for item, (tokens,) in indices.items():
            by_item[item.name] /= sum(index > 0 for index in tokens)  # the very first has none

    name = f"{scorer.name}, per token," if per_token else scorer.name
    method = f"{name} on the {name_of_side([item.pair for item in items], on)} prompts"
    size = context or model.context
    if size and any(len(item.prompt(on)) > size for item in items):
        method += f", in windows of {size} tokens"
    method += how_read(reader, items, scorer)
    sample = sample_of(items, [on], answers=False)
    return Measurement(by_item, "bits", method, _sample=sample, _range=scorer.range)


def surprisal_by_word(
    model: Model,
    pairs: Texts,
    *,
    on: Side = "clean",
    whole_word: bool = False,
    context: int | None = None,
) -> WordSurprisals:
    """The `surprisal` of every word of each prompt, in bits, to list, plot or put in a data frame.

    A word is what stands between spaces, with its punctuation. In a script without spaces it is a
    character, or the characters that share a token. A special token, and white space at the end,
    have rows of their own. A text that is given as a list of words has a row for each of those.

    `model`, `pairs`, `on`, `whole_word` and `context` are as in `surprisal`.

    Given words are joined by a space, except before one that is only closing punctuation or starts
    with white space. Rows are numbered from 1, and their `context` is how many tokens the model saw
    before the word.
    """
    items = _encoded(model, pairs, on)
    check(items, [on], [])
    words = {item: item.spaced_words(on) for item in items}
    are_lone_words = all(
        len(its) == 1 and not item.pair._facts.words for item, its in words.items()
    )
    if len(items) > 2 and are_lone_words:
        raise CircuitError(
            f"Each of the {len(items)} texts is one word. If they are the words of one text, put"
            " their list in a list. To score each with nothing before it, put each in a list."
        )
    indices = {item: [word.tokens for word in its] for item, its in words.items()}
    measured = surprisals(model, indices, on, lambda _: whole_word, context)

    rows = WordSurprisals(sample=sample_of(items, [on], answers=False))
    for item, by_word in zip(items, measured, strict=True):
        windows = Windows.over(model, item, on, context)
        for number, (word, bits) in enumerate(zip(words[item], by_word, strict=True), start=1):
            is_predicted = word.tokens and word.tokens.start > 0
            row = WordSurprisal(item.name, number, word.text, bits if is_predicted else None)
            rows.append(row._after(windows.context_of(word.tokens.start)))
    return rows


def _encoded(model: Model, texts: Texts, side: Side) -> list[EncodedPair]:
    require_model(model)
    require_side("on", side)
    return model.backend.encode(as_pairs(texts), any_length=True)


def _with_starts(
    model: Model, items: Sequence[EncodedPair], lack_one: Sequence[bool]
) -> tuple[Model, list[EncodedPair]]:
    """The items, with a document's start before those that `lack_one`; and who reads those."""
    reader = after_document_start(model) if any(lack_one) else model
    started = reader.backend.encode([item.pair for item in items], any_length=True)
    choices = zip(items, started, lack_one, strict=True)
    return reader, [with_start if lacks else item for item, with_start, lacks in choices]


def suite_accuracy(
    model: Model,
    suite: Suite | Iterable[Pair],
    *,
    prediction: int | Literal["all"] | None = None,
    whole_word: bool = False,
) -> Count:
    """Which items of a test suite the model gets right, in the file's order.

    Args:
        model: what `load_model` gives.
        suite: what `load_suite` gives, where an item is right if all the predictions hold of it.
            Or minimal pairs, such as BLiMP's: right if the clean sentence is the more probable.
        prediction: judge a suite by this one of its predictions alone, counted from 0, or by
            "all". Without it, several predictions get a warning that gives each one's count.
        whole_word: as in `surprisal`.
    """
    require_model(model)
    if not isinstance(suite, Suite):
        if prediction is not None:
            raise CircuitError("prediction= is for what load_suite gives. Leave it out for pairs.")
        return _prefers_clean(model, as_pairs(suite), whole_word)
    if not suite.predictions or prediction not in (None, "all", *range(len(suite.predictions))):
        raise CircuitError(
            f"{suite.path}: it has {len(suite.predictions)} predictions, counted from 0, so there "
            "is none to judge by. Add one, or choose among them."
        )
    is_one = prediction not in (None, "all")
    formulas = [suite.predictions[int(prediction or 0)]] if is_one else suite.predictions
    regions = list(dict.fromkeys(region for formula in formulas for region in formula.regions))
    measured = _by_region(model, suite, regions, whole_word)
    verdicts = {item: [each.holds(bits) for each in formulas] for item, bits in measured.items()}
    if prediction is None and len(formulas) > 1:
        _warn_of_several_predictions(suite, verdicts)
    asked = [formula.text for formula in formulas]
    digests = {item: digest(sorted(suite.items[item].items()), asked) for item in verdicts}
    return Count({item: all(its) for item, its in verdicts.items()}, Sample(digests=digests))


def _warn_of_several_predictions(suite: Suite, verdicts: Mapping[str, Sequence[bool]]) -> None:
    counts = enumerate(map(sum, zip(*verdicts.values(), strict=True)))
    each = ", ".join(f"prediction={number} gives {count}" for number, count in counts)
    message = (
        f"{suite.path}: an item counts only if all {len(suite.predictions)} predictions hold, as"
        f" {sum(map(all, verdicts.values()))} of {len(verdicts)} do. Published figures are often of"
        f' one alone: {each}. Pass one of those, or prediction="all".'
    )
    warnings.warn(message, CircuitWarning, stacklevel=3)


def _prefers_clean(model: Model, pairs: list[Pair], whole_word: bool) -> Count:
    items, scorer = model.backend.encode(pairs), Surprisal("all", whole_word)
    _, items = _with_starts(model, items, list(map(scorer.lacks_a_start, items)))
    check(items, SIDES, [], scorer)
    for item in items:
        clean, corrupted = scorer.tokens_through(item)
        if overlap(clean, corrupted) and not item.splits_last_word(clean, corrupted):
            raise item.error(
                "one sentence starts with the other, which is therefore the more probable in any"
                " model. End both with a stop."
            )
    scores = score_items(model, items, SIDES, scorer, "surprisal")
    right = {name: good < bad for name, (good, bad) in scores.items()}
    return Count(right, sample_of(items, SIDES, answers=False))


def _by_region(
    model: Model, suite: Suite, regions: Sequence[FormulaRegion], whole_word: bool
) -> dict[str, dict[FormulaRegion, float]]:
    """For each item, each region's surprisal. An empty region has 0."""
    conditions = list(dict.fromkeys(region.condition for region in regions))
    # Item by item, so that its sentences meet in a batch and share their first words.
    keys = [(name, condition) for name in suite.items for condition in conditions]
    pairs = [
        Pair(suite.items[name][condition].text)._noting(origin=f"{suite.path}, item {name}")
        for name, condition in keys
    ]
    items = model.backend.encode(pairs)
    check(items, ["clean"], [])

    def tokens_by_region(key: tuple[str, str], item: EncodedPair) -> dict[FormulaRegion, list[int]]:
        sentence = suite.items[key[0]][key[1]]
        in_it = [region for region in regions if region.condition == key[1]]
        return {region: _tokens_in(item, sentence.span_of(region)) for region in in_it}

    # An item's conditions are compared, and so all get a start if any needs one.
    lacking = {
        key[0]
        for key, item in zip(keys, items, strict=True)
        if any(0 in tokens for tokens in tokens_by_region(key, item).values())
    }
    _, items = _with_starts(model, items, [name in lacking for name, _ in keys])
    asked = dict(zip(items, map(tokens_by_region, keys, items), strict=True))

    indices = {item: list(tokens.values()) for item, tokens in asked.items()}
    measured: dict[str, dict[FormulaRegion, float]] = {name: {} for name in suite.items}
    to_word_ends: set[EncodedPair] = set()
    for start in range(0, len(items), len(conditions)):
        of_item = items[start : start + len(conditions)]
        if whole_word or _split_a_word({item: indices[item] for item in of_item}):
            to_word_ends.update(of_item)
    by_sentence = surprisals(model, indices, "clean", to_word_ends.__contains__)
    for (name, _), its_regions, bits in zip(keys, asked.values(), by_sentence, strict=True):
        measured[name] |= dict(zip(its_regions, bits, strict=True))
    return measured


def _split_a_word(regions_of: Mapping[EncodedPair, list[list[int]]]) -> bool:
    """Whether a region's last word in one of an item's conditions starts that in another."""
    through = [
        (item, item.encoded("clean").tokens[: region[-1] + 1])
        for item, regions in regions_of.items()
        for region in filter(None, regions)
    ]
    return any(
        item is not other and item.splits_last_word(tokens, others)
        for (item, tokens), (other, others) in combinations(through, 2)
    )


def _tokens_in(item: EncodedPair, span: Span) -> list[int]:
    positions = item.positions("clean")
    is_empty = span.start == span.end
    return [] if is_empty else positions.with_leading_space(positions.encoded.touching(span))
