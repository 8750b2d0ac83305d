"""`divergence`, against plain transformers."""

import copy
import gc
import pickle
import random

import peft
import pytest
import torch
import transformers as hf
from support.fake_gpus import fake_gpus
from support.tiny import CONFIGS, WORDS, suffix_tokenizer, tiny_module, word_tokenizer
from tokenizers import Regex, normalizers

from gps_metrics import (
    CircuitError,
    Pair,
    ablate,
    blame,
    divergence,
    kl_from_clean,
    load_model,
    prob_diff,
    score,
)
from gps_metrics.engine.backend import Backend
from gps_metrics.experiments import divergence as implementation


def drawn(n_texts, most_words=9):
    draw = random.Random(0)
    lengths = [draw.randint(1, most_words) for _ in range(n_texts)]
    return [" ".join(draw.choices(WORDS[3:], k=length)) for length in lengths]


TEXTS = ["w3", *drawn(7)]


def tuned(family="llama", by=0.02, **more):
    module, generator = tiny_module(family, **more), torch.Generator().manual_seed(1)
    for weight in module.parameters():
        weight.data += by * torch.randn(weight.shape, generator=generator)
    return module


def loaded(module, tokenizer=None, **options):
    return load_model(module, tokenizer or word_tokenizer(), **options)


def saved(module, folder, tokenizer=None):
    module.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return folder


@torch.no_grad()
def predictions(module, text, tokenizer=None, n_logits=None):
    """The probabilities after each token but a BOS."""
    tokens = (tokenizer or word_tokenizer()).encode(text)
    logits = module(torch.tensor([tokens])).logits[0, int(tokens[0] == 0) :, :n_logits]
    return logits.double().softmax(dim=1)


def by_token(new, old, text, **options):
    now, was = (predictions(each, text, **options) for each in (new, old))
    return (was * (was / now).log()).sum(dim=1)


def assert_plain(found, new, old, texts=TEXTS, **options):
    expected = [float(by_token(new, old, text, **options).mean()) for text in texts]
    assert min(expected) > 1e-4
    assert list(found.by_item.values()) == pytest.approx(expected, abs=2e-6, rel=1e-3)


@pytest.fixture(scope="module")
def new():
    return loaded(tuned())


@pytest.fixture(scope="module")
def old():
    return loaded(tiny_module("llama"))


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("bos", [True, False])
def test_it_is_each_texts_mean_kl_from_the_reference(family, bos):
    new, old, tokenizer = tuned(family), tiny_module(family), word_tokenizer(bos)
    found = divergence(loaded(new, tokenizer), TEXTS, reference=loaded(old, tokenizer))
    assert_plain(found, new, old, tokenizer=tokenizer)


def test_it_says_what_it_is_of(new, old):
    found = divergence(new, {"short": "w3", "long": ["w4", "w5"]}, reference=old)
    assert (found.unit, list(found.by_item)) == ("nats", ["short", "long"])
    assert "of the next token, per token, in float32" in found.method
    assert found.interval[0] == 0 < found.value < found.interval[1]
    edited = divergence(new, {"short": "w3", "long": "w4 w6"}, reference=old)
    are_alike = [found._sample.digests[item] == its for item, its in edited._sample.digests.items()]
    assert are_alike == [True, False]


def test_the_metric_is_in_nats_too(new):
    pairs = [Pair("w3 w4", "w5 w4", " w1", " w2")]
    assert ablate(new, pairs, "L0H0", at="last", metric=kl_from_clean).unit == "nats"
    assert score(new, pairs, metric=prob_diff).unit == "number"


def test_spellings_of_a_text_give_one_number(new, old):
    texts = ["w3 w4", "w3 w4 ", ["w3", "w4"], "<s> w3 w4", Pair("w3 w4", "w5 w6", " w1", " w2")]
    found = divergence(new, texts, reference=old)
    assert list(found.by_item.values()) == pytest.approx([found.value] * 5, abs=1e-6)
    assert "stray spaces" in found.method


def test_rounding_never_makes_it_negative(old):
    found = divergence(loaded(tuned(by=1e-7)).with_engine("general"), TEXTS, reference=old)
    assert 0 <= found.words[-1].nats <= found.words[0].nats < 1e-5


@pytest.mark.parametrize("context", [3, 4, 7])
def test_a_long_text_is_read_in_the_windows_of_the_model_that_reads_less(new, context):
    old, words = tiny_module("llama", max_position_embeddings=context), WORDS[3:20]
    found = divergence(new, [words], reference=loaded(old))
    stride, expected = (context - 1) // 2, []
    for end in range(1, len(words) + 1):
        start = 0 if end < context else ((end - context) // stride + 1) * stride
        expected.append(float(by_token(new.module, old, " ".join(words[start:end]))[-1]))
    in_order = sorted(found.words, key=lambda word: word.number)
    assert [word.nats for word in in_order] == pytest.approx(expected, abs=1e-5)
    assert f"in windows of {context} tokens" in found.method
    assert (
        divergence(new, [words], reference=loaded(tiny_module("llama")), context=context) == found
    )


def test_few_logits_and_few_states_are_held_at_once(new, old, monkeypatch):
    texts, shapes, logits = drawn(150), [], Backend.logits
    monkeypatch.setattr(implementation, "_TOKENS_IN_A_STRETCH", 300)

    def watched(backend, states, **options):
        shapes.append(len(states))
        return logits(backend, states, **options)

    monkeypatch.setattr(Backend, "logits", watched)
    assert_plain(divergence(new, texts, reference=old), new.module, old.module, texts)
    assert max(shapes) == 128


# Words


def test_a_word_has_its_largest_divergence_and_the_tokens_that_move_most_there():
    tokenizer, text = suffix_tokenizer(), "w3 w4s w5s w6"
    new, old = tuned(), tiny_module("llama")
    found = divergence(loaded(new, tokenizer), [text], reference=loaded(old, tokenizer))
    nats = by_token(new, old, text, tokenizer=tokenizer)
    now, was = (predictions(each, text, tokenizer) for each in (new, old))
    ends = ["w3", "w3 w4", "w3 w4s", "w3 w4s w5", "w3 w4s w5s", text]
    tokens_of = {"w3": [0], "w4s": [1, 2], "w5s": [3, 4], "w6": [5]}
    assert [row.nats for row in found.words] == sorted(row.nats for row in found.words)[::-1]
    assert [row.word for row in sorted(found.words)] == list(tokens_of)
    for row in found.words:
        peak = max(tokens_of[row.word], key=nats.__getitem__)
        assert (row.after, row.nats) == (ends[peak], pytest.approx(float(nats[peak]), abs=1e-5))
        gains = now[peak] - was[peak]
        for shift, token in [(row.falls, gains.argmin()), (row.rises, gains.argmax())]:
            assert shift.token.strip() == tokenizer.decode([token])
            expected = float(was[peak, token]), float(now[peak, token])
            assert (shift.was, shift.now) == pytest.approx(expected, abs=1e-5)


def test_the_table_has_a_shared_start_once_and_nothing_before_the_change(old):
    module = tiny_module("llama")
    module.get_input_embeddings().weight.data[word_tokenizer().encode("w9")[-1]] *= -1
    pairs = [Pair(f"w3 w9 w{n}", source="news") for n in (4, 5)]
    found = divergence(loaded(module), pairs, reference=old)
    shown = [row["after"] for row in found.words._figure().content.rows]
    assert sorted(shown) == ["w3 w9", "w3 w9 w4", "w3 w9 w5"]
    frame = found.words.to_frame()
    assert len(frame) == 6
    assert {"item", "word", "nats", "falls", "rises_now", "source"} < set(frame.columns)


def test_words_survive_a_copy_and_not_arithmetic(new, old):
    found = divergence(new, TEXTS, reference=old)
    assert pickle.loads(pickle.dumps(found)).words == found.named("drift").words == found.words
    for derived in (2 * found, found - found.value, found.share_of(found)):
        with pytest.raises(CircuitError, match="has no words"):
            _ = derived.words
    assert (found - found.value).interval[0] < 0


# The reference


def test_a_name_has_its_own_config_and_none_of_the_models_edits(tmp_path, old):
    other = tiny_module("llama", rms_norm_eps=0.1, num_hidden_layers=2)
    assert_plain(divergence(old, TEXTS, reference=saved(other, tmp_path)), old.module, other)
    edited = load_model(tmp_path, device="cpu").with_edits({"L1mlp": "zero"})
    without_mlp = copy.deepcopy(other)
    without_mlp.model.layers[1].mlp.down_proj.weight.data.zero_()
    assert_plain(divergence(edited, TEXTS, reference=str(tmp_path)), without_mlp, other)


def test_an_adapter_is_a_reference(tmp_path, checkpoint, old):
    base = hf.AutoModelForCausalLM.from_pretrained(checkpoint)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    assert_plain(divergence(old, TEXTS, reference=tmp_path), old.module, adapted)


def test_a_name_gets_the_models_dtype_and_chosen_bos(tmp_path):
    folder = saved(tiny_module("llama").bfloat16(), tmp_path)
    for dtype in ("float32", "bfloat16"):
        model = load_model(folder, dtype=dtype, bos=False)
        assert divergence(model, TEXTS, reference=folder).largest == 0


def test_a_quantised_model_has_a_divergence(checkpoint, old):
    module = tiny_module("llama")
    layer = module.model.layers[1].mlp.down_proj
    product, layer.quantization_scheme = layer.forward, "a double's"
    layer.forward = lambda inputs: product(inputs.round())
    assert_plain(divergence(loaded(module), TEXTS, reference=checkpoint), module, old.module)


def test_logits_that_are_only_padding_are_left_out(new):
    padded = tiny_module("llama", vocab_size=64)
    found = divergence(new, TEXTS, reference=loaded(padded))
    assert_plain(found, new.module, padded, n_logits=48)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("engine", ["fast", "general"])
@pytest.mark.parametrize("room", [1.6, 4])
def test_a_named_reference_needs_no_room_on_the_card(tmp_path, family, engine, room):
    new, old = (each(family, intermediate_size=4096) for each in (tuned, tiny_module))
    size, texts = sum(weight.nbytes for weight in new.parameters()), TEXTS[:3]
    folders = saved(new, tmp_path / "new"), saved(old, tmp_path / "old")
    with fake_gpus(room * size) as gpus:
        model = load_model(folders[0], engine=engine)
        found = divergence(model, texts, reference=folders[1])
        assert (gpus.peak[0] > 2 * size) == (room > 2)
        assert gpus.used[0] < 1.1 * size
        del model
        gc.collect()
    assert_plain(found, new, old, texts)


# What is refused


def with_normaliser():
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex("^w3$"), "w4")
    return tokenizer


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda: tiny_module("llama"), "The reference is a LlamaForCausalLM"),
        (lambda: None, "The reference is a NoneType"),
        (lambda: "./nowhere", "no such folder"),
        (lambda: loaded(tiny_module("llama").bfloat16()), "rounding would pass for a change"),
        (lambda: loaded(tiny_module("llama"), suffix_tokenizer()), "another tokenizer"),
        (lambda: loaded(tiny_module("llama"), bos=False), "after the BOS <s>, .* after no BOS"),
        (lambda: loaded(tiny_module("llama"), with_normaliser()), 'Pair "0": .* other tokens'),
        (lambda: loaded(tiny_module("llama", vocab_size=20)), "predicts 48 tokens .* 20"),
    ],
)
def test_a_reference_that_cannot_be_compared_is_refused(new, reference, message):
    with pytest.raises(CircuitError, match=message):
        divergence(new, TEXTS, reference=reference())


@pytest.mark.parametrize(
    ("texts", "message"),
    [([], "nothing to measure"), (["w3", ""], "empty"), ("w3 w4", "not a list"), (["x"], "'x'")],
)
def test_texts_that_cannot_be_read_are_refused(new, old, texts, message):
    with pytest.raises(CircuitError, match=message):
        divergence(new, texts, reference=old)


def test_nan_is_no_small_divergence(old):
    module = tuned()
    module.get_input_embeddings().weight.data[word_tokenizer().encode("w35")[-1]] = torch.nan
    with pytest.raises(CircuitError, match="NaN"):
        divergence(loaded(module), ["w3 w35"], reference=old)


def test_only_a_model_that_is_its_own_reference_could_not_have_differed(tmp_path, checkpoint):
    model, changed = load_model(checkpoint), load_model(checkpoint)
    changed.module.model.norm.weight.data *= 2
    copied = saved(model.module, tmp_path)
    for reference in (model, checkpoint, f"{checkpoint}/.", load_model(checkpoint)):
        assert divergence(model, TEXTS, reference=reference)._range == (0, 0)
    for reference in (changed, copied, model.with_edits({"L0mlp": lambda x: x})):
        assert divergence(model, TEXTS, reference=reference)._range == (0, torch.inf)


@pytest.mark.parametrize("by_name", [True, False])
def test_it_can_be_blamed(checkpoint, old, by_name):
    module, reference = tiny_module("llama"), checkpoint if by_name else old
    module.model.layers[2].self_attn.o_proj.weight.data[:, 12:24] = 0
    found = blame(loaded(module), reference, lambda m: divergence(m, TEXTS, reference=reference))
    assert (found.outcome, list(map(str, found.culprits))) == ("located", ["L2H1"])
    assert found.change.unit == "nats"


def test_probability_that_a_model_loses_to_padding_counts():
    padded, cut = (tiny_module("llama", vocab_size=64) for _ in range(2))
    cut.resize_token_embeddings(48)
    padded.lm_head.weight.data[48:] *= 1000
    assert divergence(loaded(padded), TEXTS, reference=loaded(cut)) > 1
