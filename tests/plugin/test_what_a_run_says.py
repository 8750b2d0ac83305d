"""A run says what it left out and what it was of, and its folder shows no other run."""

import shutil
import subprocess

import pytest
from support.many_claims import views_of
from support.suite import run

CLAIMS = """
    def test_first(claim):
        assert claim({}) > 0

    def test_second(claim):
        {}
        assert claim(1) > 0

    def test_third(claim):
        assert claim(1) > 0
"""


@pytest.mark.parametrize(
    ("first", "second", "args", "untested"),
    [
        (1, "", [], "none"),
        (1, "", ["test_claims.py"], "1 file not collected"),
        (1, "", ["-kfirst"], "3 deselected"),
        (1, "", ["test_claims.py::test_first"], "2 deselected and 1 file not collected"),
        (0, "", ["-x"], "3 not reached"),
        (1, "pytest.exit('stop')", [], "3 not reached"),
        (1, "import os; os._exit(1)", ["-n1", "--circuit-model=m"], "3 not reached"),
    ],
)
def test_it_counts_what_did_not_run(pytester, first, second, args, untested):
    pytester.makepyfile(test_more="def test_more(claim):\n    assert claim(1) > 0")
    source = CLAIMS.format(first, second)
    for view in views_of(pytester, run(pytester, *args, source=source)):
        assert f"Not tested: {untested}." in view


def test_a_selected_claim_that_a_hook_passes_over_is_red(pytester):
    pytester.makeconftest("def pytest_runtest_protocol(item):\n    return 'd' in item.name or None")
    outcome = run(pytester, source=CLAIMS.format(1, ""))
    assert (outcome.exit, "not reached: test_second, test_third" in outcome.output) == (1, True)


def test_control_characters_are_spelt_out_and_huge_items_are_numbers(pytester):
    source = r"""
        TEXT = "a\x1b[2J\x07\x9b\u202eb"

        def test_text(claim):
            claim.disclose(TEXT + "\udce9")
            claim.explain(TEXT)
            assert claim(Measurement({TEXT: 1.0, "b": 2.0}, method=TEXT)) > 5

        def test_reason(claim):
            raise Inconclusive(TEXT)

        @pytest.mark.parametrize("size", [1e300, 1.7e308])
        def test_huge(claim, size):
            huge = Measurement({"a": size, "b": -size / 2})
            claim.plot("Huge", {"a": huge})
            assert claim(huge) > 0
    """
    outcome = run(pytester, "-ra", source=source)
    assert (outcome.exit, outcome.labels("holds")) == (1, {"test_huge"})
    for view in views_of(pytester, outcome):
        assert (set(view) & set("\x1b\x07\x9b\u202e"), "x1b" in view) == (set(), True)
        assert "2.5e+299" in view


def test_a_run_is_refused_a_folder_that_another_is_writing(pytester):
    source = """
        def test_red(claim):
            import subprocess, sys
            other = subprocess.run([sys.executable, "-mpytest", "--circuit-report=out", "-kgreen"])
            assert claim(other.returncode) == 0

        def test_green(claim):
            assert claim(1) > 0
    """
    outcome = run(pytester, source=source)
    assert outcome.claims["test_red"]["value"] == pytest.ExitCode.USAGE_ERROR
    assert "another run is writing its report there" in outcome.output


def test_a_run_that_is_killed_leaves_its_claims_in_a_folder_of_its_own(pytester):
    pytester.makepyfile(CLAIMS.format(1, "import os; os.kill(os.getpid(), 9)"))
    pytester.runpytest_subprocess()
    (summary,) = pytester.path.glob("reports/*/summary.md")
    assert "has 1 problem, given below. Verified: 1 claim holds." in summary.read_text()
    assert "it was killed" in summary.read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="It needs git.")
def test_records_name_the_weights_and_the_suites_commit(pytester, checkpoint):
    def git(*args):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *args]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    source, model = "def test_it(circuit_model, claim): assert claim(1) > 0", str(checkpoint)
    pytester.makepyfile(test_claims=source)
    git("init"), git("add", "test_claims.py"), git("commit", "-mFirst")
    run(pytester, f"--circuit-model={model}", "--snapshot-update")
    outcome = run(pytester, f"--circuit-model={model}", source=f"{source}\n# edited")
    made, commit = outcome.record["provenance"], git("rev-parse", "HEAD")
    baseline = next(pytester.path.glob("baselines/*/*/baseline.json")).read_text()
    assert made["commit"] == f"{commit}+changes"
    for text in (baseline, *views_of(pytester, outcome)[1:]):
        assert (commit in text, made["models"][0]["fingerprint"] in text) == (True, True)
