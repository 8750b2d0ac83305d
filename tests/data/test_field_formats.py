"""Rows of our own, in the layouts of SyntaxGym, BLiMP, SAP, CounterFact and EAP-IG."""

import json

import pytest
from support.tiny import tiny_model

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Pair,
    Span,
    TokenId,
    load_pairs,
    load_suite,
    patch,
    suite_accuracy,
    surprisal,
    surprisal_of,
)
from gps_metrics.data.inputs.formulas import Formula, FormulaRegion

A, B = "(1;%a%)", "(2;%b-c%)"
BITS = {FormulaRegion("a", 1): 3.0, FormulaRegion("b-c", 2): 5.0, FormulaRegion("a", None): 9.0}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{A} < {B}", True),
        (f"[{A} > {B} ] |  [{B}>{A}]", True),
        (f"[{A} < {B}] & [{B} < {A}]", False),
        (f"{B} - {A} - 1 = 1.0005", True),
        (f"{B} - [{A} - 1] = 1", False),
        (f"(({A} + {B}) < (*;%a%))", True),
        (f"{A} - {B} > -2.5", True),
    ],
)
def test_a_formula_is_parsed_and_judged(text, expected):
    assert Formula(text).holds(BITS) is expected


@pytest.mark.parametrize(
    "text", [f"{A} >", f"[{A} > {B}", A, f"[{A} > {B}] + 1 > 0", "1 > 0", "__import__('os')", ""]
)
def test_a_malformed_formula_is_refused(text):
    with pytest.raises(CircuitError, match="the formula"):
        Formula(text)


def suite_file(folder, formulas=("(3;%plain%) > (3;%cued%)",), change=lambda suite: None):
    def condition(name, *contents):
        regions = [{"region_number": n, "content": c} for n, c in enumerate(contents, start=1)]
        return {"condition_name": name, "regions": regions}

    def item(number):
        start, verb = f"w{number} w4", f" w{number + 1} w7"
        conditions = [condition("plain", start, "", verb), condition("cued", start, "w5", verb)]
        return {"item_number": number, "conditions": conditions}

    suite = {
        "meta": {"name": "ours", "metric": "sum"},
        "region_meta": {"1": "start", "2": "cue", "3": "verb"},
        "predictions": [{"type": "formula", "formula": formula} for formula in formulas],
        "items": [item(number) for number in range(20, 10, -1)],
    }
    change(suite)
    (folder / "suite.json").write_text(json.dumps(suite))
    return folder / "suite.json"


def test_a_suite_is_judged_item_by_item_and_gives_pairs(tmp_path):
    formulas = ["(3;%plain%) + (2;%plain%) > (3;%cued%)", "(*;%cued%) < 0"]
    model, suite = tiny_model(), load_suite(suite_file(tmp_path, formulas))
    pairs = suite.pairs("cued", "plain")
    assert (pairs[0].id, pairs[0].clean, pairs[0].corrupted) == (
        "20",
        "w20 w4 w5 w21 w7",
        "w20 w4 w21 w7",
    )
    effect = surprisal(model, pairs, of="verb", on="corrupted") - surprisal(model, pairs, of="verb")
    right = suite_accuracy(model, suite, prediction=0)
    assert list(right.by_item.items()) == list(effect.count(lambda bits: bits > 0).by_item.items())
    assert 0 < right.value < 10
    counts = f"as 0 of 10 do.*prediction=0 gives {right.value}, prediction=1 gives 0"
    with pytest.warns(CircuitWarning, match=counts):
        assert suite_accuracy(model, suite).value == 0
    assert suite_accuracy(model, suite, prediction="all").value == 0
    patched = patch(
        model, pairs, "L1resid", at="before verb", unit="raw", metric=surprisal_of("verb")
    )
    assert "from cued into plain" in patched.method
    with pytest.raises(
        CircuitError, match=r'suite\.json, item 20: "cue" is empty in the corrupted'
    ):
        patch(model, pairs, "L1resid", at="cue", metric=surprisal_of("verb"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["predictions"].append("(3;%plain%) >> 1"), "prediction 2: .* cannot go on"),
        (lambda s: s["items"][1]["conditions"][1]["regions"].pop(), 'item 19: .* region 3.*"cued"'),
        (lambda s: s["items"][1]["conditions"].pop(), 'item 19: .* the condition "cued"'),
        (lambda s: s["items"].append(s["items"][0]), "several items have the number 20"),
        (lambda s: s["meta"].update(metric="max"), "meta.metric"),
        (lambda s: s.pop("items"), "items"),
    ],
)
def test_a_bad_suite_names_the_file_the_item_and_the_cause(tmp_path, change, message):
    with pytest.raises(CircuitError, match=f"suite.json.*{message}"):
        load_suite(suite_file(tmp_path, change=change))


def loaded(folder, name, content, **options):
    lines = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    (folder / name).write_text(lines, encoding="utf-8")
    return load_pairs(folder / name, **options)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_blimp_is_judged_by_whole_sentences(tmp_path, name):
    rows = [
        {"sentence_good": f"w3 w{n}", "sentence_bad": "w3 w4", "UID": "x"} for n in range(5, 25)
    ]
    model, pairs = tiny_model(), loaded(tmp_path, name, rows)
    margin = surprisal(model, pairs, on="corrupted") - surprisal(model, pairs)
    assert suite_accuracy(model, pairs) == margin.count(lambda bits: bits > 0)
    assert 0 < suite_accuracy(model, pairs).value < 20


def words_at(pair, name):
    spans = zip((pair.clean, pair.corrupted), pair.positions[name], strict=True)
    return [text[span.start : span.end] for text, span in spans]


SAP = """item,disambPositionUnamb,unambiguous,disambPositionAmb,ambiguous,Answer
1,6,"As Al ate, Bo\\'s pie cooled.",6,As Al ate Bo\\'s pie cooled.,0
2,5,We knew that it left early.,4,We knew it left early.,1
"""


def test_sap_has_its_disambiguating_words(tmp_path):
    first, second = loaded(tmp_path, "a.csv", SAP, prefix=" ")
    assert first.clean == " As Al ate Bo's pie cooled."
    assert words_at(first, "critical") + words_at(second, "critical") == [
        *["cooled."] * 2,
        *["left"] * 2,
    ]
    with pytest.raises(CircuitError, match=r"row 3: .* is '9'.* the words 1 to 6"):
        loaded(tmp_path, "a.csv", SAP.replace("2,5,", "2,9,"))


def test_any_file_can_number_its_words(tmp_path):
    content = "clean,corrupted,Word\na b c,a d e,2.0"
    (pair,) = loaded(tmp_path, "a.csv", content, word_numbers={"verb": "Word"})
    assert words_at(pair, "verb") == ["b", "d"]


def test_nested_keys_and_a_subject(tmp_path):
    fact = {
        "prompt": "{} lies in",
        "subject": "Oslo",
        "true": {"str": "Norway"},
        "new": [{"str": "Peru"}],
    }
    columns = {"clean": "fact.prompt", "answer": "fact.true.str", "foil": "fact.new.0.str"}
    with pytest.warns(CircuitWarning, match='columns={"subject"'):
        loaded(tmp_path, "a.json", [{"fact": fact}], columns=columns)
    (pair,) = loaded(
        tmp_path, "a.json", [{"fact": fact}], columns=columns | {"subject": "fact.subject"}
    )
    assert (pair.clean, pair.corrupted, pair.answer, pair.foil) == (
        "Oslo lies in",
        None,
        " Norway",
        " Peru",
    )
    assert pair.place("subject", "clean") == Span(0, 4)


@pytest.mark.parametrize(
    "content", ['clean\n"a, b"\nc', 'Clean,\nclean,note\n"a, b",\nc,', "clean;note\na, b;\nc;"]
)
def test_prompts_need_no_corrupted_side(tmp_path, content):
    pairs = loaded(tmp_path, "a.csv", content)
    assert [(pair.clean, pair.corrupted) for pair in pairs] == [("a, b", None), ("c", None)]


IDS = "clean,corrupted,correct_idx,incorrect_idx\nin 17,in 18,5335,1757.0"


def test_token_ids_are_declared(tmp_path):
    expected = Pair("in 17", "in 18", TokenId(5335), TokenId(1757))
    assert loaded(tmp_path, "a.csv", IDS, token_ids=True) == [expected]
    with pytest.raises(CircuitError, match=r"row 2: answer is 'Ann', which is not a token id"):
        loaded(tmp_path, "a.csv", IDS.replace("5335", "Ann"), token_ids=True)
    with pytest.raises(CircuitError, match="token_ids=True"):
        loaded(tmp_path, "a.jsonl", [{"clean": "a", "answer": 5, "foil": 6}])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (IDS.removesuffix(".0"), {"answer": "correct_idx", "foil": "incorrect_idx"}),
        ("clean,answer,foil\ngave it to,5335,1757", {}),
        ("clean,token,foil\nAnswer:,5335,1757", {"answer": "token"}),
    ],
)
def test_ids_are_never_taken_for_digits_without_a_word(tmp_path, content, columns):
    with pytest.raises(CircuitError, match="token_ids=True or token_ids=False"):
        loaded(tmp_path, "a.csv", content, columns=columns)
    assert loaded(tmp_path, "a.csv", content, columns=columns, token_ids=False)[0].answer == "5335"


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
@pytest.mark.parametrize(
    "row", ["from 1732 to 17,45,07", "123*45=,5535,5545", "The war ended in, 1945, 1939"]
)
def test_digits_that_fit_their_prompt_are_text(tmp_path, row):
    (pair,) = loaded(tmp_path, "a.csv", f"clean,token,foil\n{row}", columns={"answer": "token"})
    assert [pair.answer, pair.foil] == row.split(",")[1:]


@pytest.mark.parametrize(
    "row", ["Two and two is,4,5", "The war ended in,1945,1939", "123 times 45 is,5535,5545"]
)
def test_years_and_sums_after_a_word_are_read_as_written_with_advice(tmp_path, row):
    with pytest.warns(CircuitWarning, match="with no space"):
        (pair,) = loaded(tmp_path, "a.csv", f"clean,answer,foil\n{row}")
    assert [pair.answer, pair.foil] == row.split(",")[1:]


def test_chinese_has_no_spaces_before_answers_or_around_positions(tmp_path):
    content = "clean,corrupted,answer,foil,position:who,position:again\n"
    content += "小猫看见猫在,大狗看见猫在,睡觉,跑,小猫,猫#2|猫"
    (pair,) = loaded(tmp_path, "a.csv", content)
    assert (pair.answer, words_at(pair, "who")) == ("睡觉", ["小猫", "大狗"])
    assert pair.place("again", "clean") == Span(4, 5)
