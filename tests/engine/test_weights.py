"""`with_weights`: which weights a part has, and that neither version changes."""

import copy
from functools import cache

import pytest
import torch
from support.fake_gpus import fake_gpus
from support.tiny import tiny_module, word_tokenizer

from benchmarks.families.tiny_models import tiny_module as tiny_of_family
from examples import altered_copy
from gps_metrics import (
    CircuitError,
    Head,
    Pair,
    ablate,
    activations,
    load_model,
    logit_diff,
    patch,
)
from gps_metrics.engine.weights import hybrids

PAIRS = [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2"), Pair("w7 w8 w9", "w7 w6 w9", " w1", " w2")]
FAMILIES = ["llama", "gpt2", "gpt_neox", "gemma3_text", "olmo2", "qwen3", "phi3", "bloom", "opt"]
FAMILIES += ["falcon", "mixtral", "deepseek_v3", "qwen3_next"]


def tuned(module, seed=1):
    other, generator = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for weight in other.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return other


@cache
def versions(family):
    module = tiny_of_family(family)
    return load_model(module, word_tokenizer()), load_model(tuned(module), word_tokenizer())


def scores(model):
    return pytest.approx(list(logit_diff(model, PAIRS).by_item.values()), abs=1e-5)


def borrowed(hybrid, new):
    """By name, where its weights are not those of `new`."""
    ours = new.module.state_dict()
    differs = {name: weight != ours[name] for name, weight in hybrid.module.state_dict().items()}
    return {name: where for name, where in differs.items() if where.any()}


@pytest.mark.parametrize("family", FAMILIES)
def test_all_the_parts_are_the_other_version(family):
    new, old = versions(family)
    hybrid = new.with_weights(old, ["embed", *new.layers, "output"])
    assert borrowed(hybrid, old) == {}
    assert scores(hybrid).expected == scores(old) != scores(new).expected


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_and_the_mlp_divide_a_layer_between_them(family):
    new, old = versions(family)
    last = new.heads[-1].layer
    attention, mlp, layer = (
        borrowed(new.with_weights(old, f"L{last}{kind}"), new).keys()
        for kind in ("attn", "mlp", "resid")
    )
    assert (attention | mlp, attention & mlp) == (set(layer), set())
    assert not any("mlp" in name or "fc" in name for name in attention)
    assert not any("attn." in name or "attention." in name for name in mlp)


@pytest.mark.parametrize(
    ("family", "part", "norms"),
    [
        ("llama", "L1attn", {"input_layernorm"}),
        ("llama", "L1mlp", {"post_attention_layernorm"}),
        (
            "gemma3_text",
            "L1attn",
            {"input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"},
        ),
        ("gemma3_text", "L1mlp", {"pre_feedforward_layernorm", "post_feedforward_layernorm"}),
        ("llama", "output", {"norm"}),
        ("llama", "L1H1", set()),
    ],
)
def test_a_part_comes_with_its_own_norms(family, part, norms):
    new, old = versions(family)
    names = borrowed(new.with_weights(old, part), new)
    assert {name.split(".")[-2] for name in names if "norm" in name} == norms


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "olmo2"])
def test_a_head_changes_no_other_heads_output(family):
    new, old = versions(family)
    head = new.heads[-2]
    in_layer = [each for each in new.heads if each.layer == head.layer]
    was, now = (
        activations(m, PAIRS, in_layer, at="last") for m in (new, new.with_weights(old, head))
    )
    assert [each for each in in_layer if not was[each].allclose(now[each], atol=1e-6)] == [head]


def test_a_head_of_a_fused_projection_is_its_three_slices_and_its_output():
    module = tiny_module("gpt2")
    for projection in (module.transformer.h[1].attn.c_attn, module.transformer.h[1].attn.c_proj):
        projection.weight.data.zero_()  # which leaves no gradient to find the head by
    new, old = (load_model(each, word_tokenizer()) for each in (module, tuned(module)))
    taken = borrowed(new.with_weights(old, Head(1, 2)), new)
    columns = [start + n for start in (16, 48, 80) for n in range(8)]
    assert len(taken) == 3
    assert taken["transformer.h.1.attn.c_attn.weight"].all(0).nonzero()[:, 0].tolist() == columns
    assert taken["transformer.h.1.attn.c_attn.bias"].nonzero()[:, 0].tolist() == columns
    assert (
        taken["transformer.h.1.attn.c_proj.weight"].any(1).nonzero()[:, 0].tolist() == columns[:8]
    )


@pytest.mark.parametrize(("heads", "shared"), [([2], []), ([1, 2], []), ([2, 3], range(12, 24))])
def test_shared_keys_and_values_come_only_with_all_their_heads(heads, shared):
    module = tiny_module("llama")
    new, old = (load_model(each, word_tokenizer()) for each in (module, tuned(module)))
    taken = borrowed(new.with_weights(old, [Head(0, head) for head in heads]), new)
    rows = {name.split(".")[-2]: x.any(1).nonzero()[:, 0].tolist() for name, x in taken.items()}
    assert rows["q_proj"] == [12 * head + n for head in heads for n in range(12)]
    assert rows.get("k_proj", []) == rows.get("v_proj", []) == list(shared)


def test_a_norm_across_all_heads_does_not_make_their_queries_shared():
    new, old = versions("olmo2")
    taken = borrowed(new.with_weights(old, "L0H1"), new)["model.layers.0.self_attn.q_proj.weight"]
    assert taken.any(1).float().mean() == 1 / new.n_heads


@pytest.mark.parametrize("parts", [["embed"], ["output"], ["embed", "output"]])
def test_tied_embeddings_are_taken_at_one_end_and_saved_so(tmp_path, parts):
    new, old = versions("gpt2")
    hybrid = new.with_weights(old, parts)
    assert ("lm_head.weight" in borrowed(hybrid, new)) == ("output" in parts)
    assert ("transformer.wte.weight" in borrowed(hybrid, new)) == ("embed" in parts)
    hybrid.module.save_pretrained(tmp_path)
    assert scores(load_model(tmp_path, word_tokenizer())).expected == scores(hybrid)
    assert new.module.config.tie_word_embeddings


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    for name, module in {"new": tiny_module("llama"), "old": tuned(tiny_module("llama"))}.items():
        module.save_pretrained(root / name)
        word_tokenizer().save_pretrained(root / name)
    return root / "new", root / "old"


@pytest.mark.filterwarnings("ignore:.*bfloat16 can change")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_name_gives_what_the_loaded_model_gives(folders, dtype):
    new, old = (load_model(each, dtype=dtype) for each in folders)
    by_name, loaded = (new.with_weights(each, ["L1resid", "L2H1"]) for each in (folders[1], old))
    assert borrowed(by_name, loaded) == {} != borrowed(by_name, new)


def test_the_versions_and_their_hybrid_can_be_used_in_turn_and_together():
    new, old = versions("llama")
    before = [copy.deepcopy(each.module.state_dict()) for each in (new, old)]
    with new.reusing_passes():
        plain, edited = scores(new), new.with_edits({"L0mlp": "zero"})
        hybrid = edited.with_weights(old, "L1resid")
        then_edited = new.with_weights(old, "L1resid").with_edits({"L0mlp": "zero"})
        assert scores(hybrid).expected == scores(then_edited) != scores(edited).expected
        moved = patch(
            edited, PAIRS, new.layers[-1], at="last", into="clean", source=hybrid, unit="raw"
        )
        assert [each.patched for each in moved.scores.values()] == scores(hybrid)
        assert scores(new).expected == plain
    for model, weights in zip((new, old), before, strict=True):
        assert all(x.equal(weights[name]) for name, x in model.module.state_dict().items())
    assert "layer 1 from" in repr(hybrid)


def test_hybrids_of_other_parts_have_other_signatures():
    new, old = versions("llama")
    many = ["embed", "L0H0", "L0H2", "L0mlp", "L1H0", "L1H2", "L1mlp"]
    one, other = (new.with_weights(old, [*many, last]) for last in ("output", "L0H3"))
    assert one.backend.weight_signatures != other.backend.weight_signatures


@pytest.mark.parametrize("cards", ["cuda:0", "cuda:0,cuda:1"])
def test_weights_that_a_gpu_has_no_room_for_come_a_matrix_at_a_time(folders, monkeypatch, cards):
    on_cpu, parts = load_model(folders[0]), ["L0resid", "L1resid", "L2H1", "L3attn", "output"]
    expected = scores(on_cpu.with_weights(folders[1], parts))
    size = sum(weight.nbytes for weight in on_cpu.module.parameters())
    with fake_gpus(*[1e8] * len(cards.split(","))) as gpus:
        new = load_model(folders[0], device=cards, dtype="float32")
        monkeypatch.setattr(hybrids, "free_bytes", lambda _: size / 4)
        before = sum(gpus.used)
        hybrid = new.with_weights(folders[1], parts)
        assert scores(hybrid).expected == expected
        assert scores(hybrid.with_engine("general")).expected == expected
        assert sum(gpus.used) - before < size / 10
        twice = hybrid.with_weights(folders[0], "L0resid").with_weights(folders[1], "L0resid")
        assert scores(twice).expected == expected
        assert (
            borrowed(on_cpu.with_weights(hybrid, parts), on_cpu.with_weights(folders[1], parts))
            == {}
        )


@pytest.mark.parametrize(
    ("other", "parts", "message"),
    [
        ({"num_hidden_layers": 3}, "L0mlp", r"another shape .*layers\.3.* is missing"),
        ({"intermediate_size": 40}, "L0H0", r"another shape .* is \[40, 32\], against \[48, 32\]"),
        ({}, "L0N3", "L0N3 is no part with weights of its own"),
        ({}, "L0H1@last", "and no position"),
        ({}, "L4mlp", "out of range"),
        ({}, [], "No parts were given"),
    ],
)
def test_bad_input_names_the_cause(other, parts, message):
    new, old = (load_model(tiny_module("llama", **more), word_tokenizer()) for more in ({}, other))
    with pytest.raises(CircuitError, match=message):
        new.with_weights(old, parts)


def test_another_vocabulary_or_a_hook_is_refused():
    new = load_model(tiny_module("llama"), word_tokenizer())
    with pytest.raises(CircuitError, match=r"another tokenizer .* 'more'"):
        new.with_weights(load_model(new.module, word_tokenizer(more_tokens=["more"])), "L0mlp")
    mlp = new.module.model.layers[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: 2 * forward(x)
    with pytest.raises(CircuitError, match=r"layers\.0\.mlp has a hook or a forward method"):
        new.with_weights(new, "L0mlp")
    del mlp.forward
    mlp.register_forward_hook(lambda part, _, output: output * {mlp: 2}.get(part, 1))
    with pytest.raises(CircuitError, match=r"layers\.0\.mlp has a hook"):
        new.with_weights(new, "L0mlp")


def test_converting_a_hybrid_leaves_both_versions_as_they_are():
    new, old = versions("llama")
    new.with_weights(old, "L0mlp").module.to(torch.bfloat16)
    weights = [*new.module.parameters(), *old.module.parameters(), *new.module.buffers()]
    assert {weight.dtype for weight in weights} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "of_the_layer"), [("falcon_h1", ["mamba"]), ("gemma3n_text", ["laurel", "altup"])]
)
def test_what_runs_beside_attention_is_the_layers_alone(family, of_the_layer):
    new, old = versions(family)
    halves, layer = (
        borrowed(new.with_weights(old, p), new) for p in (["L1attn", "L1mlp"], "L1resid")
    )
    for word in of_the_layer:
        assert [any(word in name for name in names) for names in (halves, layer)] == [False, True]


@pytest.mark.parametrize("family", ["nemotron_h", "recurrent_gemma", "qwen3_next"])
def test_an_mlp_in_a_layer_without_heads_has_its_norm(family):
    new, old = versions(family)
    mlp = next(each for each in new.mlps if Head(each.layer, 0) not in new.heads)
    assert sum("norm" in name for name in borrowed(new.with_weights(old, mlp), new)) == 1


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mixtral"])
def test_an_altered_copy_is_made_of_any_family(tmp_path, family):
    model, _ = versions(family)
    for each in (model.module, model.tokenizer):
        each.save_pretrained(tmp_path / "in")
    head = model.heads[-2]  # of the last layer, where only the last token matters
    altered_copy.main([str(tmp_path / "in"), str(tmp_path / "head"), f"--zero-head={head}"])
    ablated = ablate(model, PAIRS, head, at="last", to="zero").scores.values()
    assert [each.patched for each in ablated] == scores(load_model(tmp_path / "head"))
    altered_copy.main([str(tmp_path / "in"), str(tmp_path / "bits"), "--bits=3"])
    changed = borrowed(load_model(tmp_path / "bits"), model)
    assert changed
    assert not any(word in name for name in changed for word in ("embed", "wte", "norm", "ln_"))
