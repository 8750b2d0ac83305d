"""Law 8: after an error or an interrupt, the model is as it was."""

import random
import sys
from contextlib import suppress

import pytest
import torch
from support.tiny import tiny_module, word_tokenizer
from transformers.models.llama import modeling_llama

import gps_metrics as gps
from gps_metrics.engine.anatomy.temporary import ONE_THREAD

PAIRS = [gps.Pair("w3 w4 w5", "w3 w6 w7", " w1", " w2")]
RAW = {"at": "last", "unit": "raw"}
EXPERIMENTS = {
    "packed": lambda model: gps.path_patch(model, PAIRS, "L0H1", to="L2H1k", **RAW),
    "general": lambda model: gps.patch(model.with_engine("general"), PAIRS, "L1mlp", **RAW),
    "gradients": lambda model: gps.attribute(model, PAIRS, ["L1H1"], **RAW)["L1H1"],
    "edges": lambda model: gps.ablate(model, PAIRS, keep=gps.Circuit(["L0H1->output"])),
    "generation": lambda model: gps.generate(
        model.with_edits({"L1mlp": "zero"}), PAIRS, max_tokens=2
    ).count(bool),
    "weights": lambda model: gps.logit_diff(
        model.with_engine("general").with_weights(model, ["L0H1", "L1mlp"]), PAIRS
    ),
}


# An interrupt can leave their own locks held, which would stop a later test's threads for good.
WITH_OWN_LOCKS = {"logging", "tqdm", "threading", "multiprocessing", "importlib"}


def state_of(module):
    """All that can be attached to it or switched, in it or in the process."""
    parts = [
        (part.training, *part._forward_hooks, *part._forward_pre_hooks, *vars(part))
        for part in module.modules()
    ]
    attention = module.model.layers[1].self_attn
    return {
        "parts": parts,
        "lock": ONE_THREAD._is_owned(),
        "weights": [weight.requires_grad for weight in module.parameters()],
        "attention": (attention.config is module.config, attention.num_key_value_groups),
        "kernel": (module.config._attn_implementation, modeling_llama.eager_attention_forward),
        "generation": module.generation_config.to_dict(),
        "torch": (torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
    }


class Interrupter:
    """Raises where Ctrl-C can: as a function starts, and as one of C returns."""

    def __init__(self, at=None):
        self.at, self.places = at, []

    def run(self, work):
        # Python 3.11 lets go of it when it raises, even if a call of it is under way.
        see = self._see
        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(see)
                work()
            finally:
                sys.setprofile(None)

    def _see(self, frame, event, _):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if event in ("call", "c_return") and package not in WITH_OWN_LOCKS:
            self.places.append((frame.f_code, frame.f_lasti, event))
            if len(self.places) == self.at:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_interrupt_at_any_moment_leaves_nothing_behind(name):
    module = tiny_module("llama").train()
    module.set_attn_implementation("sdpa")
    model = gps.load_model(module, word_tokenizer())
    expected, before = EXPERIMENTS[name](model).value, state_of(module)

    def work():
        EXPERIMENTS[name](model)

    (whole := Interrupter()).run(work)
    # Each place in the code as likely as any other, however often a run passes it.
    moment_of = {place: moment for moment, place in enumerate(whole.places, start=1)}
    moments = random.Random(0).sample(list(moment_of.values()), 60)
    for moment in moments:
        Interrupter(moment).run(work)
        assert state_of(module) == before, whole.places[moment - 1]
    assert EXPERIMENTS[name](model).value == expected
