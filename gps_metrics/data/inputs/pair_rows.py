"""From one row of a pair file to its pair: which column is what, and what its cell means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import (
    Answer,
    Answers,
    DesignCell,
    Location,
    Pair,
    Span,
    TokenId,
    find_word,
    occurrences,
)
from gps_metrics.data.inputs.spaces import with_lost_spaces
from gps_metrics.data.inputs.tables.table import NamedCells, label_of, plain, with_nested
from gps_metrics.data.inputs.writing_systems import WORD

# Each field, and the names that it goes by in the files of auto-circuit, BLiMP and SAP.
_FIELDS = {
    "clean": ("sentence_good", "ambiguous"),
    "corrupted": ("corrupt", "sentence_bad", "unambiguous"),
    "answer": ("answers",),
    "foil": ("wrong_answers", "foils"),
    "id": (),
    "split": (),
    "label": (),
}
# Read only where `columns=` names it, since many files have a column of that name for other ends.
_SUBJECT = "subject"
# As in EAP-IG's files, where they are read once token ids are declared.
_ID_COLUMNS = {
    "answer": ("correct_idx", "clean_answer_idx"),
    "foil": ("incorrect_idx", "corrupted_answer_idx"),
}
# By the column of a prompt in the SAP benchmark, the one with its disambiguating word's number.
_SAP_WORD_NUMBERS = {"ambiguous": "disambpositionamb", "unambiguous": "disambpositionunamb"}
# Columns whose names say more about their prompts than "clean" and "corrupted" do.
_PROMPT_NAMES = {
    "ambiguous": "ambiguous",
    "unambiguous": "unambiguous",
    "sentence_good": "acceptable",
    "sentence_bad": "unacceptable",
}

_POSITION_COLUMN = re.compile(r"position\s*:\s*(.+)", re.IGNORECASE)
_NTH_OCCURRENCE = re.compile(r"(?P<word>.+?)\s*#(?P<number>\d+)")
_EMPTY = ("", None)
_BLANK = "{}"

# For each position, its column of word numbers for both prompts, or one for each.
WordNumbers = Mapping[str, str | Sequence[str]]
# For each position, where it is in the clean prompt and in the corrupted one.
Places = dict[str, tuple[Location, Location]]


class PairColumns:
    """The arguments are those of `load_pairs`. Names are compared as `plain` makes them."""

    def __init__(
        self,
        columns: Mapping[str, str],
        positions: Sequence[str],
        word_numbers: WordNumbers,
        token_ids: bool,
        item: str | None = None,
        factors: Sequence[str] = (),
    ) -> None:
        self.item, self.factors = item and plain(item), list(map(plain, factors))
        in_design = [self.item, *self.factors] if self.item else []
        if factors and not item:
            raise CircuitError(
                "factors= is given without item=, so rows cannot be paired. Name the column that an"
                " item's rows share."
            )
        if len(set(in_design)) < len(in_design):
            raise CircuitError("item= and factors= name a column twice. Name each once.")
        for field in set(columns) - {*_FIELDS, _SUBJECT}:
            raise CircuitError(
                f'columns= has the key "{field}". Its keys are among {", ".join(_FIELDS)} and '
                f'{_SUBJECT}, and its values are the file\'s names: columns={{"clean": "prompt"}}.'
            )
        # For each field, the names that its column may have, the preferred one first.
        self._names = {field: [field, *others] for field, others in _FIELDS.items()}
        for field, names in _ID_COLUMNS.items() if token_ids else ():
            self._names[field] = [*names, *self._names[field]]
        # A factor may well be called "ambiguous", and the item "id".
        for field in set(self._names) - {"split", "label"}:
            self._names[field] = [name for name in self._names[field] if name not in in_design]
        self._names |= {field: [plain(name)] for field, name in columns.items()}
        self._asked_for, self.positions = list(columns), positions
        self._word_numbers = {
            name: [plain(each) for each in ([given] if isinstance(given, str) else given)]
            for name, given in word_numbers.items()
        }
        numbered = [column for given in self._word_numbers.values() for column in given]
        self._others = [*positions, *numbered, *in_design]

    @property
    def known(self) -> set[str]:
        """Every name that a header may have for something that is read."""
        return set(map(plain, self._others)).union(*self._names.values())

    def missing(self, names: set[str]) -> list[str]:
        """The columns that are needed, and are not among those `names`."""
        present = {field for field, headings in self._names.items() if names.intersection(headings)}
        answers = ["answer"] if "foil" in present else []
        needed = dict.fromkeys(["clean", *answers, *self._asked_for])
        lacking = [self.name_of(field) for field in needed if field not in present]
        return lacking + [name for name in self._others if plain(name) not in names]

    def name_of(self, field: str) -> str:
        """What a field's column is best called."""
        return next(iter(self._names[field]), field)

    def of_fields(self, row: NamedCells) -> dict[str, str]:
        """For each field that the row has, its column's name as the file spells it."""
        as_written = {plain(column): column for column in row}
        column_of = {}
        for field, names in self._names.items():
            if present := [name for name in names if name in as_written]:
                column_of[field] = as_written[present[0]]
        return column_of

    def of_word_numbers(self, row: NamedCells) -> dict[str, list[str]]:
        """For each position that the row gives by a word's number, its `plain` columns."""
        in_sap = self._of_sap_word_numbers(row)
        return ({"critical": in_sap} if in_sap else {}) | self._word_numbers

    def _of_sap_word_numbers(self, row: NamedCells) -> list[str]:
        """For each prompt, the column with its disambiguating word; none unless it is SAP's row."""
        column_of = self.of_fields(row)
        prompts = [plain(column_of[side]) for side in ("clean", "corrupted") if side in column_of]
        columns = [_SAP_WORD_NUMBERS.get(prompt) for prompt in prompts]
        return list(map(str, columns)) if set(map(plain, row)).issuperset(columns) else []


@dataclass(frozen=True)
class RowReader:
    """The last three fields are arguments of `load_pairs`."""

    columns: PairColumns
    is_json: bool
    leading_space: bool
    token_ids: bool
    prefix: str

    def pair(self, row: NamedCells, shared_places: Any) -> Pair:
        """The row's pair. `shared_places` are positions that the file gives for all its rows."""
        row = _without_saps_escapes(row)
        cells = with_nested(row)
        by_plain_name = {plain(column): cell for column, cell in cells.items()}
        column_of = self.columns.of_fields(cells)
        fields = {field: cells[column] for field, column in column_of.items()}
        sides = [side for side in ("clean", "corrupted") if side in fields]
        prompts = [_text(side, fields[side]) for side in sides]
        places: Places = {}
        if "subject" in fields:
            prompts, places["subject"] = _with_subject(prompts, _text("subject", fields["subject"]))
        if len(set(prompts)) < len(prompts):
            raise CircuitError("the clean and the corrupted prompt are the same. Make them differ.")
        answer, foil = self._answer_and_foil(fields, prompts[0])

        others = [column for column in row if column not in column_of.values()]
        extra = {self._name(column): row[column] for column in others}
        extra |= {field: value for field, value in fields.items() if field in ("split", "label")}
        given_places = self._given_places(cells, shared_places, extra)
        given_places |= {name: by_plain_name[plain(name)] for name in self.columns.positions}
        for name, cell in given_places.items():
            if cell not in _EMPTY:
                places[name] = _read_position(name, cell, prompts[0], prompts[-1])
        for name, columns in self.columns.of_word_numbers(cells).items():
            in_clean = _numbered_word(name, by_plain_name, columns[0], prompts[0])
            places[name] = in_clean, _numbered_word(name, by_plain_name, columns[-1], prompts[-1])

        in_design = self._design_cell(by_plain_name)
        default_id = in_design.name if in_design else None
        pair = Pair(
            self.prefix + prompts[0],
            self.prefix + prompts[1] if "corrupted" in sides else None,
            answer,
            foil,
            id=default_id if fields.get("id") in _EMPTY else str(fields["id"]),
            positions={name: self._after_prefix(name, both) for name, both in places.items()},
            extra=extra,
            literal=not self.leading_space,
        )
        pair = pair._noting(cell=in_design, row={self._name(name): row[name] for name in row})
        return pair.with_names(*(_PROMPT_NAMES.get(plain(column_of[s]), s) for s in sides))

    def _name(self, column: str) -> str:
        return column if self.is_json else plain(column)

    def _design_cell(self, by_plain_name: NamedCells) -> DesignCell | None:
        if not self.columns.item:
            return None
        in_design = [self.columns.item, *self.columns.factors]
        labels = {name: label_of(by_plain_name.get(name)) for name in in_design}
        for name, label in labels.items():
            if not label:
                raise CircuitError(f"{name} is empty. Fill it in, in every row of an item.")
        return DesignCell(labels.pop(self.columns.item), labels)

    def _answer_and_foil(self, fields: NamedCells, clean: str) -> tuple[Answers, Answers]:
        answer: Answers = ()
        foil: Answers = ()
        if "foil" in fields:
            answer, foil = (self._answers(field, fields[field]) for field in ("answer", "foil"))
        elif fields.get("answer") not in _EMPTY:
            # An answer alone may be a metric's business, or that of a comprehension question.
            answer = self._answers("answer", fields["answer"])
        elif "label" in fields and fields["label"] in _EMPTY:
            raise CircuitError("it has neither an answer nor a label. Fill one in.")
        if self.leading_space:
            answer, foil = with_lost_spaces(clean, answer, foil)
        if foil and answer == foil:
            raise CircuitError(f"answer and foil are both {answer!r}. Make them differ.")
        return answer, foil

    def _answers(self, field: str, cell: Any) -> Answers:
        def read(given: Any) -> Answer:
            if self.token_ids:
                return _token_id(field, given)
            return _text(field, given, " If it is a token id, pass token_ids=True.")

        return tuple(map(read, cell)) if isinstance(cell, list) and cell else read(cell)

    def _given_places(self, cells: NamedCells, shared_places: Any, extra: NamedCells) -> NamedCells:
        """The positions that the file itself marks as such. A row's own win over the file's."""
        in_an_object = extra.get("positions") if self.is_json else None
        if not isinstance(shared_places, dict) or not isinstance(in_an_object, dict | None):
            raise CircuitError(
                '"word_idxs" and "positions" map names to places. Write them as objects.'
            )
        places = shared_places | (in_an_object or {})
        for column, cell in cells.items():
            heading = _POSITION_COLUMN.fullmatch(column)
            if heading and (column in extra or not self.is_json):
                places[heading[1]] = cell
        return places

    def _after_prefix(
        self, name: str, places: tuple[Location, Location]
    ) -> tuple[Location, Location]:
        def moved(place: Location) -> Location:
            if isinstance(place, Span):
                return place.shifted(len(self.prefix))
            if self.prefix:
                raise CircuitError(
                    f'the position "{name}" is a token index, which prefix= would put on another '
                    "token. Give it as a word."
                )
            return place

        return moved(places[0]), moved(places[1])


def _without_saps_escapes(row: NamedCells) -> NamedCells:
    """SAP's apostrophes are escaped for JavaScript. No reader or model saw them so."""
    # Only the SAP benchmark's files have these columns, in any of its layouts.
    names = set(map(plain, row))
    has_its_question = names >= {"question", "option0", "option1"}
    if not (has_its_question or any(name.startswith("disambposition") for name in names)):
        return row
    texts = {name: cell for name, cell in row.items() if isinstance(cell, str)}
    return row | {name: text.replace("\\'", "'") for name, text in texts.items()}


def _text(field: str, cell: Any, other_remedy: str = "") -> str:
    if cell in ("", None, []):
        raise CircuitError(f"{field} is empty. Fill it in.")
    if not isinstance(cell, str):
        raise CircuitError(
            f"{field} is {cell!r:.60}, which is not text. Write the text itself: in quotation"
            f" marks, or in a cell or a column of text.{other_remedy}"
        )
    return cell


def _token_id(field: str, cell: Any) -> TokenId:
    # pandas writes a column of whole numbers with ".0" if it ever had a gap.
    number = re.fullmatch(r"\s*(\d+)(?:\.0+)?\s*", str(cell))
    if not number:
        raise CircuitError(
            f"{field} is {cell!r:.60}, which is not a token id. Write a whole number, or leave out "
            "token_ids=True."
        )
    return TokenId(int(number[1]))


def _with_subject(prompts: list[str], subject: str) -> tuple[list[str], tuple[Span, Span]]:
    """The prompts with their blanks filled, and where the subject then stands."""
    if any(prompt.count(_BLANK) != 1 for prompt in prompts):
        raise CircuitError(f'a prompt needs one "{_BLANK}" for its subject. Put one in.')
    spans = [Span(0, len(subject)).shifted(prompt.index(_BLANK)) for prompt in prompts]
    return [prompt.replace(_BLANK, subject) for prompt in prompts], (spans[0], spans[-1])


def _numbered_word(name: str, by_plain_name: NamedCells, column: str, prompt: str) -> Span:
    """The word whose number is in that column, with its punctuation, for the position `name`."""
    cell = by_plain_name[column]
    first = 0 if column.endswith("_0idx") else 1  # as SAP marks those
    words = [Span(*word.span()) for word in re.finditer(r"\S+", prompt)]
    number = re.fullmatch(r"\s*(\d+)(?:[.,]0+)?\s*", str(cell))
    if not (number and 0 <= int(number[1]) - first < len(words)):
        raise CircuitError(
            f'the position "{name}" is {cell!r}, and "{prompt}" has the words {first} to'
            f" {len(words) + first - 1}. Write one of those numbers."
        )
    return words[int(number[1]) - first]


def _read_position(name: str, cell: Any, clean: str, corrupted: str) -> tuple[Location, Location]:
    """Where a cell ("word", "word#2", "one|other" or a token index) points in each prompt."""
    try:
        return _in_both(_one_or_two(cell), clean, corrupted)
    except CircuitError as error:
        raise CircuitError(
            f'the position "{name}": {error} Write a word of the prompt, word#2 for its second '
            "occurrence, or one|other for the clean and the corrupted prompt. Only JSON can give a "
            "token index."
        ) from None


def _one_or_two(cell: Any) -> list[str | int]:
    """What the cell gives for both prompts, or else for each."""
    if isinstance(cell, str) and cell.strip() != "|":
        given: list[Any] = cell.split("|")
    else:
        given = cell if isinstance(cell, list) else [cell]
    if len(given) not in (1, 2) or not all(type(each) in (str, int) for each in given):
        raise CircuitError(f"{cell!r} is not a place.")
    return given


def _in_both(given: list[str | int], clean: str, corrupted: str) -> tuple[Location, Location]:
    in_clean = _find(given[0], clean)
    try:
        return in_clean, _find(given[-1], corrupted)
    except CircuitError:
        # The word that was corrupted is not there to find, but its stand-in has its place.
        stand_in = _stand_in(in_clean, clean, corrupted) if len(given) == 1 else None
        if stand_in is None:
            raise
        return in_clean, stand_in


def _find(given: str | int, prompt: str) -> Location:
    if isinstance(given, int):
        return given
    numbered = _NTH_OCCURRENCE.fullmatch(given.strip())
    if not numbered:
        return find_word(given, prompt)
    word, number = numbered["word"], int(numbered["number"])
    spans = occurrences(word, prompt, at_least=number)
    if not 1 <= number <= len(spans):
        raise CircuitError(
            f'"{word}" occurs {len(spans)} times in "{prompt}", so there is no {given}.'
        )
    return spans[number - 1]


def _stand_in(place: Location, clean: str, corrupted: str) -> Span | None:
    """The other words in the same place, if the prompts line up word for word."""
    clean_words, corrupted_words = list(WORD.finditer(clean)), list(WORD.finditer(corrupted))
    if len(clean_words) != len(corrupted_words) or not isinstance(place, Span):
        return None
    lined_up = list(zip(clean_words, corrupted_words, strict=True))
    starts = {one.start(): other.start() for one, other in lined_up}
    ends = {one.end(): other.end() for one, other in lined_up}
    if place.start not in starts or place.end not in ends:
        return None
    other = Span(starts[place.start], ends[place.end])
    is_same = corrupted[other.start : other.end] == clean[place.start : place.end]
    return None if is_same else other
