"""Do the post's own figures come out, layer for layer and head for head? For gemma-3 alone."""

import math

import pytest
from pytest import approx

from fixtures.gemma import GEMMA_12B, GEMMA_27B, SMALL_SIZES
from fixtures.introduction import PUBLISHED_FIGURES
from gps_metrics import Count, Head, Inconclusive, Pair, attention, patch, surprisal
from gps_metrics.garden_path.curves import (
    choose_top_heads,
    first_reaching,
    largest_absolute,
    relative_to_peak,
)
from gps_metrics.garden_path.screening import GATE
from gps_metrics.garden_path.stimuli import READINGS

pytestmark = PUBLISHED_FIGURES
about_27b = pytest.mark.circuit_model(GEMMA_27B)

BAND = [Head(layer, head) for layer in range(20, 33) for head in range(32)]
THE_FOUR = [Head(23, 18), Head(29, 25), Head(29, 18), Head(29, 30)]
# From gps_title/README.md in the author's repository, lucamattiazzi/garden_path_sentences.
NATS_AT_HUMAN = {
    "The diffusion of language models human migrations.": 14.220,
    "The diffusion of language actually models human migrations.": 4.832,
}
NATS_IN_A_BIT = math.log(2)


@pytest.fixture(scope="session")
def worst_controls(controls_right, stimuli):
    counts = [
        controls_right(reading, phrasing)
        for reading in READINGS
        for phrasing in stimuli.study.phrasings
    ]
    return min(counts, key=lambda count: count.value)


@pytest.fixture(scope="session")
def gemma(model):
    """The model, if the post's layer and head numbers mean something in it."""
    if (model.n_layers, model.n_heads) != (62, 32):
        raise Inconclusive(
            f"The model has {model.n_layers} layers of {model.n_heads} heads, and the post's"
            ' numbers are for 27b\'s 62 of 32. Leave these claims out with -m "not published".'
        )
    return model


@pytest.fixture(scope="session")
def fading(gemma, curves):
    return relative_to_peak(curves("dev")["disambiguating"])


@pytest.fixture(scope="session")
def from_the_band(gemma, dev):
    return patch(gemma, dev, BAND, at="quoted")


@pytest.fixture(scope="session")
def from_the_four(gemma, holdout):
    return patch(gemma, holdout, THE_FOUR, at="quoted")


@about_27b
@pytest.mark.published("P1a", gate=True)
def test_27b_passes_the_gate(worst_controls, claim):
    """27b passes the gate in its worst group of controls."""
    assert claim(worst_controls, published=18) >= GATE


@pytest.mark.circuit_model(*SMALL_SIZES)
@pytest.mark.published("P1b", gate=True)
def test_the_smaller_sizes_do_not(worst_controls, claim):
    """A size below 27b fails the gate in its worst group of controls."""
    assert claim(worst_controls) < GATE


@about_27b
@pytest.mark.published("P2a")
def test_it_understands_the_title(screening, claim):
    """27b understands the post's title."""
    right = screening.readings("The diffusion of language models human migrations.")
    assert claim(right) == len(right.by_item)


@about_27b
@pytest.mark.published("P2b")
def test_but_not_the_old_man_the_boat(screening, claim):
    """27b does not understand "The old man the boat"."""
    right = screening.readings("The old man the boat.")
    assert claim(right) < len(right.by_item)


@about_27b
@pytest.mark.published("P3a")
def test_the_disambiguating_word_still_matters_at_layer_21(fading, claim):
    """The disambiguating word keeps most of its peak effect at layer 21."""
    assert claim(fading[21]) >= 0.80


@about_27b
@pytest.mark.published("P3b")
def test_and_no_longer_from_layer_29(fading, claim):
    """The disambiguating word has little of its peak effect from layer 29 on."""
    assert abs(claim(largest_absolute(fading[29:]))) <= 0.10


@about_27b
@pytest.mark.published("P3c")
def test_and_it_fades_slowly(fading, claim):
    """The disambiguating word's effect fades over several of layers 22-28."""
    assert claim(Count({f"layer {n}": 0.10 < fading[n].value < 0.80 for n in range(22, 29)})) >= 2


@about_27b
@pytest.mark.published("P4")
def test_the_quoted_word_takes_over_around_layer_29(gemma, curves, claim):
    """The quoted word first reaches 80% of its peak effect around layer 29."""
    layer = first_reaching(relative_to_peak(curves("dev")["quoted"]), 0.80)
    assert claim(layer, published=29) == approx(29, abs=2)


@about_27b
@pytest.mark.published("P5")
def test_the_heads_of_layers_20_to_32_restore_58_percent(from_the_band, claim):
    """The 416 heads of layers 20-32 recover what the post says (dev)."""
    assert claim(from_the_band, published=0.58) == approx(0.58, abs=0.10)


@about_27b
@pytest.mark.published("P6")
def test_the_best_four_are_the_posts(gemma, recovered_alone, claim):
    """The best four heads are the post's four."""
    recovered = recovered_alone(BAND)
    best = choose_top_heads(recovered)
    claim.explain(
        "the best four: " + ", ".join(f"{head} {recovered[head].value:.1%}" for head in best)
    )
    claim.attach(
        "heads",
        [{"head": head, "recovered": recovered[head]} for head in dict.fromkeys(best + THE_FOUR)],
    )
    assert claim(Count({str(head): head in best for head in THE_FOUR}), published=4) == 4


@about_27b
@pytest.mark.published("P7")
def test_they_give_70_percent_of_that(gemma, dev, from_the_band, claim):
    """The post's four heads give the published share of what all 416 recover."""
    share = patch(gemma, dev, THE_FOUR, at="quoted").share_of(from_the_band)
    assert claim(share, published=0.70) == approx(0.70, abs=0.10)


@about_27b
@pytest.mark.published("P8a")
def test_they_restore_the_verb_reading_on_holdout(from_the_four, claim):
    """The post's four heads recover the verb reading on holdout."""
    assert claim(from_the_four, published=0.41) >= 0.40


@about_27b
@pytest.mark.published("P8b")
def test_in_every_sentence(from_the_four, holdout, claim):
    """The post's four heads help in every holdout sentence."""
    assert claim(from_the_four.count(lambda share: share > 0), published=13) == len(holdout)


@about_27b
@pytest.mark.published("P9")
def test_l23h18_attends_to_the_disambiguating_word(gemma, dev, claim):
    """L23H18 attends from the quoted word to the disambiguating word (dev)."""
    weight = attention(gemma, dev, Head(23, 18), query="quoted", key="disambiguating")
    assert claim(weight, published=0.90) >= 0.80


@pytest.mark.circuit_model(GEMMA_12B)
@pytest.mark.published("P10")
@pytest.mark.parametrize("sentence", NATS_AT_HUMAN, ids=["title", "disambiguated"])
def test_the_titles_surprisal_is_the_authors(circuit_model, sentence, claim):
    """12b's surprisal at "human" in the post's title is what its author measured."""
    measured = surprisal(circuit_model, [Pair(sentence, positions={"word": "human"})], of="word")
    published = NATS_AT_HUMAN[sentence] / NATS_IN_A_BIT
    # His figures are from float32. This allows bfloat16 what I4 allows it: 0.3 nats.
    assert claim(measured, published=published) == approx(published, abs=0.3 / NATS_IN_A_BIT)
