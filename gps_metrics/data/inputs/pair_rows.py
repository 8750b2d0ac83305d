"""From one row of a pair file to its pair."""

import re
from dataclasses import dataclass
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pair_columns import Columns, is_from_sap
from gps_metrics.data.inputs.pairs import (
    Answer,
    Answers,
    Cell,
    Location,
    Pair,
    Span,
    TokenId,
    each_of,
)
from gps_metrics.data.inputs.position_cells import read_place, read_word_number
from gps_metrics.data.inputs.spaces import ends_in_a_letter, for_each, is_a_word, opens_a_word
from gps_metrics.data.inputs.tables.table import Row, label_of, plain, with_nested
from gps_metrics.data.inputs.writing_systems import takes_a_space

_POSITION_COLUMN = re.compile(r"position\s*:\s*(.+)", re.IGNORECASE)
_EMPTY = ("", None)
_BLANK = "{}"
# Columns whose names say more about their prompts than "clean" and "corrupted" do.
_PROMPT_NAMES = {
    "ambiguous": "ambiguous",
    "unambiguous": "unambiguous",
    "sentence_good": "acceptable",
    "sentence_bad": "unacceptable",
}
Places = dict[str, tuple[Location, Location]]


@dataclass(frozen=True)
class RowReader:
    """The last three fields are arguments of `load_pairs`."""

    columns: Columns
    is_json: bool
    leading_space: bool
    token_ids: bool
    prefix: str

    def pair(self, row: Row, shared_places: Any) -> Pair:
        """The row's pair. `shared_places` are positions that the file gives for all its rows."""
        row = _unescaped(row) if is_from_sap(row) else row
        cells = with_nested(row)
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
        for name, place in self._given_places(cells, shared_places, extra).items():
            places[name] = read_place(name, place, prompts[0], prompts[-1])
        places |= self._numbered_words(cells, prompts)

        cell = self._cell(cells)
        default_id = cell.name if cell else None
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
        pair = pair._noting(cell=cell, row={self._name(column): row[column] for column in row})
        return pair.with_names(*(_PROMPT_NAMES.get(plain(column_of[s]), s) for s in sides))

    def _name(self, column: str) -> str:
        return column if self.is_json else plain(column)

    def _cell(self, cells: Row) -> Cell | None:
        if not self.columns.item:
            return None
        by_plain_name = {plain(column): cell for column, cell in cells.items()}
        in_design = [self.columns.item, *self.columns.factors]
        labels = {name: label_of(by_plain_name.get(name)) for name in in_design}
        for name in (name for name, label in labels.items() if not label):
            raise CircuitError(f"{name} is empty. Fill it in, in every row of an item.")
        return Cell(labels.pop(self.columns.item), labels)

    def _answer_and_foil(self, fields: Row, clean: str) -> tuple[Answers, Answers]:
        if "foil" not in fields:
            # An answer alone may be a metric's business, or that of a comprehension question.
            has_answer = fields.get("answer") not in _EMPTY
            if not has_answer and "label" in fields and fields["label"] in _EMPTY:
                raise CircuitError("it has neither an answer nor a label. Fill one in.")
            return self._answers("answer", fields["answer"], clean) if has_answer else (), ()
        answer, foil = (self._answers(field, fields[field], clean) for field in ("answer", "foil"))
        if answer == foil:
            raise CircuitError(f"answer and foil are both {answer!r}. Make them differ.")
        # A number beside a word has lost its space as the word had.
        texts = map(str, [*each_of(answer), *each_of(foil)])
        has_a_word = any(text[0] == " " and is_a_word(text) for text in texts)
        if self.leading_space and has_a_word and ends_in_a_letter(clean):
            return for_each(answer, _spaced_number), for_each(foil, _spaced_number)
        return answer, foil

    def _answers(self, field: str, cell: Any, clean: str) -> Answers:
        if isinstance(cell, list) and cell:
            return tuple(self._answer(field, each, clean) for each in cell)
        return self._answer(field, cell, clean)

    def _answer(self, field: str, cell: Any, clean: str) -> Answer:
        if self.token_ids:
            return _token_id(field, cell)
        text = _text(field, cell, " If it is a token id, pass token_ids=True.")
        gets_space = self.leading_space and text[0].isalpha() and takes_a_space(clean)
        return f" {text}" if gets_space and not opens_a_word(clean) else text

    def _given_places(self, cells: Row, shared_places: Any, extra: Row) -> Row:
        """Each position's cell. The row's own come after those of the whole file, and win."""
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
        by_plain_name = {plain(column): cell for column, cell in cells.items()}
        places |= {name: by_plain_name[plain(name)] for name in self.columns.positions}
        return {name: cell for name, cell in places.items() if cell not in _EMPTY}

    def _numbered_words(self, cells: Row, prompts: list[str]) -> Places:
        by_plain_name = {plain(column): cell for column, cell in cells.items()}

        def word(name: str, column: str, prompt: str) -> Span:
            first = 0 if column.endswith("_0idx") else 1  # as SAP marks those
            return read_word_number(name, by_plain_name[column], prompt, first)

        return {
            name: (word(name, columns[0], prompts[0]), word(name, columns[-1], prompts[-1]))
            for name, columns in self.columns.of_word_numbers(cells).items()
        }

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


def _unescaped(row: Row) -> Row:
    """SAP's apostrophes are escaped for JavaScript. No reader or model saw them so."""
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


def _spaced_number(answer: Answer) -> Answer:
    return f" {answer}" if isinstance(answer, str) and answer[0].isdigit() else answer
