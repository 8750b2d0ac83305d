"""The three outcomes in every view, --circuit-strict, and JUnit."""

import html
import re
from xml.etree import ElementTree

import pytest
from report_records import claim_of, run_of
from support.suite import run

from gps_metrics.report.terminal import summary
from gps_metrics.verdicts.record import ModelRecord

SUITE = """
    @pytest.mark.instrument
    def test_tool(claim):
        assert claim(0) == 0

    @pytest.mark.finding(gate=True)
    @pytest.mark.circuit_miss("small")
    def test_gate(baseline, claim):
        assert claim(16 if baseline.name == "small" else 20, published=16) >= 18

    def test_found(baseline, claim):
        assert claim(1) > 0

    @pytest.mark.circuit_miss("large")
    def test_missed(baseline, claim):
        assert claim(0, published=0) > 1

    @pytest.mark.circuit_model("huge")
    def test_elsewhere(baseline, claim):
        assert claim(1) > 0
"""
WHY = (
    "The gate (test_gate) fails, so the measure does not work on this model: test_gate measured 16,"
    " needs >= 18."
)
NO_FINDING = (
    "No finding past the gate was tested. Only about the instrument: 1 claim holds. Did not"
    " replicate, as published: 1 known miss. Not tested: 1 about other models and 2 inconclusive"
    f" (as published). Why: {WHY}"
)
VERIFIED = (
    "Verified: 3 claims hold. Did not replicate, as published: 1 known miss. Not tested: 1 about"
    " other models."
)
FAILED = "Failed: 1 claim (test_missed). Verified: 3 claims hold. Not tested: 1 about other models."
STRICT = " Under --circuit-strict, what is on record turns the run red too."


def first_lines(pytester, outcome):
    terminal = outcome.output.partition(" circuit claims =")[2].splitlines()[1]
    markdown = (pytester.path / "out/summary.md").read_text().splitlines()[0]
    page = (
        (pytester.path / "out/report.html").read_text().partition("<body>")[2].partition("</p>")[0]
    )
    return {
        terminal,
        markdown.strip("*").replace("\\", ""),
        html.unescape(re.sub("<.*?>", "", page)).strip(),
    }


@pytest.mark.parametrize(
    ("args", "line", "exit"),
    [
        (["--circuit-model=small"], NO_FINDING, 0),
        (["--circuit-model=large"], VERIFIED, 0),
        (["--circuit-model=other"], FAILED, 1),
        (["--circuit-model=small", "--circuit-strict"], NO_FINDING + STRICT, 1),
        (["--circuit-model=large", "-ocircuit_strict=true"], VERIFIED + STRICT, 1),
    ],
)
def test_every_view_opens_with_the_same_line(pytester, args, line, exit):
    outcome = run(pytester, *args, source=SUITE)
    assert (first_lines(pytester, outcome), outcome.exit) == ({line}, exit)
    assert outcome.output.count(WHY) <= 1


@pytest.mark.parametrize(
    ("model", "selected", "exit"),
    [("large", "found", 0), ("large", "missed", 1), ("small", "found or tool", 1)],
)
def test_strict_is_red_for_each_kind_of_known_outcome_and_for_nothing_else(
    pytester, model, selected, exit
):
    args = [f"--circuit-model={model}", f"-k{selected}"]
    assert (
        run(pytester, *args, source=SUITE).exit,
        run(pytester, *args, "--circuit-strict").exit,
    ) == (0, exit)


def test_a_model_that_verifies_nothing_says_so_beside_one_that_does():
    claims = [claim_of(model="large"), claim_of(model="small", gate=True)]
    record = run_of(claims, [ModelRecord(name=c.model, source=c.model) for c in claims])
    before, _, small = "\n".join(line for line, _ in summary(record)).rpartition("\nsmall")
    assert ["No finding past the gate" in part for part in (before, small)] == [False, True]


def test_claims_about_other_models_are_one_line_and_no_skips(pytester):
    outcome = run(pytester, "--circuit-model=small", source=SUITE)
    assert "Claims about other models, deselected: 1 (huge)" in outcome.output
    assert "1 passed, 1 deselected, 1 xfailed, 2 inconclusive" in outcome.output
    assert "test_elsewhere" not in outcome.claims


HOLDS = "def test_holds(claim):\n    assert claim(1) > 0\n"
FIXTURE = (
    "@pytest.fixture\ndef needed():\n    {}\n@pytest.mark.parametrize('n', [1, 2])\ndef"
    " test_it(needed, n, claim): pass"
)


@pytest.mark.parametrize(
    ("source", "args", "failures"),
    [
        (SUITE, ["--circuit-model=small"], {}),
        (
            SUITE,
            ["--circuit-model=small", "--circuit-strict"],
            {"gate": "16", "found": "gate", "missed": "gate"},
        ),
        (
            "@pytest.mark.finding\ndef test_it(): assert 1",
            [],
            {"problem 1": "nothing was verified"},
        ),
        (
            HOLDS + FIXTURE.format("raise Inconclusive('no \\x1b <gap>')"),
            [],
            {"[1]": "<gap>", "[2]": "<gap>"},
        ),
        (
            HOLDS + FIXTURE.format("raise Inconclusive('no gap')"),
            ["-n1"],
            {"[1]": "no gap", "[2]": "no gap"},
        ),
        (
            HOLDS + FIXTURE.format("raise CircuitError('no model')"),
            [],
            {"[1]": "no model", "[2]": "no model"},
        ),
        (HOLDS + FIXTURE.format("pytest.skip('later')"), [], {"[1]": "later", "[2]": "later"}),
    ],
    ids=["known", "strict", "problem", "inconclusive", "on a worker", "error", "skip"],
)
def test_in_junit_whatever_turns_the_run_red_is_a_failure(pytester, source, args, failures):
    outcome = run(pytester, "--junitxml=junit.xml", *args, source=source, subprocess="-n1" in args)
    (suite,) = ElementTree.parse(pytester.path / "junit.xml").getroot()
    found = {case.get("name"): case.find("failure") for case in suite.iterfind("testcase[failure]")}
    assert (outcome.exit, int(suite.get("failures")), suite.get("errors")) == (
        bool(failures),
        len(failures),
        "0",
    )
    assert int(suite.get("tests")) == len(suite.findall("testcase"))
    for (part, why), (name, failure) in zip(failures.items(), found.items(), strict=True):
        assert part in name
        assert why in failure.get("message") + (failure.text or "")
    assert (
        suite.findall("testcase[failure]/skipped")
        == suite.findall(".//property[@name='circuit_red']")
        == []
    )
