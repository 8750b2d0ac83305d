"""Another version's files are mapped, and so need not fit in memory unless they are copied."""

from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
import transformers as hf
from support.tiny import GROUPED, tiny_model, tiny_module, word_tokenizer

from gps_metrics import CircuitError, MlpOut, load_model
from gps_metrics.loading.load import from_checkpoint


@pytest.fixture
def little_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))


def saved(module, folder):
    module.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_larger_than_memory_lends_its_weights(tmp_path, little_memory, dtype):
    other = tiny_module("llama", initializer_range=0.1).to(dtype)
    mixed = tiny_model("llama").with_weights(saved(other, tmp_path), MlpOut(1))
    taken, stored = (each.model.layers[1].mlp.up_proj.weight for each in (mixed.module, other))
    assert taken.equal(stored.float())
    with pytest.raises(CircuitError, match="this machine has"):
        load_model(tmp_path, device="cpu")


def converted(folder):
    return saved(tiny_module("llama").half(), folder)


def with_stacked_experts(folder):
    return saved(hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=2)), folder)


def adapted(folder):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(tiny_module("llama"), folder / "base"))
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained(folder / "lora")
    return folder / "lora"


@pytest.mark.parametrize("save", [converted, with_stacked_experts, adapted])
def test_weights_that_are_copied_must_fit(tmp_path, little_memory, save):
    with pytest.raises(CircuitError, match="this machine has"):
        from_checkpoint(str(save(tmp_path)), device="cpu", as_stored=True)
