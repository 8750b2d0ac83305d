"""`blame`: on GPT-2 with damaged heads, and on measures whose dependence on weights is known."""

import copy

import pytest
import torch
from support.tiny import tiny_module, word_tokenizer

from benchmarks.families.tiny_models import tiny_module as tiny_of_family
from examples.ioi.ioi_prompts import ioi_pairs
from gps_metrics import (
    AttnOut,
    CircuitError,
    Head,
    Inconclusive,
    Measurement,
    MlpOut,
    Pair,
    ResidPost,
    blame,
    load_model,
    logit_diff,
)
from gps_metrics.engine.executors.self_check import SelfCheck

PAIRS = [Pair(f"w{n} w4 w5", f"w{n + 15} w4 w5", " w1", " w2") for n in range(6, 14)]
OLD = load_model(tiny_module("llama", num_hidden_layers=8), word_tokenizer())


def changed(*names, by=0.5, rows=slice(None)):
    """A version in which the weights with those words in their names are scaled."""
    module = copy.deepcopy(OLD.module)
    for name, weight in module.named_parameters():
        if any(each in name for each in names):
            weight.data[rows] *= by
    return load_model(module, word_tokenizer())


def is_old(model, name, rows=slice(None)):
    both = (each.module.get_parameter(f"model.layers.{name}.weight") for each in (model, OLD))
    return torch.equal(*(weight[rows] for weight in both))


def worth(value):
    """A measurement with some spread over its items."""
    return Measurement({str(n): value * (1 + n / 10) for n in range(8)})


@pytest.mark.parametrize("is_passed_by_old", [True, False])
def test_hybrids_repeat_only_the_checks_that_a_version_has_failed(is_passed_by_old, monkeypatch):
    new, checked, check = changed("layers.2.mlp.down", "layers.5.mlp.down"), [], SelfCheck.logits

    def logits(self, executor, name):
        checked.append(name)
        if len(checked) == 2 and not is_passed_by_old:
            raise ValueError("it is off")
        check(self, executor, name)

    logit_diff(OLD, PAIRS)
    monkeypatch.setattr(SelfCheck, "logits", logits)
    found = blame(new, OLD, lambda model: logit_diff(model, PAIRS).value)
    assert found.evaluations > 4
    assert (len(checked) == 2) == is_passed_by_old


def test_a_share_is_what_that_hybrid_undoes_exactly():
    new = changed("layers.2.mlp.down", "layers.5.mlp.down", by=0.8)

    def measure(model):  # the items' changes, made alike in sign
        scores, was = logit_diff(model, PAIRS), logit_diff(OLD, PAIRS).by_item
        now = logit_diff(new, PAIRS).by_item
        return Measurement(
            {i: 9 * x * (1 if now[i] > was[i] else -1) for i, x in scores.by_item.items()}
        )

    found, now, was = blame(new, OLD, measure), measure(new), measure(OLD)
    by_hand = (measure(changed("layers.5.mlp.down", by=0.8)) - now).share_of(was - now)
    assert set(found) == {MlpOut(2), MlpOut(5)}
    assert found["L2mlp"].value == pytest.approx(by_hand.value, abs=1e-4)
    assert found["L2mlp"].interval == pytest.approx(by_hand.interval, abs=1e-4)
    assert (found.change.value, found.evaluations) == (pytest.approx((now - was).value), 6)


@pytest.mark.parametrize(
    ("name", "rows", "culprits"),
    [
        ("6.self_attn.q_proj", slice(24, 36), [Head(6, 2)]),
        ("6.self_attn.k_proj", slice(12, 24), [Head(6, 2), Head(6, 3)]),
        ("6.self_attn.q_proj", slice(None), [AttnOut(6)]),
        ("6.input_layernorm", slice(None), [AttnOut(6)]),
        ("0.mlp.up_proj", slice(None), [MlpOut(0)]),
    ],
)
def test_the_smallest_part_that_has_the_cause_is_named_though_all_differ(name, rows, culprits):
    found = blame(changed(""), OLD, lambda model: worth(5 * is_old(model, name, rows)))
    assert (found.outcome, found.culprits, found.together.value) == ("located", culprits, 1)
    assert found.evaluations <= 21
    assert "undo 100% of this change" in str(found)
    assert sum(share.value for share in found.values()) == 1


def test_a_change_that_is_spread_gives_the_fewest_groups_for_most_of_it():
    def measure(model):
        return worth(sum((4 + n) * is_old(model, f"{n}.mlp.up_proj") for n in range(8)))

    found = blame(changed("mlp"), OLD, measure)
    assert (found.outcome, found.culprits) == ("spread", [])
    assert found.leading == [MlpOut(n) for n in (7, 6, 5, 4)]
    assert found.together.value == pytest.approx(38 / 60)
    assert "spread out" in str(found)


@pytest.mark.parametrize(("combine", "total"), [(all, "0%"), (any, "200%")])
def test_shares_that_do_not_add_up_name_no_culprit(combine, total):
    def measure(model):
        return worth(5 * combine(is_old(model, f"{n}.mlp.up_proj") for n in (4, 7)))

    found = blame(changed(""), OLD, measure)
    assert (found.outcome, found.culprits) == ("not additive", [])
    assert f"come to {total}" in str(found)
    assert "layers 4-7 undo 100%" in str(found)


@pytest.mark.parametrize("alone", [0.3, 0.7], ids=["in series", "backups"])
def test_two_parts_that_interact_somewhat_are_both_named(alone):
    def measure(model):
        n_old = sum(is_old(model, f"{n}.mlp.up_proj") for n in (4, 7))
        return worth(5 * [0, alone, 1][n_old])

    found = blame(changed(""), OLD, measure)
    assert (set(found.culprits), found.together.value) == ({MlpOut(4), MlpOut(7)}, 1)
    assert f"Each alone: L4mlp {alone:.0%}, L7mlp {alone:.0%}." in str(found)


@pytest.mark.parametrize(
    "change", [[0.01] * 8, [3, -2, 4, -3, 1, -1, 2, -1]], ids=["tiny", "both signs"]
)
def test_a_change_within_noise_is_not_looked_into(change):
    def measure(model):
        return Measurement({str(n): x * (model is OLD) for n, x in enumerate(change)})

    found = blame(changed(""), OLD, measure)
    assert (found.outcome, dict(found), found.evaluations) == ("unchanged", {}, 2)
    with pytest.raises(CircuitError, match="Nothing changed beyond noise"):
        found.plot()


@pytest.mark.parametrize("names", [[], ["layers.3.mlp"]])
def test_a_change_that_is_not_in_the_weights_is_not_blamed_on_them(names):
    new = changed(*names).with_edits({"L1mlp": "zero"})
    new.module.config.rms_norm_eps = 0.1

    def measure(model):
        return worth(9 * bool(model.backend.edit_signatures) - is_old(model, "3.mlp.up_proj"))

    found = blame(new, OLD, measure)
    assert (found.outcome, found.culprits) == ("not additive", [])
    assert "not in the weights" in str(found)
    assert "also differ in rms_norm_eps, edits" in str(found)


def test_it_keeps_to_its_evaluations_and_says_where_a_hybrid_is_inconclusive():
    calls = []

    def measure(model):
        calls.append(model)
        if is_old(model, "0.mlp.up_proj") and not is_old(model, "7.mlp.up_proj"):
            raise Inconclusive("no gap")
        return worth(5 * is_old(model, "5.mlp.up_proj"))

    found = blame(changed(""), OLD, measure, evaluations=13)
    assert len(calls) == found.evaluations <= 13
    assert found.culprits == [ResidPost(5)]
    assert "in layers 0-3, the measure is inconclusive" in str(found)


def test_a_cause_that_the_evaluations_do_not_reach_is_not_called_spread():
    found = blame(changed(""), OLD, lambda m: worth(is_old(m, "5.mlp.up_proj")), evaluations=10)
    assert (found.outcome, found.culprits) == ("unfinished", [])
    assert "ran out. Old weights in layers 4-7 undo 100%" in str(found)


def test_a_layer_without_attention_is_narrowed_to_its_mlp():
    module = tiny_of_family("qwen3_next")
    old, new = (load_model(each, word_tokenizer()) for each in (module, copy.deepcopy(module)))
    assert Head(0, 0) not in old.heads
    name = "model.layers.0.post_attention_layernorm.weight"
    new.module.get_parameter(name).data += 1
    found = blame(
        new, old, lambda model: worth(model.module.get_parameter(name).data.mean().item())
    )
    assert found.culprits == [MlpOut(0)]


def test_a_hybrid_as_the_new_version_differs_in_nothing_but_weights():
    new = OLD.with_weights(changed(""), "L1mlp")
    found = blame(new, OLD, lambda model: worth(is_old(model, "1.mlp.up_proj")))
    assert str(found) == "Old weights in L1mlp undo 100% of this change."


def test_a_measure_that_changes_the_shared_weights_is_refused():
    def measure(model):
        norm = model.module.model.norm.weight.data.mul_(0.9)
        return worth(float(norm[0]) + is_old(model, "1.mlp.up_proj"))

    with pytest.raises(CircuitError, match=r"at first and .* at the end"):
        blame(changed("mlp"), changed(), measure)


def test_a_count_and_a_plain_number_serve():
    def margin(model):
        return worth(1 if is_old(model, "1.mlp.up_proj") else -1)

    for measure in (lambda m: margin(m).count(lambda x: x > 0), lambda m: margin(m).value):
        assert blame(changed("mlp"), OLD, measure).culprits == [MlpOut(1)]


@pytest.mark.parametrize(
    ("old", "measure", "message"),
    [
        (load_model(tiny_module("llama"), word_tokenizer()), worth, "of another shape"),
        (OLD.module, worth, "is a LlamaForCausalLM"),
        (OLD, worth(1), "not a function of a model"),
        (OLD, lambda model: {}, "returns a dict"),
        (OLD, lambda model: Measurement({str(id(model)): 1}), "other items on other weights"),
    ],
)
def test_bad_input_names_the_cause(old, measure, message):
    with pytest.raises(CircuitError, match=message):
        blame(changed("mlp"), old, measure)


def test_two_damaged_heads_of_gpt2_are_named_under_noise_on_every_weight():
    name, pairs = "openai-community/gpt2", ioi_pairs(6)
    new, generator = load_model(name, dtype="float32"), torch.Generator().manual_seed(0)
    for weight in new.module.parameters():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        weight.data = weight.data + 0.005 * weight.data.std() * noise
    for head in (Head(8, 6), Head(7, 9)):
        output = new.module.transformer.h[head.layer].attn.c_proj.weight
        output.data[64 * head.head :][:64] = 0
    found = blame(new, name, lambda model: logit_diff(model, pairs))
    assert set(found.culprits) == set(found.top(2)) == {Head(8, 6), Head(7, 9)}
    assert found.evaluations < 50
