import pytest

from gps_metrics import CircuitError, Head, Inconclusive, Measurement, ResidPost, parse_site
from gps_metrics.data.results.measurement import mean_of


def measured(*values):
    return Measurement(dict(zip("abcdefgh", values, strict=False)))


def test_a_share_is_the_mean_shift_over_the_mean_gap():
    share = measured(1, 3).share_of(measured(2, 8))
    assert share.value == pytest.approx(0.4)
    assert share.by_item == pytest.approx({"a": 0.2, "b": 0.6})
    # A resample of two items is a, b or both; the gap is resampled with the shift.
    assert share.interval == pytest.approx((3 / 8, 1 / 2))


def test_the_interval_is_seeded_and_close_to_the_normal_one():
    values = {str(n): float(n % 10) for n in range(400)}
    low, high = Measurement(values).interval
    assert (low, high) == Measurement(values).interval
    assert (high - low) / 2 == pytest.approx(1.96 * 8.25**0.5 / 20, rel=0.05)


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
    assert (high - low).unit == "number"
