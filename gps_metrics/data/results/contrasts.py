"""Which of a design's rows go into a contrast, and with what sign."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.designs import (
    conditions_of,
    described,
    in_conditions,
    levels_of,
    read_levels,
)
from gps_metrics.data.inputs.pairs import DesignCell

Cells = Mapping[str, DesignCell]


class ContrastTerms(NamedTuple):
    """Each term is a coefficient, and for each item the name of its row in one condition."""

    terms: list[tuple[float, dict[str, str]]]
    description: str


def require_design(cells: Cells, rows: Sequence[str]) -> None:
    """Raise unless those rows of a measurement all have an item and a condition."""
    if not all(row in cells and cells[row].levels for row in rows):
        raise CircuitError(
            "The measurement has no factors. Measure what load_pairs(..., item=, factors=) gives,"
            " and name all the factors in one call of contrast."
        )


def contrast_of(cells: Cells, asked: Mapping[str, Any]) -> ContrastTerms:
    """As `Measurement.contrast` describes it."""
    named = read_levels(cells.values(), asked)
    within = [
        cell
        for cell in cells.values()
        if all(cell.levels.get(factor) in given for factor, given in named.items())
    ]
    averaged = {name: levels for name, levels in levels_of(within).items() if name not in named}
    conditions = conditions_of({**named, **averaged})
    n_averaged = math.prod(map(len, averaged.values()))

    def coefficient(condition: Mapping[str, str]) -> float:
        n_second = sum(given.index(condition[factor]) for factor, given in named.items())
        return float((-1) ** n_second / n_averaged)

    rows = in_conditions(cells, conditions)
    terms = list(zip(map(coefficient, conditions), rows, strict=True))
    return ContrastTerms(terms, _description(named, averaged))


def _description(named: Mapping[str, Sequence[str]], averaged: Mapping[str, Sequence[str]]) -> str:
    differences = [" less ".join(given) for given in named.values() if len(given) == 2]
    fixed = {factor: given[0] for factor, given in {**named, **averaged}.items() if len(given) == 1}
    over = [factor for factor, levels in averaged.items() if len(levels) > 1]
    is_interaction = len(differences) > 1
    parts = [
        "the interaction " + " by ".join(f"({each})" for each in differences)
        if is_interaction
        else "".join(differences),
        f"at {described(fixed)}" if fixed else "",
        f"averaged over {' and '.join(over)}" if over else "",
    ]
    return ", ".join(filter(None, parts))


def counterparts(all_cells: Sequence[Cells]) -> tuple[list[dict[str, str]], list[str]]:
    """For measurements of different conditions: each one's rows under names that they all share,
    and the factors that those names leave out.
    """
    all_levels = [levels_of(cells.values()) for cells in all_cells]
    # Such a factor's level is what tells the measurements apart, and so does not tell their rows.
    constant = [
        factor
        for factor in dict.fromkeys(factor for levels in all_levels for factor in levels)
        if all(len(levels.get(factor, [])) <= 1 for levels in all_levels)
    ]
    left = [" and ".join(sorted(levels.keys() - constant)) or "none" for levels in all_levels]
    if len(set(left)) > 1:
        raise CircuitError(
            f"The measurements' rows go by different factors ({'; '.join(left)}), so they"
            " cannot be paired. Take the same conditions in each, or a contrast first."
        )
    rows = [
        in_conditions(cells, [{name: levels[name][0] for name in constant if name in levels}])[0]
        for cells, levels in zip(all_cells, all_levels, strict=True)
    ]
    return rows, constant
