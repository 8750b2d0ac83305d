"""95% intervals, from plain numbers. docs/intervals.md has the method.

numpy and scipy are imported where they are used, since pytest loads this module in every project.
"""

import math
from collections import Counter
from collections.abc import Sequence

Interval = tuple[float, float]

SEED = 0
_LEVEL = 0.95
_RESAMPLES = 10_000


def t_interval(
    value: float,
    deviations: Sequence[float],
    groups: Sequence[int],
    gaps: Sequence[float] | None = None,
) -> Interval | None:
    """Student's interval over groups of items; None under two groups, or if it overflows.

    Args:
        value: the mean, or a function of means such as a share.
        deviations: how far each item pulls it, to first order: the d of `item_mean.py`.
        groups: the number of each item's group, counted from 0.
        gaps: for a share, each item's denominator, scaled to a mean of 1: the w there.
    """
    import numpy as np
    from scipy.stats import t

    sizes = np.bincount(groups)
    if len(sizes) < 2:
        return None
    by_group = np.bincount(groups, deviations) / sizes
    if gaps is not None:
        # The jackknife: a group with much of the gap pulls the share further than first order says.
        gap_of_the_rest = (len(groups) - np.bincount(groups, gaps)) / (len(groups) - sizes)
        by_group /= np.where(gap_of_the_rest > 0, gap_of_the_rest, 1)
    # The standard deviation, by a route on which the squares of huge values do not overflow.
    spread = math.hypot(*(by_group - by_group.mean())) / math.sqrt(len(sizes) - 1)
    error = spread / math.sqrt(_effective_size(groups))
    reach = float(t.ppf((1 + _LEVEL) / 2, len(sizes) - 1) * error)
    ends = value - reach, value + reach
    return None if any(map(math.isinf, ends)) else ends


def counted_interval(
    values: Sequence[float], limits: Interval, groups: Sequence[int]
) -> Interval | None:
    """For a mean of yes and no, or a sum or ratio of such, whose `values` lie within `limits`."""
    least, most = limits
    if max(groups) == 0:
        return None
    n_least, n_most = (sum(math.isclose(x, end, abs_tol=1e-12) for x in values) for end in limits)
    if least < most and n_least + n_most == len(values):
        low, high = _wilson(n_most, groups)
        return least + low * (most - least), least + high * (most - least)
    # One more item at each limit (Bonett and Price 2012), so that agreement is not certainty.
    padded = [*values, least, most]
    centre, mean = sum(padded) / len(padded), sum(values) / len(values)
    in_groups = [*groups, max(groups) + 1, max(groups) + 2]
    low, high = t_interval(centre, [x - centre for x in padded], in_groups) or limits
    return max(min(low, mean), least), min(max(high, mean), most)


def _wilson(hits: int, groups: Sequence[int]) -> Interval:
    """A group counts as one trial. Where that leaves a fraction of a hit, each end rounds out."""
    from scipy.stats import binomtest

    trials = math.floor(_effective_size(groups))
    scaled = hits * trials / len(groups)
    fewest, most = (
        binomtest(rounded, trials).proportion_ci(_LEVEL, method="wilson")
        for rounded in (math.floor(scaled), math.ceil(scaled))
    )
    return float(fewest.low), float(most.high)


def _effective_size(groups: Sequence[int]) -> float:
    """Kish's: the number of groups if they are equally large, and else fewer."""
    return len(groups) ** 2 / sum(size**2 for size in Counter(groups).values())


def bootstrap_interval(values: Sequence[float], gaps: Sequence[float]) -> Interval:
    """The seeded percentile bootstrap of sum(values) / sum(gaps), of two items or more.

    It is too narrow to report. It only decides which gaps are refused, as it does in every release.
    """
    import numpy as np
    from scipy.stats import bootstrap

    columns = [np.array(values), np.array(gaps)]
    if not np.ptp(columns, axis=1).any():
        return values[0], values[0]
    low, high = bootstrap(
        columns,
        lambda drawn, their_gaps, axis: drawn.sum(axis) / their_gaps.sum(axis),
        paired=True,
        vectorized=True,
        method="percentile",
        n_resamples=_RESAMPLES,
        batch=500,
        rng=np.random.default_rng(SEED),
    ).confidence_interval
    return float(low), float(high)
