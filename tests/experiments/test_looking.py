"""Top tokens, the lens, direct effects, attention patterns, and sweeps over positions."""

import re
from functools import partial

import pytest
import torch
from support.tiny import tiny_model, tiny_module, word_tokenizer

from benchmarks.families import tiny_models
from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Direction,
    Embed,
    Head,
    MlpIn,
    Noise,
    Pair,
    ResidPost,
    TokenId,
    activations,
    attention,
    attention_pattern,
    attribute,
    direct_effects,
    kl_from_clean,
    load_model,
    logit_diff,
    logit_lens,
    patch,
    surprisal_of,
    sweep,
    sweep_ablations,
    sweep_paths,
    top_tokens,
)
from gps_metrics.engine.way_out import WayOut
from gps_metrics.report.wording.drift import departures
from gps_metrics.verdicts.snapshot import Snapshot

PAIRS = [Pair(f"w3 {w} w5 w6", "w3 w9 w5 w6", " w1", " w2") for w in ("w10", "w11", "w12")]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", vocab_size=43)


def plain(model, text, **options):
    with torch.no_grad():
        return model.module(torch.tensor([model.tokenizer.encode(text)]), **options)


def cells_of(plot):
    """What each mark of a heatmap says of itself."""
    return re.findall(r'<path aria-label="([^"]+)" role="graphics-symbol" aria-roledesc', plot.svg)


@pytest.mark.parametrize(("at", "row"), [("last", -1), (1, 2)])
def test_top_tokens_are_those_of_a_plain_pass(model, at, row):
    probabilities, numbers = plain(model, "w3 w4 w5").logits[0, row].softmax(0).topk(3)
    (found,) = top = top_tokens(model, ["w3 w4 w5"], at=at, count=3)
    assert [token.strip() for token in found] == model.tokenizer.batch_decode(numbers[:, None])
    assert found.probabilities == pytest.approx(probabilities.tolist(), abs=1e-5)
    assert top.to_frame()["rank"].tolist() == [1, 2, 3]
    assert top.count(lambda tokens: tokens[0] == found[0]).value == 1


def test_a_lens_is_the_final_norm_and_unembedding_of_each_layer(model):
    stream = plain(model, "w3 w4 w5", output_hidden_states=True).hidden_states[2][0, 1:]
    expected = model.module.lm_head(model.module.model.norm(stream)).softmax(1).max(1)
    lens = logit_lens(model, ["w3 w4 w5"], at="each")
    found = [lens[ResidPost(1).at(index)] for index in range(3)]
    assert [each.value for each in found] == pytest.approx(expected.values.tolist(), abs=1e-5)
    likeliest = model.tokenizer.decode(expected.indices[-1:])
    assert top_tokens(model, ["w3 w4 w5"], layer=1)[0][0].strip() == likeliest
    assert f"L1resid, 2 w5: {found[2].value:.1%} ({likeliest})" in cells_of(lens.plot())


@pytest.mark.parametrize("engine", ["fast", "general"])
@pytest.mark.parametrize("look", [partial(logit_lens, at="each"), direct_effects])
def test_a_look_at_every_layer_takes_one_pass(model, engine, look, monkeypatch):
    model, mlp, counts = model.with_engine(engine), model.module.model.layers[0].mlp, []
    look(model, PAIRS)  # for the trials
    forward = type(mlp).forward
    monkeypatch.setattr(
        type(mlp), "forward", lambda own, x: counts.append(x[..., 0].numel()) or forward(own, x)
    )
    monkeypatch.setattr(WayOut, "_by_passes", None)
    look(model, PAIRS[:1])
    assert counts == [5] * model.n_layers


@pytest.mark.parametrize("way_out", ["a hook", "a projection"])
def test_a_lens_takes_a_way_out_that_is_more_than_the_norm(way_out):
    if way_out == "a hook":
        module = tiny_module("llama")
        module.model.norm.register_forward_hook(lambda _, __, normed: normed.roll(1, -1))
        layers, finish = module.model.layers, module.model.norm
    else:
        module = tiny_models.tiny_module("opt", word_embed_proj_dim=16)
        decoder = module.model.decoder
        layers = decoder.layers
        finish = torch.nn.Sequential(decoder.final_layer_norm, decoder.project_out)
    model = load_model(module, word_tokenizer())
    stream = plain(model, PAIRS[1].clean, output_hidden_states=True).hidden_states[1][0, 1:]
    logits = module.lm_head(finish(stream))
    lens = logit_lens(model, PAIRS, at=[3, 0, "last"])
    assert len(lens) == 3 * len(layers)
    for at, row in [(3, 3), (0, 0), ("last", 3)]:
        found = list(lens[ResidPost(0).at(at)].by_item.values())[1]
        assert found == pytest.approx((logits[row, 4] - logits[row, 5]).item(), abs=1e-5)


def test_a_lens_scores_what_the_pairs_have(model):
    assert logit_lens(model, PAIRS)["L3resid"].by_item == pytest.approx(
        logit_diff(model, PAIRS).by_item, abs=1e-5
    )
    last = logit_lens(model, [Pair("w3 w4", answer=" w1")])["L3resid"]
    assert last.value == pytest.approx(float(plain(model, "w3 w4").logits[0, -1].softmax(0)[4]))
    assert last.method.startswith("probability of the answer")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: logit_lens(m, PAIRS, at="all"), 'at="each"'),
        (lambda m: logit_lens(m, [Pair("w3 w4", None, " w1 w2", " w2")], at=0), "several tokens"),
        (lambda m: logit_lens(m, ["w3", "w3 w4"], at="each"), "equally long"),
        (lambda m: top_tokens(m, PAIRS, count=0), "not a number of tokens"),
        (lambda m: top_tokens(m, PAIRS, layer=4), "out of range"),
        (lambda m: direct_effects(m, PAIRS, [Head(1, 1).at(0)]), "no direct effect"),
        (lambda m: direct_effects(m, PAIRS, [MlpIn(1)]), "no direct effect"),
        (lambda m: direct_effects(m, [Pair("w3", None, " w1 w2", " w2")]), "no sum of parts"),
        (lambda m: attention_pattern(m, PAIRS, Head(0, 0)), "one pair and one head"),
        (lambda m: sweep(m, PAIRS, m.layers, at=[]), "lists no position"),
        (lambda m: patch(m, PAIRS, "L1resid", at=[0, 1]), "not one position"),
    ],
)
def test_what_cannot_be_looked_at_is_refused(model, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model)


def test_direct_effects_of_several_answers_add_up_to_their_logit_difference():
    model = load_model(tiny_models.tiny_module("gpt2"), word_tokenizer())
    pairs = [Pair("w3 w4 w5", None, [" w1", " w7"], [" w2", " w8", " w9"])]
    effects = direct_effects(model, pairs)
    assert abs(effects.biases.value) > 0.01
    assert effects.rest.value == 0
    total = sum(effects.values()) + effects.biases
    assert total.value == pytest.approx(logit_diff(model, pairs).value, abs=1e-4)
    (both,) = direct_effects(model, pairs, [("L0H1", "L2mlp")]).values()
    assert both.value == pytest.approx(effects["L0H1"].value + effects["L2mlp"].value)


def test_a_cap_on_the_logits_is_said():
    with pytest.warns(CircuitWarning, match="caps its logits"):
        effects = direct_effects(tiny_model("gemma2"), PAIRS)
    assert "before the cap of 3 on the logits" in effects["L1H1"].method
    assert "before the cap" in effects.plot().svg


@pytest.mark.parametrize(
    ("edit", "share_left"), [(torch.ones(32), 0), (lambda x: x / 2, 0.5), (lambda x: x + 1, 1)]
)
def test_what_an_edit_of_the_stream_takes_out_is_not_credited(model, edit, share_left):
    edited = model.with_edits({ResidPost(1).at("last"): edit})
    written = activations(model, PAIRS[:1], "L0mlp", at="last")["L0mlp"][0]
    # The same vector, as if the last layer wrote it.
    along = Direction(model.layers[-1], written)
    (coordinate,) = activations(edited, PAIRS[:1], along, at="last")[along][0]
    effects = direct_effects(edited, PAIRS[:1], ["L0mlp", along])
    expected = share_left * effects[along].value * float(written.norm() / coordinate)
    assert effects["L0mlp"].value == pytest.approx(expected, abs=1e-4)


def test_direct_effects_that_have_no_one_meaning_are_refused(model):
    with pytest.raises(CircuitError, match="layer 1's output is not linear"):
        direct_effects(model.with_edits({ResidPost(1): torch.tanh}), PAIRS)
    with pytest.raises(CircuitError, match="would count that twice"):
        direct_effects(model, PAIRS, [(Direction("L1attn", torch.ones(32)), "L1H0")])


def test_steering_and_layers_without_heads_count_in_the_rest(model):
    steered = model.with_edits({ResidPost(1): lambda x: x + 1})
    hybrid = load_model(tiny_models.tiny_module("qwen3_5_text"), word_tokenizer())
    of_steered = direct_effects(steered, PAIRS)
    for each, effects in [(steered, of_steered), (hybrid, direct_effects(hybrid, PAIRS))]:
        total = sum(effects.values()) + effects.biases + effects.rest
        assert effects.rest.largest > 0.01
        assert (total - logit_diff(each, PAIRS)).largest < 1e-4


def test_a_stream_that_is_no_sum_is_refused_also_where_every_layer_is_edited():
    module = tiny_models.tiny_module("granite", residual_multiplier=0.5)
    scaled = load_model(module, word_tokenizer())
    hooked = load_model(tiny_module("llama"), word_tokenizer())
    hooked.module.model.layers[2].register_forward_hook(lambda _, __, output: 2 * output)
    for each in (scaled, scaled.with_edits(dict.fromkeys(scaled.layers, torch.tanh)), hooked):
        with pytest.raises(CircuitError, match="output is not its input plus"):
            direct_effects(each, PAIRS)


@pytest.mark.parametrize("engine", ["fast", "general", "transformer_lens"])
def test_an_attention_pattern_is_the_models_own(model, engine):
    pattern = attention_pattern(model.with_engine(engine), PAIRS[0], "L2H1", on="corrupted")
    expected = plain(model, PAIRS[0].corrupted, output_attentions=True).attentions[2][0, 1]
    torch.testing.assert_close(torch.from_numpy(pattern.weights), expected)
    assert pattern.tokens == ["<s>", " w3", " w9", " w5", " w6"]
    share = attention(model, [Pair(PAIRS[0].corrupted)], "L2H1", query="last", key=1)
    assert f"w6, w9: {share.value:.1%}" in cells_of(pattern.plot())


@pytest.mark.parametrize("swept", [sweep, attribute, sweep_paths, sweep_ablations])
def test_a_sweep_takes_each_site_at_each_position(model, swept):
    options = {} if swept is sweep_ablations else {"unit": "logits"}
    sites = [ResidPost(1), (Head(0, 1), Head(2, 0).at("last"))]
    found = swept(model, iter(PAIRS), sites, at=[1, "last"], **options)
    listed = [sites[0].at(1), sites[0].at("last")]
    listed += [(Head(0, 1).at(at), Head(2, 0).at("last")) for at in (1, "last")]
    assert found == swept(model, PAIRS, listed, **options)


def test_a_position_that_is_named_each_stays_the_pairs_own(model):
    pair = Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2", positions={"each": 1})
    assert list(sweep(model, [pair], model.layers, at="each", unit="raw")) == model.layers


def test_a_causal_trace_is_one_call_and_a_heatmap(model):
    noisy = model.with_edits({Embed().at(1): Noise(1)})
    options = {"into": "clean", "source": model, "unit": "logits"}
    trace = sweep(noisy, PAIRS, model.layers, at="each", **options)
    cells = cells_of(trace.plot())
    assert len(cells) == len(trace) == 16
    one = patch(noisy, PAIRS, "L2resid", at=3, **options)
    assert f"L2resid, 3 w6: {one.value:.3g} logits" in cells
    assert any(cell.startswith("L0resid, 1: ") for cell in cells)  # where the prompts differ
    assert "resid@3, layer 2" in trace.plot(curves=True).svg


@pytest.mark.parametrize("by", ["an edit", "a hook"])
def test_a_change_that_is_small_beside_the_stream_and_large_in_logits_is_refused(by):
    module = tiny_module("llama")
    module.model.embed_tokens.weight.data[:, 0] = 300  # as real models have such features
    module.model.norm.weight.data[1:] = 300
    module.model.layers[3].self_attn.o_proj.bias = torch.nn.Parameter(200 * torch.eye(32)[0])
    model = load_model(module.bfloat16(), word_tokenizer())
    along = torch.nn.functional.normalize(
        module.lm_head.weight[4] - module.lm_head.weight[5], dim=0
    )
    step = 2 * along.detach().float()
    if by == "an edit":
        model = model.with_edits({"L3attn": lambda x: x + step})
    else:
        module.model.layers[3].register_forward_hook(lambda _, __, x: x + step.bfloat16())
    with pytest.raises(CircuitError, match=r"miss the whole by \S+ logits"):
        direct_effects(model, PAIRS)


def test_a_lens_compares_with_the_models_own_prediction_at_each_position(model):
    lens = logit_lens(model, PAIRS, at="each", metric=kl_from_clean)
    assert max(lens[ResidPost(3).at(index)].largest for index in range(4)) < 1e-5
    assert min(lens[ResidPost(0).at(index)].value for index in range(4)) > 0.01
    with pytest.raises(CircuitError, match="within the prompt"):
        logit_lens(model, PAIRS, at=0, metric=surprisal_of("last"))


def test_top_tokens_know_an_answer_however_it_is_given(model):
    first, second = top_tokens(model, ["w3 w4"], count=2)[0]
    number = TokenId(model.tokenizer.encode(first.strip())[-1])
    pairs = [Pair("w3 w4", answer=each) for each in (first, [second, first], number, second)]
    found = top_tokens(model, pairs, count=1).count(lambda top: top.has_answer)
    assert list(found.by_item.values()) == [True, True, True, False]
    with pytest.raises(CircuitError, match="one of several tokens"):
        top_tokens(model, [Pair("w3", answer=" w1 w2")]).count(lambda top: top.has_answer)


def test_a_snapshot_of_heads_beside_mlps_calls_them_heads():
    now, was = {"L0": [0, 1.0], "mlp": [0, 1.0]}, {"L0": [0, 0.0], "mlp": [0, 0.0]}
    lines = departures(Snapshot(series=now, baseline=was, tolerance=0.1))
    assert [line.partition(":")[0] for line in lines] == [
        "L0 is higher at head 1",
        "mlp is higher at layer 1",
    ]
