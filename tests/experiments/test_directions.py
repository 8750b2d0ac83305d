"""Finding directions on a model with a planted one, their controls, and their files."""

import json

import numpy as np
import pytest
import torch
from support.suite import run
from support.tiny import WORDS, tiny_module, word_tokenizer

from benchmarks.families import tiny_models
from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Direction,
    Embed,
    Inconclusive,
    Pair,
    attribute,
    find_direction,
    interchange_accuracy,
    load_model,
    logit_diff,
    patch,
    probe_accuracy,
    random_directions,
    sweep,
)
from gps_metrics.plugin import plots

AXES = torch.eye(32)
# The output reads the first axis. The second differs far more between the classes, and is unused.
USED, UNUSED = (Direction(Embed(), axis) for axis in AXES[:2])
PAIRS = [Pair(f"w3 {WORDS[n]}", f"w3 {WORDS[n + 1]}", " w1", " w2") for n in range(4, 40, 2)]
DEV, HOLDOUT = PAIRS[:10], PAIRS[10:]


def reverse(pair):
    return Pair(pair.corrupted, pair.clean, pair.foil, pair.answer)


@pytest.fixture(scope="module")
def model():
    module = tiny_module("llama", num_hidden_layers=1)
    for projection in (
        module.model.layers[0].self_attn.o_proj,
        module.model.layers[0].mlp.down_proj,
    ):
        projection.weight.data.zero_()
    sign = torch.tensor([-1.0, 1.0] * 24)[:, None]  # the even words are the clean ones
    noise = module.model.embed_tokens.weight.data * (1 - AXES[0] - AXES[1])
    module.model.embed_tokens.weight.data = noise + sign * (0.5 * AXES[0] + 2 * AXES[1])
    module.lm_head.weight.data[4], module.lm_head.weight.data[5] = AXES[0], -AXES[0]
    return load_model(module, word_tokenizer())


def find(model, pairs=DEV, **options):
    return find_direction(model, pairs, Embed(), **{"at": "last", "holdout": HOLDOUT} | options)


def test_das_finds_the_strongest_patch_and_a_mean_or_a_probe_what_differs(model):
    """That patch joins what is read to what differs: the subspace illusion, on a small scale."""
    das = find(model)
    assert (das.angle_to(USED), das.angle_to(UNUSED)) == pytest.approx((45, 45), abs=10)
    assert das.interchange_accuracy == 1
    for method in ("mean", "probe"):
        found = find(model, method=method)
        assert found.angle_to(UNUSED) < 20
        assert found.probe_accuracy == 1
        assert found.length == pytest.approx(17**0.5, rel=0.05)
        assert found.vectors[0][1] > 0


@pytest.mark.parametrize("method", ["das", "mean", "probe"])
def test_any_rank_gives_rows_at_right_angles(model, method):
    rows = torch.tensor(find(model, method=method, rank=3, steps=5).vectors)
    units = torch.nn.functional.normalize(rows)
    torch.testing.assert_close(units @ units.T, torch.eye(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["mean", "probe"])
def test_counterbalanced_pairs_are_sorted_by_their_answers(model, method):
    mixed = [reverse(pair) if n % 2 else pair for n, pair in enumerate(DEV)]
    found = find(model, mixed, method=method)
    assert found.angle_to(find(model, method=method)) < 0.1
    assert probe_accuracy(model, list(map(reverse, HOLDOUT)), found, at="last") == 1
    with pytest.raises(CircuitError, match="classes go by the answer 'w1'"):
        probe_accuracy(model, [Pair("w3 w4", "w3 w5", " w7", " w8")], found, at="last")


def test_a_holdouts_classes_go_by_its_answers_however_they_are_spelt(model):
    found = find(model, method="mean")

    def counterbalanced(answer, foil):
        pairs = [Pair(pair.clean, pair.corrupted, answer, foil) for pair in HOLDOUT]
        return pairs[:4] + list(map(reverse, pairs[4:]))

    for answers in [("w1", "w2"), ([" w7", " w1"], [" w2"])]:
        assert probe_accuracy(model, counterbalanced(*answers), found, at="last") == 1
    with pytest.raises(CircuitError, match="classes go by the answer"):
        probe_accuracy(model, counterbalanced(" w7", " w8"), found, at="last")


def test_two_directions_of_one_name_are_both_shown(model):
    found = [find(model, pairs, method="mean") for pairs in (DEV[:5], DEV[5:])]
    swept, names = sweep(model, HOLDOUT, found, at="last"), ["embed:mean", "embed:mean (2)"]
    assert [row["label"] for row in plots.shown("both", swept).data["rows"]] == names
    assert swept.to_frame()["site"].tolist() == names
    assert names[1] in swept.plot().svg and names[1] in swept._repr_html_()


@pytest.mark.parametrize("n_pairs", [2, 4, 10])
@pytest.mark.parametrize("method", ["mean", "probe"])
def test_differences_that_cancel_are_inconclusive(model, method, n_pairs):
    without_answers = [Pair(*[p.clean, p.corrupted][:: (-1) ** n]) for n, p in enumerate(DEV)]
    with pytest.raises(Inconclusive, match="cancel out"):
        find(model, without_answers[:n_pairs], method=method, holdout=None)


def test_known_classes_that_hardly_differ_give_their_mean_with_advice(model):
    mislabelled = [
        Pair(*[p.clean, p.corrupted][:: (-1) ** n], "w1", "w2") for n, p in enumerate(DEV)
    ]
    with pytest.warns(CircuitWarning, match="mostly noise"):
        assert find(model, mislabelled, method="mean", holdout=None).length < 1


# With a second foil in some, so that the classes do not go by the answers.
VARIED = [Pair(p.clean, p.corrupted, " w1", [" w2", " w0"][: 1 + n % 2]) for n, p in enumerate(DEV)]


@pytest.mark.parametrize("method", ["das", "mean", "probe"])
def test_a_pair_and_its_reverse_are_one_item(model, method):
    once = find(model, DEV, method=method, steps=10)
    holdout = [*HOLDOUT, *map(reverse, HOLDOUT[:3])]
    twice = find(model, [*DEV, *map(reverse, DEV)], method=method, steps=10, holdout=holdout)
    assert twice.vectors == once.vectors
    assert twice.interchange_accuracy.interval == once.interchange_accuracy.interval
    for accuracy in (twice.probe_accuracy, probe_accuracy(model, holdout, once, at="last")):
        assert accuracy.by_item == once.probe_accuracy.by_item
        assert accuracy.interval == once.probe_accuracy.interval


def test_where_classes_go_by_order_only_das_takes_a_pair_both_ways(model):
    both_ways, once = [*VARIED, *map(reverse, VARIED)], find(model, VARIED, steps=10)
    assert find(model, both_ways, steps=10).vectors == once.vectors
    with pytest.raises(CircuitError, match="given both ways"):
        find(model, both_ways, method="mean")
    with pytest.raises(CircuitError, match="given both ways"):
        probe_accuracy(model, both_ways, once, at="last")


@pytest.mark.parametrize("rank", [1, 2])
def test_das_takes_pairs_in_either_order_and_then_knows_no_classes(model, rank):
    mixed = [reverse(pair) if n < 5 else pair for n, pair in enumerate(VARIED)]
    in_order, found = (find(model, pairs, rank=rank, steps=10) for pairs in (VARIED, mixed))
    assert found.length == pytest.approx(in_order.length, rel=1e-3)
    assert found.interchange_accuracy.by_item == in_order.interchange_accuracy.by_item
    for ask in (lambda: found.probe_accuracy, lambda: probe_accuracy(model, DEV, found, at=-1)):
        with pytest.raises(CircuitError, match="came in both orders"):
            ask()


@pytest.mark.parametrize("control", [None, "task", "weights"])
@pytest.mark.parametrize("method", ["das", "mean"])
def test_a_numpy_integer_is_the_same_seed(model, method, control):
    plain, of_numpy = (
        find(model, method=method, control=control, steps=kind(3), rank=kind(1), seed=kind(7))
        for kind in (int, np.int64)
    )
    assert of_numpy.vectors == plain.vectors
    assert random_directions(plain, draws=np.int64(2), seed=np.uint8(7)) == random_directions(
        plain, draws=2, seed=7
    )


def test_interchange_accuracy_is_the_share_itself_in_either_direction(model):
    for into in ("clean", "corrupted"):
        options = {"at": "last", "into": into, "metric": interchange_accuracy}
        swept = sweep(model, HOLDOUT, [USED, UNUSED], **options)
        assert (swept[USED].value, swept[UNUSED].value) == (1, 0)
        assert swept[USED].interval[0] < 0.7  # Wilson's, of 8 pairs
        assert "without the patch it is 0 of 8" in swept[USED].method


def test_pairs_that_would_count_without_a_patch_are_no_evidence(model):
    alike = [Pair(a.clean, b.clean, " w1", " w2") for a, b in zip(DEV, HOLDOUT, strict=False)]
    with pytest.raises(Inconclusive, match="8 of 8 corrupted prompts give the other"):
        patch(model, alike, UNUSED, at="last", metric=interchange_accuracy)
    with pytest.warns(CircuitWarning, match="8 of 18 corrupted prompts give the other"):
        patch(model, alike + DEV, UNUSED, at="last", metric=interchange_accuracy)
    with pytest.warns(CircuitWarning, match="8 of 16 clean and corrupted prompts give the other"):
        assert find(model, method="mean", holdout=alike).interchange_accuracy == 0.5


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
def test_each_control_is_measured_as_it_was_trained(model):
    before = logit_diff(model, PAIRS)
    on_random = find(model, control="weights", steps=20)
    by_hand = find_direction(model.with_random_weights(), DEV, Embed(), at="last", steps=20)
    assert on_random.vectors == by_hand.vectors
    assert "(random weights)" in on_random.interchange_accuracy.method
    assert find(model, method="probe", control="weights").probe_accuracy < 1
    assert find(model, method="probe", control="task").probe_accuracy < 0.8
    assert find(model, control="task").angle_to(find(model)) > 20
    assert logit_diff(model, PAIRS) == before
    with pytest.raises(CircuitError, match="in another experiment is no control"):
        patch(model, HOLDOUT, on_random, at="last")
    plain = Direction(on_random.host, on_random.vectors)
    assert (
        patch(model, HOLDOUT, plain, at="last") == patch(model, HOLDOUT, by_hand, at="last").value
    )


def test_random_weights_leave_the_originals_weights_and_buffers_alone():
    module = tiny_models.tiny_module("deepseek_v3")
    for buffer in module.buffers():
        buffer += 0.1
    before = {
        name: each.clone() for name, each in [*module.named_buffers(), *module.named_parameters()]
    }
    model = load_model(module, word_tokenizer())
    scores = [logit_diff(model.with_random_weights(seed), PAIRS).value for seed in (0, 0, 1)]
    assert scores[0] == scores[1] != scores[2]
    now = dict([*module.named_buffers(), *module.named_parameters()])
    assert all(now[name].equal(each) for name, each in before.items())


def test_random_directions_have_its_site_rank_and_length(model):
    like = find(model, method="mean", rank=2).at("last")
    draws = random_directions(like, draws=3)
    assert draws == random_directions(like, draws=3) != random_directions(like, draws=3, seed=1)
    for draw in draws:
        assert (draw.host, draw.position, len(draw.vectors)) == (Embed(), "last", 2)
        assert draw.length == pytest.approx(like.length)
        assert draw.angle_to(like) > 45


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: find(m, method="pca"), "not a method"),
        (lambda m: find(m, control="task", holdout=None), "Pass holdout="),
        (lambda m: find(m, rank=33), "has 32 dimensions"),
        (lambda m: find(m, rank=0), "rank=0"),
        (lambda m: find(m, [Pair("w3 w4", "w3 w5")]), "it has no answer"),
        (lambda m: find(m, method="mean", holdout=None).probe_accuracy, "holdout="),
        (lambda m: find_direction(m, DEV, USED, at="last"), "not one plain site"),
        (lambda m: probe_accuracy(m, DEV, USED, at="last"), "no threshold"),
        (lambda m: attribute(m, DEV, [USED], at="last", metric=interchange_accuracy), "gradient"),
        (lambda m: patch(m, DEV, USED, at=1, unit="raw", metric=interchange_accuracy), "unit="),
    ],
)
def test_bad_arguments_are_refused(model, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model)


def test_where_the_prompts_do_not_differ_enough_it_is_inconclusive(model):
    with pytest.raises(Inconclusive, match="the same in both prompts"):
        find(model, at=0)
    with pytest.raises(Inconclusive, match="differ in 2 dimensions"):
        find(model, DEV[:2], method="mean", rank=3)


def test_a_file_gives_the_same_direction_and_threshold(model, tmp_path):
    found = find_direction(model, DEV, Embed().at("last"), method="probe", rank=2)
    found.save(file := tmp_path / "direction.json")
    loaded = Direction.load(file)
    assert (loaded, loaded.position) == (found, "last")
    assert probe_accuracy(model, HOLDOUT, loaded) == probe_accuracy(model, HOLDOUT, found)
    stored = json.loads(file.read_text())
    for change, message in [({"format": 2}, "Upgrade"), ({"vectors": [[0.0]]}, "all zeros")]:
        file.write_text(json.dumps(stored | change))
        with pytest.raises(CircuitError, match=f"direction.json.*{message}"):
            Direction.load(file)


def test_a_baseline_keeps_it_and_any_use_on_its_own_pairs_must_be_declared(pytester, checkpoint):
    source = """
        OTHERS = [Pair("w7 w8", "w7 w9", " w1", " w2")]
        USES = {
            "patch": lambda m, p, d: patch(m, p, [d], at="last", unit="raw"),
            "sweep": lambda m, p, d: sweep(m, p, [d], at=[-1, "last"], unit="raw")[d.at("last")],
            "ablate": lambda m, p, d: ablate(m, p, d, at="last"),
            "path": lambda m, p, d: path_patch(m, p, d, at="last", unit="raw"),
            "direct": lambda m, p, d: direct_effects(m, p, [d])[d],
            "probe": lambda m, p, d: probe_accuracy(m, p, d, at="last"),
            "edit": lambda m, p, d: logit_diff(m.with_edits({d: "zero"}), p),
        }

        @pytest.mark.parametrize("use", USES)
        @pytest.mark.parametrize("split", ["dev", "declared", "holdout"])
        def test_it(circuit_model, baseline, claim, use, split):
            def find(pairs=PAIRS):
                assert not baseline.exists or pairs is OTHERS
                return find_direction(circuit_model, pairs, "L1resid", at="last", method="mean")

            direction = baseline.keep("direction", find)
            baseline.compare("direction", find(OTHERS))
            measured = USES[use](circuit_model, OTHERS if split == "holdout" else PAIRS, direction)
            assert claim(measured, in_sample=split == "declared") != 0.77
    """
    model = f"--circuit-model={checkpoint}"
    run(pytester, model, "--snapshot-update", "-kholdout", source=source)
    outcome = run(pytester, model)
    assert len(outcome.claims) == 21
    for name, claim in outcome.claims.items():
        assert ("was chosen on 1 of" in (claim["reason"] or "")) == ("dev" in name)
        assert (claim["verdict"] == "holds") == ("dev" not in name)
        assert claim.get("in_sample", False) == ("declared" in name)
    assert "degrees from the recorded direction" in outcome.output
