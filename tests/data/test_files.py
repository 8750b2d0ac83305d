"""Stimulus sets and pair files, as people save them."""

import csv
import io
import json

import pytest

from gps_metrics import CircuitError, Pair, Span, load_pairs
from gps_metrics.data.inputs.tables import reading
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import load_stimuli


def rewritten(text, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue()


SAVED_AS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "semicolons": lambda text: rewritten(text, delimiter=";"),
    "tabs": lambda text: rewritten(text, delimiter="\t"),
    "padded": lambda text: rewritten(text, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "quoted": lambda text: rewritten(text, quoting=csv.QUOTE_ALL),
    "title": lambda text: "My sentences\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,\n", 2) + "\n\n",
    "capitals": (
        lambda text: (
            text.partition("\n")[0].title().replace("_", " ") + "\n" + text.partition("\n")[2]
        )
    ),
}
PAIRS = (
    'id,clean,corrupted,answer,foil,note\na,"Ann, to","Bob, to",Ann,Bob,x\nb,in 13,in 14,02,00,y\n'
)


def test_stimuli_read_the_same_however_they_are_saved(stimulus_folder):
    clean = load_stimuli(stimulus_folder)
    for path in stimulus_folder.glob("*.csv"):
        text = path.read_text()
        for way in ("capitals", "semicolons", "title", "bom"):
            text = SAVED_AS[way](text)
        path.write_bytes(text.encode())
    assert load_stimuli(stimulus_folder).hash == clean.hash


@pytest.mark.parametrize("saved_as", [str, *SAVED_AS.values()], ids=["clean", *SAVED_AS])
def test_pairs_read_the_same_however_they_are_saved(tmp_path, saved_as):
    (tmp_path / "pairs.csv").write_bytes(saved_as(PAIRS).encode())
    pairs = load_pairs(tmp_path / "pairs.csv")
    assert pairs == [
        Pair("Ann, to", "Bob, to", " Ann", " Bob", id="a", note="x"),
        Pair("in 13", "in 14", "02", "00", id="b", note="y"),
    ]
    assert pairs[0].note == "x"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PAIRS.encode("utf-16"), "not UTF-8"),
        (b"clean,foil\na,b", "no row names the columns"),
        (b"clean,corrupted,answer,foil\n", "no rows"),
        (b"clean,corrupted,answer,foil\na,b,c", "row 2: foil is empty"),
        (b"clean,corrupted,answer,foil\na, too,b,c,d", "row 2: it has more cells"),
        (b'clean,corrupted,answer,foil\na,b,c,"d\ne,f,g,h\n', "quotation marks"),
        (
            b"id,clean,corrupted,answer,foil\n1,a,b,c,d\n1,e,f,g,h",
            'row 3: row 2 has the id "1" too',
        ),
        (
            b'clean\tcorrupted\tanswer\tfoil\n"a\tb\tc\td\ne"\tf\tg\th',
            "row 2: a quoted cell runs on",
        ),
        (b"clean,corrupted,label\na,b,", "row 2: it has neither an answer nor a label"),
        (
            b"clean,corrupted,answer,foil\na,a,c,d",
            "row 2: the clean and the corrupted prompt are the same",
        ),
        (
            b"clean,corrupted,answer,foil,position:S\na b,a c,c,d,z",
            'row 2: the position "S": "z" occurs 0 times',
        ),
        (
            b"clean,corrupted,answer,foil,position:S\na a,a c,c,d,a",
            'row 2: .* "a" occurs 2 times.*word#2',
        ),
        (b"clean,corrupted,answer,foil,position:S\na a,a c,c,d,a#3", "row 2: .* there is no a#3"),
        (b"clean,corrupted,answer,foil,Clean\na,b,c,d,e", 'the column "clean" occurs twice'),
    ],
)
def test_a_bad_pair_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(CircuitError, match=message):
        load_pairs(tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "items.csv",
            "young captain steered",
            "old captain steered",
            'row 6: the twin differs .* before "captain"',
        ),
        ("items.csv", "dev,adjective,man", "test,adjective,man", 'row 2: the split is "test"'),
        ("items.csv", "dev,adjective,man", "dev,adjective,men", 'row 2: "men" occurs 0 times'),
        ("items.csv", "old man the boat.", "old man the boat", "row 2: .* a final stop"),
        (
            "items.csv",
            "holdout,adjective,fund",
            "holdout,adjective,man",
            '"man" is in both dev and holdout',
        ),
        ("items.csv", "the boat.", "the boat.\0", "row 2: .* a final stop"),
        ("items.csv", "dev,adjective,man", "dev,adjective,", "row 2: The word to find is empty"),
        ("controls.csv", "verb,run", "noun,run", "19 verb controls"),
        ("study.toml", '"{word}" is a', "is a", 'phrasing "post" must hold'),
        ("study.toml", 'word = "lamp"', 'word = "guard"', '"guard" is also asked about'),
        ("study.toml", "dev = 12", "dev = 0", "sample.dev"),
        ("study.toml", "dev = 12", "dev = ", "Mend the TOML"),
        ("study.toml", "format = 1", "format = 2", "in format 2"),
        ("words.toml", "modal = ", "modals = ", "no list for modal"),
    ],
)
def test_bad_stimuli_name_the_place_and_the_cause(stimulus_folder, name, old, new, message):
    path = stimulus_folder / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(CircuitError, match=f"{name}.*{message}"):
        load_stimuli(stimulus_folder)


def test_all_bad_rows_are_reported_at_once(stimulus_folder):
    path = stimulus_folder / "items.csv"
    path.write_text(path.read_text().replace("dev,", "deb,", 3))
    with pytest.raises(CircuitError) as error:
        load_stimuli(stimulus_folder)
    assert str(error.value).count('the split is "deb"') == 3


def loaded(folder, name, content, **options):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_pairs(folder / name, **options)


ROW = {"clean": "Ann, to", "corrupted": "Bob, to", "answer": "Ann", "foil": "Bob"}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", [ROW], {}),
        ("a.jsonl", f"\ufeff{json.dumps(ROW)}\r\n\r\n", {}),
        ("a.tsv", "clean\tcorrupt\tanswer\tfoil\nAnn, to\tBob, to\t Ann\t Bob", {}),
        ("a.csv", ',clean,corrupted,answer,foil\n0,"Ann, to","Bob, to",Ann,Bob', {}),
        (
            "a.csv",
            "Base;Src;answer;foil\nAnn, to;Bob, to;Ann;Bob",
            {"columns": {"clean": "Base", "corrupted": "src"}},
        ),
        (
            "a.json",
            [ROW | {"split": "dev"}, ROW | {"clean": "x", "split": "test"}],
            {"split": "Dev"},
        ),
    ],
)
def test_the_usual_layouts_give_the_same_pair(tmp_path, name, content, options):
    (pair,) = loaded(tmp_path, name, content, **options)
    assert (pair.clean, pair.corrupted, pair.answer, pair.foil) == (
        "Ann, to",
        "Bob, to",
        " Ann",
        " Bob",
    )


def test_auto_circuits_layout(tmp_path):
    prompt = {"clean": "a b", "corrupt": "a c", "answers": [" x", " y"], "wrong_answers": [" z"]}
    (pair,) = loaded(tmp_path, "a.json", {"word_idxs": {"S": 1}, "prompts": [prompt]})
    assert pair == Pair("a b", "a c", [" x", " y"], [" z"], positions={"S": (1, 1)})


def test_a_label_stands_in_for_answers(tmp_path):
    (pair,) = loaded(tmp_path, "a.csv", "clean,corrupted,label\nto 17,to 18,32")
    assert (pair.label, pair.answer) == ("32", ())


@pytest.mark.parametrize(
    ("clean", "answer", "options", "expected"),
    [
        ("to ", "Ann", {}, "Ann"),
        ("to", "Ann", {"leading_space": False}, "Ann"),
        (" in  1", "07", {}, "07"),
    ],
)
def test_prompts_and_digits_stay_as_written(tmp_path, clean, answer, options, expected):
    (pair,) = loaded(
        tmp_path, "a.csv", f"clean,corrupted,answer,foil\n{clean},b,{answer},x", **options
    )
    assert (pair.clean, pair.answer) == (clean, expected)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("met", (Span(4, 7), Span(3, 6))),
        ("Bob#2", (Span(13, 16), Span(12, 14))),
        ("Bob#1|Cy", (Span(8, 11), Span(12, 14))),
    ],
)
def test_a_position_is_a_word_of_the_prompt(tmp_path, cell, expected):
    content = f"clean,corrupted,answer,foil,S\nAnn met Bob. Bob,Al met Bob. Cy,a,b,{cell}"
    assert loaded(tmp_path, "a.csv", content, positions=["S"])[0].positions == {"S": expected}


def test_a_repeated_row_is_only_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="row 2 repeats row 1"):
        assert len(loaded(tmp_path, "a.json", [ROW, ROW])) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps(ROW) + "\n{", "line 2, column 2"),
        ("a.json", [ROW, {"clean": "a"}], "row 2: it lacks corrupted, answer, foil"),
        ("a.json", [ROW | {"answer": 7}], "row 1: answer is 7, which is not text"),
        ("a.json", {"rows": [ROW]}, "no list of rows"),
        ("a.json", '[{"clean": "a", "clean": "b"}]', '"clean" occurs twice'),
    ],
)
def test_bad_json_names_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(CircuitError, match=f"{name}.*{message}"):
        loaded(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.delattr(reading, "read_text")
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(21_000_000)
    with pytest.raises(CircuitError, match=r"21\.0 MB, and the limit is 20"):
        load_pairs(tmp_path / "a.csv")


def test_stimuli_need_no_clear_sentence_split_or_word_lists(stimulus_folder):
    rows = [
        {
            "word": "man",
            "garden_path": "The old man the boat.",
            "twin": "The old man the boy saw fell",
        },
        {
            "word": "plans",
            "garden_path": "The city plans a bridge.",
            "twin": "The city plans failed.",
        },
    ]
    for name in ("items.csv", "words.toml"):
        (stimulus_folder / name).unlink()
    (stimulus_folder / "items.json").write_text(json.dumps(rows))
    stimuli = load_stimuli(stimulus_folder)
    assert [item.split for item in stimuli.items] == ["dev", "holdout"]
    pair = Prompts(stimuli).pairs(stimuli.items)[0]
    spans = zip((pair.clean, pair.corrupted), pair.positions["disambiguating"], strict=True)
    assert [text[span.start : span.end] for text, span in spans] == ["boat", "boy"]


def test_joined_files_repeat_their_header(tmp_path):
    header = "clean,corrupted,answer,foil\n"
    assert [
        pair.clean for pair in loaded(tmp_path, "a.csv", f"{header}a,b,c,d\n\ufeff{header}e,f,g,h")
    ] == ["a", "e"]
