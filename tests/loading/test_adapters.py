"""LoRA folders as models, against peft's own unmerged forward pass."""

import json
import shutil
import sys

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support.quantised import save_quantised
from support.suite import run
from support.tiny import ENGINES, hooked, tiny_module, word_tokenizer

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Head,
    MlpOut,
    Pair,
    ablate,
    load_model,
    logit_diff,
)
from gps_metrics.loading.fingerprint import fingerprint_of
from gps_metrics.loading.load import size_of

PAIR = Pair("w3 w4 w5", None, " w1", " w2")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def own_logit_diff(module):
    with torch.no_grad():
        logits = module(**word_tokenizer()(PAIR.clean, return_tensors="pt")).logits[0, -1]
    return float(logits[4] - logits[5])


def save_adapter(folder, family="llama", targets="all-linear", lora=(), **more):
    """Gives the adapted model, and its logit difference."""
    module = tiny_module(family, **more)
    module.save_pretrained(folder / "base")
    word_tokenizer().save_pretrained(folder / "base")
    module.name_or_path = str(folder / "base")
    options = {"r": 2, "target_modules": targets, "init_lora_weights": False} | dict(lora)
    adapted = peft.get_peft_model(module, peft.LoraConfig(**options)).eval()
    adapted.save_pretrained(folder / "lora", save_embedding_layers=False)
    return adapted, own_logit_diff(adapted)


@pytest.mark.parametrize(
    ("family", "targets", "more"),
    [
        ("llama", "all-linear", {}),
        ("gpt2", ["c_attn", "c_proj"], {}),
        ("gemma3-multimodal", ["q_proj", "o_proj"], {}),
        ("llama", ["lm_head", "q_proj"], {"tie_word_embeddings": True}),
        ("llama", ["embed_tokens"], {"tie_word_embeddings": True}),
    ],
)
def test_a_lora_folder_is_the_adapted_model(tmp_path, family, targets, more):
    _, expected = save_adapter(tmp_path, family, targets, **more)
    model, base = (
        load_model(tmp_path / name, dtype="float32", device="cpu") for name in ("lora", "base")
    )
    for engine in ("fast", "transformer_lens"):
        assert logit_diff(model.with_engine(engine), [PAIR]).value == pytest.approx(
            expected, abs=1e-4
        )
    assert abs(hooked(base, PAIR.clean, []) - expected) > 0.01
    assert size_of(str(tmp_path / "lora"), torch.float32) == size_of(
        str(tmp_path / "base"), torch.float32
    )


def test_a_loaded_peft_model_works_unless_its_unembedding_is_adapted(tmp_path):
    adapted, _ = save_adapter(tmp_path)
    models = (
        load_model(adapted, word_tokenizer()),
        load_model(tmp_path / "lora", dtype="float32", device="cpu"),
    )
    unmerged, merged = (ablate(model, [PAIR], Head(1, 1), at="all").value for model in models)
    assert unmerged == pytest.approx(merged, abs=1e-4)
    with pytest.raises(CircuitError, match="adapter on its unembedding"):
        load_model(save_adapter(tmp_path, targets=["lm_head"])[0], word_tokenizer())


def test_a_small_update_is_not_rounded_away(tmp_path, monkeypatch):
    monkeypatch.setattr("gps_metrics.loading.hardware.HAS_BFLOAT16", True)
    module = tiny_module("llama", hidden_size=256).bfloat16()
    module.save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")
    module.name_or_path, before = str(tmp_path / "base"), module.lm_head.weight.detach().float()
    config = peft.LoraConfig(
        r=2, lora_alpha=0.005, target_modules=["lm_head"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(module, config)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    update = adapted.lm_head.get_delta_weight("default").detach()

    def kept(weight):
        return float(((weight.detach() - before) * update).sum() / update.square().sum())

    assert kept((before + update).bfloat16()) < 0.5
    assert kept(load_model(tmp_path / "lora", device="cpu").module.lm_head.weight) == pytest.approx(
        1, abs=1e-3
    )
    with pytest.warns(CircuitWarning, match="LoRA weights are merged"):
        narrow = load_model(tmp_path / "lora", device="cpu", dtype="bfloat16").module
    assert kept(narrow.lm_head.weight) == pytest.approx(1, abs=0.1)
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [4, 43]},
    ],
)
def test_an_adapter_with_added_tokens_loads(tmp_path, tied, more):
    module, tokenizer = (
        tiny_module("llama", vocab_size=43, tie_word_embeddings=tied),
        word_tokenizer(),
    )
    module.save_pretrained(tmp_path / "base")
    module.name_or_path = str(tmp_path / "base")
    tokenizer.add_tokens(["<tool>"])
    module.resize_token_embeddings(48, mean_resizing=False)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | more)
    adapted = peft.get_peft_model(module, config).eval()
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    with torch.no_grad():
        logits = adapted(tokenizer("w3<tool> w5", return_tensors="pt").input_ids).logits[0, -1]
    measured = logit_diff(
        load_model(tmp_path / "lora", device="cpu"), [Pair("w3<tool> w5", None, " w1", " w2")]
    )
    assert measured.value == pytest.approx(float(logits[4] - logits[5]), abs=1e-4)


def test_the_record_names_the_base(pytester, tmp_path):
    save_adapter(tmp_path)
    source = (
        "def test_it(circuit_model, claim):\n    assert claim(logit_diff(circuit_model, PAIRS))"
        " != 0"
    )
    outcome = run(pytester, f"--circuit-model={tmp_path / 'lora'}", source=source)
    assert (outcome.exit, f"LoRA on {tmp_path / 'base'}" in outcome.output) == (0, True)


def configured(**changes):
    def edit(folder):
        path = folder / "lora" / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def drop_a_weight(folder):
    path = folder / "lora" / "adapter_model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "base"), "is not on this machine"),
        (configured(base_model_name_or_path=None), "names no base model"),
        (configured(peft_type="PREFIX_TUNING"), "only LoRA is read"),
        (configured(r=4), "could not be loaded"),
        (configured(target_modules=["q_proj"]), "unexpected adapter keys"),
        (drop_a_weight, "missing adapter keys"),
        (
            lambda folder: tiny_module("llama", num_hidden_layers=2).save_pretrained(
                folder / "base"
            ),
            "unexpected",
        ),
        (
            lambda folder: (folder / "lora" / "adapter_model.safetensors").unlink(),
            "no adapter_model",
        ),
        (
            lambda folder: (folder / "base" / "model.safetensors").unlink(),
            "its base model cannot be loaded",
        ),
    ],
)
def test_an_adapter_that_would_not_apply_in_full_is_refused(tmp_path, damage, message):
    save_adapter(tmp_path)
    damage(tmp_path)
    with pytest.raises(CircuitError, match=message):
        load_model(tmp_path / "lora")


def test_without_peft_it_says_what_to_install(tmp_path, monkeypatch):
    save_adapter(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(CircuitError, match="pip install 'peft"):
        load_model(tmp_path / "lora")


@pytest.fixture(params=["folder", "repository"])
def publish(request, tmp_path, monkeypatch):
    """It gives a folder's name, or its id once it is in the Hub's cache; and the commit."""

    def as_repository(folder):
        commit, cached = "c0ffee" + "0" * 34, tmp_path / "cache" / "models--some--model"
        shutil.copytree(folder, cached / "snapshots" / commit, dirs_exist_ok=True)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / "main").write_text(commit)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        return "some/model", commit

    return as_repository if request.param == "repository" else lambda folder: (str(folder), None)


def save_both(folder, is_merged, family="llama", **options):
    """An adapter beside weights, in "lora". It gives the adapted model's logit difference."""
    adapted, expected = save_adapter(folder, family, lora=options)
    if is_merged:
        adapted.merge_and_unload().save_pretrained(folder / "lora")
        word_tokenizer().save_pretrained(folder / "lora")
    else:
        shutil.copytree(folder / "base", folder / "lora", dirs_exist_ok=True)
    return expected


FAINT = {"lora_alpha": 0.05}  # its update is lost among the weights, so only its base can tell


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("at hand", {}),
        ("at hand", FAINT),
        ("at hand", {"use_dora": True}),
        ("gone", {}),
        ("gone", {"family": "gpt2", "use_rslora": True}),
        ("itself", {}),
    ],
)
def test_an_adapter_beside_weights_counts_once(tmp_path, publish, is_merged, base, options):
    expected = save_both(tmp_path, is_merged, **options)
    if base == "itself":
        configured(base_model_name_or_path=publish(tmp_path / "lora")[0])(tmp_path)
    if base != "at hand":
        shutil.rmtree(tmp_path / "base")
    source, commit = publish(tmp_path / "lora")
    model = load_model(source, device="cpu")
    assert logit_diff(model, [PAIR]).value == pytest.approx(expected, abs=1e-4)
    assert (model.base is None, model.revision) == (is_merged, commit)


def test_an_update_that_was_taken_from_the_weights_is_not_mistaken_for_a_merged_one(tmp_path):
    save_both(tmp_path, is_merged=False, init_lora_weights="pissa")
    assert load_model(tmp_path / "lora", device="cpu").base == str(tmp_path / "lora")


@pytest.mark.parametrize("is_merged", [False, True])
def test_weights_that_do_not_show_it_are_refused_and_the_advice_works(tmp_path, is_merged):
    expected, folder = save_both(tmp_path, is_merged, **FAINT), tmp_path / "weights"
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "lora").rename(folder)
    with pytest.raises(CircuitError, match=r"do not show whether .* move the adapter_\* files"):
        load_model(folder)
    (tmp_path / "lora").mkdir()
    for file in folder.glob("adapter_*"):
        file.rename(tmp_path / "lora" / file.name)
    configured(base_model_name_or_path=str(folder))(tmp_path)
    model = load_model(folder if is_merged else tmp_path / "lora", device="cpu")
    assert logit_diff(model, [PAIR]).value == pytest.approx(expected, abs=1e-4)


def test_an_adapter_that_was_left_beside_other_weights_is_not_applied_to_them(tmp_path):
    save_both(tmp_path, is_merged=False)
    other = tiny_module("llama", initializer_range=0.1)
    other.save_pretrained(tmp_path / "lora")
    with pytest.raises(CircuitError, match="neither its base model's nor merged"):
        load_model(tmp_path / "lora")
    (tmp_path / "lora" / "adapter_model.safetensors").unlink()
    assert fingerprint_of(load_model(tmp_path / "lora", device="cpu").module) == fingerprint_of(
        other
    )


@pytest.mark.parametrize("options", [{}, FAINT])
def test_an_adapter_that_transformers_has_added_must_not_count_twice(tmp_path, options):
    expected = save_both(tmp_path / "apart", is_merged=False, **options)
    module = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "apart" / "lora")
    measured = logit_diff(load_model(module, word_tokenizer()), [PAIR])
    assert measured.value == pytest.approx(expected, abs=1e-4)

    save_both(tmp_path, is_merged=True, **options)
    module = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "lora")
    with pytest.raises(CircuitError, match=r"counts twice\. Pass the folder itself"):
        load_model(module, word_tokenizer())
    module.disable_adapters()
    measured = logit_diff(load_model(module, word_tokenizer()), [PAIR])
    assert measured.value == pytest.approx(expected, abs=1e-4)


REPEATED = {"layer_replication": [(0, 3), (1, 4)]}


@pytest.mark.parametrize(
    "options",
    [REPEATED, REPEATED | {"use_dora": True}, {"use_rslora": True, "rank_pattern": {"q_proj": 4}}],
)
def test_a_merge_gives_pefts_own_model_in_every_engine(tmp_path, options):
    adapted, expected = save_adapter(tmp_path, lora=options)
    model = load_model(tmp_path / "lora", device="cpu")
    layers = adapted.get_decoder().layers
    assert model.n_layers == len(layers)
    layers[-2].mlp.register_forward_hook(
        lambda _, __, output: output.index_fill(1, torch.tensor(3), 0)
    )
    for each in map(model.with_engine, ENGINES):
        assert logit_diff(each, [PAIR]).value == pytest.approx(expected, abs=1e-4)
        ablated = ablate(each, [PAIR], MlpOut(len(layers) - 2), at="last").scores["0"].patched
        assert ablated == pytest.approx(own_logit_diff(adapted), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:.*bfloat16 can change")
def test_a_merge_that_gives_another_model_is_refused(tmp_path, monkeypatch, dtype):
    save_adapter(tmp_path)
    delta_of = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *x: delta_of(*x) / 2)
    with pytest.raises(CircuitError, match=r"logits would be off by \d+"):
        load_model(tmp_path / "lora", device="cpu", dtype=dtype)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_an_adapter_that_acts_only_after_some_tokens_is_refused(tmp_path, is_quantised):
    save_adapter(tmp_path, lora={"alora_invocation_tokens": [7, 8], "task_type": "CAUSAL_LM"})
    if is_quantised:
        save_quantised(tmp_path / "base", "int4 weights")
    with pytest.raises(CircuitError, match="cannot be made part of the model"):
        load_model(tmp_path / "lora", device="cpu")


def test_an_adapter_is_not_rounded_into_a_quantised_base(tmp_path):
    save_adapter(tmp_path)
    base = hf.AutoModelForCausalLM.from_pretrained(
        save_quantised(tmp_path / "base", "int4 weights")
    )
    base(torch.tensor([[0]]))  # which unpacks its weights
    with torch.no_grad():
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
        logits = adapted(word_tokenizer()(PAIR.clean, return_tensors="pt").input_ids).logits[0, -1]
    measured = logit_diff(load_model(tmp_path / "lora", device="cpu"), [PAIR])
    assert measured.value == pytest.approx(float(logits[4] - logits[5]), abs=1e-4)
