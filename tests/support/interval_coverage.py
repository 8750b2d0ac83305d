"""How often the 95% intervals contain the true value, on seeded made-up data.

`python tests/support/interval_coverage.py` prints the table in reports/intervals.md.
"""

import math
import warnings

import numpy as np

from gps_metrics import CircuitWarning, Count, Inconclusive, Measurement

SIZES = (2, 5, 6, 12, 30, 100)


def measured(values, unit="logits"):
    return Measurement({str(item): float(value) for item, value in enumerate(values)}, unit)


def _share(draw, n_items, true_share, mean_gap):
    """Gaps vary by a quarter of their mean, and an item's shift follows its own gap."""
    gaps = draw.normal(mean_gap, mean_gap / 4, n_items)
    shifts = true_share * gaps + draw.normal(0, mean_gap / 10, n_items)
    return measured(shifts).share_of(measured(gaps))


def _templates(draw, n_templates, sizes):
    """Items of one template correlate by 0.5."""
    template_of = np.repeat(range(n_templates), np.resize(sizes, n_templates))
    values = draw.normal(size=n_templates)[template_of] + draw.normal(size=len(template_of))
    return measured(values), dict(enumerate(template_of))


def normal_mean(draw, n_items):
    return measured(draw.normal(1, 1, n_items)), 1


def share_of_a_gap(draw, n_items):
    return _share(draw, n_items, 0.6, 4), 0.6


def share_of_a_weak_gap(draw, n_items):
    """Gaps vary by as much as their mean, so that theirs often has an interval that reaches 0."""
    gaps = draw.normal(4, 4, n_items)
    return measured(0.6 * gaps + draw.normal(0, 0.4, n_items)).share_of(measured(gaps)), 0.6


def difference_of_shares(draw, n_items):
    return _share(draw, n_items, 0.6, 4) - _share(draw, n_items, 0.2, 2), 0.4


def difference_of_shares_of_one_shift(draw, n_items):
    """Only the gaps vary, so an interval that forgets them has no width."""
    shift = measured([2.0] * n_items)
    wide, narrow = (measured(draw.normal(gap, gap / 4, n_items)) for gap in (8, 4))
    return shift.share_of(narrow) - shift.share_of(wide), 0.25


def templates_by_template(draw, n_templates):
    items, template_of = _templates(draw, n_templates, [20])
    return items.by(template_of), 0


def uneven_templates_by_template(draw, n_templates):
    items, template_of = _templates(draw, n_templates, [40, 10, 5, 2, 3])
    return items.by(template_of), 0


def templates_without_by(draw, n_templates):
    return _templates(draw, n_templates, [20])[0], 0


def count_at_80_percent(draw, n_items):
    return Count({str(item): draw.random() < 0.8 for item in range(n_items)}).share, 0.8


def _accuracies(draw, n_items, *rates):
    """As a metric gives them, in 0 and 1. Half of the items are equally hard for all of them."""
    shared, is_shared = draw.random(n_items), draw.random(n_items) < 0.5
    hardness = [np.where(is_shared, shared, draw.random(n_items)) for _ in rates]
    return [measured(its < rate, "number") for its, rate in zip(hardness, rates, strict=True)]


def accuracy_at_10_percent(draw, n_items):
    return _accuracies(draw, n_items, 0.1)[0], 0.1


def mean_of_two_accuracies(draw, n_items):
    one_way, other_way = _accuracies(draw, n_items, 0.9, 0.9)
    return (one_way + other_way) / 2, 0.9


def difference_of_accuracies(draw, n_items):
    higher, lower = _accuracies(draw, n_items, 0.9, 0.7)
    return higher - lower, 0.2


def _ratio(draw, n_items, rate, rate_of_whole):
    part, whole = _accuracies(draw, n_items, rate, rate_of_whole)
    return part.share_of(whole), rate / rate_of_whole


def ratio_of_high_accuracies(draw, n_items):
    return _ratio(draw, n_items, 0.8, 0.95)


def ratio_of_a_low_accuracy_to_a_high_one(draw, n_items):
    return _ratio(draw, n_items, 0.1, 0.9)


def ratio_of_middling_accuracies(draw, n_items):
    return _ratio(draw, n_items, 0.5, 0.4)


def share_of_a_gap_in_accuracy(draw, n_items):
    clean, patched, corrupted = _accuracies(draw, n_items, 0.95, 0.8, 0.05)
    return (patched - corrupted).share_of(clean - corrupted), 0.75 / 0.9


OF_PROPORTIONS = [
    accuracy_at_10_percent,
    mean_of_two_accuracies,
    difference_of_accuracies,
    ratio_of_high_accuracies,
    ratio_of_a_low_accuracy_to_a_high_one,
    ratio_of_middling_accuracies,
    share_of_a_gap_in_accuracy,
]


def exponential_mean(draw, n_items):
    return measured(draw.exponential(1, n_items)), 1


def lognormal_mean(draw, n_items):
    return measured(draw.lognormal(0, 1, n_items)), math.exp(0.5)


def coverage(design, size, repeats):
    """Among the draws that give a result, since a gap near 0 is refused."""
    draw, covered = np.random.default_rng(size), []
    with warnings.catch_warnings(action="ignore", category=CircuitWarning):
        for _ in range(repeats):
            try:
                result, truth = design(draw, size)
            except Inconclusive:
                continue
            low, high = result.interval
            covered.append(low <= truth <= high)
    return np.mean(covered)


if __name__ == "__main__":
    print("| |", " | ".join(map(str, SIZES)), "|")
    for design in [
        normal_mean,
        share_of_a_gap,
        share_of_a_weak_gap,
        difference_of_shares,
        difference_of_shares_of_one_shift,
        templates_by_template,
        uneven_templates_by_template,
        templates_without_by,
        count_at_80_percent,
        *OF_PROPORTIONS,
        exponential_mean,
        lognormal_mean,
    ]:
        draws = 2_000 if design in (share_of_a_weak_gap, *OF_PROPORTIONS) else 10_000  # slow ones
        cells = [f"{coverage(design, size, draws):.1%}" for size in SIZES]
        print(f"| {design.__name__.replace('_', ' ')} |", " | ".join(cells), "|", flush=True)
