"""Factorial designs: every item in every condition, with a row for each."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.inputs.pairs import DesignCell, Pair
from gps_metrics.data.inputs.tables.table import label_of, plain

RowKey = TypeVar("RowKey")
# A level for each of some factors.
Condition = Mapping[str, str]


class Design(list[Pair]):
    """What `load_pairs` gives: the rows. With `item=`, each knows its item and its condition."""

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each factor's levels, sorted."""
        return levels_of(self._cells.values())

    def pairs(self, /, **levels: Any) -> list[Pair]:
        """Two conditions of each item as its clean and its corrupted prompt, for a patch.

        Args:
            levels: for a factor, `(clean, corrupted)`, or one level for both. If no factor has
                two, the rows of that one condition are given. An item has a pair for each level
                of the factors that are not named. Answer and foil are the clean row's.
        """
        cells = self._cells
        asked = read_levels(cells.values(), levels)
        sides = [{factor: given[end] for factor, given in asked.items()} for end in (0, -1)]
        clean_rows, corrupted_rows = in_conditions(cells, sides)
        differing = [factor for factor, given in asked.items() if len(given) == 2]
        names = [" ".join(side[factor] for factor in differing or asked) for side in sides]
        return [
            _paired(self[row], self[corrupted_rows[name]], cells[row].without(asked), names)
            for name, row in clean_rows.items()
        ]

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Design(found) if isinstance(found, list) else found

    @property
    def _cells(self) -> dict[int, DesignCell]:
        return {index: pair._facts.cell for index, pair in enumerate(self) if pair._facts.cell}


def _paired(one: Pair, other: Pair, cell: DesignCell, names: Sequence[str]) -> Pair:
    if one is other:
        return replace(one, id=cell.name)._noting(cell=cell)
    if one.clean == other.clean:
        raise CircuitError(
            f'{one._facts.origin}: item "{cell.item}" has the same sentence in'
            f" {' and in '.join(names)}. Make them differ, or pair other conditions."
        )
    positions = {
        name: (one.place(name, "clean"), other.place(name, "clean"))
        for name in one.positions
        if name in other.positions
    }
    extra = agreed(one.extra, other.extra)
    pair = replace(one, corrupted=other.clean, id=cell.name, positions=positions, extra=extra)
    return pair.with_names(*names)._noting(cell=cell, row=agreed(one._facts.row, other._facts.row))


def agreed(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """The columns in which two rows have the same."""
    shared = {name: cell for name, cell in one.items() if name in other}
    # As text, since a cell may be NaN, or an array.
    return {n: cell for n, cell in shared.items() if cell is other[n] or str(cell) == str(other[n])}


def levels_of(cells: Iterable[DesignCell]) -> dict[str, list[str]]:
    """Each factor's levels, in an order that does not depend on the rows'."""
    levels = defaultdict(set)
    for cell in cells:
        for factor, level in cell.levels.items():
            levels[factor].add(level)
    return {factor: sorted(found, key=_in_natural_order) for factor, found in levels.items()}


def _in_natural_order(level: str) -> tuple[list[Any], str]:
    parts = re.split(r"(\d+(?:\.\d+)?)", level.lower())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)], level


def conditions_of(levels: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Every way to take one level of each factor."""
    return [dict(zip(levels, chosen, strict=True)) for chosen in product(*levels.values())]


def require_factor(name: str, factors: Collection[str]) -> str:
    """The factor's name, as cells have it."""
    if plain(str(name)) not in factors:
        raise CircuitError(
            f'"{name}" is not a factor here (the factors: {", ".join(factors) or "none"}). Name one'
            " of those, or add it to factors= in load_pairs."
        )
    return plain(name)


def read_levels(
    cells: Iterable[DesignCell], asked: Mapping[str, Any]
) -> dict[str, tuple[str, ...]]:
    """A user's one or two levels for each of some factors, as the cells have them."""
    levels, read = levels_of(cells), {}
    if not asked:
        raise CircuitError(
            f'No factor is named. Write factor=("one", "other"), for any of: {", ".join(levels)}.'
        )
    for name, given in asked.items():
        factor = require_factor(name, levels)
        chosen = tuple(map(label_of, given if isinstance(given, tuple | list) else [given]))
        if len(chosen) not in (1, 2) or len(set(chosen)) < len(chosen) or factor in read:
            raise CircuitError(f"{name}={given!r}: give one level, or two that differ, once.")
        for level in set(chosen) - set(levels[factor]):
            raise CircuitError(
                f'{factor} has no level "{level}" here. Use one of: {", ".join(levels[factor])}.'
            )
        read[factor] = chosen
    return read


def in_conditions(
    cells: Mapping[RowKey, DesignCell], conditions: Sequence[Condition]
) -> list[dict[str, RowKey]]:
    """For each condition, the keys of its cells, under names that they share with their
    counterparts in the others: the item, and its levels of the factors that are left.
    """
    found: list[dict[str, RowKey]] = [{} for _ in conditions]
    for keys, condition in zip(found, conditions, strict=True):
        for key, cell in cells.items():
            if condition.items() <= cell.levels.items():
                name = cell.without(condition).name
                if keys.setdefault(name, key) != key:
                    raise CircuitError(
                        f'The item "{name}" is in {described(condition)} twice. If the rows are'
                        " of several files, give their items different names."
                    )
    names = dict.fromkeys(name for keys in found for name in keys)
    raise_all(
        [
            f'The item "{name}" is missing in {described(condition)}. Keep or drop whole items.'
            for keys, condition in zip(found, conditions, strict=True)
            for name in names or ["of any name"]
            if name not in keys
        ]
    )
    return found


def described(condition: Condition) -> str:
    return ", ".join(f"{factor}={level}" for factor, level in condition.items())


def faults_in(origin: str, cells: Mapping[int, DesignCell]) -> list[str]:
    """What keeps the cells, by their rows' numbers, from having each item once in each condition.

    A fault that would make many cells look missing is given alone.
    """
    levels = levels_of(cells.values())
    rows_of: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, cell in cells.items():
        rows_of[cell.item, described(cell.levels)].append(number)
    repeated = [
        f'{origin}: item "{item}" has the rows {", ".join(map(str, rows))}'
        f"{f' for {condition}' if condition else ''}. Keep one, or add the column that tells them"
        " apart to factors=."
        for (item, condition), rows in rows_of.items()
        if len(rows) > 1
    ]
    if odd_levels := list(_odd_levels(origin, cells, levels)):
        return odd_levels + repeated
    conditions = list(map(described, conditions_of(levels)))
    return repeated + [
        f'{origin}: item "{item}" has no row for {condition}. Add it, or remove the item.'
        for item in dict.fromkeys(cell.item for cell in cells.values())
        for condition in conditions
        if (item, condition) not in rows_of
    ]


def _odd_levels(
    origin: str, cells: Mapping[int, DesignCell], levels: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """Factors that are not crossed with the items, and levels that look like slips."""
    n_items = len({cell.item for cell in cells.values()})
    for factor, its_levels in levels.items():
        rows_with: dict[str, dict[str, int]] = defaultdict(dict)  # by level and item
        for number, cell in cells.items():
            rows_with[cell.levels[factor]][cell.item] = number
        if len(its_levels) > 1 and sum(map(len, rows_with.values())) == n_items:
            first = next(iter(cells.values()))
            yield (
                f'{origin}: each item has one level of {factor}, as item "{first.item}" has'
                f" {first.levels[factor]}, so its levels cannot be paired by item. Check item=. If"
                " the factor does vary between items, leave it out of factors=."
            )
            continue
        for level, rows in rows_with.items():
            if len(rows) * 3 <= n_items:
                item, number = next(iter(rows.items()))
                yield (
                    f'{origin}, row {number}: item "{item}" has {factor}={level}, as only'
                    f" {len(rows)} of {n_items} items have. Check its spelling, or give every item"
                    " that level."
                )
