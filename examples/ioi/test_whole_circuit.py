"""Is the circuit of Wang et al. 2022 faithful, complete and minimal? See README.md."""

import pytest
from ioi_circuit import BACKUP_NAME_MOVERS, CLASSES, HEADS, NAME_MOVERS, TAKEN_OUT_FIRST
from ioi_prompts import ioi_pairs

from gps_metrics import (
    Circuit,
    Count,
    MeanBy,
    Pair,
    completeness,
    faithfulness,
    sweep_parts,
    worst_subset,
)

pytestmark = pytest.mark.circuit_group("The circuit as a whole")
# Every 16 pairs have one of each frame: a template, in one order of the names.
PAIRS = ioi_pairs(320)
FEW, HOLDOUT, DEV = PAIRS[:16], PAIRS[:32], PAIRS[96:112]


def the_papers_ablation(per_frame=7):
    """To each frame's own means, over its prompts with three unrelated names."""
    unrelated = [Pair(pair.corrupted, frame=pair.frame) for pair in PAIRS[: 16 * per_frame]]
    return {"to": MeanBy("frame"), "over": unrelated}


def heads_that_matter(lost, claim):
    rows = [{"head": str(head), "lost": share} for head, share in lost.top().items()]
    claim.attach("Each head's part", rows)
    return Count({str(head): abs(share.value) >= 0.01 for head, share in lost.items()})


@pytest.fixture(scope="session")
def with_mlps(circuit_model):
    """The paper ablates no MLP."""
    return Circuit([*HEADS, *circuit_model.mlps])


@pytest.mark.finding("W9")
def test_the_circuit_is_faithful(circuit_model, claim):
    """With only the circuit's 26 heads, about as much is left as in the paper."""
    claim.plot_circuit("The paper's circuit", Circuit(HEADS))
    as_in_the_paper = the_papers_ablation(per_frame=20) | {"floor": 0}
    left = faithfulness(circuit_model, PAIRS[:96], keep=HEADS, **as_in_the_paper)
    assert claim(left, published=0.87) == pytest.approx(0.87, abs=0.1)


@pytest.mark.finding("W10")
def test_it_is_complete_under_resampling(circuit_model, with_mlps, claim):
    """Under resampling, circuit and model score alike without any one class of heads."""
    assert claim(completeness(circuit_model, FEW, with_mlps, subsets=CLASSES, draws=0)) >= 0.8


@pytest.mark.finding("W11")
def test_it_is_minimal_under_resampling(circuit_model, with_mlps, claim):
    """Under resampling, each head changes the circuit's score by 1% or more."""
    # A backup only steps in once the name movers are gone.
    without = dict.fromkeys(BACKUP_NAME_MOVERS, NAME_MOVERS)
    lost = sweep_parts(circuit_model, FEW, with_mlps, parts=HEADS, without=without)
    assert claim(heads_that_matter(lost, claim), published=26) == 26


@pytest.mark.finding("W12a")
def test_it_is_complete_for_classes_and_random_subsets(circuit_model, with_mlps, claim):
    """By the paper's method, circuit and model score alike without a class or a random half."""
    options = {"subsets": CLASSES, "draws": 10, "parts": HEADS, **the_papers_ablation()}
    assert claim(completeness(circuit_model, HOLDOUT, with_mlps, **options)) >= 0.8


@pytest.mark.finding("W12b")
def test_a_greedy_search_shows_it_incomplete(circuit_model, with_mlps, baseline, claim):
    """As in the paper, a greedy search finds a subset at which circuit and model part ways."""
    options = {"parts": HEADS, **the_papers_ablation()}
    worst = baseline.keep(
        "worst subset", lambda: worst_subset(circuit_model, DEV, with_mlps, **options)
    )
    alike = completeness(circuit_model, HOLDOUT, with_mlps, subsets=[worst], draws=0, **options)
    assert claim(alike, published=0.13) <= 0.5


@pytest.mark.finding("W13")
def test_it_is_minimal(circuit_model, with_mlps, claim):
    """By the paper's method, each head changes the circuit's score by 1% or more."""
    options = {"parts": HEADS, "without": TAKEN_OUT_FIRST, **the_papers_ablation()}
    lost = sweep_parts(circuit_model, HOLDOUT, with_mlps, **options)
    assert claim(heads_that_matter(lost, claim), published=26) == 26
