"""Real objects of SAELens and sparsify, and the folders that they save, on models."""

import json
import os
from functools import cache

import pytest
import torch
import transformers as hf
from support.tiny import ENGINES, GROUPED, tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Feature,
    MlpOut,
    Pair,
    ResidPost,
    ablate,
    activations,
    direct_effects,
    faithfulness,
    find_circuit,
    load_model,
    load_sae,
    logit_diff,
    path_patch,
)
from gps_metrics.loading.saes.formats import _CORRECTIONS

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # its kernels are for GPUs alone

import sae_lens
import sparsify
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.saes.sae import SAEMetadata

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*reconstructs", "ignore:(?s).*non-empty model_from_pretrained_kwargs"
)
PAIR = Pair("w3 w4 w5 w6", "w3 w7 w8 w9", " w1", " w2")
STREAM = "blocks.2.hook_resid_pre"
CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
ROWS = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)) + 2


def randomised(sae):
    torch.manual_seed(0)
    for name, weight in sae.named_parameters():
        weight.data = (
            torch.rand_like(weight) if "threshold" in name else torch.randn_like(weight) / 3
        )
    return sae


def of_sae_lens(kind="Standard", settings=(), **metadata):
    about = SAEMetadata(**{"hook_name": STREAM} | metadata)
    config = getattr(sae_lens, f"{kind}SAEConfig")(32, 12, metadata=about, **dict(settings))
    return randomised(getattr(sae_lens, f"{kind}SAE")(config))


def of_sparsify(**settings):
    return randomised(sparsify.Sae(32, sparsify.SaeConfig(num_latents=12, k=4, **settings)))


@pytest.fixture(params=["object", "folder"])
def either(request, tmp_path):
    """It gives SAELens's object as it is, or the folder that it saves."""
    return lambda sae: sae if request.param == "object" else sae.save_model(tmp_path)[0].parent


def output_of(model, path, new=None, is_input=False):
    """By a plain hook: that module's last token, and the logit difference with `new` of it."""
    seen = []

    def visit(activation):
        row = (activation[0] if isinstance(activation, tuple) else activation)[0, -1]
        seen.append(row.clone())
        row.copy_(new(row[None])[0] if new else row)

    part = model.module.get_submodule(path)
    hook = part.register_forward_pre_hook if is_input else part.register_forward_hook
    with hook(lambda *arguments: visit(arguments[-1])), torch.no_grad():
        logits = model.module(**model.tokenizer(PAIR.clean, return_tensors="pt")).logits[0, -1]
    return seen[0][None], float(logits[4] - logits[5])


def features_in(model, sae):
    return activations(model, [PAIR], Feature(sae), at="last")[Feature(sae)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {}),
        ("Standard", {"normalize_activations": "layer_norm"}),
        ("Standard", {"normalize_activations": "constant_norm_rescale"}),
        ("TopK", {"k": 4, "rescale_acts_by_decoder_norm": True}),
        ("JumpReLU", {"apply_b_dec_to_input": False}),
        ("Gated", {}),
        ("StandardTraining", {}),
        ("TopKTraining", {"k": 4}),
    ],
)
def test_a_folder_and_an_object_give_the_librarys_own_features(either, kind, settings):
    model, own = tiny_model("gpt2"), of_sae_lens(kind, settings, **CENTRED)

    def without_features(rows):
        centred = rows - rows.mean()
        decoded = own.decode(own.encode(centred))
        return rows - decoded + own.decode(0 * own.encode(centred))

    stream, expected = output_of(model, "transformer.h.1", without_features)
    sae = load_sae(either(own))
    torch.testing.assert_close(features_in(model, sae), own.encode(stream - stream.mean()).detach())
    ablated = ablate(model, [PAIR], Feature(sae), at="last").scores["0"].patched
    assert (sae.site, ablated) == (ResidPost(1), pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize(
    ("metadata", "is_centred"),
    [
        ({"model_name": "gpt2-small"} | CENTRED, True),
        ({"model_name": "gpt2-small"}, False),
        ({"model_name": "gpt2-small", "sae_lens_training_version": None}, True),
        ({"model_name": "pythia-70m", "sae_lens_training_version": None}, False),
        ({"model_name": "pythia-70m", "sae_lens_training_version": "3.19.4"}, True),
        ({"model_name": "pythia-70m", "sae_lens_training_version": "3.20.0"}, False),
        ({"model_name": "gemma-2b", "sae_lens_training_version": "3.2.0"}, False),
        ({"hook_name": "blocks.1.mlp.hook_post"} | CENTRED, False),
    ],
)
def test_centring_follows_its_metadata_unless_it_is_given(either, metadata, is_centred):
    own = of_sae_lens(**metadata)
    expected = {False: own.encode(ROWS), True: own.encode(ROWS - ROWS.mean(1, keepdim=True))}
    torch.testing.assert_close(load_sae(either(own)).encode(ROWS), expected[is_centred])
    overridden = load_sae(either(own), centred=not is_centred)
    torch.testing.assert_close(overridden.encode(ROWS), expected[not is_centred])


def test_an_old_file_is_read_as_sae_lens_reads_it(tmp_path):
    of_sae_lens().save_model(tmp_path)
    old = {"d_in": 32, "d_sae": 12, "dtype": "torch.float32", "l1_coefficient": 8e-5, "lr": 4e-4}
    old |= {"hook_point": STREAM, "model_name": "gpt2-small"}
    (tmp_path / "cfg.json").write_text(json.dumps(old))
    folder, loaded = load_sae(tmp_path), load_sae(sae_lens.SAE.load_from_disk(tmp_path))
    assert (folder.inputs.centred, folder.inputs.bos) == (True, True)
    assert (loaded.site, loaded.inputs) == (folder.site, folder.inputs)


def test_each_normalisation_that_its_list_of_releases_corrects_is_known():
    corrected = {
        release.repo_id.partition("/")[2]: {"normalize_activations": normalisation}
        for release in get_pretrained_saes_directory().values()
        if (normalisation := (release.config_overrides or {}).get("normalize_activations"))
    }
    assert corrected == _CORRECTIONS


def test_such_a_correction_is_applied(tmp_path):
    folder = tmp_path / next(iter(_CORRECTIONS)) / "layer_8"
    of_sae_lens().save_model(folder)
    expected = of_sae_lens(settings={"normalize_activations": "constant_norm_rescale"}).encode(ROWS)
    torch.testing.assert_close(load_sae(folder).encode(ROWS), expected)


def test_another_site_than_its_own_is_obeyed_with_a_warning(either):
    with pytest.warns(CircuitWarning, match="is L1resid here, and is used on L2resid"):
        assert load_sae(either(of_sae_lens()), ResidPost(2)).site == ResidPost(2)


@pytest.fixture(scope="module")
def with_tokenizer():
    @cache
    def model_with(name, bos):
        tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2", **TOKENIZERS[name])
        return load_model(tiny_module("llama", vocab_size=len(tokenizer)), tokenizer, bos=bos)

    return model_with


TOKENIZERS = {"adds one": {"add_bos_token": True}, "adds none": {}, "has none": {"bos_token": None}}


@pytest.mark.parametrize(
    ("prepend_bos", "tokenizer", "advice"),
    [(True, "adds none", True), (False, "adds one", False), (True, "has none", False)],
)
def test_another_bos_than_in_training_must_be_chosen(
    either, with_tokenizer, prepend_bos, tokenizer, advice
):
    own = of_sae_lens(prepend_bos=prepend_bos)
    sae, unchosen = load_sae(either(own)), with_tokenizer(tokenizer, None)
    with pytest.raises(CircuitError, match=rf"with bos={advice} \(--circuit-bos"):
        features_in(unchosen, sae)
    with pytest.raises(CircuitError, match="it was trained"):
        unchosen.with_edits({Feature(sae, 1): "zero"})
    for bos in {advice, unchosen.bos}:
        model = with_tokenizer(tokenizer, bos)
        stream = activations(model, [PAIR], ResidPost(1), at="last")[ResidPost(1)]
        torch.testing.assert_close(features_in(model, sae), own.encode(stream).detach())


def test_the_bos_of_its_training_needs_no_choice(either):
    model, own = tiny_model("llama"), of_sae_lens(prepend_bos=True)
    expected = own.encode(output_of(model, "model.layers.1")[0]).detach()
    torch.testing.assert_close(features_in(model, load_sae(either(own))), expected)


def test_a_scale_that_is_kept_elsewhere_is_refused_and_the_advice_works(either):
    own = of_sae_lens(settings={"normalize_activations": "expected_average_only_in"})
    expected = own.encode(2 * ROWS)
    with pytest.raises(CircuitError, match=r"fold_activation_norm_scaling_factor\(\)"):
        load_sae(either(own))
    own.fold_activation_norm_scaling_factor(2.0)
    torch.testing.assert_close(load_sae(either(own)).encode(ROWS), expected)


def test_whitening_that_is_kept_elsewhere_is_refused(either):
    own = of_sae_lens(settings={"normalize_activations": "covariance_whitening"})
    with pytest.raises(CircuitError, match=r"fold_activation_whitening\(\)"):
        load_sae(either(own))


def test_a_transcoder_is_refused_as_an_object():
    transcoder = sae_lens.Transcoder(
        sae_lens.TranscoderConfig(32, 12, d_out=32, apply_b_dec_to_input=False)
    )
    for own in (transcoder, of_sparsify(transcode=True), of_sparsify(skip_connection=True)):
        with pytest.raises(CircuitError, match="is a transcoder"):
            load_sae(own, ResidPost(1))


def of_heads(**metadata):
    settings = {"reshape_activations": "hook_z"}
    return of_sae_lens(settings=settings, hook_name="blocks.1.attn.hook_z", **metadata)


@pytest.mark.parametrize("site", [None, "blocks.1.attn.hook_z"])
def test_one_of_heads_takes_them_side_by_side_and_is_left_as_it_was(either, site):
    model, own = tiny_model("gpt2"), of_heads()
    heads, _ = output_of(model, "transformer.h.1.attn.c_proj", is_input=True)
    found, by_head = features_in(model, load_sae(either(own), site)), heads.view(1, 4, 8)
    torch.testing.assert_close(found, own.encode(by_head).detach())
    assert own(by_head).shape == by_head.shape


def test_folded_value_biases_are_refused_and_the_advice_works(either):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = load_model(randomised(tiny_module("gpt2")), word_tokenizer())
    folded = randomised(tiny_module("gpt2"))
    bridge = build_bridge_from_module(folded, "GPT2LMHeadModel", hf_config=folded.config)
    bridge.enable_compatibility_mode(disable_warnings=True)
    _, cache = bridge.run_with_cache(model.tokenizer(PAIR.clean, return_tensors="pt").input_ids)
    own = of_heads(model_from_pretrained_kwargs={"fold_value_biases": True})
    expected = own.encode(cache["blocks.1.attn.hook_z"][:, -1]).detach()
    with pytest.raises(CircuitError, match="less their value biases"):
        load_sae(either(own))

    block = model.module.transformer.h[1]
    own.b_dec.data += block.attn.c_attn(block.ln_1.bias).chunk(3)[2]
    own.cfg.metadata.model_from_pretrained_kwargs["fold_value_biases"] = False
    found = features_in(model, load_sae(either(own)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def model_of(family):
    if family != "olmo2":
        return tiny_model(family)
    torch.manual_seed(0)
    return load_model(hf.Olmo2ForCausalLM(hf.Olmo2Config(**GROUPED)).eval(), word_tokenizer())


def sparsifys_features(own, rows):
    values, numbers, _ = own.encode(rows)
    return torch.zeros(len(rows), 12).scatter(1, numbers, values).detach()


@pytest.mark.parametrize("module", ["mlp", "self_attn"])
@pytest.mark.parametrize("family", ["gemma3", "olmo2", "llama"])
def test_sparsifys_sites_are_the_modules_own_outputs(tmp_path, family, module):
    model, own, hook = model_of(family), of_sparsify(), f"layers.1.{module}"
    own.save_to_disk(tmp_path / hook)
    rows, expected = output_of(
        model, f"model.{hook}", lambda rows: rows - sparsifys_features(own, rows) @ own.W_dec
    )
    in_the_stream = "L1mlp" if module == "mlp" else "L1attn"
    for sae in (load_sae(tmp_path / hook), load_sae(tmp_path, in_the_stream), load_sae(own, hook)):
        for each in map(model.with_engine, ENGINES):
            torch.testing.assert_close(features_in(each, sae), sparsifys_features(own, rows))
            ablated = ablate(each, [PAIR], Feature(sae), at="last").scores["0"].patched
            edited = logit_diff(each.with_edits({Feature(sae).at("last"): "zero"}), [PAIR]).value
            assert (ablated, edited) == pytest.approx((expected, expected), abs=1e-4)


def test_sparsifys_object_on_an_mlp_must_say_which_side_of_a_norm():
    own, llama, gemma = of_sparsify(), model_of("llama"), model_of("gemma3")
    expected = sparsifys_features(own, output_of(llama, "model.layers.1.mlp")[0])
    torch.testing.assert_close(features_in(llama, load_sae(own, MlpOut(1))), expected)
    with pytest.raises(CircuitError, match=r'site="L1mlp_raw".*site="blocks\.1\.hook_mlp_out"'):
        features_in(gemma, load_sae(own, MlpOut(1)))
    for site, part in {
        "L1mlp_raw": "mlp",
        "blocks.1.hook_mlp_out": "post_feedforward_layernorm",
    }.items():
        expected = sparsifys_features(own, output_of(gemma, f"model.layers.1.{part}")[0])
        torch.testing.assert_close(features_in(gemma, load_sae(own, site)), expected)


@pytest.mark.parametrize("site", ["L1mlp", "L1attn"])
@pytest.mark.parametrize("family", ["gemma3", "llama"])
def test_a_modules_own_output_reaches_the_logits_through_its_norm(family, site):
    model, raw = model_of(family), f"{site}_raw"
    before, after = (next(iter(direct_effects(model, [PAIR], [x]).values())) for x in (raw, site))
    assert before.value == pytest.approx(after.value, abs=1e-4)
    before, after = (
        path_patch(model, [PAIR], x, to="output", at="last", direct=True, unit="raw")
        for x in (raw, site)
    )
    assert before.value == pytest.approx(after.value, abs=1e-4)
    assert abs(after.value) > 1e-3


def test_edges_keep_an_edit_before_a_norm_or_refuse_it():
    model = model_of("gemma3")
    some = find_circuit(model, [PAIR], edges=20)
    before, after = (
        faithfulness(model.with_edits({site: "zero"}), [PAIR], keep=some, floor=0)
        for site in ("L1mlp_raw", "L1mlp")
    )
    assert before.value == pytest.approx(after.value, abs=1e-4)
    with pytest.raises(CircuitError, match="between layer 1's heads and their norm"):
        faithfulness(model.with_edits({"L1attn_raw": "zero"}), [PAIR], keep=some, floor=0)
