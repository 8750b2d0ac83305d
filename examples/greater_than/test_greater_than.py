"""The findings of Hanna, Liu and Variengien 2023 (arXiv 2305.00586) on GPT-2 small.

README.md has the method and the results.
"""

from pathlib import Path

import pytest
from years import probability_difference, year_pairs

from gps_metrics import (
    Circuit,
    Head,
    MlpIn,
    MlpOut,
    attention,
    faithfulness,
    mean_of,
    patch,
    random_heads,
    score,
    sweep,
    sweep_paths,
)

MLPS = [MlpOut(layer) for layer in range(8, 12)]
HEADS = [Head(5, 1), Head(5, 5), Head(6, 9), Head(7, 10), Head(8, 8), Head(8, 11), Head(9, 1)]


@pytest.fixture(scope="session")
def holdout(circuit_model):
    """The pairs before these served to find `circuit.json`, and to develop the search."""
    return year_pairs(circuit_model.tokenizer, 480)[224:]


@pytest.fixture(scope="session")
def metric(circuit_model):
    return probability_difference(circuit_model.tokenizer)


def leading(effects, count):
    return sorted(effects, key=lambda site: -effects[site].value)[:count]


@pytest.mark.finding("G1")
def test_the_model_does_the_task(circuit_model, holdout, metric, claim):
    """The model favours the later years by about as much as in the paper."""
    difference = score(circuit_model, holdout[:128], metric=metric)
    assert claim(difference, unit="share", published=0.817) == pytest.approx(0.817, abs=0.1)


@pytest.mark.finding("G2")
def test_the_last_four_mlps_write_the_answer(circuit_model, holdout, metric, claim):
    """The 4 MLPs with the strongest direct paths to the output are 8 to 11."""
    options = {"at": "last", "into": "clean", "direct": True, "metric": metric}
    lost = sweep_paths(circuit_model, holdout[:24], circuit_model.mlps, **options)
    claim.plot("Direct effect on the output", {str(mlp): lost[mlp] for mlp in leading(lost, 6)})
    assert claim(len(set(leading(lost, 4)) & set(MLPS)), unit="MLPs", published=4) == 4


@pytest.mark.finding("G3")
def test_seven_heads_feed_them(circuit_model, holdout, metric, claim):
    """The 7 heads with the strongest direct paths to those MLPs are mostly the paper's."""
    inputs = [MlpIn(mlp.layer) for mlp in MLPS]
    options = {"to": inputs, "at": "last", "into": "clean", "direct": True, "metric": metric}
    lost = sweep_paths(circuit_model, holdout[:12], circuit_model.heads, **options)
    claim.plot("Effect through MLPs 8 to 11", {str(head): lost[head] for head in leading(lost, 9)})
    assert claim(len(set(leading(lost, 7)) & set(HEADS)), unit="heads", published=7) >= 6


@pytest.mark.finding("G4")
def test_those_heads_attend_to_the_year(circuit_model, holdout, claim):
    """The paper's seven heads attend to the year's last two digits."""
    with circuit_model.reusing_passes():
        shares = [
            attention(circuit_model, holdout[:24], h, query="last", key="year") for h in HEADS
        ]
    assert claim(mean_of(shares).named("attention to the year, averaged over the seven")) >= 0.4


@pytest.mark.finding("G5")
@pytest.mark.parametrize("sites", [HEADS, MLPS], ids=["heads", "mlps"])
def test_either_restores_most_of_the_behaviour(circuit_model, holdout, metric, sites, claim):
    """Patched at the last token, those heads, or those MLPs, restore most of the behaviour."""
    assert claim(patch(circuit_model, holdout[:24], sites, at="last", metric=metric)) >= 0.7


@pytest.mark.finding("G6", control=True)
def test_no_random_heads_do(circuit_model, holdout, metric, claim):
    """The best of 20 draws of seven other heads restores little."""
    draws = random_heads(circuit_model.heads, like=HEADS)
    recovered = sweep(circuit_model, holdout[:24], draws, at="last", metric=metric)
    assert claim(max(recovered.values(), key=float)) <= 0.2


@pytest.mark.finding("G7")
def test_200_edges_do_the_task(circuit_model, holdout, metric, claim):
    """The 200 edges that find_circuit chose on other pairs do the task alone."""
    circuit = Circuit.load(Path(__file__).with_name("circuit.json"))
    claim.plot_circuit("The circuit", circuit)
    kept = faithfulness(circuit_model, holdout[:32], keep=circuit, metric=metric)
    assert claim(kept) == pytest.approx(1, abs=0.1)
