"""What a suite of its own can tell the report: an introduction, terms, groups, titles, names and
captions.
"""

import html

import pytest
from support.suite import ROOT, run
from support.tiny import tiny_model

from gps_metrics import Pair, patch
from gps_metrics.data.files import read_toml
from gps_metrics.verdicts.baselines.files import KnownMisses

HOOK = """
from gps_metrics import Introduction

def pytest_circuit_introduction():
    return Introduction(title="Agreement", paragraphs=["1. Which heads?"],
            result="main[7]", terms={"foil": "Wrong."})
"""
SUITE = '''
    pytestmark = pytest.mark.circuit_group("Heads", about="Who moves it?")

    @pytest.mark.finding("main")
    @pytest.mark.parametrize("layer", [7])
    def test_main(layer, claim):
        """Layer {layer} carries the {number}."""
        measured = Measurement({"a": 0.163497}, "share")
        claim.name_items({"a": "The keys"})
        claim.attach("heads", [{"wrong": None, "x": 0.5},
            {"wrong": "too low", "x": measured}], flag="wrong")
        claim.plot("Effect", {"row": measured}, caption="One dot a sentence.")
        claim.plot_words("Effect", ["keys"], {"head": [0.163497]})
        assert claim(measured, published=0.2) >= 0.1

    @pytest.mark.circuit_group("Layers")
    def test_grid(circuit_snapshot):
        assert {"L6": [0.163497, 0.3]} == circuit_snapshot(0.1)
'''


def test_all_of_it_reaches_the_views(pytester):
    pytester.makeconftest(HOOK)
    outcome = run(pytester, "--circuit-model=m", source=SUITE)
    page, summary = (
        (pytester.path / "out" / name).read_text() for name in ("report.html", "summary.md")
    )
    assert outcome.claims["main[7]"]["title"] == "Layer 7 carries the {number}"
    for view in (page, summary.replace("\\", "")):
        for text in (
            "Agreement",
            "1. Which heads?",
            "Wrong.",
            "Heads",
            "holds on 1 item: measured 16.3%",
            "figure is 20%",
        ):
            assert text in view
    assert "1\\. Which" in summary
    for text in (
        "Who moves it?",
        "One dot a sentence.",
        "The keys: 16.3%",
        'name="effect"',
        'name="effect-2"',
    ):
        assert text in page
    assert page.index("too low") < page.index(">50%</td>")
    assert "1. L6H1 30%, 2. L6H0 16.3%" in outcome.output
    # Rounded once: by way of five decimals it would be 16.4%.
    assert ("16.4%" in page, "0.163" in page.partition("<table")[0]) == (False, False)


def test_a_slip_in_the_introduction_is_red_and_loses_no_measurement(pytester):
    pytester.makeconftest(HOOK.replace("paragraphs", "paragraph"))
    outcome = run(pytester, "--circuit-model=m", source=SUITE)
    assert (outcome.exit, outcome.verdicts["main[7]"]) == (1, "holds")
    assert "pytest_circuit_introduction failed" in outcome.output


def test_a_slip_in_a_group_names_its_remedy(pytester):
    outcome = run(pytester, "--circuit-model=m", source=SUITE.replace("about=", "abuot="))
    assert (outcome.exit != 0, "circuit_group marker is malformed" in outcome.output) == (
        True,
        True,
    )


def test_results_call_the_prompts_what_the_pairs_do():
    pairs = [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2").with_names("plural", "singular")]
    effect = patch(tiny_model(), pairs, "L1H1", at="last", into="clean", unit="logits")
    assert effect.method == "L1H1@last, from singular into plural"


def test_the_studys_stored_reasons_carry_no_figures():
    files = ROOT.glob("fixtures/baselines/*/*/known_misses.toml")
    reasons = [
        miss.reason for file in files for miss in read_toml(file, KnownMisses).misses.values()
    ]
    assert reasons
    assert [reason for reason in reasons if any(map(str.isdigit, reason))] == []


ANSWERS = """
from gps_metrics import Introduction

def pytest_circuit_introduction():
    statements = {"A head does.": ["head"], "So does an MLP.": ["mlp"], "Layers too.": ["layers"]}
    return Introduction(answers={"What carries it?": statements}, result="head")
"""
EVIDENCE = """
    @pytest.mark.finding("head")
    def test_head(claim):
        claim.disclose("8 of 10 sentences are left out.")
        assert claim(Measurement({"a": 2.0, "b": 3.0}, method="a patch of L3resid")) > 1

    @pytest.mark.finding("mlp")
    @pytest.mark.parametrize("layer", [1, 0])
    def test_mlp(layer, claim):
        assert claim(layer, unit="layers") > 0
"""


def test_the_first_screen_answers_only_as_far_as_the_claims_hold(pytester):
    pytester.makeconftest(ANSWERS)
    run(pytester, source=EVIDENCE)
    page = html.unescape((pytester.path / "out" / "report.html").read_text())
    summary = (pytester.path / "out" / "summary.md").read_text().replace("\\", "")
    for view in (page.partition("</header>")[0], summary):
        for text in (
            'A head does. Not confirmed: "So does an MLP" (mlp[0], measured 0 layers, needs > 0).',
            'Not tested: "Layers too".',
            "holds on 2 items: measured 2.5 logits",
            "8 of 10 sentences are left out.",
        ):
            assert text in view
    terms, _, glossary = page.partition('<details class="glossary">')
    assert ("<dt>logits" in terms, "<dt>residual stream, L5resid" in glossary) == (True, True)
    assert ("<dt>surprisal" in page, "<dt>(known)" in page) == (False, False)


@pytest.mark.parametrize("selection", ["-knot 0", "test_claims.py::test_mlp[1]"])
def test_a_statement_is_not_confirmed_by_only_some_of_its_cases(pytester, selection):
    pytester.makeconftest(ANSWERS)
    assert run(pytester, selection, source=EVIDENCE).exit == 0
    assert 'Not tested: "So does an MLP"' in (pytester.path / "out" / "summary.md").read_text()
