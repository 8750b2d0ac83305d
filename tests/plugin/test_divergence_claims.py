"""A claim about the divergence from the baseline's model."""

import shutil

import peft
import pytest
import transformers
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


def test_nothing_that_is_computed_from_a_models_own_divergence_holds(pytester):
    save(pytester.path / "old")
    source = """
    @pytest.fixture(scope="session")
    def drift(circuit_model, circuit_reference):
        return divergence(circuit_model, ["w3 w4 w5", "w6 w7"], reference=circuit_reference)

    def test_word(drift, claim):
        assert claim(drift.words[0].nats) <= 0.01

    def test_derived(drift, claim):
        assert claim((1 - drift).named("rest", unit="bits")) >= 0.99

    def test_snapshot(drift, circuit_snapshot):
        assert {"drift": drift} == circuit_snapshot(0.01)
    """
    assert run(pytester, "--circuit-model=./old", "--snapshot-update", source=source).exit == 0
    outcome = run(pytester, "--circuit-model=./old")
    assert (outcome.exit, outcome.labels("holds")) == (1, set())


def test_another_config_or_other_edits_make_no_reference(project):
    config = project.path / "old" / "config.json"
    as_recorded = config.read_text()
    config.write_text(as_recorded.replace('"silu"', '"relu"'))
    assert "its files are no longer those" in run(project, "--circuit-model=./old").output
    config.write_text(as_recorded)
    project.makeconftest("""
        from gps_metrics import MlpOut, load_model
        def pytest_circuit_load_model(source, dtype, device):
            return load_model(source, dtype=dtype, device=device).with_edits({MlpOut(1): "zero"})
    """)
    assert "no longer edits it as it did" in run(project, *HELD).output


def test_an_adapter_that_was_trained_again_is_no_reference(pytester):
    save(pytester.path / "base")
    for name, rank in {"old": 2, "new": 4}.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(pytester.path / "base")
        config = peft.LoraConfig(r=rank, init_lora_weights=False)
        peft.get_peft_model(base, config).save_pretrained(pytester.path / name)
    assert run(pytester, "--circuit-model=./old", "--snapshot-update", source=SUITE).exit == 0
    assert run(pytester, *HELD).verdicts["test_drift"] == "fails"
    shutil.copytree(pytester.path / "new", pytester.path / "old", dirs_exist_ok=True)
    outcome = run(pytester, *HELD)
    assert (outcome.exit, "its files are no longer those" in outcome.output) == (1, True)
