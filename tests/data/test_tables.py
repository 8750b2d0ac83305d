"""Headers, workbooks and data frames, and the limits on what a file may hold."""

import csv
import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from gps_metrics import Circuit, CircuitError, CircuitWarning, Pair, load_pairs, load_suite
from gps_metrics.data.inputs.formulas import Formula, FormulaRegion

LONG = "".join(f"{n},ambiguous,Al ate {n}.\n{n},control,Bo ate {n}.\n" for n in range(1, 5))


def loaded(folder, content, name="a.csv", **options):
    (folder / name).write_text(content)
    return load_pairs(folder / name, **options)


@pytest.mark.parametrize(
    ("content", "found"),
    [
        ("item,ambiguity,sentence\n" + LONG, "item, ambiguity, sentence"),
        ("item,ambiguity,sentence\n\n" + LONG, "item, ambiguity, sentence"),
        ("My items\n\nitem,ambiguity,sentence\n" + LONG, "item, ambiguity, sentence"),
        ("item,ambiguity,sentence\n" + LONG.replace("Al", "Al,"), "item, ambiguity, sentence"),
        ("item;kind;text\n1;ambiguous;So, Al, too, ate.\n1;control;Bo ate.", "item, kind, text"),
        ("item,ambiguity,sentence\n1,ambiguous,Al ate.\n1,control,Bo ate.", "item, ambiguity, s"),
        ("item,ambiguity,sentence\n\n1,ambiguous,Al ate.\n1,control,Bo ate.", "item, ambiguity, s"),
        (LONG, ""),
        ("word\nhouse\nclean\nboat\n", "word"),
        ("word,count\nhouse,3\nclean,4\nboat,5\n", "word, count"),
    ],
)
def test_a_cell_with_a_columns_name_does_not_make_its_row_the_header(tmp_path, content, found):
    with pytest.raises(CircuitError, match=f"has {found}.*lacks clean.*columns="):
        loaded(tmp_path, content)


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
@pytest.mark.parametrize("above", ["", "Title\n", "Title,,\n", "Title\n\nSaved,today\n\n"])
def test_the_header_is_found_under_titles(tmp_path, above):
    content = f"{above}item,ambiguity,sentence\n{LONG}"
    assert len(loaded(tmp_path, content, columns={"clean": "sentence"})) == 8


@pytest.mark.parametrize(
    "above", ["Saved,today\n\nBy,us\n\nclean,note", "word,antonym\nbig,small\n\n\nclean,corrupt"]
)
def test_a_header_under_rows_that_are_as_wide_is_warned_of(tmp_path, above):
    with pytest.warns(CircuitWarning, match="row 5 is taken for the header"):
        assert [pair.clean for pair in loaded(tmp_path, f"{above}\nhot,cold")] == ["hot"]


def test_the_header_is_among_the_first_200_rows(tmp_path):
    content = "clean; corrupted\na; b"
    assert loaded(tmp_path, "Title\n" * 199 + content) == [Pair("a", "b")]
    with pytest.raises(CircuitError, match="no row of the first 200 names the columns"):
        loaded(tmp_path, "Title\n" * 200 + content)


@pytest.mark.parametrize(
    ("content", "prompt"),
    [
        ("clean\nIt rained; we left", "It rained; we left"),
        ("Items, second list, final\n\nclean;RT, ms, mean\nSo, Al, too;3,5", "So, Al, too"),
        ("Clean\nclean\tnote\nSo, Al; too\tx", "So, Al; too"),
        ('"id"; "clean"\n"1"; "So; Al"', "So; Al"),
        ("id,clean\n1, NA", " NA"),
    ],
)
def test_the_delimiter_and_the_space_after_it_are_the_headers(tmp_path, content, prompt):
    assert [pair.clean for pair in loaded(tmp_path, content)] == [prompt]


def test_a_number_beside_a_word_gets_its_space_without_a_foil_too(tmp_path):
    (pair,) = loaded(tmp_path, '[{"clean": "It is", "answer": ["four", "4"]}]', "a.json")
    assert pair.answer == (" four", " 4")


def test_a_word_list_keeps_every_word(tmp_path):
    words = loaded(tmp_path, "word\nhouse\nclean\nboat", columns={"clean": "word"})
    assert [pair.clean for pair in words] == ["house", "clean", "boat"]
    counted = loaded(tmp_path, "clean,count\nhouse,1\nclean,2\nboat,3")
    assert [pair.clean for pair in counted] == ["house", "clean", "boat"]
    like_its_header = loaded(tmp_path, "clean\nhouse\nclean\nboat")
    assert [pair.clean for pair in like_its_header] == ["house", "clean", "boat"]


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("clean\nthe house\nclean\na boat", ["the house", "a boat"]),
        ("clean\n小猫睡觉\nclean\n大狗跑", ["小猫睡觉", "大狗跑"]),
        ("clean\nhouse\n\ufeffclean\nboat", ["house", "boat"]),
    ],
)
def test_joined_files_of_one_column_lose_their_second_header(tmp_path, content, prompts):
    assert [pair.clean for pair in loaded(tmp_path, content)] == prompts


def with_splits(*splits):
    return "clean,split\n" + "".join(f"w{n},{split}\n" for n, split in enumerate(splits))


def test_a_row_without_a_split_is_refused_when_one_is_asked_for(tmp_path):
    content = with_splits("dev", "", "holdout", " ")
    with pytest.raises(CircuitError, match=r"row 3: its split is empty.*\n.*row 5: its split is"):
        loaded(tmp_path, content, split="dev")
    assert len(loaded(tmp_path, content)) == 4


def test_a_split_that_is_nearly_the_one_asked_for_gets_advice(tmp_path):
    with pytest.warns(CircuitWarning, match='row 4: its split is "deb"'):
        assert len(loaded(tmp_path, with_splits("dev", "\uff24ev", "deb"), split="dev")) == 2


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
@pytest.mark.parametrize(
    "splits", ["fold1 fold2", "test test_ood", "set_a set_b set_a set_b", "train test", "1.0 2.0"]
)
def test_splits_may_have_any_names(tmp_path, splits):
    names = splits.split()
    kept = loaded(tmp_path, with_splits(*names), split=names[0].removesuffix(".0"))
    assert len(kept) == names.count(names[0])


def test_numbers_that_pandas_saved_with_a_point_are_the_same_items_and_levels(tmp_path):
    design = loaded(tmp_path, "item,dose,clean\n1.0,0.5,a\n1,1.0,b", item="item", factors="dose")
    assert [(pair.id, pair.clean) for pair in design.pairs(dose=(1.0, 0.5))] == [("1", "b")]


def test_json_that_lacks_a_column_lists_those_that_it_has(tmp_path):
    with pytest.raises(CircuitError, match=r"row 1: it has item, text, and lacks clean.*columns="):
        loaded(tmp_path, '[{"item": 1, "text": "a"}]', "a.json")


ROWS = [["ID", "clean", "corrupted", "answer", "foil"], [7, "Ann, to", "Bob, to", "Ann", 12]]
EXPECTED = [Pair("Ann, to", "Bob, to", " Ann", " 12", id="7")]


def workbook(folder, *sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    def format_a_far_cell(book):
        book.worksheets[1].cell(1_000_000, 16_000).number_format = "0.0"

    sheets = [["Notes"]], [["Title"], [], *ROWS, []]
    assert load_pairs(workbook(tmp_path, *sheets, change=format_a_far_cell)) == EXPECTED
    with pytest.raises(CircuitError, match="the sheets Sheet, Sheet1 all have the columns"):
        load_pairs(workbook(tmp_path, ROWS, ROWS))

    def hide(book):
        book.worksheets[1].sheet_state = "hidden"

    assert load_pairs(workbook(tmp_path, ROWS, ROWS, change=hide)) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('<dimension ref="A1:E2"', '<dimension ref="A1:A1"'),  # a size that is wrong
        ("<v>12</v>", "<f>6+6</f><v>12</v>"),  # a formula, with the value that was saved
    ],
)
def test_a_workbook_as_other_programs_save_it(tmp_path, old, new):
    with zipfile.ZipFile(workbook(tmp_path, ROWS)) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert sum(old in part for part in parts.values()) == 1
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    assert load_pairs(tmp_path / "b.xlsx") == EXPECTED


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    rows = [["item", "kind", "clean"], [1, "a", "x"], [None, "b", "y"]]
    path = workbook(tmp_path, rows, change=lambda book: book.active.merge_cells("A2:A3"))
    assert [pair.id for pair in load_pairs(path, item="item", factors="kind")] == ["1/a", "1/b"]


@pytest.mark.parametrize(
    ("value", "number_format"),
    [
        (7, "00"),
        (0.5, "0%"),
        (datetime.date(2020, 5, 1), "d-mmm"),
        (True, ""),
        ("#NAME?", ""),
        ("=D2", ""),
    ],
)
def test_a_cell_that_may_show_other_text_than_it_holds_is_no_answer(tmp_path, value, number_format):
    def put(book):
        book.active["E2"] = value
        book.active["E2"].number_format = number_format or "General"

    with pytest.raises(CircuitError, match=r"row 2: foil is .* which is not text"):
        load_pairs(workbook(tmp_path, ROWS, change=put))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "cannot be read as a workbook"), ("a.parquet", r"pandas\.read_parquet")],
)
def test_a_file_of_another_kind_says_what_to_do(tmp_path, name, message):
    with pytest.raises(CircuitError, match=message):
        loaded(tmp_path, "clean\na", name)


def test_a_data_frame_gives_what_its_file_would():
    frame = pd.DataFrame([ROWS[1], [None] * 5], columns=ROWS[0])  # the gap makes floats of the ids
    with pytest.raises(CircuitError, match="The data frame, row 1: foil is 12, which is not text"):
        load_pairs(frame)
    frame["foil"] = ["12", None]
    assert load_pairs(frame) == EXPECTED
    assert load_pairs(frame.dropna().set_index("ID")) == EXPECTED
    with pytest.raises(CircuitError, match=r"it has ID, text, corr.* lacks clean.*columns="):
        load_pairs(frame.rename(columns={"clean": "text"}))
    with pytest.raises(CircuitError, match="neither a path nor a data frame"):
        load_pairs([{"clean": "a"}])


def test_parquets_lists_are_lists(tmp_path):
    pd.DataFrame([{"clean": "a", "answer": [" b", " c"], "foil": " d"}]).to_parquet(tmp_path / "a")
    assert load_pairs(pd.read_parquet(tmp_path / "a")) == [Pair("a", None, [" b", " c"], " d")]


@pytest.mark.parametrize(
    "header", ["item,disambPosition_0idx,Sentence,x,y", "Question,Option0,Sentence,Option1,y"]
)
def test_saps_apostrophes_are_unescaped_in_its_files_of_one_sentence_to_a_row(tmp_path, header):
    content = f"{header}\n1,1,Al Bo\\'s pie.,Bo\\'s,z"
    (pair,) = loaded(tmp_path, content, columns={"clean": "Sentence"})
    assert pair.clean == "Al Bo's pie."
    assert "Bo's" in pair.extra.values()


def test_in_other_files_they_stay_with_a_warning(tmp_path):
    with pytest.warns(CircuitWarning, match="row 2: .* the model reads the backslash"):
        assert loaded(tmp_path, "clean\nBo\\'s pie.")[0].clean == "Bo\\'s pie."


def test_word_numbers_that_say_so_count_from_zero(tmp_path):
    (pair,) = loaded(tmp_path, "clean,at_0idx\na bc d,1", word_numbers={"verb": "at_0idx"})
    assert (pair.place("verb", "clean").start, pair.place("verb", "clean").end) == (2, 4)


@pytest.mark.parametrize("depth", [150, 900, 200_000])
@pytest.mark.parametrize(
    ("read", "name"),
    [
        (load_pairs, "a.json"),
        (load_pairs, "a.jsonl"),
        (load_suite, "a.json"),
        (Circuit.load, "a.json"),
    ],
)
def test_json_that_is_nested_past_the_limit_is_refused(tmp_path, read, name, depth):
    line = '{"clean": "a", "note": ' + "[" * depth + "]" * depth + "}"
    (tmp_path / name).write_text(line)
    with pytest.raises(CircuitError, match="more than 100 deep"):
        read(tmp_path / name)


def test_json_within_the_limit_is_read(tmp_path):
    note = json.loads("[" * 98 + "]" * 98)
    assert loaded(tmp_path, json.dumps([{"clean": "a", "note": note}]), "a.json")[0].note == note


def test_a_formula_has_at_most_a_thousand_terms():
    def sum_of(n_terms):
        return " + ".join(["(1;%a%)"] * n_terms)

    assert Formula(f"{sum_of(999)} = 1998").holds({FormulaRegion("a", 1): 2.0})
    assert Formula("- " * 3000 + "(1;%a%) > 0").holds({FormulaRegion("a", 1): 2.0})
    with pytest.raises(CircuitError, match="2,001 terms, and the limit is 1,000"):
        Formula(f"{sum_of(2000)} > 0")


@pytest.mark.parametrize("suffix", [".tsv", ".txt"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("n_columns", [1, 2])
def test_tabs_part_the_cells_whatever_commas_the_sentences_have(
    tmp_path, suffix, quoting, index, n_columns
):
    clean = ["The dog ran", '"Go," he said', "When Ann left, Bob cried"]
    if suffix == ".tsv" or n_columns == 2:  # or else nothing says that it is no CSV
        clean.insert(1, "It was tidy, clean, and warm")
    columns = {"clean": clean, "corrupted": [f"{n} dogs ran" for n in range(len(clean))]}
    frame = pd.DataFrame(columns).iloc[:, :n_columns]
    frame.to_csv(path := tmp_path / f"pairs{suffix}", sep="\t", index=index, quoting=quoting)
    if suffix == ".txt" and (n_columns, index, quoting) == (1, False, csv.QUOTE_MINIMAL):
        with pytest.raises(CircuitError, match="Quote text that contains the delimiter"):
            load_pairs(path)
    else:
        assert [pair.clean for pair in load_pairs(path)] == clean
