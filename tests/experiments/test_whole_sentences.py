"""Answers of several tokens, and surprisal, against plain forward passes with hooks."""

import math

import pytest
import torch
from support.tiny import ENGINES, suffix_tokenizer, tiny_model, tiny_module, with_gpt2s_tokenizer

from gps_metrics import (
    CircuitError,
    Head,
    Pair,
    Query,
    ResidPost,
    Span,
    TokenId,
    ablate,
    in_chat,
    load_model,
    logit_diff,
    patch,
    path_patch,
    prob_diff,
    score,
    surprisal,
    surprisal_by_word,
    surprisal_of,
    sweep,
    tokens_at,
)
from gps_metrics.garden_path.instrument import footprint, log_odds

CLEAN, CORRUPTED = "w3 w4 w5 w6 w7 w8", "w3 w9 w9 w5 w6 w7 w8"
POSITIONS = {"cue": "w5", "critical": "w6 w7"}


def pair(answer=" w1 w2 w3", foil=" w1 w4"):
    return Pair(CLEAN, CORRUPTED, answer, foil, positions=POSITIONS)


def by_token(model, text, overwrite=None):
    """ln P of each token but the first. `overwrite` is an index and a row for layer 1's output."""
    tokens = model.tokenizer(text, return_tensors="pt").input_ids

    def hook(_, __, output):
        if overwrite:
            output[0, overwrite[0]] = overwrite[1]

    with torch.no_grad(), model.module.model.layers[1].register_forward_hook(hook):
        log_probs = model.module(tokens).logits[0].log_softmax(dim=1)
    return log_probs[range(tokens.shape[1] - 1), tokens[0, 1:]]


def log_prob(model, prompt, answer, overwrite=None):
    return float(by_token(model, prompt + answer, overwrite)[-len(answer.split()) :].sum())


def cue_of_clean(model):
    tokens = model.tokenizer(CLEAN, return_tensors="pt").input_ids
    with torch.no_grad():
        return model.module(tokens, output_hidden_states=True).hidden_states[2][0, 3]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("answer", "foil"), [(" w1 w2 w3", " w1 w4"), (" w1", " w2 w3"), (" w1 w2", " w3 w4 w5")]
)
def test_answers_of_any_length_are_teacher_forced(engine, answer, foil):
    model, pairs = tiny_model("gemma3").with_engine(engine), [pair(answer, foil)]

    def odds(prompt, overwrite=None):
        return log_prob(model, prompt, answer, overwrite) - log_prob(model, prompt, foil, overwrite)

    assert logit_diff(model, pairs).value == pytest.approx(odds(CLEAN), abs=1e-4)
    assert log_odds(model, pairs).value == pytest.approx(odds(CLEAN), abs=1e-4)
    shift = odds(CORRUPTED, (4, cue_of_clean(model))) - odds(CORRUPTED)
    assert abs(shift) > 1e-3
    patched = patch(model, pairs, ResidPost(1), at="cue", unit="raw")
    assert patched.value == pytest.approx(shift, abs=1e-4)
    ablated = ablate(model, pairs, ResidPost(1), at="last")
    assert ablated.value == pytest.approx(odds(CLEAN, (6, 0)) - odds(CLEAN), abs=1e-4)
    likelier = math.exp(log_prob(model, CLEAN, answer)) - math.exp(log_prob(model, CLEAN, foil))
    assert score(model, pairs, metric=prob_diff).value == pytest.approx(likelier, rel=1e-3)


def test_lists_of_answers_count_by_their_mean():
    model, answers = tiny_model(), [" w1 w2", " w3", " w1 w4 w5"]
    mean = sum(log_prob(model, CLEAN, answer) for answer in answers) / 3
    expected = mean - log_prob(model, CLEAN, " w6")
    assert logit_diff(model, [pair(answers, " w6")]).value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("metric", [None, surprisal_of("critical", whole_word=True)])
def test_the_engines_agree_on_paths(metric):
    model = load_model(tiny_module("llama"), suffix_tokenizer())
    options = {"at": "cue", "unit": "raw", "metric": metric}
    queries = [Query(2, head) for head in range(4)]
    found = [
        path_patch(model.with_engine(engine), [pair()], Head(0, 1), to=queries, **options).value
        for engine in ENGINES
    ]
    assert abs(found[0]) > 1e-4
    assert found == pytest.approx([found[0]] * 3, abs=2e-5)


def test_a_patch_before_the_prompts_differ_is_exactly_0_for_long_answers_too():
    model = tiny_model().with_engine("transformer_lens")
    shared = Pair(CLEAN, CORRUPTED, " w1 w2 w3", " w4 w5", positions={"start": "w3"})
    assert footprint(model, [shared], model.layers, at="start")[1].largest == 0


def test_a_metric_that_reads_only_the_first_token_is_refused():
    def first_tokens(prediction):
        return prediction.logits[prediction.answer] - prediction.logits[prediction.foil]

    with pytest.raises(CircuitError, match="answer_log_probs"):
        score(tiny_model(), [pair()], metric=first_tokens)


def test_token_ids_are_answers():
    model = tiny_model()
    answer, foil = map(TokenId, model.tokenizer.encode("w1 w2", add_special_tokens=False))
    expected = logit_diff(model, [pair(" w1", " w2")]).value
    assert logit_diff(model, [pair(answer, foil)]).value == expected
    model.tokenizer.chat_template = "w9 {{ messages[0].content }} w9"
    assert in_chat(model, [pair(answer, foil)])[0].answer == answer


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("", "the answer is empty"),
        ([" w1", ""], "the answer is empty"),
        (" w1 w4", "both the tokens"),
        (" w1" * 60, "has 60 tokens, which after the clean prompt's 7 run past the 64"),
        (TokenId(48), "is token 48, and the model has 48"),
        (7, "not text"),
    ],
)
def test_a_bad_answer_names_the_pair_and_the_cause(answer, message):
    with pytest.raises(CircuitError, match=f'Pair "0": .*{message}'):
        logit_diff(tiny_model("gpt2"), [pair(answer)])


@pytest.mark.parametrize("engine", ENGINES)
def test_surprisal_sums_over_tokens_and_can_be_patched(engine):
    model = tiny_model("gemma3").with_engine(engine)
    bits = -by_token(model, CLEAN) / math.log(2)
    assert surprisal(model, [CLEAN]).value == pytest.approx(float(bits.sum()), abs=1e-4)
    measured = surprisal(model, [pair()], of="critical")
    assert (measured.value, measured.unit) == (
        pytest.approx(float(bits[3:5].sum()), abs=1e-4),
        "bits",
    )
    by_word = surprisal_by_word(model, [CLEAN])
    assert [row.bits for row in by_word] == pytest.approx(bits.tolist(), abs=1e-4)

    change = by_token(model, CORRUPTED) - by_token(model, CORRUPTED, (4, cue_of_clean(model)))
    options = {"at": "before critical", "unit": "raw", "metric": surprisal_of("critical")}
    shift = sweep(model, [pair()], model.layers, **options)[ResidPost(1)]
    assert abs(shift.value) > 1e-3
    assert shift.value == pytest.approx(float(change[4:6].sum()) / math.log(2), abs=1e-4)


def test_a_patch_after_the_words_is_refused():
    with pytest.raises(CircuitError, match="the effect can only be 0"):
        ablate(tiny_model(), [pair()], "L0H0", at="critical", metric=surprisal_of("critical"))


def log_probs_after(model, tokens):
    with torch.no_grad():
        return model.module(torch.tensor([[50256, *tokens]])).logits[0].log_softmax(dim=1)


def test_the_whole_word_correction_moves_the_space_to_the_word_before():
    model, text = with_gpt2s_tokenizer(True), "The boat capsizes twice."
    vocabulary = model.tokenizer.get_vocab()
    boundary = [token for piece, token in vocabulary.items() if piece[0] == "\u0120"] + [50256]
    tokens = model.tokenizer.encode(text)
    log_probs = log_probs_after(model, tokens)
    ends = log_probs[:, boundary].logsumexp(dim=1)
    nats = -(log_probs[2, tokens[2]] + log_probs[3, tokens[3]] + ends[4] - ends[2])
    pairs = [Pair(text, positions={"verb": "capsizes"})]
    corrected = surprisal(model, pairs, of="verb", whole_word=True).value
    assert corrected == pytest.approx(float(nats) / math.log(2), abs=1e-3)
    assert abs(corrected - surprisal(model, pairs, of="verb").value) > 1e-3
    words = surprisal_by_word(model, pairs, whole_word=True)
    assert words[2].bits == pytest.approx(corrected, abs=1e-4)
    whole = surprisal(model, pairs, whole_word=True).value
    assert sum(row.bits for row in words) == pytest.approx(whole, abs=1e-3)


def test_under_bos_false_the_first_token_is_left_out_and_that_is_said():
    model = with_gpt2s_tokenizer(False)
    first, second = surprisal_by_word(model, ["The dog"])
    measured = surprisal(model, ["The dog"])
    assert (first.bits, measured.value) == (None, pytest.approx(second.bits))
    assert measured.method.endswith("without the first token")
    with pytest.raises(CircuitError, match=r"first token.*bos=False"):
        surprisal(model, [Pair("The dog", positions={"start": "The"})], of="start")


def test_a_space_that_is_a_token_counts_toward_its_word():
    model, text = with_gpt2s_tokenizer(True), "Say  \U0001f9a9 now"
    assert " " in [model.tokenizer.decode(token) for token in model.tokenizer.encode(text)]
    total = sum(row.bits for row in surprisal_by_word(model, [text]))
    assert total == pytest.approx(surprisal(model, [text]).value, abs=1e-3)


@pytest.mark.parametrize(
    ("of", "message"), [("part", "reaches beyond"), ("noun+1", "one token of a longer word")]
)
def test_a_surprisal_that_is_not_of_whole_words_is_refused(of, message):
    pairs = [Pair("The boat capsizes", positions={"part": Span(4, 6), "noun": "boat"})]
    with pytest.raises(CircuitError, match=message):
        surprisal(with_gpt2s_tokenizer(True), pairs, of=of)


@pytest.mark.parametrize(
    ("text", "word", "before"),
    [("我的猫在睡觉", "猫", "我的"), ("私は寿司を食べた", "寿司", "私は")],
)
def test_words_are_found_in_text_without_spaces(text, word, before):
    model = with_gpt2s_tokenizer(True)
    pairs = [Pair(text, positions={"noun": word})]
    start, end = (len(model.tokenizer.encode(each)) for each in (before, before + word))
    assert len(tokens_at(model, pairs[0], "noun")) == end - start > len(word)
    tokens = model.tokenizer.encode(text)
    nats = -log_probs_after(model, tokens)[range(start, end), tokens[start:end]].sum()
    bits = surprisal(model, pairs, of="noun").value
    assert bits == pytest.approx(float(nats) / math.log(2), abs=1e-3)
    assert [row.word for row in surprisal_by_word(model, pairs)] == list(text)

    def of_answer(prediction):
        return prediction.answer_log_probs.sum()

    as_answer = score(model, [Pair(before, answer=word)], metric=of_answer).value
    assert as_answer == pytest.approx(-float(nats), abs=1e-3)
