"""What a result knows of its items besides their values: which are alike, and their columns."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.designs import agreed
from gps_metrics.data.inputs.pairs import SIDES, DesignCell, Pair, Side
from gps_metrics.data.inputs.spaces import SPACES
from gps_metrics.data.inputs.tables.table import label_of

# For each item that has no id, and so is named by an index that changes when its list is reordered:
# a digest of its prompts and answers.
Contents = Mapping[str, str]
# For each item, a label that it shares with those that it belongs with.
Labels = Mapping[str, str]
# Inputs that are no item's own.
_DRAWN_ON, _CHOSEN_ON = "the pairs ablated from", "the pairs chosen on"
_ITEM_COLUMN = re.compile(r"item[\W_]*(id|no|nr|num|number|idx|index)?", re.IGNORECASE)


class CountedTexts(NamedTuple):
    """For each item: its prompt, what the model gave, and whether that was counted."""

    method: str
    heading: str
    rows: Mapping[str, tuple[str, str, bool]]
    # What a report calls the texts; and the condition's name and docstring, if it has those.
    name: str
    condition: str
    meaning: str


@dataclass(frozen=True)
class Sample:
    """Each mapping goes by item, and is empty for a result that was made by hand."""

    contents: Contents = field(default_factory=dict)
    # Items with the same label gave the model the same input: one pair, repeated or reversed.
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
    cells: Mapping[str, DesignCell] = field(default_factory=dict)
    # The columns in which the measurements that went into the result have different values.
    differing: frozenset[str] = frozenset()
    # The texts that were counted for the result, which a report shows.
    texts: tuple[CountedTexts, ...] = ()
    # A digest of all that the model was given for the item, and of any other pairs that bear on
    # the result. By these a baseline knows whether it is of the same inputs.
    digests: Labels = field(default_factory=dict)

    @classmethod
    def of(cls, pairs: Mapping[str, Pair], sides: Sequence[Side], answers: bool) -> "Sample":
        """Of an experiment that reads those `sides` of the pairs, and perhaps their `answers`."""
        read = {item: prompts_read(pair, sides, answers) for item, pair in pairs.items()}
        inputs = {item: " ".join(sorted(its)) for item, its in read.items()}
        columns = {item: {**pair._facts.row, **pair.extra} for item, pair in pairs.items()}
        prompts = {item: prompt_digest(pair.clean) for item, pair in pairs.items()}
        cells = {item: pair._facts.cell for item, pair in pairs.items() if pair._facts.cell}
        digests = {item: digest(*its) for item, its in read.items()}
        contents = contents_of(pairs)
        return cls(contents, inputs, columns, prompts=prompts, cells=cells, digests=digests)

    def drawing_on(self, over: Sequence[Pair], column: str | None, in_order: bool) -> "Sample":
        """Of an ablation whose values come from those pairs, perhaps grouped by a `column`."""
        pool = Sample.of({str(n): pair for n, pair in enumerate(over)}, SIDES, answers=False)
        drawn = [(its, pool._cell(item, column)) for item, its in pool.digests.items()]
        own = self.digests
        if column:
            own = {item: digest(its, self._cell(item, column)) for item, its in own.items()}
        whole = digest(drawn if in_order else sorted(drawn))
        return replace(self, digests={**own, _DRAWN_ON: whole})

    def _cell(self, item: str, column: str | None) -> str:
        return label_of(self.columns.get(item, {}).get(column or ""))

    def columns_of(self, item: str) -> dict[str, Any]:
        """The user's columns that are true of the item's value."""
        columns = self.columns.get(item, {})
        return {name: cell for name, cell in columns.items() if name not in self.differing}

    def of_rows(self, rows: Mapping[str, str], constant: Collection[str]) -> "Sample":
        """Of some rows, given as `{new name: row}`, without a design's `constant` factors."""

        def renamed(by_row: Mapping[str, Any]) -> dict[str, Any]:
            return {name: by_row[row] for name, row in rows.items() if row in by_row}

        cells = renamed(self.cells)
        of_no_row = {
            key: self.digests[key] for key in self.digests.keys() & {_DRAWN_ON, _CHOSEN_ON}
        }
        return Sample(
            inputs=renamed(self.inputs),
            columns=renamed(self.columns),
            groupings=tuple(map(renamed, self.groupings)),
            prompts=renamed(self.prompts),
            chosen_on=frozenset(name for name, row in rows.items() if row in self.chosen_on),
            cells={name: cell.without(constant) for name, cell in cells.items()},
            differing=self.differing,
            texts=self.texts,
            digests=renamed(self.digests) | of_no_row,
        )

    def testing(self, *choices: object) -> "Sample":
        """Of an experiment on those sites or circuits. Those may have been chosen on some items."""
        seen = set[str]().union(*(getattr(each, "_chosen_on", ()) for each in choices))
        if not seen:
            return self
        items = {item for item, prompt in self.prompts.items() if prompt in seen}
        digests = _joined_digests(self.digests, {_CHOSEN_ON: digest(sorted(seen))})
        return replace(self, chosen_on=self.chosen_on | items, digests=digests)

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
            self.differing | other.differing | self._differing_from(other),
            (*self.texts, *(each for each in other.texts if each not in self.texts)),
            _joined_digests(self.digests, other.digests),
        )

    def _differing_from(self, other: "Sample") -> set[str]:
        if other.columns is self.columns:
            return set()
        both = [(own, other.columns[i]) for i, own in self.columns.items() if i in other.columns]
        return set[str]().union(*(own.keys() - agreed(own, its).keys() for own, its in both))

    def rows_of_same_items(self, other: "Sample") -> dict[str, str]:
        """For each row, the other's row of its item, if a column has the same items in two orders.

        Otherwise it is empty, and rows meet by their names.
        """
        if self.cells or other.columns is self.columns:
            return {}
        names = map(str, next(iter(self.columns.values()), ()))
        column = next(filter(_ITEM_COLUMN.fullmatch, names), "")
        own, its = (
            {row: label_of(cells.get(column)) for row, cells in each.columns.items()}
            for each in (self, other)
        )
        if own == its or sorted(own.values()) != sorted(its.values()):
            return {}
        row_of_item = {item: row for row, item in its.items()}
        have_ids = len(self.contents) < len(own)
        if have_ids or len(row_of_item) < len(its):
            obstacle = "their ids pair other rows" if have_ids else "an item has several rows"
            raise CircuitError(
                f'The two measurements have the values of "{column}" in different orders, and'
                f" {obstacle}, so it is not clear which belong together. Load the rows with"
                f' item="{column}" and factors=, and use .contrast.'
            )
        return {row: row_of_item[item] for row, item in own.items()}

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


def _joined_digests(own: Labels, other: Labels) -> Labels:
    if own == other:
        return own
    differing = [item for item in own if own[item] != other.get(item, own[item])]
    return {**own, **other} | {item: digest(own[item], other[item]) for item in differing}


def no_column(subject: str, name: Any, columns: Mapping[str, Any]) -> str:
    """The message for a pair that lacks the column to group by."""
    known = ", ".join(str(column) for column, cell in columns.items() if label_of(cell)) or "none"
    return (
        f"{subject} has no {name!r} to be grouped by (its columns: {known}). Give every pair one,"
        f" as a column of its file or as Pair(..., {name}=...)."
    )


def prompts_read(pair: Pair, sides: Sequence[Side], answers: bool) -> list[str]:
    """For each of those prompts, a digest of it, its positions and perhaps its `answers`.

    Those of a pair's reverse are the same, in the other order.
    """

    def of_side(side: Side) -> str:
        places = [(name, pair.place(name, side)) for name in sorted(pair.positions)]
        scored = [pair.answer, pair.foil] if side == "clean" else [pair.foil, pair.answer]
        return digest(getattr(pair, side), places, scored if answers else None)

    return [of_side(side) for side in sorted(set(sides))]


def contents_of(pairs: Mapping[str, Pair]) -> dict[str, str]:
    return {
        item: digest(pair.clean, pair.corrupted, pair.answer, pair.foil)
        for item, pair in pairs.items()
        if pair.id is None
    }


def prompt_digest(prompt: str) -> str:
    """By which a circuit or a direction knows a prompt that it was chosen on, however spaced."""
    return digest(prompt.rstrip(SPACES))


def digest(*content: object) -> str:
    """A short name for some text, which is the same in every process."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]


def moved(first: Contents, other: Contents) -> dict[str, str]:
    """For each of `first` that stands at another index in `other`, that index."""
    places = defaultdict(list)
    for item, content in other.items():
        if first.get(item) != content:
            places[content].append(item)
    now_at = {}
    for item, content in first.items():
        if other.get(item) != content and places[content]:
            now_at[item] = places[content].pop(0)
    return now_at
