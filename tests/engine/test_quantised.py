"""Really quantised models, against plain passes of one prompt with hooks."""

import math
import warnings

import pytest
import torch
import transformers as hf
from support.quantised import SCHEMES, save_quantised
from support.tiny import activation, hooked, overwritten, tiny_module, word_tokenizer

from gps_metrics import (
    AttnOut,
    CircuitError,
    CircuitWarning,
    Head,
    MlpOut,
    Pair,
    ResidPost,
    attribute,
    find_circuit,
    load_model,
    logit_diff,
    surprisal,
    sweep,
)
from gps_metrics.engine.weights.random_weights import randomise
from gps_metrics.loading.fingerprint import fingerprint_of
from gps_metrics.loading.precision import finish_cast

# Equally long, so that a plain model would run them in one batch.
PAIRS = [
    Pair("w3 w4 w5 w6", "w3 w9 w5 w6", " w1", " w2"),
    Pair("w7 w8 w20 w11", "w7 w30 w20 w11", " w1", " w2"),
]
SITES = [ResidPost(1), AttnOut(2), MlpOut(1), Head(2, 1)]


@pytest.fixture
def quantised(tmp_path):
    return lambda *args, **options: load_model(
        save_quantised(tmp_path, *args, **options), device="cpu"
    )


class Doubled(torch.Tensor):
    """A weight as torchao's are: a float tensor by its looks, with its numbers inside."""

    @classmethod
    def of(cls, weight):
        doubled = torch.zeros_like(weight).as_subclass(cls)
        doubled = torch.nn.Parameter(doubled, requires_grad=False)
        doubled.halves = weight.detach() / 2
        return doubled

    def __tensor_flatten__(self):
        return ["halves"], None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            return func(args[0], 2 * args[1].halves, *args[2:])
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.detach:
            vars(result).update(vars(args[0]))
        return result


def with_doubled_weights(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = Doubled.of(layer.weight)
    return module


def by_item(measurement):
    return pytest.approx(list(measurement.by_item.values()), abs=1e-4)


def plain_patch(model, pair, site):
    cell = site, -1, activation(model, pair.clean, site, -1)
    return overwritten(model, pair.corrupted, [cell]) - hooked(model, pair.corrupted, [])


def plain_surprisal(model, text):
    tokens = model.tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        log_probs = model.module(tokens[:, :-1]).logits[0].log_softmax(-1)
    return -float(log_probs.gather(1, tokens[0, 1:, None]).sum()) / math.log(2)


def slope(model, pair, site, step=1e-2):
    """Of the metric, from the corrupted activation toward the clean one. It takes no gradient."""
    clean, corrupted = (activation(model, text, site, -1) for text in (pair.clean, pair.corrupted))
    ahead, behind = (
        overwritten(model, pair.corrupted, [(site, -1, corrupted.lerp(clean, share))])
        for share in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def assert_as_plain_hooks(model):
    assert [hooked(model, pair.clean, []) for pair in PAIRS] == by_item(logit_diff(model, PAIRS))
    assert [plain_surprisal(model, p.clean) for p in PAIRS] == by_item(surprisal(model, PAIRS))
    for site, effect in sweep(model, PAIRS, SITES, at="last", unit="logits").items():
        assert [plain_patch(model, pair, site) for pair in PAIRS] == by_item(effect)
        assert effect.largest > 1e-3


def assert_gradients_are_slopes(model):
    for site, estimate in attribute(model, PAIRS, SITES, at="last", unit="logits").items():
        slopes = [slope(model, pair, site) for pair in PAIRS]
        assert list(estimate.by_item.values()) == pytest.approx(slopes, abs=2e-3, rel=0.01)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_folder_gives_what_plain_hooks_give(quantised, scheme):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = quantised(scheme)
        measured = logit_diff(model, PAIRS)  # before any plain pass has unpacked its weights
        assert_as_plain_hooks(model)
    assert [hooked(model, pair.clean, []) for pair in PAIRS] == by_item(measured)
    said = [str(each.message) for each in caught if each.category is CircuitWarning]
    expected = [True] if scheme == "int8 by tensor" else []
    assert ["can change with what follows" in each for each in said] == expected
    assert "is quantised" in model.executors["general"]
    unquantised = load_model(tiny_module("llama"), word_tokenizer())
    assert (measured - logit_diff(unquantised, PAIRS)).largest > 1e-3


@pytest.mark.parametrize("scheme", ["int4 weights", "float8 by token"])
def test_so_does_a_loaded_model_with_a_quantised_unembedding(tmp_path, scheme):
    module = hf.AutoModelForCausalLM.from_pretrained(save_quantised(tmp_path, scheme, ignore=()))
    model = load_model(module, word_tokenizer())
    with model.reusing_passes():
        logit_diff(model, PAIRS)
        assert_as_plain_hooks(model)


def test_so_do_weights_that_only_look_plain_though_they_come_after_the_first_use():
    model = load_model(tiny_module("llama"), word_tokenizer())
    logit_diff(model, PAIRS)
    with_doubled_weights(model.module)
    with model.reusing_passes():
        assert_as_plain_hooks(model)
    assert_gradients_are_slopes(model)


def test_gradients_are_checked_anew_when_a_layer_is_quantised_in_place_or_restored():
    model = load_model(tiny_module("llama"), word_tokenizer())
    assert_gradients_are_slopes(model)
    layer = model.module.model.layers[2].mlp.down_proj
    layer.quantization_scheme = "whole numbers"
    layer.forward = lambda inputs: torch.nn.functional.linear(inputs.round(), layer.weight)
    with pytest.raises(CircuitError, match="down_proj is quantised, and its gradient is wrong"):
        attribute(model, PAIRS, SITES, at="last")
    del layer.quantization_scheme, layer.forward
    assert_gradients_are_slopes(model)


def test_an_unembedding_that_rounds_all_tokens_by_one_scale_is_refused(quantised):
    with pytest.raises(CircuitError, match="logits depend on other tokens"):
        logit_diff(quantised("int8 by tensor", ignore=()), PAIRS)


@pytest.mark.parametrize("scheme", ["int8 weights", "int4 weights"])
def test_gradients_pass_through_quantised_weights(quantised, scheme):
    assert_gradients_are_slopes(quantised(scheme, ignore=()))


@pytest.mark.filterwarnings("ignore:.*depends on the other tokens")
@pytest.mark.parametrize("scheme", ["float8 by token", "int8 by tensor"])
def test_rounded_activations_that_give_no_gradient_are_refused(quantised, scheme):
    model = quantised(scheme)
    for _ in range(2):
        with pytest.raises(CircuitError, match="q_proj is quantised, and gives no gradient"):
            attribute(model, PAIRS, SITES, at="last")


def test_a_gradient_that_passes_only_through_a_scale_is_refused(quantised):
    model = quantised("int8 weights")
    layer = model.module.model.layers[2].mlp.down_proj

    def rounding(inputs):
        scale = inputs.abs().amax(-1, keepdim=True) / 127
        return torch.nn.functional.linear((inputs / scale).round() * scale, layer.weight)

    logit_diff(model, PAIRS[:1])
    layer.forward = rounding
    with pytest.raises(CircuitError, match="down_proj is quantised, and its gradient is wrong"):
        attribute(model, PAIRS, SITES, at="last")


def test_what_would_read_its_weights_is_refused(quantised):
    model = quantised("int8 weights")
    with pytest.raises(CircuitError, match=r"edges cannot be ablated exactly.*is quantised"):
        find_circuit(model, PAIRS, edges=5)
    with pytest.raises(CircuitError, match=r"TransformerLens cannot.*is quantised"):
        logit_diff(model.with_engine("transformer_lens"), PAIRS)
    with pytest.raises(CircuitError, match="cannot be made random"):
        randomise(model.module, "tiny", 0)


def test_its_default_dtype_is_the_one_that_it_was_quantised_in(quantised, monkeypatch):
    monkeypatch.setattr("gps_metrics.loading.hardware.HAS_BFLOAT16", False)
    model = quantised("float8 by token", tiny_module("llama").bfloat16())
    measured = list(logit_diff(model, PAIRS).by_item.values())
    assert model.dtype == "bfloat16"
    assert measured == pytest.approx([hooked(model, pair.clean, []) for pair in PAIRS], abs=0.03)


def test_a_cast_widens_plain_weights_and_refuses_quantised_ones():
    module = tiny_module("llama").half()
    finish_cast(module, torch.float32, "tiny")
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    with pytest.raises(CircuitError, match="quantised in bfloat16, and cannot be cast to float32"):
        finish_cast(with_doubled_weights(module.bfloat16()), torch.float32, "tiny")


def test_the_fingerprint_covers_what_is_inside_a_weight():
    module = with_doubled_weights(tiny_module("llama"))
    before = fingerprint_of(module)
    module.lm_head.weight.halves[0, 0] += 1
    assert fingerprint_of(module) != before


def test_an_offloaded_model_is_refused(checkpoint, tmp_path):
    in_memory = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    module = hf.AutoModelForCausalLM.from_pretrained(
        checkpoint,
        device_map=dict.fromkeys(in_memory, "cpu") | {"model.layers": "disk"},
        offload_folder=tmp_path,
    )
    with pytest.raises(CircuitError, match=r"such as model.layers.0.*are offloaded"):
        load_model(module, word_tokenizer())
