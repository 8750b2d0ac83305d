import math

import pytest

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Count,
    Head,
    Inconclusive,
    Measurement,
    ResidPost,
    Sweep,
    parse_site,
)
from gps_metrics.data.results.measurement import mean_of


def measured(*values):
    return Measurement(dict(zip("abcdefgh", values, strict=False)))


def test_a_share_is_the_mean_shift_over_the_mean_gap():
    share = measured(1, 3, 2).share_of(measured(4, 6, 5))
    assert share.value == pytest.approx(0.4)
    assert share.by_item == pytest.approx({"a": 0.2, "b": 0.6, "c": 0.4})


def test_a_share_of_a_gap_whose_interval_has_just_reached_0_is_computed_with_a_warning():
    with pytest.warns(CircuitWarning, match="it may be 0"):
        assert measured(1, 3).share_of(measured(2, 8)).value == pytest.approx(0.4)


def test_one_item_has_no_interval():
    assert measured(1).interval is None


def test_a_difference_is_paired():
    assert (measured(1, 11, 21) - measured(0, 10, 20)).interval == (1, 1)


def test_measurements_of_other_items_do_not_subtract():
    with pytest.raises(CircuitError, match="different items"):
        measured(1, 2) - measured(1)


@pytest.mark.parametrize("gap", [measured(0.09, 0.09, 0.09), measured(5, -3, 1), measured(0, 0, 0)])
def test_a_small_or_uncertain_gap_is_not_divided_by(gap):
    with pytest.raises(Inconclusive, match="too small to divide by"):
        measured(1, 1, 1).share_of(gap)


def test_a_mean_of_zero_does_not_hide_effects():
    assert (measured(1, -3, 2).value, measured(1, -3, 2).largest) == (0, 3)


def test_draws_are_averaged_item_by_item():
    assert mean_of([measured(1, 2), measured(3, 6)]).by_item == {"a": 2, "b": 4}


@pytest.mark.parametrize(
    ("site", "text"),
    [
        (Head(23, 18), "L23H18"),
        (ResidPost(5), "L5resid"),
        (Head(1, 2).at("S2"), "L1H2@S2"),
        (Head(1, 2).at(-1), "L1H2@-1"),
    ],
)
def test_sites_print_and_parse(site, text):
    assert (str(site), parse_site(text)) == (text, site)


def test_a_measurement_orders_and_formats_as_its_value():
    low, high = Measurement({"a": 0.25}, "share"), Measurement({"a": 2.0})
    assert (max(low, high) is high, low < 0.3, low >= 0.3, f"{low:.0%}") == (
        True,
        True,
        False,
        "25%",
    )
    assert (high - low.named("", unit="number")).unit == "number"
    with pytest.raises(CircuitError, match='"logits" and the other in "share"'):
        high - low


def test_a_result_equals_its_value_and_has_no_truth_value():
    zero, none = measured(1, -1), Count({"a": False})
    assert (zero == 0, zero != 0, zero == 1, none == 0, none != 0) == (1, 0, 0, 1, 0)
    assert (zero == pytest.approx(1e-13), zero == measured(1, -1), zero == measured(0, 0)) == (
        True,
        True,
        False,
    )
    for result in (zero, none):
        with pytest.raises(CircuitError, match="neither true nor false"):
            bool(result)


def test_huge_items_have_an_interval():
    assert measured(1e300, 3e300).interval == pytest.approx(
        [1e300 * x for x in measured(1, 3).interval]
    )


def test_measurements_add_scale_and_keep_their_intervals():
    a, b = measured(1, 2, 6), measured(3, 0, 9)
    low, high = a.interval
    assert (a + b) / 2 == measured(2, 1, 7.5).named(((a + b) / 2).method)
    assert ((a + b) / 2).interval == measured(2, 1, 7.5).interval
    assert (1 - 2 * a).interval == pytest.approx((1 - 2 * high, 1 - 2 * low))
    assert sum([a, b]).by_item == (a + b).by_item
    assert (a.named("plain").method, a.named("plain").interval) == ("plain", a.interval)
    with pytest.raises(CircuitError, match="share_of"):
        a / b


def test_a_difference_does_not_say_its_method_twice():
    a = measured(1, 2).named("logit difference")
    assert (a - a).method == "the difference between two measurements of logit difference"


def test_an_estimate_stays_one_through_arithmetic():
    estimate, exact = Measurement({"a": 1.0, "b": 2.0}, estimated=True), measured(4.0, 4.0)
    derived = [exact + estimate, 2 * estimate, exact.share_of(estimate + 20), estimate.largest / 2]
    derived += [estimate.count(lambda x: x > 1).share, estimate.by({"a": 1, "b": 2})]
    derived += [exact - estimate.largest, exact / estimate.largest]
    assert [each.estimated for each in derived] == [True] * 8
    assert type(exact.largest) is float


def test_a_nan_is_neither_ranked_nor_counted():
    swept = Sweep({Head(0, n): measured(x) for n, x in enumerate([0.1, math.nan, 0.5])})
    with pytest.raises(CircuitError, match="L0H1 is NaN"):
        swept.top(1)
    with pytest.raises(CircuitError, match='"b" is NaN'):
        measured(1, math.nan).count(lambda x: x > 0)
