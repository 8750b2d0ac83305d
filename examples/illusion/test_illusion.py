"""The subspace illusion (Makelov, Lange and Nanda 2023, arXiv 2311.17030) in GPT-2 small.

README.md has the method and the results.
"""

import pytest
import torch
from swapped_givers import swapped_givers

from gps_metrics import Direction, MlpHidden, ResidPost, find_direction, random_directions, sweep

DEV, HOLDOUT = swapped_givers(64, seed=1), swapped_givers(48, seed=3)
NEURONS, STREAM = MlpHidden(8), ResidPost(8)


@pytest.fixture(scope="session")
def found(circuit_model):
    return {
        site: find_direction(circuit_model, DEV, site, at="last", steps=60)
        for site in (NEURONS, STREAM)
    }


@pytest.fixture(scope="session")
def lost(circuit_model, found):
    """The logits that each patch takes from the clean prompts, by what is patched."""
    vector = torch.tensor(found[NEURONS].vectors[0])
    # Its columns span all that the MLP's down projection reads of the neurons.
    read = torch.linalg.qr(circuit_model.module.transformer.h[8].mlp.c_proj.weight.detach().cpu()).Q
    its_read_part = read @ (read.T @ vector)
    sites = {
        "all of MLP 8": NEURONS,
        "its direction": found[NEURONS],
        "the part that is read": Direction(NEURONS, its_read_part, "read"),
        "the part that is not": Direction(NEURONS, vector - its_read_part, "null"),
        "the whole stream": STREAM,
        "the stream's direction": found[STREAM],
    }
    draws = random_directions(found[NEURONS])
    options = {"at": "last", "into": "clean", "unit": "logits"}
    shifts = sweep(circuit_model, HOLDOUT, [*sites.values(), *draws], **options)
    by_name = {name: -shifts[site] for name, site in sites.items()}
    return by_name | {"random": [-shifts[draw] for draw in draws]}


@pytest.mark.finding("M1")
def test_a_direction_in_mlp_8_seems_to_work(lost, claim):
    """One direction among MLP 8's neurons moves the answer toward the other name."""
    claim.plot("Logit difference lost", lost)
    assert claim(lost["its direction"], published=1.54) >= 0.9


@pytest.mark.finding("M2")
def test_better_than_random_ones(lost, claim):
    """It beats each of 20 random directions, so that control does not expose it."""
    assert claim(lost["its direction"] - max(lost["random"], key=float)).low >= 0.6


@pytest.mark.finding("M3", control=True)
def test_yet_the_whole_mlp_does_nothing(lost, claim):
    """Patching all of MLP 8's neurons does next to nothing."""
    assert abs(claim(lost["all of MLP 8"], published=-0.27)) <= 0.5


@pytest.mark.instrument("M4")
def test_the_unread_part_does_nothing(lost, claim):
    """The direction's part that the MLP's down projection ignores has no effect by itself."""
    assert claim(lost["the part that is not"].largest, unit="logits") <= 0.001


@pytest.mark.finding("M5")
def test_without_that_part_most_of_the_effect_goes(lost, claim):
    """Yet without that part, the direction keeps under half of its effect."""
    kept = lost["the part that is read"].share_of(lost["its direction"])
    assert claim(kept, published=0.29).high <= 0.5


@pytest.mark.finding("M6")
def test_the_streams_direction_is_part_of_a_real_effect(lost, claim):
    """In the residual stream the whole site works, and one direction gives most of that."""
    assert claim(lost["the stream's direction"].share_of(lost["the whole stream"])) >= 0.6
