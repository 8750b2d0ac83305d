"""Sums of measurements, or of one measurement's conditions, item by item."""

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
    """The constant plus the terms, item by item, so that the interval is a paired one."""
    measurements = paired([each for _, each in terms])
    terms = [(factor, each) for (factor, _), each in zip(terms, measurements, strict=True)]
    first = measurements[0]
    is_plain = have_one_gap(measurements) and not (constant and first._weights)
    total = replace(
        first,
        by_item={
            item: sum(f * each.by_item[item] for f, each in terms) + constant
            for item in first.by_item
        },
        unit=first.unit if len({each.unit for each in measurements}) == 1 else "number",
        method=method,
        scores={},
        _weights=first._weights if _have_one_divisor(measurements) else None,
        _sample=joined_sample(measurements),
        _from_gaps=None,
        _range=_summed_ends([(factor, each._range) for factor, each in terms], constant),
        _limits=summed_limits(terms, constant),
        _is_derived=True,
        _negligible=0.0 if constant else max(abs(f) * each._negligible for f, each in terms),
        estimated=any(each.estimated for each in measurements),
    )
    return total if is_plain else total._deviating_as(terms)


def contrasted(measured: Measured, asked: Mapping[str, Any]) -> Measured:
    """As `Measurement.contrast` describes it."""
    cells = measured._sample.cells
    require_design(cells, list(measured.by_item))
    contrast = contrast_of(cells, asked)
    factors = {factor for cell in cells.values() for factor in cell.levels}
    terms = [(sign, of_rows(measured, rows, factors)) for sign, rows in contrast.terms]
    method = ": ".join(filter(None, [measured.method, contrast.description]))
    if measured._weights or measured._from_gaps:
        gap_of = _gap_by_item(measured, list(terms[0][1].by_item))
        terms = [
            (sign, replace(each, _weights=tuple(map(gap_of.__getitem__, each.by_item))))
            for sign, each in terms
        ]
        method += f", as a share of the mean {measured._divisor} in all conditions"
    return summed(terms, method)


def _gap_by_item(share: ItemMean, items: Collection[str]) -> dict[str, float]:
    """A share has one denominator, to which all of an item's rows have added."""
    gaps = defaultdict(list)
    for row, gap in share._weight_by_item.items():
        gaps[share._sample.cells[row].item].append(gap)
    is_balanced = gaps.keys() == set(items) and len(set(map(len, gaps.values()))) == 1
    if share._from_gaps or not is_balanced:
        raise CircuitError(
            f"{share.method}: its denominators cannot be followed into a contrast. Take the"
            ' contrast first, or of what unit="raw" gives.'
        )
    return {item: fmean(its) for item, its in gaps.items()}


def of_rows(measured: Measured, rows: Mapping[str, str], constant: Collection[str]) -> Measured:
    """Some of its rows, given as `{new name: row}`, without a design's `constant` factors."""
    gaps, from_gaps = measured._weight_by_item, measured._from_gaps
    return replace(
        measured,
        by_item={name: measured.by_item[row] for name, row in rows.items()},
        scores={},
        _weights=tuple(gaps[row] for row in rows.values()) if measured._weights else None,
        _sample=measured._sample.of_rows(rows, constant),
        _from_gaps=from_gaps and {name: from_gaps[row] for name, row in rows.items()},
        _limits=measured._counted_limits,
        _is_derived=True,
    )


def paired(measurements: Sequence[Measured]) -> Sequence[Measured]:
    """With the same names for their items. Rows that name their items meet by those."""
    require_one_unit(*(each.unit for each in measurements))
    all_cells = [each._sample.cells for each in measurements]
    if any(cells != all_cells[0] for cells in all_cells) and all(
        map(_is_of_a_design, measurements)
    ):
        rows, constant = counterparts(all_cells)
        measurements = [
            of_rows(each, its, constant) for each, its in zip(measurements, rows, strict=True)
        ]
    if not _have_same_items(measurements):
        names = [each.by_item.keys() for each in measurements]
        odd = next(item for its in names for item in its if not all(item in each for each in names))
        raise CircuitError(
            f'The two measurements cover different items: only one has "{odd}". Take both on the'
            " same pairs."
        )
    first, *others = measurements
    orders = [first._sample.rows_of_same_items(each._sample) for each in others]
    reordered = zip(others, orders, strict=True)
    return [first, *(of_rows(each, rows, ()) if rows else each for each, rows in reordered)]


def require_one_unit(*units: str) -> None:
    """Raise if they differ. "number" stands for a unit that is not known, and goes with any."""
    if len(known := sorted(set(units) - {"number"})) > 1:
        raise CircuitError(
            f'One measurement is in "{known[0]}" and the other in "{known[1]}", so they cannot be'
            " set against each other. Measure both in one unit, or correct one with"
            " .named(name, unit=)."
        )


def joined_sample(measurements: Sequence[ItemMean]) -> Sample:
    """Of a result that is computed from measurements which are `paired`."""
    sample, *others = (each._sample for each in measurements)
    for other in others:
        sample = sample.joined(other)
    return sample


def have_one_gap(measurements: Sequence[ItemMean]) -> bool:
    """Whether all are shares of the same denominator, or none is a share."""
    return _have_one_divisor(measurements) and not any(each._from_gaps for each in measurements)


def _have_one_divisor(measurements: Sequence[ItemMean]) -> bool:
    """The same, but a number may have been added to them."""
    first, *others = measurements
    return all(each._weight_by_item == first._weight_by_item for each in others)


def _have_same_items(measurements: Sequence[ItemMean]) -> bool:
    first, *others = measurements
    return all(each.by_item.keys() == first.by_item.keys() for each in others)


def _is_of_a_design(measured: ItemMean) -> bool:
    return measured._sample.cells.keys() == measured.by_item.keys()


def summed_limits(terms: Terms[ItemMean], constant: float) -> Interval | None:
    """The `_limits` of the constant plus the terms, if all of those are made of counts."""
    counted = [(factor, each._counted_limits) for factor, each in terms if each._counted_limits]
    return _summed_ends(counted, constant) if len(counted) == len(terms) else None


def _summed_ends(terms: Sequence[tuple[float, Interval]], constant: float) -> Interval:
    # A factor of 0 is left out, since an end may be infinite.
    ends = [sorted(factor * end for end in both) for factor, both in terms if factor]
    return sum(low for low, _ in ends) + constant, sum(high for _, high in ends) + constant
