"""SAEs' files, held to what the libraries that wrote them compute (support/saes/write.py)."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.torch import load_file, save_file

from gps_metrics import CircuitError, CircuitWarning, Embed, Head, MlpOut, ResidPost, load_sae

SAES = Path(__file__).parents[1] / "support" / "saes"
EXPECTED = load_file(SAES / "expected.safetensors")
INPUTS = EXPECTED["inputs"]
WRITTEN = sorted({name.partition(":")[0] for name in EXPECTED} - {"inputs"})


def assert_computes_as(sae, name, inputs=INPUTS):
    features, decoded, raised = (EXPECTED[f"{name}:{x}"] for x in ("features", "decoded", "raised"))
    assert 0 < features.count_nonzero() < features.numel()
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(sae.encode(inputs), features, **close)
    torch.testing.assert_close(sae.error(inputs), INPUTS - decoded, **close)
    change = sae.decoded_change(inputs, features, features + (torch.arange(12) == 3))
    torch.testing.assert_close(change, raised - decoded, **close)


def edited_copy(tmp_path, name, config=lambda given: given, tensors=lambda given: given):
    folder = shutil.copytree(SAES / name, tmp_path / Path(name).name)
    (weights,) = folder.glob("*.safetensors")
    (folder / "cfg.json").write_text(
        json.dumps(config(json.loads((folder / "cfg.json").read_text())))
    )
    save_file(tensors({key: x.clone() for key, x in load_file(weights).items()}), weights)
    return folder


@pytest.mark.parametrize("name", WRITTEN)
def test_an_sae_computes_what_its_library_does(name):
    sae = load_sae(SAES / name)
    assert sae.site == ResidPost(2 if name.endswith("layers.2") else 1)
    assert_computes_as(sae, name)


def test_a_config_from_before_version_6_is_read(tmp_path):
    old = {"d_in": 32, "hook_name": "blocks.0.hook_resid_pre", "normalize_activations": False}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}}
    ones = {"scaling_factor": torch.ones(12)}
    sae = load_sae(edited_copy(tmp_path, "sae_lens/topk", lambda _: old, lambda x: x | ones))
    assert sae.site == Embed()
    assert_computes_as(sae, "sae_lens/topk")


@pytest.mark.parametrize(
    "config",
    [
        {"hook_point": "blocks.8.hook_resid_pre", "model_name": "gpt2-small"},
        {
            "metadata": {
                "hook_name": "blocks.8.hook_resid_pre",
                "model_from_pretrained_kwargs": {"center_writing_weights": True},
            }
        },
    ],
)
def test_one_that_was_trained_on_a_centred_stream_is_given_one(tmp_path, config):
    folder = edited_copy(tmp_path, "sae_lens/standard", lambda _: {"d_in": 32} | config)
    uncentred = load_sae(folder, centred=False)
    assert_computes_as(uncentred, "sae_lens/standard")
    centred = INPUTS - INPUTS.mean(1, keepdim=True)
    torch.testing.assert_close(load_sae(folder).encode(INPUTS), uncentred.encode(centred))


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("model.layers.3.output", "L3resid"),
        ("model.layers.3.post_feedforward_layernorm.output", "L3mlp"),
        ("model.layers.3.self_attn.o_proj.input", "every Head of layer 3"),
    ],
)
def test_gemma_scopes_layout_is_a_jump_relu_that_keeps_the_decoders_bias_in(tmp_path, hook, site):
    """No such file is at hand, so SAELens's JumpReLU is written out in that layout."""
    tensors = load_file(SAES / "sae_lens/jumprelu/sae_weights.safetensors")
    tensors = {name.lower(): each for name, each in tensors.items()}
    tensors["b_enc"] = tensors["b_enc"] - tensors["b_dec"] @ tensors["w_enc"]
    save_file(tensors, tmp_path / "params.safetensors")
    config = {"architecture": "jump_relu", "hf_hook_point_in": hook}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert str(load_sae(tmp_path).site) == site
    assert_computes_as(load_sae(tmp_path), "sae_lens/jumprelu")


def test_a_site_chooses_among_folders_and_another_than_its_own_gets_a_warning(tmp_path):
    assert_computes_as(load_sae(SAES / "sparsify", ResidPost(2)), "sparsify/layers.2")
    with pytest.raises(CircuitError, match=r"2 SAEs, such as layers\.1, layers\.2"):
        load_sae(SAES / "sparsify")
    with pytest.warns(CircuitWarning, match="hook_resid_pre.*is L1resid here, and is used on L2"):
        load_sae(SAES / "sae_lens/topk", ResidPost(2))
    renamed = shutil.copytree(SAES / "sparsify/layers.1", tmp_path / "mine")
    assert load_sae(renamed, "L0mlp").site == MlpOut(0)
    with pytest.raises(CircuitError, match="Pass site="):
        load_sae(renamed)
    one_head = {"metadata": {"hook_name": "blocks.1.attn.hook_z", "hook_head_index": 2}}
    assert load_sae(edited_copy(tmp_path, "sae_lens/topk", lambda x: x | one_head)).site == Head(
        1, 2
    )


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("sae_lens/topk", {"architecture": "matching_pursuit"}, {}, "pass that object"),
        ("sae_lens/topk", {"architecture": "skip_transcoder"}, {}, "is a transcoder"),
        ("sae_lens/topk", {"k": None}, {}, "with a k"),
        ("sae_lens/topk", {"k": 99}, {}, "only 12 features"),
        (
            "sae_lens/topk",
            {"normalize_activations": "expected_average_only_in"},
            {},
            "scale is not",
        ),
        ("sae_lens/topk", {}, {"scaling_factor": torch.rand(12)}, "has .*scaling_factor"),
        ("sae_lens/topk", {}, {"W_dec": torch.ones(32, 12)}, r"w_dec .* not \[12, 32\]"),
        ("sae_lens/standard", {"architecture": "jumprelu"}, {}, "calls for .*threshold"),
        ("sparsify/layers.1", {"transcode": True}, {}, "is a transcoder"),
        ("sparsify/layers.1", {"rotate_input": True}, {}, "rotate_input is not known here"),
        ("sae_lens/topk", {"input_cap": 3.0}, {}, "input_cap is not known here"),
        ("sae_lens/topk", {"normalize_activations": "new"}, {}, "not known here"),
        ("sparsify/layers.1", {"k": "many"}, {}, "cfg.json, k"),
    ],
)
def test_what_its_files_do_not_determine_is_refused(tmp_path, name, config, tensors, message):
    with pytest.raises(CircuitError, match=message):
        load_sae(edited_copy(tmp_path, name, lambda x: x | config, lambda x: x | tensors))


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(CircuitError, match="it has none of"):
        load_sae(tmp_path)
    with pytest.raises(CircuitError, match="no such folder"):
        load_sae("./nowhere")
    folder = edited_copy(tmp_path, "sae_lens/topk")
    (folder / "sae_weights.safetensors").write_text("version https://git-lfs")
    with pytest.raises(CircuitError, match=r"sae_weights\.safetensors: it cannot be read"):
        load_sae(folder)


def test_a_transcoder_is_known_by_its_runs_config(tmp_path):
    def as_before_2025(config):
        return {"k": 4, "d_in": 32, "expansion_factor": 32, "signed": False}

    folder = edited_copy(tmp_path, "sparsify/layers.1", as_before_2025)
    (tmp_path / "config.json").write_text('{"transcode": false, "batch_size": 8}')
    assert_computes_as(load_sae(folder), "sparsify/layers.1")
    (tmp_path / "config.json").write_text('{"transcode": true, "batch_size": 8}')
    with pytest.raises(CircuitError, match="is a transcoder"):
        load_sae(folder)


def test_an_unknown_setting_that_is_off_changes_nothing(tmp_path):
    folder = edited_copy(tmp_path, "sae_lens/topk", lambda x: x | {"whiten": False, "cap": None})
    assert_computes_as(load_sae(folder), "sae_lens/topk")


def test_a_site_does_not_choose_the_only_folder_of_another_layer(tmp_path):
    edited_copy(tmp_path, "sparsify/layers.1")
    assert load_sae(tmp_path).site == load_sae(tmp_path, ResidPost(1)).site == ResidPost(1)
    with pytest.raises(CircuitError, match=r"no SAE of L2resid, but others, such as layers\.1"):
        load_sae(tmp_path, ResidPost(2))


@pytest.fixture
def offline_cache(monkeypatch, tmp_path):
    """The Hub's cache, where "owner/saes" is the folder of SAEs. It adds some of those."""
    commit, cached = "c0ffee" + "0" * 34, tmp_path / "models--owner--saes"
    files = (path.relative_to(SAES).as_posix() for path in SAES.glob("*/*/*.*"))
    entries = {file: TreeCacheEntry(size=1, blob_id=commit) for file in files}
    write_tree_cache(str(cached), commit, entries)
    (cached / "refs").mkdir()
    (cached / "refs" / "v1").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return lambda name: shutil.copytree(SAES / name, cached / "snapshots" / commit / name)


def test_offline_a_cached_sae_is_found_and_no_other_is_needed(offline_cache):
    offline_cache("sae_lens/gated")
    offline_cache("sparsify/layers.1")
    assert_computes_as(load_sae("owner/saes/sae_lens/gated@v1"), "sae_lens/gated")
    assert_computes_as(load_sae("owner/saes/sparsify@v1", "L1resid"), "sparsify/layers.1")
    with pytest.raises(CircuitError, match="it has 2 SAEs"):
        load_sae("owner/saes/sparsify@v1")
    for name, site in [("owner/saes/sparsify@v1", "L2resid"), ("owner/other", None)]:
        with pytest.raises(CircuitError, match="could not be fetched from the Hub"):
            load_sae(name, site)
