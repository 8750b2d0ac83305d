"""Holding a new model to an old one's baseline: what is reported, and what is chosen anew."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from support.many_claims import run_each, views_of
from support.suite import run
from support.tiny import tiny_module, word_tokenizer

from examples.altered_copy import main as save_altered_copy
from examples.altered_copy import rounded
from gps_metrics import Measurement
from gps_metrics.data.results.measurement import paired_interval
from gps_metrics.report.__main__ import main as remake_report

RELEASED = Path(__file__).parents[1] / "support" / "released"
SOURCE = """
    PAIRS = [Pair(f"w{n} w4 w5", f"w{n} w6 w5", " w1", " w2", id=f"sentence {n}")
        for n in range(7, 13)]

    def test_last_head(circuit_model, baseline, claim):
        head = baseline.keep("head", lambda: circuit_model.heads[-1])
        first = baseline.keep("first", lambda: circuit_model.n_layers, any_shape=True)
        assert claim(head.layer + first / 10) > 0

    def test_effect(circuit_model, claim):
        assert abs(claim(ablate(circuit_model, PAIRS, Head(1, 2), at="all"))) > 0.001

    def test_grid(circuit_model, circuit_snapshot):
        effects = [ablate(circuit_model, PAIRS, Head(1, head), at="last") for head in range(4)]
        assert {"L1": effects} == circuit_snapshot(tolerance=0.01, unit="logits")
"""
MADE_UP = """
    import json, os
    GIVEN = json.loads(os.environ["GIVEN"])
    SCORES = Measurement(GIVEN["scores"], "share")

    def test_mean(circuit_model, claim):
        assert claim(SCORES) >= 0.4

    def test_helped(circuit_model, claim):
        assert claim(SCORES.count(lambda share: share > 0)) >= 2

    def test_near_zero(circuit_model, claim):
        assert abs(claim(SCORES)) <= 1

    def test_curve(circuit_model, circuit_snapshot):
        assert {"flat": [0, 0], "quoted": GIVEN["curve"]} == circuit_snapshot(tolerance=0.03)
"""


def squeezed(text):
    return " ".join(text.split())


@pytest.fixture
def recorded(pytester, checkpoint):
    assert (
        run(pytester, f"--circuit-model={checkpoint}", "--snapshot-update", source=SOURCE).exit == 0
    )
    return lambda folder, *args: run(
        pytester, f"--circuit-model={folder}", f"--circuit-baseline={checkpoint}", *args
    )


def test_what_changed_is_told_in_every_view(pytester, checkpoint, monkeypatch):
    monkeypatch.setenv(
        "GIVEN", json.dumps({"scores": {"a": 0.1, "b": 0.5, "c": 0.9}, "curve": [0.5] * 6})
    )
    run(pytester, f"--circuit-model=old={checkpoint}", "--snapshot-update", source=MADE_UP)
    curve = [0.5, 0.4, 0.3, 0.52, 0.4, 0.6]
    monkeypatch.setenv(
        "GIVEN", json.dumps({"scores": {"c": 0.7, "b": 0.3, "a": -0.1}, "curve": curve})
    )
    outcome = run(pytester, f"--circuit-model=new={checkpoint}", "--circuit-baseline=old")
    assert outcome.exit == 1
    # Every item fell by 20 points, so the paired interval has no width, although the items differ
    # widely.
    assert "test_mean 50% 30% -20 points -20 to -20" in squeezed(outcome.output)
    views = [outcome.output, (pytester.path / "out/report.html").read_text().replace("&gt;", ">")]
    for view in [*views, (pytester.path / "out/summary.md").read_text().replace("\\", "")]:
        assert "holds -> fails: test_mean" in view
        assert (
            "quoted is lower at layers 1-2, 4 and higher at layer 5: most at 2, 50% -> 30%" in view
        )
        assert "test_helped, yes -> no: a" in view
        assert "test_mean, 10% -> -10%: a" in view
        assert "test_near_zero, 10%" not in view
        assert "flat is" not in view


def test_what_stayed_is_told_in_every_view(pytester, checkpoint):
    def run_on(grids, peak, *args):
        bodies = [f"assert {{'L1': {grid}}} == circuit_snapshot(0.02)" for grid in grids]
        bodies.append(
            f"assert {{'flat': [0, 0], 'quoted': [0.1, {peak}]}} == circuit_snapshot(0.03)"
        )
        return run_each(pytester, bodies, *args, fixtures="circuit_model, circuit_snapshot")[0]

    def negated(values):
        return [-value for value in values]

    was, grown = [0.4, 0.0, 0.3, 0.05, 0.2, 0.15], [0.5, 0.1, 0.4, 0.0, 0.3, 0.2]
    run_on(
        [was, [*was[:5], 0.151], negated(was)],
        0.5,
        f"--circuit-model=old={checkpoint}",
        "--snapshot-update",
    )
    now = [grown, [0.4, 0.1, 0.0, 0.05, 0.2, 0.15], negated(grown)]
    outcome = run_on(now, 1, f"--circuit-model=new={checkpoint}", "--circuit-baseline=old")
    for view in views_of(pytester, outcome):
        for told in [
            "test_0: the same 4 heads lead: L1H0 40% -> 50%, L1H2 30% -> 40%, L1H4 20% -> 30%",
            "test_1: 3 of the 4 leaders still lead: L1H0 40% -> 40%, L1H2 30% -> 0% (now rank 6)",
            "test_2: the same 4 heads lead: L1H0 -40% -> -50%",
            "test_3: within tolerance: flat; quoted still peaks at layer 1",
        ]:
            assert told in view.replace("&gt;", ">").replace("\\", "")


def test_a_shares_paired_interval_has_each_runs_own_gap():
    """With many items it is the bootstrap's."""
    shifts, gaps = numpy.random.default_rng(1).uniform(0.5, 3, (2, 2, 200))
    shares = [
        Measurement(dict(enumerate(s))).share_of(Measurement(dict(enumerate(g))))
        for s, g in zip(shifts, gaps, strict=True)
    ]
    drawn = numpy.random.default_rng(2).integers(0, 200, (10_000, 200))
    new, old = shifts[:, drawn].sum(axis=2) / gaps[:, drawn].sum(axis=2)
    assert paired_interval(*shares) == pytest.approx(
        numpy.percentile(new - old, [2.5, 97.5]), abs=0.01
    )
    assert paired_interval(shares[0], shares[0]) == (0, 0)


# On some CPUs a product's last bit depends on its shape, which a patched run changes.
NOTHING = pytest.approx(0, abs=1e-6)


def test_a_copy_passes_and_one_without_a_head_names_it(recorded, checkpoint, tmp_path):
    same = recorded(shutil.copytree(checkpoint, tmp_path / "same"))
    assert same.exit == 0
    assert "As on record: 2 of 2 verdicts, 2 of 2 values, 1 of 1 snapshots." in same.output
    save_altered_copy([str(checkpoint), str(tmp_path / "new"), "--zero-head=L1H2"])
    outcome = recorded(tmp_path / "new")
    assert (
        outcome.verdicts["test_grid"],
        outcome.claims["test_effect"]["value"],
        outcome.exit,
    ) == ("fails", NOTHING, 1)
    (line,) = (line for line in outcome.claims["test_grid"]["details"] if line.startswith("L1H2 "))
    assert float(line.rpartition("-> ")[2].partition(" logits")[0]) == NOTHING


def test_rounding_keeps_each_groups_ends_and_leaves_sixteen_levels():
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    coarse, step = rounded(weight, 4), (weight.amax(1) - weight.amin(1)) / 15
    assert max(len(row.unique()) for row in coarse) <= 16
    assert ((coarse - weight).abs().amax(1) <= step / 2 + 1e-6).all()
    assert torch.equal(rounded(torch.ones(1, 64), 4), torch.ones(1, 64))


@pytest.fixture
def deeper(tmp_path):
    tiny_module("llama", num_hidden_layers=5).save_pretrained(tmp_path / "deeper")
    word_tokenizer().save_pretrained(tmp_path / "deeper")
    return tmp_path / "deeper"


def test_another_shape_chooses_anew_and_compares_only_verdicts(recorded, deeper):
    outcome = recorded(deeper)
    assert (outcome.claims["test_last_head"]["value"], outcome.verdicts["test_grid"]) == (
        4.4,
        "not run",
    )
    assert (
        "another shape: 5 layers of 4 heads, 32 wide, against 4 layers of 4 heads, 32 wide"
        in outcome.output
    )
    assert ("As on record: 2 of 2 verdicts." in outcome.output, outcome.exit) == (True, 0)


def test_a_choice_taken_before_the_shape_is_known_is_refused(pytester, recorded, deeper):
    pytester.makepyfile(test_a="def test_early(baseline):\n    assert baseline.keep('head', list)")
    outcome = recorded(deeper)
    assert (outcome.exit, outcome.output.count("before the model was loaded")) == (1, 1)


def test_an_update_to_another_shape_keeps_nothing_of_the_old_heads(pytester, recorded, deeper):
    assert run(pytester, f"--circuit-model=tiny={deeper}", "--snapshot-update").exit == 0
    again = run(pytester, f"--circuit-model=tiny={deeper}")
    assert (again.claims["test_last_head"]["value"], again.verdicts["test_grid"]) == (4.4, "holds")


def test_files_of_the_first_release_open_whole(pytester, checkpoint, monkeypatch):
    """`released/` has what MADE_UP wrote at commit 8b68412, given these values."""
    monkeypatch.setenv(
        "GIVEN", json.dumps({"scores": {"a": 0.1, "b": 0.5, "c": 0.9}, "curve": [0.5] * 6})
    )
    shutil.copytree(RELEASED, pytester.path, dirs_exist_ok=True)
    outcome = run(
        pytester, f"--circuit-model=new={checkpoint}", "--circuit-baseline=old", source=MADE_UP
    )
    assert "As on record: 3 of 3 verdicts, 3 of 3 values, 1 of 1 snapshots." in outcome.output
    assert ("is taken to have the same" in outcome.output, outcome.exit) == (True, 0)
    remake_report([str(pytester.path / "run.json")])
    page = (pytester.path / "report.html").read_text()
    assert (
        page.count("<svg"),
        "Verified: 4 claims hold" in page,
        "quoted, layer 5: 50%" in page,
    ) == (1, True, True)


HOOK = """
import torch
from gps_metrics import load_model

def pytest_circuit_load_model(source, dtype):
    if source == "mine:module":
        return torch.nn.Linear(1, 1)
    if source.startswith("mine:"):
        model = load_model({folder!r}, dtype="float32")
        model.module.lm_head.weight.data *= 2
        return model
"""


def test_a_hook_loads_the_models_that_it_knows(pytester, checkpoint):
    pytester.makeconftest(HOOK.format(folder=str(checkpoint)))
    source = (
        "def test_it(circuit_model, claim):\n    assert claim(logit_diff(circuit_model, PAIRS))"
        " != 0"
    )
    named = ["--circuit-model=doubled=mine:x", f"--circuit-model={checkpoint}"]
    outcome = run(pytester, *named, "--circuit-dtype=float32", source=source)
    doubled, plain = outcome.record["claims"]
    assert doubled["value"] == pytest.approx(2 * plain["value"])
    models = [
        (model["source"], model["by_hook"]) for model in outcome.record["provenance"]["models"]
    ]
    assert models == [("mine:x", True), (str(checkpoint), False)]
    for args, message in [
        (
            ["--circuit-model=mine:x", "--circuit-dtype=bfloat16"],
            "loaded it in float32, not bfloat16",
        ),
        (["--circuit-model=mine:x", "--circuit-device=cuda:7"], "put it on"),
        (["--circuit-model=mine:module"], "returned a Linear"),
    ]:
        outcome = run(pytester, *args)
        assert (outcome.exit, outcome.output.count(message)) == (1, 1)
