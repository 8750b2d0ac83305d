"""What else changed between two versions: the KL divergence of their predictions on any texts.

A stretch of the texts is read by the reference, and then by the model. Only their final states are
held, and a few tokens' logits at a time.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, listed
from gps_metrics.data.inputs.texts import Texts, as_pairs
from gps_metrics.data.inputs.writing_systems import SPACES
from gps_metrics.data.results.divergences import Divergence, TokenShift, WordDivergence
from gps_metrics.engine.batching import split
from gps_metrics.engine.numerics.transfers import take, to_device, to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import Needs, Progress, Runs
from gps_metrics.engine.text.items import EncodedPair, and_more_pairs
from gps_metrics.engine.text.prompts import EncodedPrompt
from gps_metrics.engine.weights.versions import require_one_vocabulary
from gps_metrics.experiments.harness.arguments import check, require_model
from gps_metrics.experiments.harness.loop import Loop, sample_of, warn_of_no_break_spaces
from gps_metrics.experiments.harness.progress import progress_bar
from gps_metrics.experiments.harness.windows import Window, Windows, final_states
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE, distinct_states, kl_divergence
from gps_metrics.experiments.metrics.scoring import SPACES_MENDED
from gps_metrics.model import Model, loaded_beside

# The reference's final states of so many wait on the host: in a 27b model, 0.2 GB.
_TOKENS_IN_A_STRETCH = 2**14
# In nats: what float32 can make of two equal predictions, and bfloat16 of two that hardly differ.
_ROUNDING, _ROUNDING_IN_BFLOAT16 = 1e-6, 0.005
_TOKENS_QUOTED = 12


def divergence(
    model: Model, texts: Texts, *, reference: Model | str | Path, context: int | None = None
) -> Divergence:
    """KL(reference || model) of the next token, in nats, as each text's mean over its tokens.

    It is 0 where the two predict alike, and never negative. The prediction after each of a text's
    tokens counts, the last too, but not that after a BOS or a stray space at the end. Each text
    weighs the same, however long it is. The result's `.words` say where they differ most.

    Both must have one vocabulary and one dtype, and read the texts as the same tokens. They may
    differ in shape, config, quantisation and edits, which are then part of the divergence. That of
    a model from itself is 0, and cannot be claimed. In bfloat16 the two round apart as soon as they
    differ at all, which can add some thousandths of a nat.

    Args:
        model: what `load_model` gives.
        texts: sentences or longer texts, lists of words, or pairs, of which the clean prompt is
            read; or a dict of those by their ids.
        reference: the version to compare with; or its id or folder, which may be an adapter's. A
            name is loaded for this call, with its own config and tokenizer and without edits. It
            gets the model's dtype, device and any `bos=`. If a GPU has no room for it, it stays on
            the host and comes a matrix at a time.
        context: the most tokens to read at once; by default, what both can. A longer text is read
            in windows, as in `surprisal`.
    """
    require_model(model)
    pairs = listed(as_pairs(texts))
    if isinstance(reference, Model):
        return _divergence(model, reference, pairs, context)
    if not isinstance(reference, str | Path):
        raise CircuitError(
            f"The reference is a {type(reference).__name__}. Pass what load_model gives, or a"
            " model's id or folder."
        )
    measured = _divergence(model, loaded_beside(model, reference), pairs, context)
    gc.collect()  # a model is in reference cycles, and would keep its room on the GPU
    return measured


def _divergence(
    model: Model, reference: Model, pairs: Sequence[Pair], context: int | None
) -> Divergence:
    _require_comparable(model, reference)
    items, references_items = _encoded(model, pairs), _encoded(reference, pairs)
    _require_same_tokens(model, reference, items, references_items)
    warn_of_no_break_spaces(items, ["clean"])

    narrower = min(model, reference, key=lambda each: each.context or math.inf)
    windows: list[tuple[Window, Window]] = []
    for both in zip(items, references_items, strict=True):
        cut, indices = Windows.over(narrower, both[0], "clean", context), _counted(both[0])
        windows += zip(*(cut.covering(item, "clean", indices) for item in both), strict=True)
    compared = _compare_windows(model, reference, windows)
    by_token = compared.split([len(_counted(item)) for item in items])
    means = {item.name: float(its[:, 0].mean()) for item, its in zip(items, by_token, strict=True)}

    method = f"KL({_name_of(reference)} || {_name_of(model)}) of the next token, per token"
    method += f", in {model.dtype}"
    if len(windows) > len(items):
        method += f", in windows of {context or narrower.context} tokens"
    if any(item.meant is not pair for item, pair in zip(items, pairs, strict=True)):
        method += f", {SPACES_MENDED}"
    is_itself = _origin(model) == _origin(reference) and max(means.values()) < _ROUNDING
    sample = sample_of(items, ["clean"], answers=False)
    return Divergence(
        dict.fromkeys(means, 0.0) if is_itself else means,
        "nats",
        method,
        _sample=sample.testing(*references_items[0].edited_sites),
        _range=(0.0, 0.0 if is_itself else math.inf),
        _negligible=_ROUNDING_IN_BFLOAT16 if model.dtype == "bfloat16" else _ROUNDING,
        _find_words=partial(_words, items, by_token, model.backend.encoder.continuing),
    )


# What is compared


def _require_comparable(model: Model, reference: Model) -> None:
    if model.dtype != reference.dtype:
        raise CircuitError(
            f"{model.label} runs in {model.dtype} and its reference, {reference.label}, in"
            f" {reference.dtype}, so rounding would pass for a change. Load both in one dtype, or"
            " give the reference by its name."
        )
    if model.backend.encoder.vocabulary_hash != reference.backend.encoder.vocabulary_hash:
        require_one_vocabulary(model.backend, reference.backend)
    fewest, most = sorted(map(_n_logits, (model, reference)))
    # Logits beyond the tokenizer's are padding, and stand for no token.
    if fewest < most and fewest < len(model.tokenizer):
        raise CircuitError(
            f"{model.label} predicts {_n_logits(model)} tokens and its reference,"
            f" {reference.label}, {_n_logits(reference)}. Use two versions of one model, with one"
            " vocabulary."
        )


def _n_logits(model: Model) -> int:
    return model.backend.runner.executors.probe.n_logits


def _encoded(model: Model, pairs: Sequence[Pair]) -> list[EncodedPair]:
    items = model.backend.encode(map(_without_stray_space, pairs), any_length=True)
    check(items, ["clean"], [])
    return items


def _without_stray_space(pair: Pair) -> Pair:
    """At the end of a plain text. Before an answer, or in a chat, it may be meant."""
    bare = pair.clean.rstrip(SPACES)
    is_meant = pair.literal or pair.answer != () or pair._facts.chat_opening
    return pair if is_meant or bare in (pair.clean, "") else replace(pair, clean=bare)


def _require_same_tokens(
    model: Model, reference: Model, items: Sequence[EncodedPair], others: Sequence[EncodedPair]
) -> None:
    both = zip(items, others, strict=True)
    differing = [(a, b) for a, b in both if a.encoded("clean").tokens != b.encoded("clean").tokens]
    if not differing:
        return
    own, its = (item.encoded("clean") for item in differing[0])
    if own.tokens[: own.own.start] != its.tokens[: its.own.start]:
        raise CircuitError(
            f"{model.label} reads texts after {_opening(model, own)}, and its reference,"
            f" {reference.label}, after {_opening(reference, its)}. Load both with one bos=, such"
            " as bos=False, or pass --circuit-bos."
        )
    raise differing[0][0].error(
        f"{model.label} splits it into other tokens than its reference, {reference.label}, does."
        f" Load both with one tokenizer.{and_more_pairs(len(differing) - 1)}"
    )


def _opening(model: Model, encoded: EncodedPrompt) -> str:
    return f"the BOS {model.backend.encoder.bos_text}" if encoded.own.start else "no BOS"


def _counted(item: EncodedPair) -> range:
    """The tokens whose predictions count. That after a BOS would be the same in every text."""
    return item.encoded("clean").after_bos


def _name_of(model: Model) -> str:
    """Its label, which by itself would not tell two revisions apart."""
    revision = f"@{model.revision[:8]}" if model.revision else ""
    return model.source + revision + model.label.removeprefix(model.source)


def _origin(model: Model) -> object:
    """Two models with one origin differ only if a module, or its files, were changed."""
    backend, location = model.backend, Path(model.source).expanduser().resolve()
    return location, backend.edit_signatures, backend.weight_signatures


# Comparing


def _compare_windows(
    model: Model, reference: Model, windows: Sequence[tuple[Window, Window]]
) -> Tensor:
    """`_compare_states` at each window's rows in turn. Each is there as both versions read it."""

    def n_tokens(both: tuple[Window, Window], _: object = None) -> int:
        return len(both[0].item.prompt("clean"))

    compared: list[Tensor] = []
    with progress_bar("divergence", 2 * len(windows)) as bar:
        for stretch in split(windows, _TOKENS_IN_A_STRETCH, n_tokens):
            compared += _compare_stretch(model, reference, stretch, bar.update)
            bar.update(2 * len(compared) - bar.n)  # back, if a batch was run again
    return torch.cat(compared)


def _compare_stretch(
    model: Model, reference: Model, stretch: Sequence[tuple[Window, Window]], progress: Progress
) -> list[Tensor]:
    """Both run the same batches, so that equal weights give equal bits in any dtype."""
    rows_of = {window.item: window.rows for both in stretch for window in both}
    own, theirs = ([window.item for window in side] for side in zip(*stretch, strict=True))

    def read(runs: Runs, batch: Sequence[EncodedPair], _: Progress) -> list[Tensor]:
        states = zip(batch, final_states(runs, batch, "clean", progress), strict=True)
        return to_host([take(its, rows_of[item]) for item, its in states])

    def compare(runs: Runs, batch: Sequence[EncodedPair], _: Progress) -> Sequence[Tensor]:
        states = torch.cat(read(runs, batch, progress))
        expected = torch.cat([references_states[item] for item in batch])
        compared = _compare_states(model, states, reference, expected)
        return compared.split([len(rows_of[item]) for item in batch])

    needs = Needs(only_final_states=True)
    in_order = Loop(reference, theirs, ["clean"], needs).run_quietly(read)
    references_states = dict(zip(own, in_order, strict=True))
    return Loop(model, own, ["clean"], needs).run_quietly(compare)


def _compare_states(model: Model, states: Tensor, reference: Model, expected: Tensor) -> Tensor:
    """For each final state and the reference's, a row of seven numbers.

    They are the divergence; the token that falls most, and its probability in the reference and in
    the model; and the same three for the token that rises most.
    """
    n_logits = min(map(_n_logits, (model, reference)))

    def logits(version: Model, some: Tensor) -> Tensor:
        return version.backend.logits(some, on_device=True)

    distinct, row_of = distinct_states(torch.cat([states, expected], dim=1))
    blocks = []
    for block in distinct.split(ROWS_AT_ONCE):
        # Where only one has padding, what the model spends on it is lost to every real token. What
        # the reference spends is left out, or the divergence would be infinite.
        now = logits(model, block[:, : states.shape[1]]).log_softmax(dim=1)[:, :n_logits]
        was = logits(reference, block[:, states.shape[1] :])[:, :n_logits].log_softmax(dim=1)
        was = to_device(was, now.device)
        columns = [kl_divergence(was, now).clamp(min=0)[:, None]]
        gains = now.exp_() - was.exp_()
        for token in (gains.argmin(dim=1, keepdim=True), gains.argmax(dim=1, keepdim=True)):
            columns += [token.float(), was.gather(1, token), now.gather(1, token)]
        blocks.append(torch.cat(columns, dim=1))
    compared = torch.cat(blocks).cpu()[row_of]
    return require_finite(compared, f"{model.label} or its reference, {reference.label}")


# Where they differ


def _words(
    items: Sequence[EncodedPair],
    by_token: Sequence[Tensor],
    text_of: Callable[[Sequence[int]], str],
) -> Iterator[WordDivergence]:
    """From each item's rows of `_compare_states`. A word has its tokens' largest."""
    spelt: dict[float, str] = {}

    def shift(token: float, was: float, now: float) -> TokenShift:
        if token not in spelt:
            spelt[token] = text_of([int(token)])
        return TokenShift(spelt[token], was, now)

    for item, compared in zip(items, by_token, strict=True):
        row_at = dict(zip(_counted(item), compared.tolist(), strict=True))
        for number, word in enumerate(item.spaced_words("clean"), start=1):
            if counted := [index for index in word.tokens if index in row_at]:
                peak = max(counted, key=row_at.__getitem__)
                nats, *shifts = row_at[peak]
                after = _quoted(item.encoded("clean"), peak)
                falls, rises = shift(*shifts[:3]), shift(*shifts[3:])
                yield WordDivergence(item.name, number, word.text, nats, after, falls, rises)


def _quoted(encoded: EncodedPrompt, last: int) -> str:
    """The end of the text as far as that token."""
    first = max(encoded.own.start, last + 1 - _TOKENS_QUOTED)
    return ("..." if first > encoded.own.start else "") + encoded.text_of(first, last)
