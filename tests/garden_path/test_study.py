"""The study's own suite, run as a user runs it, on real weights that fail the gate."""

import math

import pytest
import torch
from support.suite import study
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixtures.gemma import GEMMA_12B


@pytest.fixture
def on_gpt2(stimulus_folder):
    """The options for the study's stimuli, with one solved example, since time goes with tokens."""
    path = stimulus_folder / "study.toml"
    settings, first, *_ = path.read_text().split("[[solved]]")
    path.write_text(f"{settings}[[solved]]{first}")
    return "--circuit-model=openai-community/gpt2", f"--gps-stimuli={stimulus_folder}"


def test_on_gpt2_the_instrument_holds_and_the_gate_stops_the_rest(tmp_path, on_gpt2):
    outcome = study(tmp_path, *on_gpt2)
    claims = outcome.record["claims"]
    assert outcome.exit == 1
    assert {claim["verdict"] for claim in claims if claim["kind"] == "instrument"} == {"holds"}
    assert "fails" in {claim["verdict"] for claim in claims if claim["id"].startswith("F1[")}
    rest = [
        claim
        for claim in claims
        if claim["kind"] == "finding" and not claim["id"].startswith("F1[")
    ]
    assert {claim["verdict"] for claim in rest} == {"inconclusive"}
    assert outcome.output.count("The gate (F1) fails") == 1
    assert "Claims about other models, deselected: 16" in outcome.output
    assert "\nNo finding past the gate was tested" in outcome.output
    labels = {claim["id"].partition("[")[0].rstrip("abc") for claim in claims}
    assert labels >= {f"I{n}" for n in range(1, 5)} | {f"F{n}" for n in range(1, 19)}


def test_the_instrument_holds_for_answers_of_several_tokens(tmp_path, stimulus_folder, on_gpt2):
    path = stimulus_folder / "study.toml"
    path.write_text(path.read_text().replace('" verb"', '" doing word"'))
    outcome = study(tmp_path, *on_gpt2, "-k", "I1 or I3")
    assert outcome.exit == 0
    assert set(outcome.verdicts.values()) == {"holds"}


def test_the_titles_surprisal_needs_no_gate_and_fails_on_other_weights(tmp_path):
    outcome = study(tmp_path, f"--circuit-model={GEMMA_12B}=openai-community/gpt2", "-kP10")
    assert outcome.verdicts == {"P10[title]": "fails", "P10[disambiguated]": "fails"}
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    *before, human = tokenizer.encode("The diffusion of language models human")
    logits = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")(torch.tensor([before]))
    nats = -logits.logits[0, -1].log_softmax(0)[human].item()
    assert outcome.claims["P10[title]"]["value"] == pytest.approx(nats / math.log(2), abs=1e-3)
