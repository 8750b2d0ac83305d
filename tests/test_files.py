"""Stimulus sets and pair files, as people save them."""

import csv
import io

import pytest

from gps_metrics import CircuitError, Pair, load_pairs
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
    "capitals": lambda text: text.partition("\n")[0].title().replace("_", " ") + "\n" + text.partition("\n")[2],
}
PAIRS = 'id,clean,corrupted,answer,foil,note\na,"Ann, to","Bob, to",Ann,Bob,x\nb,in 13,in 14,02,00,y\n'


@pytest.mark.parametrize("saved_as", SAVED_AS.values(), ids=SAVED_AS)
def test_stimuli_read_the_same_however_they_are_saved(stimulus_folder, saved_as):
    clean = load_stimuli(stimulus_folder)
    for path in stimulus_folder.glob("*.csv"):
        path.write_bytes(saved_as(path.read_text()).encode())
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
        (b"clean,answer\na,b", "no row names the columns"),
        (b"clean,corrupted,answer,foil\n", "no rows"),
        (b"clean,corrupted,answer,foil\na,b,c", "row 2: foil is empty"),
        (b"clean,corrupted,answer,foil\na, too,b,c,d", "row 2: it has more cells"),
        (b'clean,corrupted,answer,foil\na,b,c,"d\ne,f,g,h\n', "quotation marks"),
    ],
)
def test_a_bad_pair_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(CircuitError, match=message):
        load_pairs(tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("items.csv", "young captain steered", "old captain steered", 'row 6: the twin differs .* before "captain"'),
        ("items.csv", "dev,adjective,man", "test,adjective,man", 'row 2: the split is "test"'),
        ("items.csv", "dev,adjective,man", "dev,adjective,men", 'row 2: "men" occurs 0 times'),
        ("items.csv", "old man the boat.", "old man the boat", "row 2: .* a final stop"),
        ("items.csv", "holdout,adjective,fund", "holdout,adjective,man", '"man" is in both dev and holdout'),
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
