"""A claim about the divergence from the baseline's model."""

import shutil

import pytest
from support.suite import run
from support.tiny import tiny_module, word_tokenizer

SUITE = """
TEXTS = [f"w{n} w4 w{n + 9} w5" for n in range(6, 18)]

def test_drift(circuit_model, circuit_reference, claim):
    assert claim(divergence(circuit_model, TEXTS, reference=circuit_reference)) <= 0.001

def test_other(circuit_model, claim):
    assert claim(surprisal(circuit_model, TEXTS)) <= 100
"""
HELD = ("--circuit-model=./new", "--circuit-baseline=old")


def save(folder, factor=1):
    module = tiny_module("llama")
    module.model.layers[2].self_attn.o_proj.weight.data[:, 12:24] *= factor
    module.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)


@pytest.fixture
def project(pytester):
    save(pytester.path / "old")
    save(pytester.path / "new", 0)
    assert run(pytester, "--circuit-model=./old", "--snapshot-update", source=SUITE).exit == 0
    return pytester


def test_it_fails_with_its_words_and_is_blamed(project):
    outcome = run(project, *HELD, "--circuit-blame", "-kdrift")
    drift = outcome.claims["test_drift"]
    assert (outcome.exit, drift["verdict"], drift["unit"]) == (1, "fails", "nats")
    assert "test_drift: Old weights in L2H1 undo 100% of this change" in outcome.output
    assert "They differ most in item" in outcome.output
    assert "falls most" in (project.path / "out" / "report.html").read_text()


def test_it_holds_of_a_small_change_and_of_a_copy(project):
    for factor in (0.99, 1):
        save(project.path / "new", factor)
        outcome = run(project, *HELD)
        assert (outcome.exit, outcome.verdicts["test_drift"]) == (0, "holds")


def test_it_never_holds_of_a_model_that_is_its_own_reference(project):
    for flags, exit_code in [
        (["--circuit-model=./old"], 0),
        (["--circuit-model=./old", "--snapshot-update", "-kdrift"], 0),
        (["--circuit-model=./old", "-kdrift"], 1),
        (["--circuit-model=./new"], 1),
    ]:
        outcome = run(project, *flags)
        assert (outcome.exit, outcome.verdicts["test_drift"]) == (exit_code, "inconclusive")


def test_a_folder_that_was_overwritten_is_no_reference(project):
    shutil.copytree(project.path / "new", project.path / "old", dirs_exist_ok=True)
    for flags in (HELD, ["--circuit-model=./old"]):
        outcome = run(project, *flags)
        assert outcome.exit == 1
        assert "its weights are no longer those of the baseline" in outcome.output
