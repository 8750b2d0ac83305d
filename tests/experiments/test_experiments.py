"""What the experiments mean, and how they treat bad input. The laws check their arithmetic."""

import pytest
import torch
import transformers as hf
from support.tiny import (
    ENGINES,
    SHAPE,
    activation,
    hooked,
    overwritten,
    tiny_model,
    tiny_module,
    word_tokenizer,
)

from gps_metrics import (
    CircuitError,
    Head,
    Inconclusive,
    MlpOut,
    Pair,
    ResidPost,
    Span,
    ablate,
    attention,
    in_chat,
    load_model,
    logit_diff,
    patch,
    path_patch,
    random_heads,
    random_vectors,
    sweep,
)
from gps_metrics.experiments import controls
from gps_metrics.experiments.harness import loop
from gps_metrics.garden_path.instrument import footprint, log_odds, self_patch

PAIR = Pair("w3 w4 w5 w6 w7", "w3 w4 w10 w11 w7", " w1", " w2", positions={"shared": "w4"})
UNEVEN = Pair("w3 w4 w5", "w3 w4 w6 w7", " w1", " w2", positions={"shared": "w4"})


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def hooks_on(module):
    return sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules())


@pytest.mark.parametrize("into", ["corrupted", "clean"])
def test_the_last_state_moves_the_whole_gap_in_either_direction(model, into):
    moved = patch(model, [PAIR], [ResidPost(3)], at="last", into=into)
    assert moved.value == pytest.approx(1)
    assert moved.method.endswith(f"into {into}")


def test_a_share_follows_from_the_raw_scores(model):
    recovered = patch(model, [PAIR], "L1H1", at="last")
    clean, corrupted, patched = recovered.scores["0"]
    assert recovered.value == pytest.approx((patched - corrupted) / (clean - corrupted))


def test_equal_prompts_have_no_gap_to_divide_by(model):
    with pytest.raises(Inconclusive, match="too small"):
        patch(model, [Pair("w3 w4", "w3 w4", " w1", " w2")], [Head(0, 0)], at="last")


def test_lists_of_answers_count_by_their_mean_logit(model):
    each = [
        logit_diff(model, [Pair("w3 w4", None, answer, " w2")]).value for answer in (" w1", " w5")
    ]
    assert logit_diff(model, [Pair("w3 w4", None, [" w1", " w5"], " w2")]).value == pytest.approx(
        sum(each) / 2
    )


def test_a_word_an_index_and_a_span_name_the_same_token(model):
    places = {"word": ("w6", "w11"), "index": 3, "span": (Span(9, 11), Span(10, 13))}
    pair = Pair(PAIR.clean, PAIR.corrupted, " w1", " w2", positions=places)
    word, *others = (
        patch(model, [pair], [ResidPost(0)], at=at, unit="logits").value for at in [*places, 3]
    )
    assert word != 0
    assert others == [word] * 3


def test_items_keep_the_pairs_order(model):
    pairs = [Pair(f"w3 {word}", None, " w1", " w2", id=word) for word in ("w9", "w4", "w7")]
    assert list(logit_diff(model, iter(pairs)).by_item) == ["w9", "w4", "w7"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: patch(m, [PAIR], [Head(4, 0)], at="last"), "L4H0 is out of range.*layers 0-3"),
        (lambda m: patch(m, [PAIR], [Head(0, -1)], at="last"), "out of range"),
        (lambda m: ablate(m, [PAIR], [ResidPost(9)], at="last"), "L9resid is out of range"),
        (lambda m: patch(m, [PAIR], ["L1h2"], at="last"), "'L1h2' is not a site"),
        (lambda m: patch(m, [PAIR], [(1, 2)], at="last"), "is not a site"),
        (lambda m: patch(m, [PAIR], [], at="last"), "No sites"),
        (lambda m: sweep(m, [PAIR], [], at="last"), "No sites"),
        (lambda m: patch(m, [], [Head(0, 0)], at="last"), "No pairs"),
        (lambda m: patch(m, [PAIR], [Head(0, 0)]), "has no position"),
        (lambda m: patch(m, [PAIR], [Head(0, 0)], at="lsat"), 'no position "lsat".*shared, last'),
        (lambda m: patch(m, [PAIR], [Head(0, 0)], at=5), "outside the corrupted prompt's 5 tokens"),
        (lambda m: patch(m, [UNEVEN], [Head(0, 0)], at=1), "needs equal lengths"),
        (lambda m: patch(m, [PAIR], [Head(0, 0)], at="last", into="twin"), "into='twin'"),
        (
            lambda m: patch(m, [Pair("w3", None, " w1", " w2")], [Head(0, 0)], at="last"),
            "no corrupted prompt",
        ),
        (lambda m: ablate(m, [PAIR], [Head(0, 0)], at="last", to="noise"), "to='noise'"),
        (lambda m: ablate(m, [PAIR], [Head(0, 0)], at="last", over=[PAIR]), "over= only serves"),
        (
            lambda m: ablate(m, [PAIR], "L0H0", at=1, to="resample", over=[UNEVEN]),
            "no other prompt of 5 tokens",
        ),
        (lambda m: ablate(m, [PAIR], keep=[MlpOut(0)]), "would not be ablated anyway"),
        (lambda m: patch(m, [PAIR], "L0H0", at="shared+4"), r'"shared\+4" is outside'),
        (
            lambda m: path_patch(m, [PAIR], "L0H0", to="L1H0", at="last"),
            "A path cannot end at L1H0",
        ),
        (lambda m: path_patch(m, [PAIR], "L1H0", to="L1H1k", at="last"), "there is no path"),
        (lambda m: random_heads(m.heads, "L0H0", draws=0), "not a number of draws"),
        (lambda m: random_vectors(m, [PAIR], "L0H0", at=1, draws=0), "not a number of draws"),
        (lambda m: patch(m, [PAIR], "L0H0", at="last", metric="kl"), "not a function"),
        (
            lambda m: patch(m, [PAIR], "L0H0", at="last", metric=lambda p: p.logits),
            "one finite number",
        ),
        (lambda m: logit_diff(m, [Pair("w3", label=1)]), "it has no answer"),
        (lambda m: ablate(m, [PAIR], "L1attn", at="all", keep="L1H0"), "a part of L1attn"),
        (
            lambda m: patch(m, [PAIR], "L0H0", at="last", metric=logit_diff),
            "not a function of one prediction",
        ),
        (lambda m: patch(m, [PAIR], "L0H0", at=["shared", "last"]), "not one position"),
        (lambda m: patch(m.module, [PAIR], "L0H0", at="last"), "The model is a LlamaForCausalLM"),
        (lambda m: logit_diff(m, "pairs.csv"), "Read a file with load_pairs"),
        (lambda m: in_chat(m, [PAIR]), "no chat template"),
        (lambda m: attention(m, [PAIR], ResidPost(0), query="last", key=0), "Only heads attend"),
        (
            lambda m: logit_diff(m, [Pair("w3", None, " w1 unheard", " w2", id="p")]),
            r'Pair "p".*cannot spell.*w1',
        ),
        (lambda m: logit_diff(m, [Pair("w3", None, " unheard", " w2")]), "cannot spell"),
        (lambda m: logit_diff(m, [Pair("w3", None, " w1", " w1")]), "both the token"),
        (
            lambda m: logit_diff(m, [Pair("w3 " * 3000, None, " w1", " w2")]),
            "the model reads 1 to 2048",
        ),
        (lambda m: logit_diff(m, [Pair("w3", None, " w1", " w2", id="x")] * 2), 'have the id "x"'),
        (lambda m: m.with_engine("quick"), 'no engine "quick"'),
    ],
)
def test_bad_input_is_an_error_that_names_it(model, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model)


def test_a_fault_that_many_pairs_share_is_reported_once(model):
    with pytest.raises(CircuitError, match=r"^[^\n]*49 more pairs likewise[^\n]*$"):
        logit_diff(model, [Pair("w3", None, " unheard", " w2")] * 50)


@pytest.mark.parametrize("engine", ENGINES)
def test_nan_weights_are_an_error(engine):
    model = tiny_model().with_engine(engine)
    model.module.model.layers[2].mlp.up_proj.weight.data[0, 0] = float("nan")
    with pytest.raises(CircuitError, match="NaN"):
        logit_diff(model, [PAIR])


def test_every_call_measures_afresh():
    model = tiny_model()
    before = logit_diff(model, [PAIR]).value
    model.module.model.layers[1].self_attn.o_proj.weight.data.zero_()
    assert logit_diff(model, [PAIR]).value == pytest.approx(hooked(model, PAIR.clean, []), abs=1e-4)
    assert logit_diff(model, [PAIR]).value != pytest.approx(before, abs=1e-3)


def test_after_an_exception_the_model_is_as_the_user_left_it():
    module = tiny_module("llama").train()
    module.set_attn_implementation("sdpa")
    model = load_model(module, word_tokenizer())
    logit_diff(model, [PAIR])
    module.model.layers[2].mlp.register_forward_hook(lambda *_: 1 / 0)
    hooks = hooks_on(module)
    with pytest.raises(ZeroDivisionError):
        patch(model, [PAIR], [Head(0, 0)], at="last")
    assert (hooks_on(module), module.training, module.config._attn_implementation) == (
        hooks,
        True,
        "sdpa",
    )
    assert torch.is_grad_enabled()


def test_layers_that_return_tuples_work():
    torch.manual_seed(0)
    module = hf.AutoModelForCausalLM.from_config(hf.GPTJConfig(**SHAPE, rotary_dim=4)).eval()
    model, outputs = load_model(module, word_tokenizer()), []
    with module.transformer.h[0].register_forward_hook(
        lambda _, __, output: outputs.append(output)
    ):
        expected = hooked(model, PAIR.clean, [])
    assert isinstance(outputs[0], tuple)
    patched = patch(model, [PAIR], [ResidPost(1)], at="all", unit="logits").scores["0"].patched
    assert patched == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("leaks", [False, True])
def test_a_shared_word_leaves_no_footprint_unless_the_model_leaks(leaks, dtype):
    module = tiny_module("gemma3", use_bidirectional_attention=leaks).to(dtype)
    model = load_model(module, word_tokenizer(), engine="transformer_lens")
    difference, effect = footprint(model, [PAIR, UNEVEN], model.layers, at="shared")
    assert (difference.largest > 0, effect.largest > 0) == (leaks, leaks)


def test_the_log_odds_and_a_self_patch_are_really_computed(model, monkeypatch):
    assert log_odds(model, [PAIR]).value == pytest.approx(hooked(model, PAIR.clean, []), abs=1e-4)
    assert self_patch(model, [PAIR], [ResidPost(1)], at="shared")[0].largest < 1e-4
    monkeypatch.setattr(
        loop, "Edit", lambda site, at, values, edit=loop.Edit: edit(site, at, values + 1)
    )
    assert self_patch(model, [PAIR], [ResidPost(1)], at="shared")[0].largest > 1e-2


def test_random_heads_are_seeded_and_leave_out_the_chosen(model):
    chosen = model.heads[:4]
    draws = controls.random_heads(model.heads, like=chosen)
    assert draws == controls.random_heads(model.heads, like=chosen)
    assert [len(set(draw) - set(chosen)) for draw in draws] == [4] * 20


def test_random_vectors_move_a_head_as_far_as_the_patch_does(model, monkeypatch):
    head, written = Head(1, 1), []
    monkeypatch.setattr(
        controls, "write", lambda *args: written.append(args[-1]) or loop.write(*args)
    )
    draws = controls.random_vectors(model, [PAIR], [head], at="last", draws=3)
    clean, corrupted = (activation(model, text, head, -1) for text in (PAIR.clean, PAIR.corrupted))
    distance = float((clean - corrupted).norm())
    assert [float((values - corrupted).norm()) for values in written] == pytest.approx(
        [distance] * 3, rel=1e-4
    )
    assert len({draw.value for draw in draws}) == 3


def test_mediation_equals_hooked_passes(model):
    cue, head = ResidPost(0), Head(2, 1)
    patched = [(cue, 2, activation(model, PAIR.clean, cue, 2))]
    held = [*patched, (head, -1, activation(model, PAIR.corrupted, head, -1))]
    base, whole, left = (overwritten(model, PAIR.corrupted, cells) for cells in ([], patched, held))
    removed = controls.mediation(model, [PAIR], cue.at(2), through=[head], at="last")[head]
    assert removed.value == pytest.approx((whole - left) / (whole - base), abs=1e-3)
