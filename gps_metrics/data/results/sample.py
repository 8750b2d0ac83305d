"""What a result knows of its items besides their values: which are alike, and their columns."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.designs import agreed
from gps_metrics.data.inputs.pairs import Cell, Pair, Side
from gps_metrics.data.inputs.tables.table import label_of
from gps_metrics.data.results.matching import Contents, contents_of, digest, moved

# For each item, a label that it shares with those that it belongs with.
Labels = Mapping[str, str]


class CountedTexts(NamedTuple):
    """For each item: its prompt, what the model gave, and whether that was counted."""

    method: str
    heading: str
    rows: Mapping[str, tuple[str, str, bool]]


@dataclass(frozen=True)
class Sample:
    """Each mapping goes by item, and is empty for a result that was made by hand."""

    contents: Contents = field(default_factory=dict)
    # Items with the same label gave the model the same input: they are one pair, repeated.
    inputs: Labels = field(default_factory=dict)
    # The pairs' `extra` fields, and the other columns of their file.
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # One for each call of `by` that went into the result.
    groupings: tuple[Labels, ...] = ()
    # A digest of each clean prompt, as a circuit remembers those that it was chosen on.
    prompts: Labels = field(default_factory=dict)
    # The items that helped to choose the circuit or the direction that was measured.
    chosen_on: frozenset[str] = frozenset()
    # In a design, each row's item and condition. The rows of an item are not independent.
    cells: Mapping[str, Cell] = field(default_factory=dict)
    # The columns in which the measurements that went into the result have different values.
    differing: frozenset[str] = frozenset()
    # The texts that were counted for the result, which a report shows.
    texts: tuple[CountedTexts, ...] = ()

    @classmethod
    def of(cls, pairs: Mapping[str, Pair], sides: Sequence[Side], answers: bool) -> "Sample":
        """Of an experiment that reads those `sides` of the pairs, and perhaps their `answers`."""
        inputs = {item: _input_of(pair, sides, answers) for item, pair in pairs.items()}
        columns = {item: {**pair._row, **pair.extra} for item, pair in pairs.items()}
        prompts = {item: digest(pair.clean) for item, pair in pairs.items()}
        cells = {item: pair._cell for item, pair in pairs.items() if pair._cell}
        return cls(contents_of(pairs), inputs, columns, prompts=prompts, cells=cells)

    def columns_of(self, item: str) -> dict[str, Any]:
        """The user's columns that are true of the item's value."""
        columns = self.columns.get(item, {})
        return {name: cell for name, cell in columns.items() if name not in self.differing}

    def of_rows(self, rows: Mapping[str, str], constant: Collection[str]) -> "Sample":
        """Of some rows of a design, given as `{new name: row}`, without the `constant` factors."""

        def renamed(by_row: Mapping[str, Any]) -> dict[str, Any]:
            return {name: by_row[row] for name, row in rows.items() if row in by_row}

        cells = renamed(self.cells)
        return Sample(
            inputs=renamed(self.inputs),
            columns=renamed(self.columns),
            groupings=tuple(map(renamed, self.groupings)),
            prompts=renamed(self.prompts),
            chosen_on=frozenset(name for name, row in rows.items() if row in self.chosen_on),
            cells={name: cell.without(constant) for name, cell in cells.items()},
            differing=self.differing,
            texts=self.texts,
        )

    def testing(self, *choices: object) -> "Sample":
        """Of an experiment on those sites or circuits. Those may have been chosen on some items."""
        seen = set[str]().union(*(getattr(each, "_chosen_on", ()) for each in choices))
        if not seen:
            return self
        items = {item for item, prompt in self.prompts.items() if prompt in seen}
        return replace(self, chosen_on=self.chosen_on | items)

    def joined(self, other: "Sample") -> "Sample":
        """Of a result that is computed from two, item by item."""
        if other is self:
            return self
        # Either could be meant: a reordered list, or a list of counterparts that has some of the
        # same pairs.
        for index, others in moved(self.contents, other.contents).items():
            raise CircuitError(
                f"The two measurements have the same pair at different indices ({index} and"
                f" {others}), so it is not clear which belong together. Give the pairs ids, or take"
                " both in the same order."
            )
        differing = self._differing_from(other)
        self._warn_of_other_order(other, differing)
        inputs = self.inputs or other.inputs
        if other.inputs and other.inputs != inputs:
            inputs = {item: digest(own, other.inputs.get(item)) for item, own in inputs.items()}
        new_groupings = [each for each in other.groupings if each not in self.groupings]
        return Sample(
            self.contents,
            inputs,
            self.columns or other.columns,
            (*self.groupings, *new_groupings),
            self.prompts or other.prompts,
            self.chosen_on | other.chosen_on,
            self.cells or other.cells,
            self.differing | other.differing | differing,
            (*self.texts, *(each for each in other.texts if each not in self.texts)),
        )

    def _differing_from(self, other: "Sample") -> set[str]:
        if other.columns is self.columns:
            return set()
        both = [(own, other.columns[i]) for i, own in self.columns.items() if i in other.columns]
        return set[str]().union(*(own.keys() - agreed(own, its).keys() for own, its in both))

    def _warn_of_other_order(self, other: "Sample", differing: Iterable[str]) -> None:
        """Rows that have the same items in two orders were surely meant to be paired by item."""
        for column in (name for name in differing if "item" in str(name).lower()):
            own, its = (
                sorted(label_of(row.get(column)) for row in each.columns.values())
                for each in (self, other)
            )
            if own == its and not self.cells:
                message = (
                    f'The two measurements have the values of "{column}" in different orders, so'
                    " different items are paired, and the interval is wrong. Load the rows with"
                    f' item="{column}" and factors=, and use .contrast.'
                )
                warnings.warn(message, CircuitWarning, stacklevel=2)

    def grouped(self, items: Iterable[str], by: str | Mapping[Any, Any]) -> "Sample":
        """With the items grouped by a column, or by `{item: group}`, in place of other groups."""
        if isinstance(by, Mapping):
            given = {str(item): group for item, group in by.items()}
            given = {row: given.get(cell.item) for row, cell in self.cells.items()} | given
            labels = {item: label_of(given.get(str(item))) for item in items}
        else:
            labels = {item: label_of(self.columns.get(item, {}).get(by)) for item in items}
        for item in (item for item, label in labels.items() if not label):
            if isinstance(by, Mapping):
                raise CircuitError(f'by() has no group for the item "{item}". Give each item one.')
            raise CircuitError(no_column(f'The item "{item}"', by, self.columns.get(item, {})))
        return replace(self, groupings=(labels,))

    def groups(self, items: Sequence[str]) -> list[int]:
        """For each item, the number of its group. Groups are independent of one another.

        Items are in one group if they are repeats, rows of one item of a design, or if any
        grouping puts them together.
        """
        in_design = {row: cell.item for row, cell in self.cells.items()}
        labelings = [
            labels
            for labels in (self.inputs, in_design, *self.groupings)
            if len(set(labels.values())) < len(labels)
        ]
        if not labelings:
            return list(range(len(items)))
        from scipy.cluster.hierarchy import DisjointSet  # pytest loads this module in any project

        together = DisjointSet(items)
        for labels in labelings:
            first_with: dict[str, str] = {}
            for item in filter(labels.__contains__, items):
                together.merge(item, first_with.setdefault(labels[item], item))
        numbers: dict[str, int] = {}
        return [numbers.setdefault(together[item], len(numbers)) for item in items]


def no_column(subject: str, name: Any, columns: Mapping[str, Any]) -> str:
    """The message for a pair that lacks the column to group by."""
    known = ", ".join(str(column) for column, cell in columns.items() if label_of(cell)) or "none"
    return (
        f"{subject} has no {name!r} to be grouped by (its columns: {known}). Give every pair one,"
        f" as a column of its file or as Pair(..., {name}=...)."
    )


def _input_of(pair: Pair, sides: Sequence[Side], answers: bool) -> str:
    read = sorted(set(sides))
    places = [(name, pair.place(name, side)) for name in sorted(pair.positions) for side in read]
    scored = [pair.answer, pair.foil] if answers else []
    return digest([getattr(pair, side) for side in read], *scored, places)
