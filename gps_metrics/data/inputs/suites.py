"""SyntaxGym's test suites (Gauthier et al. 2020): items in several conditions, and predictions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.files import parse_json, read_text, validated
from gps_metrics.data.inputs.formulas import Formula, FormulaRegion
from gps_metrics.data.inputs.pairs import RESERVED_POSITIONS, Pair, Span


class _RegionEntry(BaseModel):
    region_number: int
    content: str


class _ConditionEntry(BaseModel):
    condition_name: str
    regions: list[_RegionEntry]


class _ItemEntry(BaseModel):
    item_number: int | str
    conditions: list[_ConditionEntry]


class _MetaEntry(BaseModel):
    name: str = ""
    metric: Literal["sum"] = "sum"


class _SuiteFile(BaseModel):
    meta: _MetaEntry = _MetaEntry()
    region_meta: dict[int, str] = {}
    predictions: list[str | dict[str, Any]] = []
    items: list[_ItemEntry] = Field(min_length=1)


class SuiteSentence(NamedTuple):
    """One item in one condition, and where each of its numbered regions is. Some are empty."""

    text: str
    regions: dict[int, Span]

    def span_of(self, region: FormulaRegion) -> Span:
        """The characters of a region that a formula names."""
        return Span(0, len(self.text)) if region.number is None else self.regions[region.number]


@dataclass(frozen=True, repr=False)
class Suite:
    """What `load_suite` gives.

    `items` has each item's sentence by condition, and `regions` each region's name by its number.
    """

    name: str
    path: Path
    regions: Mapping[int, str]
    predictions: Sequence[Formula]
    items: Mapping[str, Mapping[str, SuiteSentence]]

    @property
    def conditions(self) -> list[str]:
        """The conditions' names, in the file's order."""
        return list(dict.fromkeys(name for item in self.items.values() for name in item))

    def pairs(self, clean: str, corrupted: str | None = None) -> list[Pair]:
        """A pair for each item, of its sentences in those two conditions.

        The item's number is its id, and each region is a position under its name.
        """
        conditions = [clean] if corrupted is None else [clean, corrupted]
        for condition in set(conditions) - set(self.conditions):
            raise CircuitError(
                f'{self.path}: it has no condition "{condition}". '
                f"Use one of: {', '.join(self.conditions)}."
            )
        if clean == corrupted:
            raise CircuitError(f'{self.path}: both conditions are "{clean}". Name two that differ.')
        raise_all(
            [
                f'{self.path}, item {item}: it lacks the condition "{condition}". Add it.'
                for item, sentences in self.items.items()
                for condition in conditions
                if condition not in sentences
            ]
        )
        return [self._pair(item, conditions) for item in self.items]

    def _pair(self, item: str, conditions: list[str]) -> Pair:
        first, last = (self.items[item][conditions[index]] for index in (0, -1))
        positions = {
            name: (first.regions.get(number, Span(0, 0)), last.regions.get(number, Span(0, 0)))
            for number, name in self.regions.items()
        }
        corrupted = last.text if len(conditions) == 2 else None
        pair = Pair(first.text, corrupted, id=item, positions=positions)
        return pair.with_names(*conditions)._noting(origin=f"{self.path}, item {item}")

    def __repr__(self) -> str:
        return (
            f"<Suite {self.name}: {len(self.items)} items; conditions {', '.join(self.conditions)};"
            f" regions {', '.join(self.regions.values())}>"
        )


def load_suite(path: str | Path) -> Suite:
    """Read the SyntaxGym JSON file at `path`, for `suite_accuracy` or to take pairs from.

    As in SyntaxGym, a sentence is its regions, trimmed and joined by a space, also before a comma.

    A region's surprisal is the sum of its tokens', and 0 if it is empty. One without a name is
    called "region 5". A formula names it as `(5;%condition%)`, and the sentence as
    `(*;%condition%)`, and has 1,000 terms at most.
    """
    path = Path(path).expanduser()
    content = validated(path, parse_json(path, read_text(path)), _SuiteFile)
    raise_all(list(_repeats_and_blanks(path, content.items)))
    items = {
        str(item.item_number): {each.condition_name: _sentence(each) for each in item.conditions}
        for item in content.items
    }
    formulas, problems = [], []
    for number, prediction in enumerate(content.predictions, start=1):
        try:
            formulas.append(_formula(prediction))
        except CircuitError as error:
            problems.append(f"{path}, prediction {number}: {error}")
    raise_all([*problems, *_lacking_regions(path, items, formulas)])
    name = content.meta.name or path.stem
    return Suite(name, path, _region_names(content), formulas, items)


def _formula(prediction: str | dict[str, Any]) -> Formula:
    text = prediction if isinstance(prediction, str) else prediction.get("formula")
    if not isinstance(text, str):
        raise CircuitError('it has no formula. Write it as {"type": "formula", "formula": ...}.')
    return Formula(text)


def _sentence(condition: _ConditionEntry) -> SuiteSentence:
    text, spans = "", {}
    for region in sorted(condition.regions, key=lambda region: region.region_number):
        content = region.content.strip()
        text += " " if text and content else ""
        spans[region.region_number] = Span(len(text), len(text) + len(content))
        text += content
    return SuiteSentence(text, spans)


def _region_names(content: _SuiteFile) -> dict[int, str]:
    """A region without a name of its own is called "region 5"."""
    conditions = [condition for item in content.items for condition in item.conditions]
    numbers = sorted({region.region_number for each in conditions for region in each.regions})
    unusable = {"", *RESERVED_POSITIONS, *_repeated(content.region_meta.values())}
    given = {number: content.region_meta.get(number, "") for number in numbers}
    return {n: f"region {n}" if name in unusable else name for n, name in given.items()}


def _repeated(names: Iterable[object]) -> list[str]:
    return [name for name, count in Counter(map(str, names)).items() if count > 1]


def _repeats_and_blanks(path: Path, items: list[_ItemEntry]) -> Iterator[str]:
    for number in _repeated(item.item_number for item in items):
        yield f"{path}: several items have the number {number}. Give each its own."
    for item in items:
        where = f"{path}, item {item.item_number}:"
        for name in _repeated(condition.condition_name for condition in item.conditions):
            yield f'{where} it has the condition "{name}" twice. Remove one.'
        for condition in item.conditions:
            name = condition.condition_name
            for number in _repeated(region.region_number for region in condition.regions):
                yield f'{where} the condition "{name}" has region {number} twice. Remove one.'
            if not _sentence(condition).text:
                yield f'{where} the condition "{name}" has no text. Fill in its regions.'


def _lacking_regions(
    path: Path, items: Mapping[str, Mapping[str, SuiteSentence]], formulas: Sequence[Formula]
) -> Iterator[str]:
    for item, sentences in items.items():
        where = f"{path}, item {item}: a prediction needs"
        for condition, number in (region for formula in formulas for region in formula.regions):
            if condition not in sentences:
                yield f'{where} the condition "{condition}", which it lacks. Add it, or mend that.'
            elif number is not None and number not in sentences[condition].regions:
                yield (
                    f'{where} region {number}, which the condition "{condition}" lacks. Add it, '
                    "with empty content if it has no words."
                )
