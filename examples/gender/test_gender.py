"""Where pythia-70m keeps a name's gender, after Wu et al. 2024 (arXiv 2403.07809).

README.md has the method and the results.
"""

from functools import cache

import pytest
from names import DEV, HOLDOUT

from gps_metrics import ResidPost, Sweep, find_direction, interchange_accuracy, patch

POSITIONS = ["name", "because"]
PUBLISHED = {"name": [0.98, 1, 0.98, 0.52, 0, 0], "because": [0, 0, 0.1, 0.1, 0.98, 0.98]}


@pytest.fixture(scope="session")
def found(circuit_model):
    """A direction from dev, with its accuracies on holdout."""

    @cache
    def find(at, layer, **options):
        return find_direction(
            circuit_model, DEV, ResidPost(layer), at=at, holdout=HOLDOUT, **options
        )

    return find


@pytest.mark.finding("D1")
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_early_it_is_at_the_name(found, layer, claim):
    """In layer {layer}, one direction at the name decides the pronoun."""
    accuracy = found("name", layer).interchange_accuracy
    assert claim(accuracy, published=PUBLISHED["name"][layer]) >= 0.85


@pytest.mark.finding("D2")
@pytest.mark.parametrize("layer", [4, 5])
def test_late_it_is_at_because(found, layer, claim):
    """In layer {layer}, one direction at "because" decides the pronoun."""
    accuracy = found("because", layer).interchange_accuracy
    assert claim(accuracy, published=PUBLISHED["because"][layer]) >= 0.85


@pytest.mark.finding("D3")
@pytest.mark.parametrize(("at", "layer"), [("because", 0), ("because", 1), ("name", 4)])
def test_and_not_at_the_other_word(found, at, layer, claim):
    """In layer {layer}, DAS finds no such direction at the position "{at}"."""
    assert claim(found(at, layer).interchange_accuracy, published=PUBLISHED[at][layer]) <= 0.2


@pytest.mark.finding("D4")
def test_it_moves_in_layer_4(circuit_model, found, claim):
    """Layer 4 is the first in which "because" decides more pairs than the name does."""
    layers = range(circuit_model.n_layers)
    accuracy = {
        (at, layer): found(at, layer).interchange_accuracy for at in POSITIONS for layer in layers
    }
    grid = Sweep((ResidPost(layer).at(at), each) for (at, layer), each in accuracy.items())
    claim.show("Interchange accuracy of DAS", grid)
    moved = (layer for layer in layers if accuracy["because", layer] > accuracy["name", layer])
    assert claim(next(moved, len(layers)), unit="layers", published=4) == 4


@pytest.mark.finding("D5")
@pytest.mark.parametrize(("at", "layer"), [("name", 1), ("because", 4)])
def test_the_whole_site_agrees(circuit_model, at, layer, claim):
    """With nothing trained, all of layer {layer} at the position "{at}" decides it too."""
    swapped = patch(circuit_model, HOLDOUT, ResidPost(layer), at=at, metric=interchange_accuracy)
    assert claim(swapped) >= 0.85


@pytest.mark.finding("D6")
def test_a_probe_finds_it_at_the_name_in_layer_4(found, claim):
    """A probe still reads the gender at the name in layer 4."""
    assert claim(found("name", 4, method="probe").probe_accuracy, published=1) >= 0.8


@pytest.mark.finding("D7", control=True)
def test_where_it_is_not_used(circuit_model, found, claim):
    """Patching that probe's direction hardly moves the pronoun."""
    probe = found("name", 4, method="probe")
    assert abs(claim(patch(circuit_model, HOLDOUT, probe, at="name", unit="logits"))) <= 0.25


@pytest.mark.finding("D8")
@pytest.mark.parametrize("control", ["task", "weights"])
def test_the_probe_beats_its_controls(found, control, claim):
    """The probe does better than with control="{control}"."""
    real, other = (found("name", 4, method="probe", control=each) for each in (None, control))
    assert claim(real.probe_accuracy - other.probe_accuracy).low > 0


@pytest.mark.finding("D9")
def test_das_needs_trained_weights(found, claim):
    """At "because" in layer 4, DAS does better than on random weights."""
    real, untrained = found("because", 4), found("because", 4, control="weights")
    assert claim(real.interchange_accuracy - untrained.interchange_accuracy).low >= 0.2


@pytest.mark.finding("D10")
def test_but_it_fits_arbitrary_answers_too(found, claim):
    """There it also makes the name decide between two arbitrary words."""
    assert claim(found("because", 4, control="task").interchange_accuracy) >= 0.7
