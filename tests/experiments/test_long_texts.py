"""Surprisal word by word: what follows a word, the user's own words, and texts of any length."""

import math
import os
import random
import re
import sys
from unittest import mock

import pandas as pd
import pytest
import torch
from support.processes import run_module
from support.tiny import ENGINES, WORDS, tiny_model, with_gpt2s_tokenizer

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Pair,
    ResidPost,
    logit_diff,
    score,
    surprisal,
    surprisal_by_word,
    surprisal_of,
    tokens_at,
)


def story(n_words):
    return random.Random(0).choices(WORDS[3:], k=n_words)


def plain_bits(model, words):
    """Of each word, from one plain pass after a BOS."""
    tokens = model.tokenizer(" ".join(words), return_tensors="pt").input_ids
    with torch.no_grad():
        log_probs = model.module(tokens).logits[0].log_softmax(dim=1)
    return (-log_probs[range(len(words)), tokens[0, 1:]] / math.log(2)).tolist()


@pytest.mark.parametrize("rest", [", the crowd", ".", "\nThe crowd", "\u2014the crowd", "'s", ""])
def test_a_whole_words_surprisal_does_not_depend_on_what_follows(rest):
    model, start = with_gpt2s_tokenizer(True), "When the game was over"

    def bits(text, position, function=surprisal):
        pairs = [Pair(text, positions={"word": position})]
        return function(model, pairs, of="word", whole_word=True).value

    def by_the_metric(model, pairs, of, whole_word):
        return score(model, pairs, metric=surprisal_of(of, whole_word=whole_word))

    expected = bits(f"{start} the crowd", "over")
    assert bits(start + rest, "over") == pytest.approx(expected, abs=1e-4)
    assert bits(start + rest, "over", by_the_metric) == pytest.approx(expected, abs=1e-4)


def test_the_punctuation_after_a_whole_word_makes_up_for_its_factor():
    model, text = with_gpt2s_tokenizer(True), 'It was "over", I say'
    parts = [slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 5), slice(5, 7)]
    encoded = model.backend.encode([Pair(text)])[0].encoded("clean")
    spans = [encoded.span_of(encoded.own[part][0], encoded.own[part][-1]) for part in parts]
    pairs = [Pair(text, positions={"part": span}) for span in spans]
    bits = surprisal(model, pairs, of="part", whole_word=True).by_item.values()
    assert sum(bits) == pytest.approx(surprisal(model, [text], whole_word=True).value, abs=1e-3)


@pytest.mark.parametrize("whole_word", [False, True])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It rains.<|endoftext|>\n", ["It", "rains.", "<|endoftext|>", "\n"]),
        ("It<|endoftext|>rains \n\n", ["It", "<|endoftext|>", "rains", " \n\n"]),
        (" It\n\nrains  on ", ["It", "rains", "on", " "]),
        ("\n", ["\n"]),
    ],
)
def test_special_tokens_and_a_final_newline_have_rows_of_their_own(text, words, whole_word):
    model = with_gpt2s_tokenizer(True)
    rows = surprisal_by_word(model, [text], whole_word=whole_word)
    assert [word for _, _, word, _ in rows] == words
    whole = surprisal(model, [Pair(text, literal=True)], whole_word=whole_word).value
    assert sum(row.bits for row in rows) == pytest.approx(whole, abs=1e-3)
    alone = surprisal(model, [text[: text.index(words[0]) + len(words[0])]], whole_word=whole_word)
    assert rows[0].bits == pytest.approx(alone.value, abs=1e-3)


def test_the_users_words_are_the_rows():
    model, words = with_gpt2s_tokenizer(True), ["In", "New York", ",", "it", "rains.", "\nYes"]
    frame = surprisal_by_word(model, {7: words}).to_frame()
    assert frame[["item", "number", "word"]].to_numpy().tolist() == [
        ["7", number, word] for number, word in enumerate(words, start=1)
    ]
    plain = [row.bits for row in surprisal_by_word(model, ["In New York, it rains.\nYes"])]
    assert frame.bits[1] + frame.bits[2] == pytest.approx(plain[1] + plain[2], abs=1e-3)
    assert frame.bits[3:].tolist() == pytest.approx(plain[3:], abs=1e-3)
    assert frame.context.tolist() == [0, 1, 3, 4, 5, 7]
    with pytest.raises(CircuitError, match=r'Text "a", word 2: nan .* keep_default_na'):
        surprisal_by_word(model, {"a": ["In", math.nan]})
    with pytest.warns(CircuitWarning, match='such as ".", start within a token of the word before'):
        assert surprisal_by_word(model, [["So", ".", ".", "."]])[2].bits is None


def test_a_corpus_that_is_grouped_by_story_keeps_its_stories_ids():
    corpus = pd.DataFrame({"item": [2, 2, 1, 1], "word": ["w3", "w4", "w5", "w6"]})
    by_story = corpus.groupby("item").word
    for stories in (by_story.apply(list), by_story.apply(" ".join)):
        rows = [(row.item, row.word) for row in surprisal_by_word(tiny_model(), stories)]
        assert rows == [("1", "w5"), ("1", "w6"), ("2", "w3"), ("2", "w4")]
    with pytest.raises(CircuitError, match="put their list in a list"):
        surprisal_by_word(tiny_model(), corpus.word)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("n_words", "context"), [(150, None), (30, 8), (12, 3), (63, None)])
def test_each_word_of_a_long_text_has_the_context_that_its_row_says(engine, n_words, context):
    model, words = tiny_model("gpt2").with_engine(engine), story(n_words)
    rows, size = surprisal_by_word(model, [words], context=context), context or 64
    for index, row in enumerate(rows):
        assert row.context == index if index < size else size // 2 <= row.context < size
        seen = words[index - row.context : index]
        # The last word is only predicted, and so may stand one past the context.
        tokens = model.tokenizer(" ".join(seen), return_tensors="pt").input_ids
        with torch.no_grad():
            log_probs = model.module(tokens).logits[0, -1].log_softmax(dim=0)
        expected = -log_probs[model.tokenizer.encode(row.word)[-1]] / math.log(2)
        assert row.bits == pytest.approx(float(expected), abs=1e-4)

    whole = surprisal(model, [words], context=context)
    assert whole.value == pytest.approx(sum(row.bits for row in rows), abs=1e-3)
    assert (f"in windows of {size} tokens" in whole.method) == (n_words >= size)
    shorter = surprisal_by_word(model, [words[:-5]], context=context)
    assert [row.bits for row in shorter] == pytest.approx([r.bits for r in rows[:-5]], abs=1e-4)


def test_whole_words_add_up_across_windows():
    model, text = with_gpt2s_tokenizer(False), "The boat capsizes, and then rights itself. " * 6
    options = {"whole_word": True, "context": 7}
    first, *rows = surprisal_by_word(model, [text], **options)
    assert first.bits is None
    pairs = [Pair(text, positions={"rest": text[4:]})]
    rest = surprisal(model, pairs, of="rest", **options)
    assert sum(row.bits for row in rows[:-1]) == pytest.approx(rest.value, abs=1e-3)


@pytest.mark.parametrize("context", [2, 65, 8.5, True])
def test_a_window_that_the_model_cannot_read_is_refused(context):
    with pytest.raises(CircuitError, match="from 3 to that"):
        surprisal(tiny_model("gpt2"), ["w3 w4"], context=context)


def test_other_experiments_say_what_reads_a_long_text():
    with pytest.raises(CircuitError, match="surprisal_by_word and divergence read in windows"):
        logit_diff(tiny_model("gpt2"), [Pair(" ".join(story(70)), None, " w1", " w2")])


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_long_window_runs_in_pieces_with_the_same_result(family):
    model, words = tiny_model(family, max_position_embeddings=4096), story(2100)
    embedding = torch.nn.functional.embedding  # a hook would make it run whole prompts
    with mock.patch.object(torch.nn.functional, "embedding", wraps=embedding) as embedded:
        bits = [row.bits for row in surprisal_by_word(model, [words, words[:5]])]
    assert max(call.args[0].shape[-1] for call in embedded.call_args_list) < len(words) / 2
    assert bits == pytest.approx(plain_bits(model, words) + plain_bits(model, words[:5]), abs=1e-3)

    edited = model.with_edits({ResidPost(1): lambda x: x * 0.5, "L2H1": "zero"})
    in_pieces, whole = (
        [row.bits for row in surprisal_by_word(edited.with_engine(engine), [words])]
        for engine in ("fast", "transformer_lens")
    )
    assert in_pieces == pytest.approx(whole, abs=1e-3)
    assert in_pieces != pytest.approx(bits[:2100], abs=1e-2)


MEASURE_MEMORY = """
import resource
from support.tiny import WORDS, tiny_model
from gps_metrics import surprisal_by_word
from gps_metrics.engine import memory

memory.CPU_TOKENS = 96  # so that one piece's attention, which is linear in the length, is small
model = tiny_model(max_position_embeddings=16_384)
for n_words in (100, 10_000):
    assert len(surprisal_by_word(model, [(WORDS[3:13] * 1000)[:n_words]])) == n_words
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_ten_thousand_words_take_little_more_memory_than_a_hundred(tmp_path):
    (tmp_path / "measure_memory.py").write_text(MEASURE_MEMORY)
    done = run_module("measure_memory", cwd=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert done.returncode == 0, done.stdout
    short, long = map(int, re.findall(r"peak (\d+)", done.stdout))
    assert long - short < 200  # MB


def test_all_is_a_position_for_tokens_at():
    assert tokens_at(with_gpt2s_tokenizer(True), Pair("A boat"), "all") == ["A", " boat"]
