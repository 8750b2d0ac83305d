"""Spaces, answers that overlap and first tokens, on GPT-2's tokens, against plain passes."""

import json
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from support.tiny import tiny_module, with_gpt2s_tokenizer
from transformers import AutoTokenizer

from gps_metrics import (
    CircuitError,
    Pair,
    Span,
    TokenId,
    ablate,
    activations,
    load_model,
    load_pairs,
    load_suite,
    logit_diff,
    patch,
    prob_diff,
    score,
    suite_accuracy,
    surprisal,
    surprisal_by_word,
    surprisal_of,
    top_tokens,
)

pytestmark = pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
PROMPT = "The key near the cabinet"
SENTENCES = [Pair("The dog barks", "A dog barks", positions={"start": ("The", "A"), "noun": "dog"})]


@pytest.fixture(scope="module")
def model():
    return with_gpt2s_tokenizer(None)


@torch.no_grad()
def log_probs(model, tokens):
    return model.module(torch.tensor([tokens])).logits[0].log_softmax(1)


def plain_difference(model, prompt, answer, foil):
    (answer,), (foil,) = map(model.tokenizer.encode, (answer, foil))
    last = log_probs(model, model.tokenizer.encode(prompt))[-1]
    return pytest.approx(float(last[answer] - last[foil]), abs=1e-4)


def plain_bits(model, text):
    first, *later = model.tokenizer.encode(text)
    nats = -log_probs(model, [first, *later])[range(len(later)), later].sum()
    return pytest.approx(float(nats) / math.log(2), abs=1e-3)


@pytest.mark.parametrize(
    "spelt",
    [
        (PROMPT, " are ", " is"),
        (PROMPT, " are\xa0", "  is"),
        (PROMPT + " ", "are", "is"),
        (PROMPT + "  ", " are", "is "),
    ],
)
def test_a_stray_space_is_mended_in_a_pair_and_in_a_file(model, spelt, tmp_path):
    prompt, answer, foil = spelt
    pd.DataFrame([spelt], columns=["clean", "answer", "foil"]).to_csv(tmp_path / "a.csv")
    for pairs in ([Pair(prompt, None, answer, foil)], load_pairs(tmp_path / "a.csv")):
        assert logit_diff(model, pairs).value == plain_difference(model, PROMPT, " are", " is")


@pytest.mark.parametrize("spelt", [("It is ", "4", "5"), ('He said "', "yes", "no")])
def test_digits_and_a_word_after_a_mark_stay_as_they_are(model, spelt):
    measured = logit_diff(model, [Pair(spelt[0], None, *spelt[1:])])
    assert (measured.value, "mended" in measured.method) == (plain_difference(model, *spelt), False)


def test_of_an_indentation_one_space_goes_with_the_word(model):
    measured = logit_diff(model, [Pair("def f():\n    ", None, "return", "pass")])
    assert measured.value == plain_difference(model, "def f():\n   ", " return", " pass")


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        (("It has", "four", "5"), ("It has", " four", " 5")),
        (('He said "', "yes", "no"), ('He said "', "yes", "no")),
        (("He left ", ".", "and"), ("He left", ".", " and")),
        (("He left\u202f", "it", "us"), ("He left", " it", " us")),
    ],
)
def test_a_files_answers_are_spaced_as_prose_is(model, row, meant):
    pairs = load_pairs(pd.DataFrame([row], columns=["clean", "answer", "foil"]))
    assert logit_diff(model, pairs).value == plain_difference(model, *meant)


def test_a_word_beside_a_token_id_is_mended_too(model):
    pair = Pair(PROMPT + " ", None, " is ", TokenId(*model.tokenizer.encode(" are")))
    assert logit_diff(model, [pair]).value == plain_difference(model, PROMPT, " is", " are")


@pytest.mark.parametrize("answers", [(" is\n", " are"), (". ", ","), (" four", " 5 ")])
def test_answers_that_end_unlike_are_refused(model, answers):
    with pytest.raises(CircuitError, match="ends in white space"):
        logit_diff(model, [Pair(PROMPT, None, *answers)])


@pytest.mark.parametrize("prompt", [PROMPT, "Answer:"])
@pytest.mark.parametrize("answers", [(" are", "is"), ("s", " is"), ("are", "is"), (" four", "5")])
def test_a_space_that_may_be_missing_is_refused_unless_the_pair_is_literal(model, prompt, answers):
    pair = Pair(prompt, None, *answers)
    with pytest.raises(CircuitError, match="literal=True"):
        logit_diff(model, [pair])
    measured = logit_diff(model, [replace(pair, literal=True)])
    assert measured.value == plain_difference(model, prompt, *answers)


def test_a_metrics_own_token_gets_the_space_that_was_moved(model):
    def of_are(prediction):
        return prediction.logits[prediction.token("are")] - prediction.logits[prediction.foil]

    measured = score(model, [Pair(PROMPT + " ", None, "was", "is")], metric=of_are)
    assert measured.value == plain_difference(model, PROMPT, " are", " is")
    with pytest.raises(CircuitError, match="belongs to the word"):
        score(model, [Pair(PROMPT + " ")], metric=of_are)


def test_a_span_is_not_left_on_other_words():
    pair = Pair("Is Paris big", positions={"city": Span(3, 8)})
    assert replace(pair, clean="Is Paris small").positions == pair.positions
    with pytest.raises(CircuitError, match="was on 'Paris'"):
        replace(pair, clean="Is old Paris big")


def test_a_space_after_a_sentence_is_no_part_of_it_but_may_come_before_digits(model):
    assert surprisal(model, ["It rains. "]).value == surprisal(model, ["It rains."]).value
    assert top_tokens(model, ["It is "]) != top_tokens(model, ["It is"])


def test_an_answer_that_starts_its_foil_is_scored_to_the_end_of_the_word(model):
    def log_prob_of_word(word):
        n_before, tokens = (
            len(model.tokenizer.encode(PROMPT)),
            model.tokenizer.encode(PROMPT + word),
        )
        by_token = log_probs(model, tokens)[n_before - 1 :]
        spelt = by_token[range(len(tokens) - n_before), tokens[n_before:]].sum()
        return float(
            spelt
            + by_token[-1, [*model.backend.encoder.word_enders, *model.backend.ends]].logsumexp(0)
        )

    pairs = [Pair(PROMPT, None, " swims", " swim"), Pair(PROMPT, None, " are", " is")]
    swims, swim = map(log_prob_of_word, (" swims", " swim"))
    measured = logit_diff(model, pairs)
    assert measured.by_item["0"] == pytest.approx(swims - swim, abs=1e-4)
    assert measured.by_item["1"] == plain_difference(model, PROMPT, " are", " is")
    assert "to the end of the word" in measured.method
    expected = math.exp(swims) - math.exp(swim)
    assert score(model, pairs[:1], metric=prob_diff).value == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("answers", [(" New", " New York"), ("水", "水水")])
@pytest.mark.parametrize("metric", [None, prob_diff])
def test_one_that_still_cannot_lose_is_refused(model, answers, metric):
    with pytest.raises(CircuitError, match="more probable in any model"):
        score(model, [Pair(PROMPT, None, *answers)], metric=metric)


def test_so_it_is_with_sentences():
    model = load_model("distilbert/distilgpt2")
    pairs = [Pair("The man swims", "The man swim"), Pair("The men swim", "The men swims")]
    assert suite_accuracy(model, pairs).by_item == {"0": True, "1": True}
    with pytest.raises(CircuitError, match="End both with a stop"):
        suite_accuracy(model, [Pair("It rains", "It rains hard")])


def test_and_with_words_within_them(model, tmp_path):
    pair = Pair("He swims daily", "He swim daily", positions={"verb": ("swims", "swim")})
    for side in ("clean", "corrupted"):
        found, whole = (surprisal(model, [pair], of="verb", on=side, whole_word=x) for x in (0, 1))
        assert (found.value, "end of the word" in found.method) == (whole.value, True)
    with pytest.raises(CircuitError, match="other words in each prompt"):
        patch(model, [pair], "embed", at="all", metric=surprisal_of("verb"))

    def condition(name, verb):
        regions = [{"region_number": n, "content": x} for n, x in enumerate(["The boy", verb], 1)]
        return {"condition_name": name, "regions": regions}

    conditions = [condition("good", "swims"), condition("bad", "swim")]
    suite = {
        "meta": {"name": "agreement", "metric": "sum"},
        "region_meta": {"1": "subject", "2": "verb"},
        "predictions": [{"type": "formula", "formula": "(2;%good%) < (2;%bad%)"}],
        "items": [{"item_number": 1, "conditions": conditions}],
    }
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    trained = load_model("distilbert/distilgpt2")
    assert suite_accuracy(trained, load_suite(tmp_path / "suite.json")) == 1


def test_an_apostrophe_does_not_end_a_word(model):
    assert "end of the word" in logit_diff(model, [Pair("He", None, " can", " can't")]).method


def test_a_sum_with_the_first_token_is_read_after_the_start_of_a_document(model):
    for measured in (surprisal(model, SENTENCES), score(model, SENTENCES, metric=surprisal_of())):
        assert measured.value == plain_bits(model, "<|endoftext|>The dog barks")
        assert measured.method.endswith("read after <|endoftext|>")
    start = surprisal(model, SENTENCES, of="start", on="corrupted")
    assert start.value == plain_bits(model, "<|endoftext|>A")
    assert surprisal(model, SENTENCES, of="noun").value == plain_bits(model, "The dog")
    assert surprisal_by_word(model, SENTENCES)[0].bits is None


def test_an_intervention_on_such_a_sum_is_that_of_a_model_with_a_bos(model):
    def measured(each):
        options = {"at": "all", "metric": surprisal_of()}
        return [
            patch(each, SENTENCES, "L1H1", unit="raw", **options).value,
            ablate(
                each, SENTENCES, "L1H1", to="mean", over=[Pair("My cat sleeps")], **options
            ).value,
        ]

    assert measured(model) == pytest.approx(measured(with_gpt2s_tokenizer(True)), abs=1e-4)
    own = activations(model, SENTENCES, "L1H1", at="all")
    with pytest.raises(CircuitError, match="from passes without it"):
        ablate(model, SENTENCES, "L1H1", at="all", to=own, metric=surprisal_of())


@pytest.mark.parametrize("bos_token", [None, "<|im_start|>"])
def test_the_end_of_text_stands_in_where_there_is_no_bos_or_it_marks_turns(bos_token):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", bos_token=None)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.bos_token, tokenizer.eos_token = bos_token, "<|im_end|>"
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|><|im_start|>"
    model = load_model(tiny_module("llama", vocab_size=len(tokenizer)), tokenizer)
    assert surprisal(model, ["The dog"]).value == plain_bits(model, "<|endoftext|>The dog")
