"""A stimulus set: one folder with study.toml, tables of items and controls, and optionally
words.toml.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Formatter
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.files import read_toml
from gps_metrics.data.inputs.pairs import find_word
from gps_metrics.data.inputs.tables.reading import SUFFIXES, read_table
from gps_metrics.data.inputs.tables.table import plain
from gps_metrics.garden_path.positions import require_twin, require_whole_sentence

Reading = Literal["verb", "noun"]
SPLITS = ("dev", "holdout")
READINGS = ("verb", "noun")
CONTROLS_PER_READING = 20
Choices = Annotated[list[str], Field(min_length=1)]


@dataclass(frozen=True)
class Item:
    """A garden path, its twin in which `word` is a noun, and optionally a sentence in which it is
    clearly a verb.
    """

    word: str
    garden_path: str
    twin: str
    clear: str = ""
    split: str = "dev"
    construction: str = ""


@dataclass(frozen=True)
class Control:
    """A sentence in which `word` has one clear reading."""

    sentence: str
    word: str
    reading: Reading


class _TomlTable(BaseModel):
    model_config = ConfigDict(extra="forbid")


class AnswerWords(_TomlTable):
    verb: str
    noun: str


class SampleSizes(_TomlTable):
    dev: PositiveInt
    holdout: PositiveInt


class Study(_TomlTable):
    format: int = 1
    phrasings: dict[str, str] = Field(min_length=1)
    answers: AnswerWords
    sample: SampleSizes
    solved: list[Control]


class Frames(_TomlTable):
    verb: Choices
    noun: Choices
    garden_path: str
    twin: str
    clear: str


class WordLists(_TomlTable):
    frames: Frames
    lists: dict[str, Choices]


@dataclass(frozen=True)
class Stimuli:
    name: str
    study: Study
    items: list[Item]
    controls: list[Control]
    words: WordLists | None

    @property
    def hash(self) -> str:
        """Of the content, so that saving a file another way does not change it."""
        rows = [*map(asdict, self.items), *map(asdict, self.controls)]
        content = json.dumps(
            [self.study.model_dump(), self.words and self.words.model_dump(), rows]
        )
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def split(self, split: str) -> list[Item]:
        return [item for item in self.items if item.split == split]


def load_stimuli(folder: str | Path) -> Stimuli:
    folder = Path(folder)
    if folder.is_file():
        raise CircuitError(
            f"{folder} is a file, and a stimulus set is a folder. Copy fixtures/english-2 under"
            f" another name, and put this file there as items{folder.suffix}, in place of"
            " items.csv."
        )
    study = read_toml(folder / "study.toml", Study)
    words = (
        read_toml(folder / "words.toml", WordLists) if (folder / "words.toml").exists() else None
    )
    items_path, controls_path = _table_named("items", folder), _table_named("controls", folder)
    items = _with_splits(
        _rows(items_path, ["word", "garden_path", "twin"], "clear", "split", "construction")
    )
    controls = _rows(controls_path, ["sentence", "word", "reading"])
    stimuli = Stimuli(
        folder.resolve().name,
        study,
        [Item(**row) for row in items.values()],
        [Control(**row) for row in controls.values()],  # type: ignore[arg-type]
        words,
    )
    raise_all(
        [
            *(f"{folder / 'study.toml'}: {fault}" for fault in _study_faults(stimuli)),
            *(
                f"{folder / 'words.toml'}: {fault}"
                for fault in (_word_faults(words) if words else ())
            ),
            *_item_faults(items_path, dict(zip(items, stimuli.items, strict=True))),
            *_control_faults(controls_path, dict(zip(controls, stimuli.controls, strict=True))),
        ]
    )
    return stimuli


def slots_of(template: str) -> list[str]:
    return [slot for _, slot, _, _ in Formatter().parse(template) if slot is not None]


def _rows(path: Path, columns: list[str], *optional: str) -> dict[int, dict[str, str]]:
    def tidied(name: str, cell: object) -> str:
        text = "" if cell is None else str(cell)
        return (
            text.strip().lower()
            if name in ("split", "reading", "construction")
            else " ".join(text.split())
        )

    table = read_table(path, lambda names: [column for column in columns if column not in names])
    return {
        number: {
            plain(n): tidied(plain(n), cell)
            for n, cell in row.items()
            if plain(n) in [*columns, *optional]
        }
        for number, row in table.rows.items()
    }


def _table_named(name: str, folder: Path) -> Path:
    paths = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
    return next(filter(Path.exists, paths), paths[0])


def _with_splits(rows: dict[int, dict[str, str]]) -> dict[int, dict[str, str]]:
    """Where no row has a split, words go to dev and holdout by turns, so that appending rows moves
    none.
    """
    if any(row.get("split") for row in rows.values()):
        return {number: {"split": ""} | row for number, row in rows.items()}
    turn = {
        word: n
        for n, word in enumerate(dict.fromkeys(row["word"].lower() for row in rows.values()))
    }
    return {
        number: row | {"split": SPLITS[turn[row["word"].lower()] % 2]}
        for number, row in rows.items()
    }


def _study_faults(stimuli: Stimuli) -> Iterator[str]:
    for name, phrasing in stimuli.study.phrasings.items():
        if not re.fullmatch(r"[^{}]*\{sentence\}[^{}]*\{word\}[^{}]*", phrasing):
            yield (
                f'the phrasing "{name}" must hold {{sentence}} and then {{word}}, once each.'
                " Reword it."
            )
    asked = {row.word.lower() for rows in (stimuli.items, stimuli.controls) for row in rows}
    for example in stimuli.study.solved:
        if example.word.lower() in asked:
            yield f'the solved word "{example.word}" is also asked about. Solve another word.'


def _word_faults(words: WordLists) -> Iterator[str]:
    frames = words.frames
    for frame in [*frames.verb, *frames.noun, frames.garden_path, frames.twin, frames.clear]:
        if not re.fullmatch(r"([^{}]|\{\w+\})*", frame) or slots_of(frame).count("word") != 1:
            yield (
                f'the frame "{frame}" must hold {{word}} once, and other slots as {{name}}.'
                " Reword it."
            )
        elif missing := sorted(set(slots_of(frame)) - set(words.lists)):
            yield f'the frame "{frame}" has no list for {", ".join(missing)}. Add it under [lists].'


def _item_faults(path: Path, items: dict[int, Item]) -> Iterator[str]:
    split_of: dict[str, str] = {}
    row_of: dict[str, int] = {}
    for number, item in items.items():
        where = f"{path}, row {number}:"
        if item.split not in SPLITS:
            yield f'{where} the split is "{item.split}". Write dev or holdout.'
        elif split_of.setdefault(item.word.lower(), item.split) != item.split:
            yield f'{where} "{item.word}" is in both dev and holdout. Keep each word to one split.'
        if row_of.setdefault(item.garden_path, number) != number:
            yield f"{where} it repeats row {row_of[item.garden_path]}. Remove one."
        try:
            find_word(item.word, item.twin)
            for sentence in filter(None, [item.garden_path, item.clear]):
                require_whole_sentence(sentence, item.word)
        except CircuitError as error:
            yield f"{where} {error} Reword it."
            continue
        try:
            require_twin(item.garden_path, item.twin, item.word)
        except CircuitError as error:
            yield f"{where} {error}"
    for split in SPLITS:
        if split not in split_of.values():
            yield f"{path}: no item is in {split}. Assign some."


def _control_faults(path: Path, controls: dict[int, Control]) -> Iterator[str]:
    row_of: dict[tuple[str, str], int] = {}
    for number, control in controls.items():
        where = f"{path}, row {number}:"
        if control.reading not in READINGS:
            yield f'{where} the reading is "{control.reading}". Write verb or noun.'
        if (first := row_of.setdefault((control.sentence, control.word), number)) != number:
            yield f"{where} it repeats row {first}. Replace one."
        try:
            find_word(control.word, control.sentence)
        except CircuitError as error:
            yield f"{where} {error} Reword it."
    counts = Counter[str](control.reading for control in controls.values())
    for reading in READINGS:
        if counts[reading] != CONTROLS_PER_READING:
            yield (
                f"{path}: it has {counts[reading]} {reading} controls. The gate needs"
                f" {CONTROLS_PER_READING}."
            )
