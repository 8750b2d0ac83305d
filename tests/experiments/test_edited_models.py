"""`with_edits`, against the same change made by a hook of the user's."""

from types import SimpleNamespace

import pytest
import torch
from support.suite import run
from support.tiny import ENGINES, tiny_model

import gps_metrics as gps
from gps_metrics.garden_path.instrument import log_odds, self_patch

PAIRS = [gps.Pair(f"w3 w{n} w5 w6", f"w3 w{n + 9} w6", " w1 w4", " w2") for n in range(6, 9)]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))
RAW = {"at": "last", "unit": "raw"}


def every_experiment(model):
    through = gps.mediation(model, PAIRS[:1], "L0resid@all", through=["L2attn"], at="last")
    measured = [
        gps.logit_diff(model, PAIRS),
        gps.surprisal(model, PAIRS),
        gps.attention(model, PAIRS, "L2H1", query="last", key=1),
        gps.path_patch(model, PAIRS, "L0H1", to=["L3H1k", "L2mlp_in"], **RAW),
        gps.path_patch(model, PAIRS, "L0mlp_hidden", direct=True, **RAW),
        gps.ablate(model, PAIRS, keep=["L2H1"], to="resample", over=PAIRS),
        log_odds(model, PAIRS),
        *self_patch(model, PAIRS, ["L1resid"], at="all"),
        *through.values(),
    ]
    words = [word.bits for word in gps.surprisal_by_word(model, PAIRS)]
    return words + [value for each in measured for value in each.by_item.values()]


def steer(x):
    return 0.8 * x + VECTOR


@pytest.mark.parametrize("engine", ENGINES)
def test_every_experiment_gives_what_a_hook_gives_and_the_original_stays(engine):
    model = tiny_model().with_engine(engine)
    before, steered = (
        every_experiment(model),
        every_experiment(model.with_edits({"L1resid": steer})),
    )
    assert len(model.executors) == 1  # so the packed one did not give way
    assert every_experiment(model) == before != pytest.approx(steered, abs=0.01)

    def after_the_bos(_, __, output):
        return torch.cat([output[:, :1], steer(output[:, 1:])], dim=1)

    with model.module.model.layers[1].register_forward_hook(after_the_bos):
        assert steered == pytest.approx(every_experiment(model.with_engine("general")), abs=2e-4)


def test_edits_add_up_in_their_order_and_show_in_the_repr():
    model = tiny_model()
    edited = model.with_edits({"L1resid": VECTOR}).with_edits({"L1resid@last": lambda x: 2 * x})
    (rows,) = gps.activations(edited, ["w3 w4"], "L1resid", at="all")["L1resid"]
    torch.testing.assert_close(rows, torch.stack([VECTOR, 2 * VECTOR]))
    assert "edited at L1resid, L1resid@last" in repr(edited)
    assert "edited" not in repr(model)


def test_pairs_with_the_same_prompt_are_each_edited_at_their_own_position():
    pairs = [gps.Pair("w3 w4 w5", None, " w1", " w2", positions={"it": n}) for n in (0, 1)]
    edited = tiny_model().with_edits({"L0resid@it": steer})
    alone = [gps.logit_diff(edited, [pair]).value for pair in pairs]
    assert list(gps.logit_diff(edited, pairs).by_item.values()) == pytest.approx(alone, abs=1e-5)
    assert alone[0] != pytest.approx(alone[1], abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_function_that_changes_is_never_answered_from_an_earlier_pass(engine):
    model, strength = tiny_model().with_engine(engine), [0.0]
    edited = model.with_edits({"L1resid": lambda x: x + strength[0] * VECTOR})
    with model.reusing_passes():
        plain, at_first = (gps.logit_diff(each, PAIRS) for each in (model, edited))
        strength[0] = 2.0
        later, plain_again = (gps.logit_diff(each, PAIRS) for each in (edited, model))
    assert max((at_first - plain).largest, (plain_again - plain).largest) < 1e-5
    assert (later - plain).largest > 0.1


def test_a_causal_trace_is_a_sweep_from_the_model_into_its_noisy_copy():
    model, pair = (
        tiny_model(),
        gps.Pair("w3 w4 w5 w6", None, " w1", " w2", positions={"S": "w3 w4"}),
    )
    noisy = model.with_edits({gps.Embed().at("all of S"): gps.Noise(1)})
    sites = ["embed@all of S", "embed@last", "L3resid@last", "L3resid@S"]
    restored = gps.sweep(noisy, [pair], sites, into="clean", source=model)
    assert [each.value for each in restored.values()] == pytest.approx([1, 0, 1, 0], abs=1e-4)


def test_a_function_that_cuts_the_gradient_is_refused_unless_it_is_a_constant():
    def estimate(function):
        edited = tiny_model().with_edits({"L2mlp": function})
        return gps.attribute(edited, PAIRS, ["L1resid"], **RAW)["L1resid"].value

    assert estimate(torch.zeros_like) == pytest.approx(estimate(lambda x: 0 * x))
    layer = torch.nn.Linear(32, 32)
    with torch.inference_mode():
        gains = torch.ones(32)
    for cut in [
        lambda x: layer(x.detach()),
        lambda x: torch.tensor(x.numpy()),
        lambda x: x * gains,
    ]:
        with pytest.raises(gps.CircuitError, match="The function for L2mlp has no gradient"):
            estimate(cut)


def at_the_last_row(x):
    x[-1] += 0.1
    return x


def past_row_20(x):
    x[20:] = 0
    return x


@pytest.mark.parametrize(
    "function", [at_the_last_row, past_row_20, lambda x: x + torch.randn_like(x) / 9]
)
def test_a_small_slip_is_not_hidden_by_a_first_token_of_great_size(function):
    model = tiny_model()
    model.module.model.embed_tokens.weight.data[0] *= 1e5
    with pytest.raises(gps.CircuitError, match="another value"):
        model.with_edits({"L1resid": function})


HOOK = """
import os, gps_metrics
def pytest_circuit_load_model(source):
    gain = float(os.environ["GAIN"])
    return gps_metrics.load_model(source).with_edits({"L1mlp": lambda x: gain * x})
"""
TWO_CLAIMS = """
    @pytest.mark.parametrize("side", ["clean", "corrupted"])
    def test_it(circuit_model, claim, side):
        assert claim(logit_diff(circuit_model, PAIRS, on=side)) != 0
"""


def test_a_suites_edits_are_on_record_and_part_of_what_a_baseline_is_of(
    pytester, checkpoint, monkeypatch
):
    def update(gain, *args):
        monkeypatch.setenv("GAIN", gain)
        return run(
            pytester, f"--circuit-model={checkpoint}", "--snapshot-update", *args, source=TWO_CLAIMS
        )

    pytester.makeconftest(HOOK)
    assert "(edited at L1mlp#" in update("2").output
    assert [update(gain, "-kclean").exit for gain in "23"] == [0, 1]


def test_edits_that_differ_in_a_vector_or_only_on_large_or_negative_values_are_told_apart():
    model, axes = tiny_model(), torch.eye(32)
    functions = [
        torch.clone,
        torch.relu,
        torch.abs,
        lambda x: x.clamp(max=5),
        lambda x: x + axes[9],
    ]
    functions += [lambda x: x.clamp(max=6), lambda x: x.clamp(min=-500)]
    edits = [{"L1resid": function} for function in functions]
    edits += [{gps.Direction("L1resid", axis, "number"): "zero"} for axis in axes[:2]]
    signatures = {model.with_edits(each).backend.edit_signatures[0] for each in edits}
    assert len(signatures) == len(edits)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"L1resid": torch.ones(31)}, r"are \[31\], and it has \[32\]"),
        ({"L1resid": torch.ones(4, 32)}, r"are \[4, 32\], and it has \[32\]"),
        ({"L1H1": steer}, r"fails on its activations, such as \[10, 12\]"),
        ({"L1resid": lambda x: x.cumsum(0)}, "another value alone"),
        ({"L9resid": steer}, "out of range"),
        ({"L1H1k": steer}, "is inside a head"),
        ({"L1resid@verb": steer}, 'no position "verb"'),
        ({}, "No sites"),
        (["L1resid"], "not a dict of edits"),
    ],
)
def test_a_bad_edit_is_an_error_that_names_it(edits, message):
    with pytest.raises(gps.CircuitError, match=message):
        gps.logit_diff(tiny_model().with_edits(edits), PAIRS)


def sparse_sae():
    """Its features are 0 on the library's sample prompt, and not at "w30"."""
    weights = torch.eye(32)[:, :3]
    own = SimpleNamespace(encode=lambda x: (x @ weights - 5).relu(), decode=lambda x: x @ weights.T)
    return gps.load_sae(own, "embed")


@pytest.mark.filterwarnings("ignore:.*reconstructs")
def test_a_function_that_mixes_tokens_is_caught_on_the_activations_that_it_really_gets():
    model, feature = tiny_model(), gps.Feature(sparse_sae(), 0)
    model.module.model.embed_tokens.weight.data[model.tokenizer.encode("w30")[-1], 0] = 9
    edited = model.with_edits({feature: lambda x: torch.full_like(x, float(x.max()))})
    with pytest.raises(gps.CircuitError, match="another value alone than among others"):
        gps.logit_diff(edited, [gps.Pair("w3 w30 w4", None, " w1", " w2")])


def test_an_edit_between_features_that_are_set_together_is_refused():
    first, second = (gps.Feature(sae, number) for sae in [sparse_sae()] for number in (0, 1))
    with pytest.raises(gps.CircuitError, match="stands between features"):
        tiny_model().with_edits({first: "zero", "embed": torch.tanh, second: "zero"})
