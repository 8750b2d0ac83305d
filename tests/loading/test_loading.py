"""Loading models, and what real tokenizers do to prompts and answers."""

import shutil

import pytest
import safetensors
import torch
import transformers as hf
from huggingface_hub.errors import GatedRepoError
from support.tiny import hooked, tiny_module, word_tokenizer

from gps_metrics import CircuitError, Head, Pair, load_model, logit_diff, sweep
from gps_metrics.engine.text.tokens import Encoder
from gps_metrics.experiments.observation import tokens_at

PAIR = Pair("w3 w4 w5", None, " w1", " w2")


@pytest.fixture(scope="module")
def gpt2():
    return load_model("openai-community/gpt2", dtype="float32", bos=True)


@pytest.mark.parametrize("family", ["gemma3", "gemma3-multimodal"])
def test_a_saved_gemma_loads_with_its_own_weights(family, tmp_path):
    module = tiny_module(family)
    module.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    expected = hooked(load_model(module, word_tokenizer()), PAIR.clean, [])
    assert logit_diff(load_model(tmp_path, dtype="float32"), [PAIR]).value == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "overflows to NaN"),
        ({"dtype": "fp32"}, "Use bfloat16 or float32"),
        ({"device": "cuda:99"}, 'device "cuda:99" is not usable'),
        ({"device": "gpu"}, 'device "gpu" is not usable'),
        ({"engine": "slow"}, "no engine"),
    ],
)
def test_bad_options_are_refused(checkpoint, options, message):
    with pytest.raises(CircuitError, match=message):
        load_model(checkpoint, **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
            "could not be loaded",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "could not be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "could not be loaded"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_damaged_folder_is_refused(checkpoint, tmp_path, damage, message):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    damage(folder)
    with pytest.raises(CircuitError, match=message):
        load_model(folder)


def test_a_gated_model_names_the_remedy(monkeypatch):
    def refuse(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(
            GatedRepoError
        )

    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(
        CircuitError, match=r"Accept its licence at .*/some/model, and set HF_TOKEN"
    ):
        load_model("some/model")


def test_a_loaded_model_needs_its_tokenizer_and_is_never_cast():
    with pytest.raises(CircuitError, match="needs its tokenizer"):
        load_model(tiny_module("llama"))
    with pytest.raises(CircuitError, match="Load it as you want it run"):
        load_model(tiny_module("llama"), word_tokenizer(), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("tokenizer_adds", "bos", "text", "tokens"),
    [
        (True, None, "w0 w1", (0, 3, 4)),
        (False, None, "w0 w1", (3, 4)),
        (False, True, "w0 w1", (0, 3, 4)),
        (True, False, "w0 w1", (3, 4)),
        (True, None, "<s> w0 w1", (0, 3, 4)),
    ],
)
def test_bos_is_never_doubled_and_no_token_is_dropped(tokenizer_adds, bos, text, tokens):
    assert Encoder(word_tokenizer(tokenizer_adds), bos, None).encode(text).tokens == tokens


def test_an_answer_does_not_gain_a_sentencepiece_space(checkpoint):
    with pytest.raises(CircuitError, match="mind its leading space"):
        logit_diff(load_model(checkpoint), [Pair("w3", None, "w1", " w2", literal=True)])


def test_digits_do_not_merge_with_the_prompt(gpt2):
    prompt = "The war lasted from the year 1301 to the year 13"
    tokens = [gpt2.tokenizer.bos_token_id, *gpt2.tokenizer.encode(prompt)]
    with torch.no_grad():
        logits = gpt2.module(torch.tensor([tokens], device=gpt2.device)).logits[0, -1]
    answer, foil = logits[gpt2.tokenizer.convert_tokens_to_ids(["02", "00"])]
    assert logit_diff(gpt2, [Pair(prompt, None, "02", "00")]).value == pytest.approx(
        float(answer - foil), abs=1e-3
    )


def test_a_word_of_several_tokens_shows_them_all(gpt2):
    pair = Pair('the word "referee" is', None, " a", " b", positions={"quoted": "referee"})
    pieces = tokens_at(gpt2, pair, "quoted")
    assert len(pieces) > 1
    assert "".join(pieces) == "referee"


def test_the_commit_of_a_download_is_recorded(gpt2):
    assert len(gpt2.revision) == 40
    assert load_model(f"openai-community/gpt2@{gpt2.revision}").revision == gpt2.revision


def test_a_sweep_of_real_weights_finds_a_known_name_mover(gpt2):
    clean, corrupted = (f"When Ann and Bob met, {name} gave a pen to" for name in ("Bob", "Ann"))
    recovered = sweep(gpt2, [Pair(clean, corrupted, " Ann", " Bob")], gpt2.heads, at="last")
    assert Head(9, 9) in sorted(recovered, key=lambda head: -recovered[head].value)[:5]


@pytest.mark.parametrize(("dtype", "backend"), [("float32", "pread"), ("bfloat16", "mmap")])
def test_a_file_is_not_mapped_beside_the_weights_converted_from_it(
    tmp_path, monkeypatch, dtype, backend
):
    module, opened = tiny_module("llama").bfloat16(), []
    module.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)

    def watched(*args, **options):
        opened.append(options["backend"])
        return safetensors.safe_open(*args, **options)

    monkeypatch.setattr("gps_metrics.loading.load.safe_open", watched)
    monkeypatch.setattr("transformers.modeling_utils.safe_open", watched)
    loaded = load_model(tmp_path, dtype=dtype, device="cpu").module
    assert opened == [backend]
    assert loaded.lm_head.weight.bfloat16().equal(module.lm_head.weight)
