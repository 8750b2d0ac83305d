"""The study's stimuli, prompts, strategies and selection rules."""

import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings

from gps_metrics import Head, Inconclusive, Measurement
from gps_metrics.data.results.item_mean import Scores
from gps_metrics.garden_path import curves, screening, strategies
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.properties import Trial, draw_distinct
from gps_metrics.garden_path.stimuli import load_stimuli

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def english(stimulus_folder):
    return load_stimuli(stimulus_folder)


def curve(*values):
    return [Measurement({"item": value}) for value in values]


def words_at(pair, side):
    text = getattr(pair, side)
    return {
        name: text[pair.place(name, side).start : pair.place(name, side).end]
        for name in pair.positions
    }


def test_the_items_are_as_the_method_says(english):
    assert len(english.items) >= 120
    assert set(Counter(item.construction for item in english.items).values()) == {
        len(english.items) // 2
    }
    dev = {item.garden_path for item in english.split("dev")}
    assert {"The old man the boat.", "The diffusion of language models human migrations."} <= dev
    for item in english.items:
        before, after = re.split(rf"\b{item.word}\b", item.garden_path)
        assert re.fullmatch(rf"{before}{item.word} \w+{after}", item.twin)


def test_the_follow_up_set_differs_in_its_prompts_alone(english):
    other = load_stimuli(FIXTURES / "english-2")
    assert (other.items, other.controls, other.words) == (
        english.items,
        english.controls,
        english.words,
    )
    assert (other.study.sample, other.study.answers) == (
        english.study.sample,
        english.study.answers,
    )


@pytest.mark.parametrize("name", ["english", "english-2"])
def test_solved_words_occur_in_no_item_or_control(name):
    stimuli = load_stimuli(FIXTURES / name)
    text = " ".join(map(str, [*stimuli.items, *stimuli.controls])).lower()
    assert [
        example.word for example in stimuli.study.solved if re.search(rf"\b{example.word}\b", text)
    ] == []


def test_positions_fall_on_their_words(english):
    (pair,) = Prompts(english).pairs([item for item in english.items if item.word == "captain"])
    assert pair.clean.endswith(
        'a verb\nSentence: The young captain the ship. In this sentence, the word "captain" is a'
    )
    expected = {"ambiguous": "captain", "disambiguating": "the", "end": ".", "quoted": "captain"}
    assert words_at(pair, "clean") == expected
    assert words_at(pair, "corrupted") == expected | {"disambiguating": "steered"}
    assert pair.corrupted[pair.place("quoted", "corrupted").end :] == '" is a'


def test_generated_items_make_valid_pairs(english):
    @settings(max_examples=50, deadline=None, derandomize=True, database=None)
    @given(strategies.items(english))
    def check(item):
        (pair,) = Prompts(english).pairs([item])
        end = pair.place("ambiguous", "clean").end
        assert pair.clean[:end] == pair.corrupted[:end]
        assert (
            words_at(pair, "clean")["disambiguating"]
            != words_at(pair, "corrupted")["disambiguating"]
        )

    check()


def test_a_hundred_distinct_controls_are_drawn_the_same_every_time(english):
    drawn = draw_distinct(strategies.control_pairs(english), 50, keys=list)
    assert len({control.sentence for pair in drawn for control in pair}) == 100
    assert drawn == draw_distinct(strategies.control_pairs(english), 50, keys=list)


def test_too_few_words_are_inconclusive(english):
    with pytest.raises(Inconclusive, match="30 distinct examples of 31"):
        draw_distinct(strategies.words(english), 31)


def test_a_failing_property_shrinks_to_one_short_sentence(english):
    verbs, batches = strategies.controls(english, "verb"), []

    def measure(controls):
        batches.append(len(controls))
        return [control.sentence.startswith("They") for control in controls]

    trial = Trial(verbs, measure, draw_distinct(verbs, 30))
    assert (trial.smallest(lambda _: False), batches) == (None, [30])
    assert trial.smallest(bool).sentence == "They test it."


@pytest.mark.parametrize(
    ("values", "band"),
    [
        ((0.2, 0.9, 1, 1, 0.95, 0.8, 0.4, 0.05, 0, 0, 0, 0), range(3, 10)),
        ((1, 0.5, 0), range(3)),
    ],
)
def test_the_band_spans_the_fall_after_the_peak(values, band):
    assert curves.choose_band(curve(*values)) == list(band)


@pytest.mark.parametrize("values", [(0, -1, 0), (0.1, 1, 0.5)])
def test_a_curve_that_does_not_rise_and_fall_has_no_band(values):
    with pytest.raises(Inconclusive):
        curves.choose_band(curve(*values))


def test_curve_summaries():
    points = curve(-0.9, 0.2, 0.6, 0.1)
    assert (curves.peak(points).value, curves.largest_absolute(points).value) == (0.6, -0.9)
    assert curves.centroid(points) == pytest.approx((0.2 + 1.2 + 0.3) / 0.9)
    assert curves.last_quarter(range(24)) == range(18, 24)


def test_the_top_heads_are_the_largest_not_the_largest_absolute():
    recovered = dict(
        zip([Head(0, n) for n in range(6)], curve(0.1, -0.9, 0.4, 0, 0.2, 0.3), strict=True)
    )
    assert curves.choose_top_heads(recovered) == [Head(0, 0), Head(0, 2), Head(0, 4), Head(0, 5)]


def test_toward_zero_follows_the_sign_of_the_intact_score():
    scores = {
        "verb": Scores(3, None, 2),
        "noun": Scores(-3, None, -1),
        "surer": Scores(-3, None, -4),
    }
    ablated = Measurement({item: s.patched - s.clean for item, s in scores.items()}, scores=scores)
    assert curves.toward_zero(ablated).by_item == {"verb": 1, "noun": 2, "surer": -1}


def test_the_sample_is_the_first_items_understood_in_every_phrasing(english, monkeypatch):
    dev = [item.garden_path for item in english.split("dev")]

    def made_up(_, pairs):
        scores = {pair.id: [1, -1] for pair in pairs}
        return scores | ({dev[0]: [-1, -1]} if "Here" in pairs[0].clean else {dev[2]: [1, 1]})

    monkeypatch.setattr(screening, "unpatched_scores", made_up)
    monkeypatch.setattr(
        screening, "logit_diff", lambda _, pairs: Measurement({pair.id: 1 for pair in pairs})
    )
    screened = screening.Screening(None, english)
    assert screened.sample()["dev"] == [dev[1], *dev[3:14]]
    reasons = [row["left out"] for row in screened.table("dev")]
    assert reasons[:3] == ["garden path read as a noun (usage)", None, "twin read as a verb (post)"]
    assert reasons[14] == "the sample was full"

    english.study.sample.holdout = 61
    with pytest.raises(Inconclusive, match=r"60 in holdout \(needs 61\)"):
        screened.sample()
