"""Sums of measurements, or of one measurement's conditions, item by item.

With the letters of `item_mean.py`, a constant c, and terms y' that each have a factor a:

    y[i] = c + sum of a * y'[i]        d[i] = sum of a * d'[i]

An item's deviations are added before their spread is taken. So the interval is a paired one: what
an item adds to both sides of a difference cancels.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeVar

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.contrasts import contrast_of, counterparts, require_design
from gps_metrics.data.results.intervals import Interval
from gps_metrics.data.results.item_mean import ItemMean
from gps_metrics.data.results.sample import Sample

Measured = TypeVar("Measured", bound=ItemMean)
# Measurements, each with the factor by which it goes into a sum.
Terms = Sequence[tuple[float, Measured]]


def summed(terms: Terms[Measured], method: str, constant: float = 0.0) -> Measured:
    """The constant plus the terms, item by item. `method` says in words what the sum is."""
    factors = [factor for factor, _ in terms]
    measurements = paired([term for _, term in terms])
    terms = list(zip(factors, measurements, strict=True))
    first = measurements[0]
    total = replace(
        first,
        by_item={
            item: sum(factor * term.by_item[item] for factor, term in terms) + constant
            for item in first.by_item
        },
        unit=first.unit if len({term.unit for term in measurements}) == 1 else "number",
        method=method,
        scores={},
        _weights=first._weights if _have_same_weights(measurements) else None,
        _sample=joined_sample(measurements),
        _from_gaps=None,
        _range=_summed_ends([(factor, term._range) for factor, term in terms], constant),
        _limits=summed_limits(terms, constant),
        _is_derived=True,
        _negligible=0.0 if constant else max(abs(a) * term._negligible for a, term in terms),
        estimated=any(term.estimated for term in measurements),
    )
    # Shares of one gap add up to a share of it, whose own y - R * w is the right d. A constant
    # spoils that, since it does not grow with an item's gap.
    is_a_shifted_share = bool(constant and first._weights)
    if have_one_gap(measurements) and not is_a_shifted_share:
        return total
    return total._deviating_as(terms)


def have_one_gap(measurements: Sequence[ItemMean]) -> bool:
    """Whether all are plain shares of the same gaps, or all are plain means."""
    return _have_same_weights(measurements) and not any(each._from_gaps for each in measurements)


def _have_same_weights(measurements: Sequence[ItemMean]) -> bool:
    first, *others = measurements
    return all(each._weight_by_item == first._weight_by_item for each in others)


def summed_limits(terms: Terms[ItemMean], constant: float) -> Interval | None:
    """The `_limits` of the constant plus the terms, if all of those are made of counts."""
    counted = [(factor, term._counted_limits) for factor, term in terms if term._counted_limits]
    return _summed_ends(counted, constant) if len(counted) == len(terms) else None


def _summed_ends(terms: Sequence[tuple[float, Interval]], constant: float) -> Interval:
    """The least and the most that the sum can be, if each term lies within its interval."""
    # A factor of 0 is left out, since an end may be infinite.
    ends = [sorted(factor * end for end in interval) for factor, interval in terms if factor]
    return sum(low for low, _ in ends) + constant, sum(high for _, high in ends) + constant


def joined_sample(measurements: Sequence[ItemMean]) -> Sample:
    """Of a result that is computed from measurements which are `paired`."""
    sample, *others = (each._sample for each in measurements)
    for other in others:
        sample = sample.joined(other)
    return sample


def contrasted(measured: Measured, asked: Mapping[str, Any]) -> Measured:
    """A sum whose terms are the conditions' rows, as `Measurement.contrast` describes it."""
    cells = measured._sample.cells
    require_design(cells, list(measured.by_item))
    contrast = contrast_of(cells, asked)
    design_factors = {factor for cell in cells.values() for factor in cell.levels}
    coefficients = [coefficient for coefficient, _ in contrast.terms]
    conditions = [_of_rows(measured, rows, design_factors) for _, rows in contrast.terms]
    method = ": ".join(filter(None, [measured.method, contrast.description]))
    if measured._weights or measured._from_gaps:
        # A share was divided by the mean gap of all rows. So in every condition, an item's weight
        # is the mean of all its rows' weights.
        weight_of = _mean_weights(measured, conditions[0].by_item.keys())
        conditions = [
            replace(each, _weights=tuple(weight_of[item] for item in each.by_item))
            for each in conditions
        ]
        method += f", as a share of the mean {measured._divisor} in all conditions"
    return summed(list(zip(coefficients, conditions, strict=True)), method)


def _mean_weights(share: ItemMean, items: Collection[str]) -> dict[str, float]:
    """For each of a design's `items`, over its rows. The share must have as many rows of each."""
    weights_of = defaultdict(list)
    for row, weight in share._weight_by_item.items():
        weights_of[share._sample.cells[row].item].append(weight)
    is_balanced = weights_of.keys() == set(items) and len(set(map(len, weights_of.values()))) == 1
    if share._from_gaps or not is_balanced:
        raise CircuitError(
            f"{share.method}: its denominators cannot be followed into a contrast. Take the"
            ' contrast first, or of what unit="raw" gives.'
        )
    return {item: fmean(weights) for item, weights in weights_of.items()}


def paired(measurements: Sequence[Measured]) -> Sequence[Measured]:
    """The measurements, with one name for each item in all of them. Raises if there is none."""
    require_one_unit(*(each.unit for each in measurements))
    measurements = _matched_by_design(measurements)
    _require_same_items(measurements)
    # Outside a design, a column may still show that the same items stand in another order.
    first, *others = measurements
    matched = [first]
    for other in others:
        rows = first._sample.rows_of_same_items(other._sample)
        matched.append(_of_rows(other, rows, ()) if rows else other)
    return matched


def _matched_by_design(measurements: Sequence[Measured]) -> Sequence[Measured]:
    """If they are of different conditions, "3/ambiguous" and "3/control" both become "3"."""
    all_cells = [each._sample.cells for each in measurements]
    if all(cells == all_cells[0] for cells in all_cells):
        return measurements
    if any(each._sample.cells.keys() != each.by_item.keys() for each in measurements):
        return measurements  # one is of no design
    all_rows, fixed_factors = counterparts(all_cells)
    return [
        _of_rows(each, rows, fixed_factors)
        for each, rows in zip(measurements, all_rows, strict=True)
    ]


def _require_same_items(measurements: Sequence[ItemMean]) -> None:
    names = [each.by_item.keys() for each in measurements]
    if any(its != names[0] for its in names):
        odd = next(item for its in names for item in its if not all(item in each for each in names))
        raise CircuitError(
            f'The two measurements cover different items: only one has "{odd}". Take both on the'
            " same pairs."
        )


def require_one_unit(*units: str) -> None:
    """Raise if they differ. "number" stands for a unit that is not known, and goes with any."""
    if len(known := sorted(set(units) - {"number"})) > 1:
        raise CircuitError(
            f'One measurement is in "{known[0]}" and the other in "{known[1]}", so they cannot be'
            " set against each other. Measure both in one unit, or correct one with"
            " .named(name, unit=)."
        )


def _of_rows(
    measured: Measured, rows: Mapping[str, str], fixed_factors: Collection[str]
) -> Measured:
    """Some of its rows, given as `{new name: row}`, without a design's `fixed_factors`."""
    weight_of, from_gaps = measured._weight_by_item, measured._from_gaps
    return replace(
        measured,
        by_item={name: measured.by_item[row] for name, row in rows.items()},
        scores={},
        _weights=tuple(weight_of[row] for row in rows.values()) if measured._weights else None,
        _sample=measured._sample.of_rows(rows, fixed_factors),
        _from_gaps=from_gaps and {name: from_gaps[row] for name, row in rows.items()},
        _limits=measured._counted_limits,
        _is_derived=True,
    )
