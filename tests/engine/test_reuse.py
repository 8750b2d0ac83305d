"""Work that the engines do only once: it gives the same answers, and really is not done again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import ENGINES, WORDS, tiny_model

from benchmarks.meters import counting
from gps_metrics import AttnOut, Head, MlpOut, Pair, ResidPost, ablate, logit_diff, sweep
from gps_metrics.engine import memory

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
PAIRS = [
    Pair(f"w3 w4 {word} w6 w7 w8", f"w3 w4 {word} w5 w7 w8", " w1", " w2") for word in WORDS[10:16]
]
LONG = [Pair("w3 w4 w5 w6 w7 w8 w9 w3", "w3 w9 w5 w4 w7 w6 w9 w3", " w1", " w2")]


def scores(model, pairs, sites):
    swept = sweep(model, pairs, sites, at="last", unit="logits")
    return [value for each in swept.values() for item in each.scores.values() for value in item]


def products(model, work):
    with counting(model.module) as counted:
        work()
    return counted.operations


@pytest.mark.parametrize("engine", ENGINES)
def test_any_sequence_of_experiments_gives_what_each_gives_alone(engine, monkeypatch):
    monkeypatch.setattr(
        "gps_metrics.engine.backend._REUSED_TOKENS", 40
    )  # so that passes are forgotten too
    model, sites = tiny_model("gemma3").with_engine(engine), [Head(1, 2), MlpOut(0).at(3)]
    pairs = [*PAIRS, *LONG]
    alone = {pair: scores(model, [pair], sites) for pair in pairs}

    @settings(quick, max_examples=25 if engine == "fast" else 5)
    @given(
        st.lists(st.lists(st.sampled_from(pairs), min_size=1, max_size=3), min_size=2, max_size=4)
    )
    def check(batches):
        with model.reusing_passes():
            for batch in batches:
                expected = [
                    value
                    for site in (0, 3)
                    for pair in batch
                    for value in alone[pair][site : site + 3]
                ]
                assert scores(model, batch, sites) == pytest.approx(expected, abs=1e-4)

    check()


def test_a_pass_is_run_once_within_the_block_and_anew_after_it():
    model = tiny_model()
    logit_diff(model, PAIRS)
    once = products(model, lambda: logit_diff(model, PAIRS))
    with model.reusing_passes():
        with model.reusing_passes():
            before = logit_diff(model, PAIRS[:3]), logit_diff(model, PAIRS[3:])
        assert products(model, lambda: logit_diff(model, PAIRS)) == 0
    assert products(model, lambda: logit_diff(model, PAIRS)) == once > 0
    model.module.model.layers[1].mlp.down_proj.weight.data.zero_()
    assert (logit_diff(model, PAIRS[:3]) - before[0]).largest > 0.01


def swap_two_heads(attention):
    weight = attention.o_proj.weight.data
    weight[:, :24] = weight[:, :24].roll(12, dims=1)


@pytest.mark.parametrize("change", [swap_two_heads, lambda part: setattr(part, "scaling", 2.0)])
def test_a_change_within_the_block_is_noticed(change):
    model = tiny_model()
    with model.reusing_passes():
        before = logit_diff(model, PAIRS)
        change(model.module.model.layers[1].self_attn)
        within = logit_diff(model, PAIRS)
    assert (within - logit_diff(model, PAIRS)).largest < 1e-5 < (within - before).largest


def test_what_is_kept_stays_within_its_limit(monkeypatch):
    monkeypatch.setattr("gps_metrics.engine.backend._REUSED_TOKENS", 20)
    model = tiny_model()
    with model.reusing_passes():
        for pair in PAIRS:
            logit_diff(model, [pair])
        assert [kept.n_tokens for kept in model.backend.runner.memory.passes(object)] == [7, 7]


@pytest.mark.parametrize("budget", [512, 9])
@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_patches_that_start_alike_give_what_the_reference_gives(family, budget, monkeypatch):
    monkeypatch.setattr(memory, "CPU_TOKENS", budget)
    model, layers = tiny_model(family), st.integers(0, 3)
    kinds = st.one_of(
        st.builds(Head, layers, layers),
        *(st.builds(k, layers) for k in (ResidPost, AttnOut, MlpOut)),
    )
    placed = st.builds(lambda site, index: site.at(index), kinds, st.integers(1, 7))

    @settings(quick, max_examples=12)
    @given(placed, st.lists(placed, min_size=1, max_size=4))
    def check(first, others):
        groups = [(first,), *((first, other) for other in others if other.name != first.name)]
        expected = scores(model.with_engine("transformer_lens"), LONG, groups)
        assert scores(model, LONG, groups) == pytest.approx(expected, abs=1e-4)

    check()


def test_they_share_the_tokens_before_they_part():
    model, cue = tiny_model(), ResidPost(0).at(1)
    groups = [(cue, Head(2, head).at("last")) for head in range(4)]
    ablate(model, LONG, cue)
    apart = products(model, lambda: scores(model, LONG, groups))
    shared = products(model, lambda: scores(model, LONG, [(cue,), *groups]))
    assert shared < 0.75 * apart  # though it has one patch more
    expected = scores(model.with_engine("transformer_lens"), LONG, [(cue,), *groups])
    assert scores(model, LONG, [(cue,), *groups]) == pytest.approx(expected, abs=1e-4)
