"""--circuit-null: a suite on random weights, where a finding is expected to fail."""

import copy

import pytest
import torch
from support.many_claims import field_of, run_each, views_of
from support.suite import run
from support.tiny import CONFIGS, tiny_module

from gps_metrics.engine.weights.random_weights import randomise

# What the checkpoint has learned, for these tests, is a final norm of 3.
LEARNED = """
    @pytest.fixture
    def learned(circuit_model):
        return float(circuit_model.module.model.norm.weight.mean())

    def test_learned(learned, claim):
        assert claim(learned) > 2
"""
EMPTY = """
    def test_empty(circuit_model, claim):
        assert abs(claim(logit_diff(circuit_model, PAIRS))) < 1000
"""


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "trained"
    module = tiny_module("llama")
    module.model.norm.weight.data.fill_(3)
    module.save_pretrained(folder)
    for file in checkpoint.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    return f"--circuit-model={folder}"


def test_it_names_the_findings_that_hold_and_exits_1(pytester, trained):
    assert run(pytester, trained, source=LEARNED + EMPTY).exit == 0
    outcome = run(pytester, trained, "--circuit-null")
    assert (outcome.exit, outcome.verdicts) == (1, {"test_learned": "fails", "test_empty": "holds"})
    assert "Findings that hold all the same: 1 claim (test_empty)." in outcome.output


def test_a_worker_makes_a_null_run_too(pytester):
    source = "def test_it(baseline, claim):\n    assert claim(1) > 0"
    outcome = run(pytester, "--circuit-model=m", "--circuit-null", "-n1", source=source)
    assert (outcome.exit, "random weights never reached it" in outcome.output) == (1, True)


INSTRUMENT, CONTROL = "@pytest.mark.instrument", "@pytest.mark.finding(control=True)"


def test_what_is_untested_or_expected_to_hold_is_green_but_shows_nothing(pytester, trained):
    untested = {
        "raise Inconclusive('no gap')": "no gap",
        "assert learned > 2; assert claim(1) > 0": "before its claim was compared",
        "assert claim(float('nan')) > 0": "is NaN",
    }
    holding = [(marker, "assert claim(learned) > 0") for marker in (INSTRUMENT, CONTROL)]
    without_evidence = """
    def test_ordinary(learned):
        assert learned > 2

    def test_without_the_weights(baseline, claim):
        assert claim(0) > 1
    """
    outcome, claims = run_each(
        pytester,
        [*untested, *holding],
        trained,
        "--circuit-null",
        before=LEARNED + without_evidence,
        fixtures="learned, claim",
    )
    assert (outcome.exit, len(outcome.labels("inconclusive"))) == (0, 5)
    assert [case for case in untested if untested[case] not in claims[case]["reason"]] == []
    assert "untested: test_ordinary" in outcome.output
    alone = run(pytester, trained, "--circuit-null", "-knot test_learned")
    assert (alone.exit, "the null run showed nothing" in alone.output) == (1, True)


def test_only_a_findings_missed_bound_is_the_good_outcome(pytester, trained):
    reasons = {
        "1 / 0": "ZeroDivisionError",
        "claim(1)": "never compared",
        "assert claim(1) > 0; assert learned > 2": "It holds on random weights",
        (INSTRUMENT, "assert claim(learned) > 2"): "An instrument claim is expected to hold",
        (CONTROL, "assert claim(learned) > 2"): "A control is expected to hold",
    }
    args = trained, "--circuit-null"
    outcome, claims = run_each(pytester, reasons, *args, before=LEARNED, fixtures="learned, claim")
    assert (outcome.exit, any(field_of(claims, "expected").values())) == (1, False)
    assert [case for case in reasons if reasons[case] not in claims[case]["reason"]] == []
    assert "hold all the same: 1 claim (test_2)" in outcome.output


GATED = """
    @pytest.fixture
    def layer(learned, baseline, circuit_gate):
        if learned < 2:
            circuit_gate("The model cannot do the task.")
        return baseline.keep("layer", lambda: round(learned))

    def test_past_the_gate(layer, claim):
        assert claim(layer) < 0

    def test_curve(learned, circuit_snapshot):
        assert {"a": [learned]} == circuit_snapshot(0.01)
"""


def test_it_passes_gates_keeps_the_recorded_choices_and_writes_no_baseline(pytester, trained):
    run(pytester, trained, "--snapshot-update", source=LEARNED + GATED)

    def stored():
        return {file: file.read_text() for file in pytester.path.glob("baselines/**/*.json")}

    before, outcome = stored(), run(pytester, trained, "--circuit-null")
    assert (outcome.exit, set(outcome.verdicts.values())) == (0, {"fails"})
    assert outcome.claims["test_past_the_gate"]["value"] == 3
    assert run(pytester, trained, "--circuit-null", "-kcurve").exit == 1
    refused = run(pytester, trained, "--circuit-null", "--snapshot-update")
    assert (refused.exit, len(before), stored()) == (4, 2, before)


def test_no_view_can_be_taken_for_a_real_runs(pytester, trained):
    outcome = run(pytester, trained, "--circuit-null", "--junitxml=junit.xml", source=LEARNED)
    assert "null run on random weights" in (pytester.path / "junit.xml").read_text()
    views = views_of(pytester, outcome)
    for view in views:
        assert ("NULL RUN on random weights" in view, "Verified" in view) == (True, False)
    assert "<h1>Null run" in views[-1]
    assert outcome.record["provenance"]["null"]


def test_a_model_from_a_hook_is_made_random_too(pytester):
    pytester.makeconftest("""
        from gps_metrics import load_model
        from support.tiny import tiny_module, word_tokenizer

        def pytest_circuit_load_model():
            module = tiny_module("llama")
            module.model.norm.weight.data.fill_(3)
            return load_model(module, word_tokenizer())
    """)
    assert run(pytester, "--circuit-model=mine", source=LEARNED).exit == 0
    assert run(pytester, "--circuit-model=mine", "--circuit-null").verdicts == {
        "test_learned": "fails"
    }


@pytest.mark.parametrize("family", CONFIGS)
def test_the_weights_come_from_the_seed_alone(family):
    one = tiny_module(family)
    other, reseeded = copy.deepcopy(one), copy.deepcopy(one)
    for weight in other.parameters():
        weight.data += 1
    state = torch.get_rng_state()
    for module, seed in [(one, 0), (other, 0), (reseeded, 1)]:
        randomise(module, family, seed)
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    embeddings = [module.get_input_embeddings().weight for module in (one, reseeded)]
    assert not torch.equal(*embeddings)
    assert torch.equal(torch.get_rng_state(), state)
