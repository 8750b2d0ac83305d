"""A module is held to the attention that it was given, whoever wrote that."""

from functools import wraps

import pytest
import torch
from support.tiny import hooked, tiny_module, word_tokenizer
from transformers import AttentionInterface
from transformers.models.llama import modeling_llama

from gps_metrics import CircuitError, Pair, attention, load_model, logit_diff, path_patch

# Longer than the prompts of any executor's check.
PAIR = Pair(" ".join(["w3", "w4", "w5"] * 5), " ".join(["w3", "w6", "w5"] * 5), " w1", " w2")
EAGER = modeling_llama.eager_attention_forward


@wraps(EAGER)  # so that it goes by transformers' name
def late_knockout(module, queries, keys, values, mask, **options):
    """From token 12 on, none may attend to token 1."""
    mask = torch.full((queries.shape[2],) * 2, -torch.inf).triu(1)
    mask[12:, 1] = -torch.inf
    return EAGER(module, queries, keys, values, mask, **options)


@pytest.fixture(params=["registered", "in place of eager"])
def model(request, monkeypatch):
    module = tiny_module("llama")
    model = load_model(module, word_tokenizer())
    assert attention(model, [PAIR], "L1H1", query="last", key=0) > 0  # and so its checks are made
    if request.param == "registered":
        monkeypatch.setitem(AttentionInterface._global_mapping, "knockout", late_knockout)
        module.set_attn_implementation("knockout")
    else:
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", late_knockout)
    return model


def test_a_function_of_the_users_is_what_runs(model):
    assert logit_diff(model, [PAIR]).value == pytest.approx(hooked(model, PAIR.clean, []), abs=1e-5)
    assert attention(model, [PAIR], "L1H1", query="last", key=0) == 0


def test_what_would_replace_it_is_refused(model):
    with pytest.raises(CircuitError, match="attention function of your own"):
        path_patch(model, [PAIR], "L0H0", to="L1H1k", at="all", unit="raw")
    with pytest.raises(CircuitError, match="attention function of your own"):
        logit_diff(model.with_engine("transformer_lens"), [PAIR])


def test_a_kernel_that_differs_from_eager_attention_is_kept(monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda queries, *args, **options: sdpa(queries.clamp(-1, 1), *args, **options),
    )
    module = tiny_module("llama")
    module.set_attn_implementation("sdpa")
    model = load_model(module, word_tokenizer())
    assert logit_diff(model, [PAIR]).value == pytest.approx(hooked(model, PAIR.clean, []), abs=1e-4)
    with pytest.raises(CircuitError, match="needs eager attention"):
        attention(model, [PAIR], "L1H1", query="last", key=0)
