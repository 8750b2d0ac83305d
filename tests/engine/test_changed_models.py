"""A model that changes after its first use is checked anew, and no stale pass of it is reused."""

import random

import pytest
import torch
from support.tiny import WORDS, hooked, tiny_model, word_tokenizer
from torch import nn

from benchmarks.families.tiny_models import tiny_module
from gps_metrics import (
    Circuit,
    CircuitError,
    Pair,
    ablate,
    generate,
    load_model,
    logit_diff,
    logit_lens,
    patch,
    sweep,
)

START = " ".join(random.Random(0).choices(WORDS, k=40))
PAIRS = [
    Pair(f"{START} {word} w4 w5 w6", f"{START} w9 w4 w5 w6", " w1", " w2") for word in WORDS[10:14]
]


class Steering(nn.Module):
    """It goes by a token's place in the pass, and does nothing at first."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.strength, self.vector = inner, 0.0, torch.zeros(1)

    def forward(self, inputs):
        output = self.inner(inputs).clone()
        output[:, 0] += self.strength + self.vector
        return output


CHANGES = {
    "a number": lambda module, steering: setattr(steering, "strength", 3.0),
    "a tensor": lambda module, steering: steering.vector.fill_(3),
    "the config": lambda module, steering: setattr(module.config, "is_causal", False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("engine", ["fast", "general"])
def test_what_passed_its_trial_is_tried_again(engine, change):
    model = tiny_model().with_engine(engine)
    mlp = model.module.model.layers[1].mlp
    mlp.up_proj = Steering(mlp.up_proj)
    before = logit_diff(model, PAIRS)

    CHANGES[change](model.module, mlp.up_proj)
    after = logit_diff(model, PAIRS)
    expected = [hooked(model, pair.clean, []) for pair in PAIRS]
    assert list(after.by_item.values()) == pytest.approx(expected, abs=1e-4)
    assert (after - before).largest > 1e-2


@pytest.mark.parametrize("engine", ["fast", "general"])
def test_an_edited_sources_passes_serve_one_screened_sweep_only(engine):
    model, strength = tiny_model().with_engine(engine), [0.0]
    steered = model.with_edits({"L0resid": lambda x: x * (1 + strength[0])})

    def largest_effects():
        effects = []
        for strength[0] in (0.0, 1.0, -3.0):
            top = sweep(model, PAIRS, model.mlps, at="last", top=1, unit="raw", source=steered)
            effects += [each.value for each in top.values()]
        return effects

    expected = largest_effects()
    assert len({round(each, 3) for each in expected}) == 3
    with model.reusing_passes():
        assert largest_effects() == pytest.approx(expected, abs=1e-4)


def test_a_metric_may_change_the_model_and_measure_it():
    model, seen = tiny_model(), []
    weight = model.module.model.layers[0].mlp.down_proj.weight

    def halved():
        weight.data.mul_(0.5)
        measured = logit_diff(model, PAIRS).value
        weight.data.mul_(2)
        return measured

    def plain(prediction):
        return prediction.logits[4] - prediction.logits[5]

    def meddling(prediction):
        seen.append(seen[0] if seen else halved())
        return plain(prediction)

    def leader(metric):
        top = sweep(model, PAIRS, model.mlps, at="last", top=1, unit="raw", metric=metric)
        return {site: each.value for site, each in top.items()}

    assert leader(meddling) == pytest.approx(leader(plain), abs=1e-4)
    assert seen[0] == pytest.approx(halved(), abs=1e-4)


@pytest.mark.parametrize("engine", ["fast", "general"])
def test_passes_of_weights_that_a_metric_has_restored_are_not_reused(engine):
    model, calls = tiny_model().with_engine(engine), []
    weight = model.module.model.layers[0].mlp.down_proj.weight
    starts = [" ".join(WORDS[first : first + 32]) for first in range(8)]  # several batches
    pairs = [Pair(f"{start} w3 w5", f"{start} w4 w5", " w1", " w2") for start in starts]

    def plain(prediction):
        return prediction.logits[4] - prediction.logits[5]

    def meddling(prediction):
        if not calls:
            calls.append(weight.data.mul_(2))
            shifts(plain)
            weight.data.div_(2)
        return plain(prediction)

    def shifts(metric):
        return patch(model, pairs, "L2H1", at=32, unit="raw", metric=metric).by_item

    expected = shifts(plain)
    with model.reusing_passes():
        assert shifts(meddling) == pytest.approx(expected, abs=1e-5)


class AtPlaces(nn.Module):
    """It scales the tokens at some places in the pass, which it keeps where no checksum looks."""

    def __init__(self, inner, factors):
        super().__init__()
        self.inner, self.factors = inner, factors

    def forward(self, inputs):
        output = self.inner(inputs).clone()
        for place, factor in self.factors.items():
            output[:, place] *= factor
        return output


def test_a_users_module_sees_whole_prompts():
    wrapped, with_hook = tiny_model(), tiny_model()
    wrapped.module.model.layers[1].mlp = AtPlaces(wrapped.module.model.layers[1].mlp, {0: 0})
    silence = AtPlaces(nn.Identity(), {0: 0})
    with_hook.module.model.layers[1].mlp.register_forward_hook(lambda _, __, x: silence(x))
    found, expected = (
        patch(each, PAIRS, "L0resid", at="last", unit="raw") for each in (wrapped, with_hook)
    )
    assert found.by_item == pytest.approx(expected.by_item, abs=1e-4)
    with pytest.raises(CircuitError, match="its AtPlaces has a hook or a forward method of yours"):
        ablate(wrapped, PAIRS, keep=Circuit(["embed->output"]))


def test_a_users_final_norm_sees_whole_prompts():
    model = tiny_model()
    model.module.model.norm = AtPlaces(model.module.model.norm, {-1: 2})
    with pytest.raises(CircuitError, match="no logit lens"):
        logit_lens(model, PAIRS)


def greedy(model, prompt, n_tokens):
    tokens = model.tokenizer.encode(prompt)
    for _ in range(n_tokens):
        tokens.append(
            int(model.module(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())
        )
    return model.tokenizer.decode(tokens[-n_tokens:], skip_special_tokens=True).split()


def steered_later():
    model, factors = tiny_model(), {}
    model.module.model.layers[1].mlp = AtPlaces(model.module.model.layers[1].mlp, factors)
    return model, lambda: factors.update({0: 30})


def given_positions_later():
    module = tiny_module("roberta")
    positions = module.roberta.embeddings.position_embeddings.weight.data
    trained = positions.clone()
    positions.zero_()
    return load_model(module, word_tokenizer()), lambda: positions.copy_(trained)


@pytest.mark.parametrize("changing", [steered_later, given_positions_later])
def test_a_trial_of_generation_is_of_the_model_as_it_was(changing):
    (model, change), prompts = changing(), [" ".join(WORDS[3:][:n]) for n in (2, 4, 7, 9)]
    generate(model, prompts, max_tokens=4)
    change()
    texts = generate(model, prompts, max_tokens=4)
    assert [text.split() for text in texts] == [greedy(model, each, 4) for each in prompts]


def test_a_model_that_is_random_does_not_generate():
    class Dropping(AtPlaces):
        def forward(self, inputs):
            return nn.functional.dropout(self.inner(inputs), 0.3)

    model = tiny_model()
    model.module.model.layers[1].mlp = Dropping(model.module.model.layers[1].mlp, {})
    with pytest.raises(CircuitError, match="off by"):
        generate(model, ["w3 w4"], max_tokens=2)
