"""Fills, faithfulness, metrics and chat templates, on every engine."""

import pytest
import torch
from support.tiny import ENGINES, WORDS, activation, hooked, overwritten, tiny_model

from gps_metrics import (
    CircuitError,
    Head,
    Inconclusive,
    Pair,
    ablate,
    faithfulness,
    in_chat,
    kl_from_clean,
    load_pairs,
    logit_diff,
    patch,
    prob_diff,
    random_heads,
    score,
    tokens_at,
)
from gps_metrics.engine.executors.packed.unpatched import ActivationCache

PAIR = Pair("w3 w4 w5 w6 w7", "w3 w9 w10 w11 w7", " w1", " w2", positions={"S": ("w4", "w9")})
HEAD, EVERY = Head(1, 2), slice(None)


@pytest.fixture(scope="module", params=ENGINES)
def model(request):
    return tiny_model("gemma3").with_engine(request.param)


def patched(measurement):
    return pytest.approx(measurement.scores["0"].patched, abs=1e-4)


def log_probs(model, text):
    with torch.no_grad():
        return (
            model.module(model.tokenizer(text, return_tensors="pt").input_ids)
            .logits[0, -1]
            .log_softmax(0)
        )


def test_a_mean_takes_each_prompt_aligned_to_the_target(model):
    long, short = (activation(model, text, HEAD, EVERY) for text in ("w8 w9 w8 w9 w8", "w20 w21"))
    mean = (long + short[[0, 0, 0, 0, 1]]) / 2
    measured = ablate(
        model, [PAIR], HEAD, at="all", to="mean", over=[Pair("w8 w9 w8 w9 w8"), Pair("w20 w21")]
    )
    assert overwritten(model, PAIR.clean, [(HEAD, EVERY, mean)]) == patched(measured)


@pytest.mark.parametrize(
    ("over", "donor", "index"),
    [(None, PAIR.corrupted, 2), ([PAIR.clean, "w8 w8 w8 w4 w20"], "w8 w8 w8 w4 w20", 4)],
)
def test_resampling_takes_another_prompts_value_at_its_own_position(model, over, donor, index):
    pool = over and [Pair(text, positions={"S": "w4"}) for text in over]
    measured = ablate(model, [PAIR], HEAD, at="S+1", to="resample", over=pool)
    assert overwritten(
        model, PAIR.clean, [(HEAD, 2, activation(model, donor, HEAD, index))]
    ) == patched(measured)


def test_faithfulness_ablates_all_but_the_kept_heads_at_their_positions(model):
    cells = [
        (head, slice(-1) if head == Head(3, 0) else EVERY, torch.tensor(0.0))
        for head in model.heads
        if head != HEAD
    ]
    left = faithfulness(model, [PAIR], keep=[HEAD, Head(3, 0).at("last")], to="zero", floor=0)
    assert left.value == pytest.approx(
        overwritten(model, PAIR.clean, cells) / hooked(model, PAIR.clean, []), abs=1e-3
    )
    assert faithfulness(model, [PAIR], keep=model.heads).value == 1


def test_faithfulness_counts_from_what_is_left_with_nothing_kept(model):
    assert faithfulness(model, [PAIR], keep=[], to="zero").value == 0
    with pytest.raises(Inconclusive, match="its value with nothing kept"):
        faithfulness(model, [PAIR], keep=[HEAD], to=lambda x: x)


def test_metrics_see_the_models_own_log_probabilities(model):
    clean, corrupted = log_probs(model, PAIR.clean), log_probs(model, PAIR.corrupted)
    answer, foil = model.tokenizer.encode("w1 w2", add_special_tokens=False)
    divergence = float(
        torch.nn.functional.kl_div(corrupted, clean, log_target=True, reduction="sum")
    )
    difference = float(clean[answer].exp() - clean[foil].exp())
    assert score(model, [PAIR], metric=prob_diff).value == pytest.approx(difference, abs=1e-5)
    assert score(model, [PAIR], metric=kl_from_clean, on="corrupted").value == pytest.approx(
        divergence, abs=1e-4
    )
    restored = patch(model, [PAIR], model.layers[-1], at="last", metric=kl_from_clean)
    assert restored.scores["0"] == pytest.approx((0, divergence, 0), abs=1e-4)
    assert restored.value == pytest.approx(1, abs=1e-3)


def test_a_metric_of_ones_own_reads_the_pairs_label(model):
    pairs = [Pair(f"w3 {word}", label=word) for word in WORDS[:3] * 24]
    measured = score(
        model, pairs, metric=lambda seen: seen.log_probs[seen.token(f" {seen.pair.label}")]
    )
    expected = [
        float(log_probs(model, p.clean)[model.tokenizer.encode(p.label)[-1]]) for p in pairs[:3]
    ] * 24
    assert list(measured.by_item.values()) == pytest.approx(expected, abs=1e-4)


def test_a_chat_template_wraps_the_prompt_and_keeps_its_positions(model, monkeypatch):
    template = "<s>{% for turn in messages %} w30 {{ turn.content | trim }} w31{% endfor %} w32"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    (pair,) = in_chat(model, [PAIR], system="w4", reply=" w33")
    assert pair.clean == f"<s> w30 w4 w31 w30 {PAIR.clean} w31 w32 w33"
    assert [tokens_at(model, pair, "S+1", on=side) for side in ("clean", "corrupted")] == [
        ["w5"],
        ["w10"],
    ]
    assert logit_diff(model, [pair]).value == pytest.approx(
        hooked(model, pair.clean[4:], []), abs=1e-4
    )
    with pytest.raises(CircuitError, match="would alter the clean prompt"):
        in_chat(model, [Pair("w3 ", None, "w1", "w2", literal=True)])


def test_a_prompt_past_the_context_is_reported_with_its_file_and_row(model, tmp_path):
    (tmp_path / "a.csv").write_text(
        f"clean,corrupted,answer,foil\nw3,w4,w1,w2\n{'w3 ' * 70}w3,w4,w1,w2"
    )
    with pytest.raises(
        CircuitError, match=r"a\.csv, row 3: the clean prompt has 71 tokens.* 1 to 64"
    ):
        logit_diff(tiny_model("gpt2").with_engine(model.engine), load_pairs(tmp_path / "a.csv"))


def test_10_000_pairs_hold_no_more_activations_than_500(monkeypatch):
    model, init, rows = (
        tiny_model("llama", num_hidden_layers=1, hidden_size=128),
        ActivationCache.__init__,
        [],
    )

    def measured(self, *args):
        init(self, *args)
        rows.append(len(self.positions))

    monkeypatch.setattr(ActivationCache, "__init__", measured)
    texts = [f"{a} {b} {c} w5 w6" for a in WORDS[:25] for b in WORDS[:20] for c in WORDS[:20]]
    largest = []
    for some in (texts[::20], texts):
        rows.clear()
        assert len(
            logit_diff(model, [Pair(text, None, " w1", " w2") for text in some]).by_item
        ) == len(some)
        largest.append(max(rows))
    assert largest[1] <= largest[0] + 5  # batches end within a prompt of the same size


def test_resampling_takes_the_donors_own_first_difference_and_never_the_pair_itself(model):
    donor = Pair("w10 w11 w12 w13 w14", "w10 w11 w12 w20 w14")
    expected = overwritten(
        model, PAIR.clean, [(HEAD, 1, activation(model, donor.corrupted, HEAD, 3))]
    )
    for over in ([PAIR, donor], [donor, PAIR]):
        assert expected == patched(
            ablate(model, [PAIR], HEAD, at="first_difference", to="resample", over=over)
        )


def test_a_users_hook_that_writes_in_place_applies_once():
    model = tiny_model()

    def halve(_, inputs):
        inputs[0][..., :12] *= 0.5

    model.module.model.layers[1].self_attn.o_proj.register_forward_pre_hook(halve)
    expected = overwritten(
        model, PAIR.corrupted, [(HEAD, -1, activation(model, PAIR.clean, HEAD, -1))]
    )
    assert expected == patched(patch(model, [PAIR], HEAD, at="last"))


def test_random_heads_match_the_chosen_ones_positions_and_leave_them_out():
    draws = random_heads([Head(0, n) for n in range(4)], like=["L0H0", Head(0, 1).at("S")])
    assert set(draws) == {(Head(0, 2), Head(0, 3).at("S")), (Head(0, 3), Head(0, 2).at("S"))}
