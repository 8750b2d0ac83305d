"""Measurements whose rows name the same items in two orders."""

import pytest

from gps_metrics import CircuitError, Measurement, Pair
from gps_metrics.data.results.measurement import mean_of
from gps_metrics.data.results.sample import Sample


def measured(condition, values, column="item", with_ids=False):
    """`values` has a value for each label in that column, in the rows' order."""
    pairs = {
        str(row): Pair(f"{condition} {row}", id=str(row) if with_ids else None, **{column: label})
        for row, (label, _) in enumerate(values)
    }
    by_item = {str(row): value for row, (_, value) in enumerate(values)}
    return Measurement(by_item, _sample=Sample.of(pairs, ["clean"], answers=False))


HARD = [(1, 12.0), (2, 22.0), (3, 32.0)]
EASY = [(3, 30.0), (1, 10.0), (2, 20.0)]


@pytest.mark.parametrize("column", ["item", "item_id", "ItemNumber"])
def test_they_are_paired_by_item(column):
    hard, easy = measured("hard", HARD, column), measured("easy", EASY, column)
    assert (hard - easy).by_item == {"0": 2, "1": 2, "2": 2}
    assert (easy - hard).interval == (-2, -2)
    assert mean_of([hard, easy]).by_item == {"0": 11, "1": 21, "2": 31}
    assert (hard + 100).share_of(easy + 102).interval == pytest.approx((1, 1))


def test_a_column_that_only_describes_items_does_not_pair_them():
    hard, easy = measured("hard", HARD, "item_type"), measured("easy", EASY, "item_type")
    assert (hard - easy).by_item == {"0": -18, "1": 12, "2": 12}


@pytest.mark.parametrize(
    ("copies", "with_ids", "cause"), [(2, False, "several rows"), (1, True, "ids pair other rows")]
)
def test_two_readings_are_refused(copies, with_ids, cause):
    hard = measured("hard", HARD * copies, with_ids=with_ids)
    with pytest.raises(CircuitError, match=f'{cause}.*item="item"'):
        hard - measured("easy", EASY * copies, with_ids=with_ids)
