"""Which executor runs, what the record says of it, and the user's own changes to a model."""

import pytest
import torch
from support.suite import run
from support.tiny import ENGINES, WORDS, activation, hooked, overwritten, tiny_model, word_tokenizer

from benchmarks.families.tiny_models import tiny_module
from gps_metrics import (
    CircuitError,
    Head,
    MlpOut,
    Pair,
    ResidPost,
    attention,
    load_model,
    logit_diff,
    patch,
    sweep,
)
from gps_metrics.engine.anatomy import architecture
from gps_metrics.engine.executors.packed.packing import Decoder

PAIRS = [
    Pair(f"w3 {word} " + "w5 w6 " * 6 + "w7", "w3 w9 " + "w8 w6 " * 6 + "w7", " w1", " w2")
    for word in WORDS[10:13]
]
SITES = [Head(1, 2), ResidPost(1), MlpOut(0)]


def assert_equals_hooked_passes(model):
    for site, measured in sweep(model, PAIRS, SITES, at=12, unit="logits").items():
        for pair, scores in zip(PAIRS, measured.scores.values(), strict=True):
            cells = [(site, 12, activation(model, pair.clean, site, 12))]
            assert scores.clean == pytest.approx(hooked(model, pair.clean, []), abs=1e-4)
            assert scores.patched == pytest.approx(
                overwritten(model, pair.corrupted, cells), abs=1e-4
            )


def steer_everywhere(_, inputs):
    inputs[0].mul_(0.5).add_(0.3)


def steer_one_token_of_one_prompt(_, inputs):
    inputs[0][0, 13] += 1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("is_used_before", [True, False])
def test_a_hook_that_writes_into_a_layers_input_works_whenever_it_is_added(engine, is_used_before):
    model = tiny_model().with_engine(engine)
    if is_used_before:
        assert_equals_hooked_passes(model)
    with model.module.model.layers[2].register_forward_pre_hook(steer_everywhere):
        assert_equals_hooked_passes(model)
    assert_equals_hooked_passes(model)
    if engine == "fast":
        assert "model.layers.2 has a hook" in model.executors["general"]
        assert "packed" in model.executors


def test_a_hook_sees_one_whole_prompt_at_a_time():
    model = tiny_model()
    model.module.model.layers[1].register_forward_pre_hook(steer_one_token_of_one_prompt)
    assert_equals_hooked_passes(model)


def test_so_does_one_for_all_modules():
    model = tiny_model()

    def steer(part, inputs):
        if part is model.module.model.layers[2]:
            steer_everywhere(part, inputs)

    logit_diff(model, PAIRS)
    with torch.nn.modules.module.register_module_forward_pre_hook(steer):
        assert_equals_hooked_passes(model)


def test_what_transformers_leaves_behind_is_no_hook_of_the_users():
    model = tiny_model()
    model.module(torch.tensor([[0, 3]]), output_hidden_states=True)
    assert any(part._forward_hooks for part in model.module.modules())
    logit_diff(model, PAIRS)
    assert set(model.executors) == {"packed"}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_part_that_is_replaced_after_first_use_is_the_one_that_is_patched(engine):
    model = tiny_model().with_engine(engine)
    assert_equals_hooked_passes(model)
    first = model.module.model.layers[0]
    first.mlp = type(first.mlp)(model.module.config)
    assert_equals_hooked_passes(model)


def test_a_model_that_sees_later_tokens_is_not_packed():
    model = tiny_model("gemma3", use_bidirectional_attention=True)
    assert_equals_hooked_passes(model)
    assert "its logits are off" in model.executors["general"]


def test_the_general_executor_keeps_the_models_own_kernel_unless_a_pattern_is_asked_for(
    monkeypatch,
):
    model, calls = tiny_model().with_engine("general"), []
    model.module.set_attn_implementation("sdpa")
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda *args, **options: calls.append(1) or sdpa(*args, **options),
    )
    attention(model, PAIRS, Head(1, 0), query="last", key=0)
    calls.clear()  # of the trial that eager attention can stand in
    attention(model, PAIRS, Head(1, 0), query="last", key=0)
    assert not calls
    patch(model, PAIRS[:1], Head(1, 0), at="last")
    calls.clear()  # of the shortcuts' trials
    patch(model, PAIRS[:1], Head(1, 0), at="last")
    # The two unpatched prompts together, and the patch from its own layer on.
    assert len(calls) == 2 * model.n_layers - 1


def test_a_name_that_points_at_more_than_attention_is_refused(monkeypatch):
    monkeypatch.setattr(architecture, "_adds_residual", lambda part: False)
    model = load_model(tiny_module("bloom"), word_tokenizer())
    with pytest.raises(CircuitError, match="AttnOut and of all heads together are off"):
        patch(model, PAIRS, "L1attn", at="last")


def test_a_site_that_the_model_ignores_is_refused_and_never_gives_no_effect():
    model = tiny_model()
    for layer in model.module.model.layers:
        layer.mlp.down_proj.weight.data.zero_()
    with pytest.raises(CircuitError, match="an edit of its Neuron changes nothing"):
        patch(model, PAIRS, "L1N3", at="last")


def test_a_model_that_does_more_to_its_logits_is_refused():
    model = tiny_model()
    forward = model.module.forward

    def with_a_bias(**inputs):
        output = forward(**inputs)
        output.logits[..., 4] += 1
        return output

    model.module.forward = with_a_bias
    with pytest.raises(CircuitError, match="more to its logits than to scale and cap"):
        logit_diff(model, PAIRS)


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["alone", "on a worker"])
def test_the_record_says_which_executor_ran_and_why(pytester, tmp_path, workers):
    tiny_module("lfm2").save_pretrained(tmp_path / "hybrid")
    word_tokenizer().save_pretrained(tmp_path / "hybrid")
    source = """
        def test_it(circuit_model, claim):
            assert claim(logit_diff(circuit_model, PAIRS)) != 0
    """
    outcome = run(pytester, f"--circuit-model={tmp_path / 'hybrid'}", *workers, source=source)
    (model,) = outcome.record["provenance"]["models"]
    why = "layer 0 is not one of plain attention"
    assert (model["engine"], model["executors"]) == ("fast", {"general": why})
    assert f"general executor ran it, since {why}" in outcome.output
    assert why in (pytester.path / "out" / "summary.md").read_text()


def test_prompts_with_a_long_start_in_common_are_not_all_embedded_at_once(monkeypatch):
    model, sizes, run_decoder = tiny_model(), [], Decoder._run

    def counted(self, prompts):
        sizes.append(len(prompts) * len(prompts[0]))
        run_decoder(self, prompts)

    monkeypatch.setattr(Decoder, "_run", counted)
    pairs = [Pair("w3 w4 " * 300 + word, None, " w1", " w2") for word in WORDS]
    last = logit_diff(model, pairs).by_item["39"]
    assert last == pytest.approx(hooked(model, pairs[-1].clean, []), abs=1e-4)
    assert 600 < max(sizes) <= 2048
