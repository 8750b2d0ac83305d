"""What a request can ask: any token, functions and gradients."""

from dataclasses import dataclass

import pytest
import torch
from support.tiny import ENGINES, activation, tiny_model

from benchmarks.families.tiny_models import tiny_module, word_tokenizer
from gps_metrics import (
    AttnOut,
    CircuitError,
    Head,
    Key,
    MlpOut,
    Neuron,
    Pair,
    ResidPost,
    ablate,
    load_model,
    parse_site,
)
from gps_metrics.data import sites
from gps_metrics.engine.anatomy import layout
from gps_metrics.engine.anatomy.points import Input
from gps_metrics.engine.request import FINAL_STATE, Edit, Needs, Readout, Request, Weights

PAIR = Pair("w3 w4 w5 w6 w7 w8", None, " w1", " w2")
PROMPT = (0, 6, 7, 8, 9, 10, 11)
EVERY = range(len(PROMPT))


def answer(model, request, gradients=False, then=lambda values: values):
    touched = [
        each.site for each in [*request.edits, *request.readouts] if each.site != FINAL_STATE
    ]
    held = [kind(layer) for kind in request.held for layer in range(model.n_layers)]
    needs = Needs([*touched, *held], gradients)
    return model.backend.run([[PROMPT]], needs, lambda runs, _: [then(runs.answer([request])[0])])[
        0
    ]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_patched_run_is_read_at_any_site_and_token(engine):
    model = tiny_model("gemma3").with_engine(engine)
    layers, seen = model.module.model.layers, {}
    places = {ResidPost(0): layers[0], MlpOut(1): layers[1].post_feedforward_layernorm}
    places |= {AttnOut(3): layers[3].post_attention_layernorm, ResidPost(2): layers[2]}
    edit = Edit(Head(1, 0), [3], torch.ones(1, 12))
    readouts = [Readout(site, [5, 1, 3]) for site in [*places, FINAL_STATE]]
    *activations, states = answer(model, Request(PROMPT, readouts, [edit]))

    def write(_, inputs):
        inputs[0][0, 3, :12] = 1

    layers[1].self_attn.o_proj.register_forward_pre_hook(write)
    for site, part in places.items():
        part.register_forward_hook(lambda _, __, output, site=site: seen.update({site: output[0]}))
    with torch.no_grad():
        logits = model.module(torch.tensor([PROMPT])).logits[0]
    for found, site in zip(activations, places, strict=True):
        torch.testing.assert_close(found, seen[site][[5, 1, 3]], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.backend.logits(states), logits[[5, 1, 3]], atol=1e-4, rtol=0)
    assert set(model.executors) == {
        {"fast": "packed", "general": "general"}.get(engine, "reference")
    }


@pytest.mark.parametrize("engine", ENGINES)
def test_an_edit_may_be_a_function_of_what_the_pass_has_there(engine):
    model, site = tiny_model().with_engine(engine), ResidPost(1)
    request = Request(PROMPT, [Readout(site, [2])], [Edit(site, [2], torch.sin)])
    ((found,),) = answer(model, request)
    torch.testing.assert_close(found, activation(model, PAIR.clean, site, 1).sin())
    assert len(model.executors) == 1


def test_held_sites_keep_their_unpatched_values():
    model, final = tiny_model(), Readout(ResidPost(3), EVERY)
    (unpatched,) = answer(model, Request(PROMPT, [final]))
    (before,) = answer(model, Request(PROMPT, [Readout(ResidPost(0), EVERY)]))
    edit = Edit(ResidPost(0), EVERY, before + 1)
    for engine in map(model.with_engine, ENGINES):
        (found,) = answer(engine, Request(PROMPT, [final], [edit], held=(AttnOut, MlpOut)))
        torch.testing.assert_close(found, unpatched + 1, atol=1e-4, rtol=0)


def test_a_patched_runs_attention_is_read_too():
    model, pattern = tiny_model(), Readout(Weights(2, 1), [6])
    request = Request(PROMPT, [pattern], [Edit(ResidPost(1), [2], torch.ones(1, 32))])
    (unpatched,), (patched,) = answer(model, Request(PROMPT, [pattern])), answer(model, request)
    torch.testing.assert_close(patched, answer(model.with_engine("transformer_lens"), request)[0])
    assert (patched - unpatched).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "settings", "site"),
    [
        ("llama", {}, Key(1, 1)),
        # Wide enough for the CPU's fast product, which has no backward.
        ("llama", {"hidden_size": 256, "intermediate_size": 256}, Head(1, 2)),
        ("gpt2", {}, Neuron(0, 5)),
        ("lfm2", {}, MlpOut(0)),
        ("gemma3n_text", {}, ResidPost(0)),
    ],
    ids=str,
)
def test_a_gradient_matches_a_finite_difference(family, settings, site):
    model = load_model(tiny_module(family, **settings), word_tokenizer())
    (own,) = answer(model, Request(PROMPT, [Readout(site, [2, 4])]))
    direction = torch.randn(own.shape, generator=torch.Generator().manual_seed(0)) * own.std()

    def score(step, gradients=False):
        def log_prob(values):
            return model.backend.logits(values[0]).log_softmax(dim=1)[:, 4].sum()

        def slope(values):
            return torch.autograd.grad(log_prob(values), step)[0]

        edit = Edit(site, [2, 4], lambda values: values + step * direction)
        request = Request(PROMPT, [Readout(FINAL_STATE, [4, 6])], [edit])
        return float(answer(model, request, gradients, slope if gradients else log_prob))

    difference = (score(0.01) - score(-0.01)) / 0.02
    assert abs(difference) > 0.005
    gradient = score(torch.zeros((), requires_grad=True), gradients=True)
    assert gradient == pytest.approx(difference, rel=0.01, abs=2e-4)
    assert all(w.requires_grad and w.grad is None for w in model.module.parameters())


def test_the_reference_refuses_gradients():
    with pytest.raises(CircuitError, match="gives no gradients"):
        answer(tiny_model().with_engine("transformer_lens"), Request(PROMPT, []), gradients=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_kind_of_site_is_refused_until_the_layout_has_an_entry(engine, monkeypatch):
    monkeypatch.setattr(sites, "_KINDS", dict(sites._KINDS))

    @dataclass(frozen=True, repr=False)
    class MlpInput(sites.Site):
        suffix = "mlp_input"

    model, site = tiny_model().with_engine(engine), parse_site("L1mlp_input")
    with pytest.raises(CircuitError, match="MlpInput is not a kind of site that the layout has"):
        ablate(model, [PAIR], site, at=3)
    entry = layout.Entry(
        layout.Stage.AFTER_HEADS, lambda block, _: Input(block.layer.mlp), "mlp.hook_in"
    )
    monkeypatch.setitem(layout.ENTRIES, MlpInput, entry)
    # This MLP has no bias, so it adds nothing where it is given nothing.
    expected = ablate(model, [PAIR], MlpOut(1), at=3).value
    assert abs(expected) > 1e-3
    assert ablate(model, [PAIR], site, at=3).value == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "site", [Neuron(10, 1234), Neuron(0, 0).at("S1+1"), Key(3, 2).at(-1)], ids=str
)
def test_a_site_is_parsed_from_what_it_prints(site):
    assert parse_site(str(site)) == site
