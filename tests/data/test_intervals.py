"""The 95% intervals: how often they cover, and that they are the textbook's."""

import pytest
from scipy import stats
from support import interval_coverage as designs
from support.interval_coverage import coverage, measured

from gps_metrics import CircuitError, Count, Measurement, Pair
from gps_metrics.data.results.item_mean import Scores
from gps_metrics.data.results.sample import Sample

# A coverage of 95% is then found within 0.7 points, 19 times in 20.
REPEATS = 4000


@pytest.mark.parametrize("n_items", [5, 12, 30])
@pytest.mark.parametrize(
    "design",
    [
        designs.normal_mean,
        designs.share_of_a_gap,
        designs.difference_of_shares,
        designs.difference_of_shares_of_one_shift,
    ],
)
def test_they_cover_93_to_97_percent_from_five_items_up(design, n_items):
    assert 0.93 <= coverage(design, n_items, REPEATS) <= 0.97


@pytest.mark.parametrize(
    "design", [designs.templates_by_template, designs.uneven_templates_by_template]
)
def test_by_template_they_cover_with_five_templates(design):
    assert coverage(design, 5, 1000) >= 0.9


def test_and_without_it_they_do_not():
    assert coverage(designs.templates_without_by, 5, 200) < 0.6


def test_a_means_is_students():
    values = [0.3, 1.9, -0.4, 2.2, 0.8]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert measured(values).interval == pytest.approx(tuple(expected))


def test_by_equal_groups_it_is_students_over_their_means():
    grouped = measured([1, 3, 4, 8, 0, 2]).by(dict(enumerate("aabbcc")))
    assert (grouped.value, grouped.interval) == (3, pytest.approx(measured([2, 6, 1]).interval))
    assert (2 * grouped - measured([1, 3, 4, 8, 0, 2])).interval == pytest.approx(grouped.interval)
    assert measured([1, 3]).by({0: "a", 1: "a"}).interval is None


def test_an_item_without_a_group_is_refused():
    with pytest.raises(CircuitError, match='no group for the item "1"'):
        measured([1, 3]).by({0: "a", 1: float("nan")})
    with pytest.raises(CircuitError, match="has no 'template'"):
        measured([1, 3]).by("template")


@pytest.mark.parametrize(
    ("hits", "n_items", "expected"),
    # The examples in Newcombe 1998, Statistics in Medicine 17: 857, Table II.
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_a_counts_is_wilsons(hits, n_items, expected):
    count = Count({str(item): item < hits for item in range(n_items)})
    assert count.share.interval == pytest.approx(expected, abs=1e-4)
    assert [end / n_items for end in count.interval] == pytest.approx(expected, abs=1e-4)
    low, high = expected
    assert (1 - count.share).interval == pytest.approx((1 - high, 1 - low), abs=1e-4)


def test_two_counts_that_agree_on_few_items_may_still_differ():
    right = Count(dict.fromkeys("abcde", True)).share
    low, high = (right - right).interval
    assert low < -0.3 < 0.3 < high


@pytest.mark.parametrize("n_items", [5, 30])
@pytest.mark.parametrize("design", designs.OF_PROPORTIONS)
def test_those_of_proportions_cover_90_percent_or_more(design, n_items):
    assert coverage(design, n_items, 300) >= 0.89


def share_of_eight(hits):
    return Count({str(item): item < hits for item in range(8)}).share


def test_a_ratio_of_counts_is_uncertain_where_all_items_agree():
    none, most, every = map(share_of_eight, [0, 7, 8])
    assert none.share_of(most).interval == pytest.approx((0, none.interval[1] / most.value))
    low, high = every.share_of(every).interval
    assert 0 < low < 0.7 < 1.3 < high
    assert (1 - none.share_of(most)).interval == pytest.approx((1 - 0.3708, 1), abs=1e-4)
    low, high = (none.share_of(most) - none.share_of(every)).interval
    assert low < -0.2 < 0.2 < high
    assert share_of_eight(1).share_of(most).interval[0] == 0  # and not below


@pytest.mark.parametrize("hits", [0, 3, 8])
def test_a_metric_of_zeros_and_ones_has_a_counts_interval(hits):
    accuracy = measured([item < hits for item in range(8)], "number")
    assert accuracy.interval == share_of_eight(hits).interval


def test_a_shift_of_nothing_is_uncertain_only_if_it_is_an_accuracys():
    def no_shift(score):
        raw = dict.fromkeys("abcde", Scores(score, score, score))
        return Measurement(dict.fromkeys("abcde", 0.0), "number", scores=raw)

    low, high = no_shift(1.0).interval
    assert low < -0.3 < 0.3 < high
    continuous = measured([0.3, 0.4], "number")
    for exact in (no_shift(0.7), continuous - continuous, measured([0, 0])):
        assert exact.interval == (0, 0)


def test_a_pair_and_its_reverse_are_one_group_where_both_prompts_are_read():
    pairs = [Pair(f"{word}s", word, " are", " is") for word in ("key", "dog", "cat")]
    pairs += [Pair(pair.corrupted, pair.clean, pair.foil, pair.answer) for pair in pairs]
    by_name = {str(index): pair for index, pair in enumerate(pairs)}

    def groups(*sides):
        return Sample.of(by_name, sides, answers=True).groups(list(by_name))

    assert groups("clean", "corrupted") == [0, 1, 2, 0, 1, 2]
    assert groups("clean") == [0, 1, 2, 3, 4, 5]


def test_a_number_moves_and_scales_a_shares_interval_and_does_no_more():
    share = measured([1, 1, 1, 1, 9]).share_of(measured([4, 4, 4, 4, 12]))
    low, high = share.interval
    assert (share + 1).interval == pytest.approx((low + 1, high + 1))
    assert (2 * (1 - share)).interval == pytest.approx((2 - 2 * high, 2 - 2 * low))
    assert ((1 - share) + share).interval == pytest.approx((1, 1))
