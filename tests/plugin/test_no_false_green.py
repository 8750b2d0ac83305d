"""Ways in which a run could exit 0, or leave a green report, without having verified its claims."""

import json
import shutil
import signal

import pytest
from support.suite import run, with_prelude

HOLDS = "def test_holds(claim):\n    assert claim(1) > 0\n"
FALSE = "def test_false(claim):\n    assert claim(0) > 1\n"
SNAPSHOT = HOLDS + (
    "def test_curve(circuit_model, circuit_snapshot):\n    assert {{'a': [{}]}} =="
    " circuit_snapshot({}, if_recorded=True)"
)


def summary(pytester):
    return (pytester.path / "out" / "summary.md").read_text()


@pytest.mark.parametrize(
    "skip", ["pytest.importorskip('no_such')", "pytest.skip('later', allow_module_level=True)"]
)
@pytest.mark.parametrize("where", ["file", "conftest", "only file", "worker"])
def test_claims_that_are_skipped_whole_turn_the_run_red(pytester, skip, where):
    files = (
        {"more/conftest": skip, "more/test_more": FALSE}
        if where == "conftest"
        else {"test_more": f"{skip}\n{FALSE}"}
    )
    pytester.makepyfile(**{name: f"import pytest\n{text}" for name, text in files.items()})
    source = "def test_other(): pass" if where == "only file" else HOLDS
    outcome = run(
        pytester, *["-n1"] * (where == "worker"), source=source, subprocess=where == "worker"
    )
    assert outcome.exit == 1
    assert "its claims did not run" in outcome.record["problems"][0]


FIXTURE = "import pytest\n@pytest.fixture\ndef {}: pass\n"


@pytest.mark.parametrize(
    ("conftest", "skipped", "has_claims"),
    [
        ("", "def test_it(): pass", False),
        ("", "def make(claim): pass", False),
        ("", "@pytest.mark.parametrize('claim', ['exp'])\ndef test_it(claim): pass", False),
        (FIXTURE.format("claim()"), FALSE, False),
        ("", "from helpers import circuit_model\ndef test_it(circuit_model): pass", True),
        ("", f"from insurance import claim\n{FALSE}", False),
        (FIXTURE.format("circuit_model(circuit_model)"), "def test_it(circuit_model): pass", True),
        (FIXTURE.format("a(circuit_model)") + FIXTURE.format("b(a)"), "def test_it(b): pass", True),
        ("", "@pytest.mark.finding\ndef test_it(): pass", True),
    ],
)
def test_a_skipped_file_counts_only_if_its_tests_are_claims(
    pytester, conftest, skipped, has_claims
):
    pytester.makeconftest(conftest)
    pytester.makepyfile(test_more=f"import pytest\npytest.importorskip('no_such')\n{skipped}")
    outcome = run(pytester, source="def test_other(): pass")
    assert (outcome.exit, bool(outcome.record)) == (has_claims, has_claims)


def test_an_exit_as_the_session_starts_is_red_too(pytester):
    pytester.makeconftest(
        "import pytest\ndef pytest_sessionstart():\n    pytest.exit('no GPU', returncode=0)"
    )
    assert run(pytester, "--circuit-model=m", source=FALSE).exit == 1


def test_subtests_make_one_claim_which_fails_with_any_of_them(pytester):
    source = """
        @pytest.mark.finding
        @pytest.mark.parametrize("bound", [-1, 0])
        def test_it(subtests, bound):
            for n in range(3):
                with subtests.test(n=n):
                    assert n > bound
    """
    assert [claim["verdict"] for claim in run(pytester, source=source).record["claims"]] == [
        "passes",
        "fails",
    ]


@pytest.mark.parametrize(
    "source",
    [
        HOLDS + "def test_stop():\n    pytest.exit('done', returncode=0)\n" + FALSE,
        "def test_stop():\n    pytest.exit('done', returncode=0)\n" + FALSE,
    ],
    ids=["after a claim", "before any"],
)
def test_so_does_an_exit_with_code_0(pytester, source):
    outcome = run(pytester, source=source)
    assert (outcome.exit, "interrupted" in outcome.record["problems"][0]) == (1, True)


@pytest.mark.parametrize(
    ("marker", "body", "verdict"),
    [
        ("", "assert 1 + 1 == 2", "passes"),
        ("", "pass", "fails"),
        ("@pytest.mark.skip", "assert False", "inconclusive"),
        ("@pytest.mark.xfail", "assert False", "fails"),
        ("@pytest.mark.xfail(run=False)", "assert False", "inconclusive"),
        ("", "pytest.xfail('later')", "inconclusive"),
    ],
)
def test_a_finding_without_fixtures_is_on_the_record(pytester, marker, body, verdict):
    outcome = run(
        pytester, source=f"{HOLDS}{marker}\n@pytest.mark.finding('F1')\ndef test_it():\n    {body}"
    )
    assert (outcome.verdicts["F1"], outcome.exit) == (verdict, verdict != "passes")


@pytest.mark.parametrize(
    ("ini", "marker"), [("markers = finding: ours", "finding"), ("", "published")]
)
def test_unless_the_marker_is_the_projects_own(pytester, ini, marker):
    pytester.makeini(f"[pytest]\n{ini}")
    outcome = run(pytester, source=f"@pytest.mark.{marker}\n@pytest.mark.skip\ndef test_it(): pass")
    assert (outcome.exit, outcome.record) == (0, None)
    assert run(pytester, "--circuit-model=m").exit == 1


def test_a_test_of_a_model_passes_only_if_it_checks_something(pytester, checkpoint):
    source = """
        import functools
        from torch.testing import assert_close as close

        def measure(model):
            return logit_diff(model, PAIRS).value

        def check(model):
            assert measure(model) != 0

        @pytest.fixture
        def checker():
            return lambda model: check(model)

        def test_nothing(circuit_model):
            logit_diff(circuit_model, PAIRS).value > 100

        def test_nothing_in_a_helper(circuit_model):
            measure(circuit_model)

        def test_an_assert(circuit_model):
            assert measure(circuit_model) != 0

        def test_a_helper(circuit_model):
            check(circuit_model)

        def test_a_fixture(circuit_model, checker):
            checker(circuit_model)

        def test_a_wrapped_helper(circuit_model):
            for each in [functools.partial(functools.cache(check), circuit_model)]:
                each()

        def test_a_library(circuit_model):
            close(measure(circuit_model), measure(circuit_model))

        def test_a_refusal(circuit_model):
            with pytest.raises(CircuitError):
                logit_diff(circuit_model, [])

        class TestIt:
            def verify(self, model):
                check(model)

            def test_a_method(self, circuit_model):
                self.verify(circuit_model)
    """
    outcome = run(pytester, f"--circuit-model={checkpoint}", source=source)
    assert (outcome.labels("fails"), len(outcome.labels("passes"))) == (
        {"test_nothing", "test_nothing_in_a_helper"},
        7,
    )


@pytest.mark.parametrize(
    ("folder", "message"),
    [("baselnes", "no such folder"), ("baselines/default", "holds no baselines")],
)
def test_a_mistaken_baseline_folder_hides_no_drift(pytester, checkpoint, folder, message):
    model = f"--circuit-model={checkpoint}"
    run(pytester, model, "--snapshot-update", source=SNAPSHOT.format(0.5, 0.1))
    outcome = run(
        pytester, model, f"--circuit-baseline-dir={folder}", source=SNAPSHOT.format(50, 0.1)
    )
    assert (outcome.exit, message in outcome.output) == (1, True)
    miss = HOLDS + (
        "@pytest.mark.circuit_miss('tiny')\ndef test_it(circuit_model, claim):\n    assert"
        " claim(0) > 1"
    )
    outcome = run(pytester, model, f"--circuit-baseline-dir={folder}", source=miss)
    assert (outcome.exit, message in outcome.output) == (1, True)


@pytest.mark.parametrize(
    ("stimuli", "exit"), [(("renamed", "abc"), 1), (None, 1), (("another", "def"), 0)]
)
def test_nor_does_a_renamed_stimulus_set(pytester, checkpoint, stimuli, exit):
    model, hook = f"--circuit-model={checkpoint}", "def pytest_circuit_stimuli():\n    return {}"
    pytester.makeconftest(hook.format(("first", "abc")))
    run(pytester, model, "--snapshot-update", source=SNAPSHOT.format(0.5, 0.1))
    pytester.makeconftest(hook.format(stimuli))
    outcome = run(pytester, model, source=SNAPSHOT.format(50, 0.1))
    assert (outcome.exit, '"first"' in outcome.output) == (exit, exit)


def test_a_snapshot_is_as_exact_as_its_tolerance(pytester, checkpoint):
    model = f"--circuit-model={checkpoint}"
    run(pytester, model, "--snapshot-update", source=SNAPSHOT.format(1e-7, 1e-8))
    assert [
        run(pytester, model, source=SNAPSHOT.format(now, 1e-8)).exit for now in (1.05e-7, 4e-6)
    ] == [0, 1]
    assert "measured 3.9e-06, needs <= 1e-08" in run(pytester, model).output


@pytest.mark.parametrize(
    ("about", "asked", "runs"),
    [
        ("m@main", "m@main", True),
        ("m@main", "m", True),
        ("m", "m@v2", True),
        ("m@v2", "x=m@v2", True),
        ("m@v2", "m", False),
    ],
)
def test_a_claim_can_be_about_a_revision(pytester, about, asked, runs):
    source = (
        f"{HOLDS}@pytest.mark.circuit_model('{about}')\ndef test_it(baseline, claim):\n    assert"
        " claim(0) > 1"
    )
    assert run(pytester, f"--circuit-model={asked}", source=source).exit == runs


def test_a_fixture_that_fails_afterwards_is_in_the_report(pytester):
    source = "@pytest.fixture\ndef guard():\n    yield\n    assert False\n" + HOLDS.replace(
        "(claim)", "(guard, claim)"
    )
    assert "a fixture failed after the claim" in run(pytester, source=source).record["problems"][0]


@pytest.mark.parametrize(
    ("files", "args"),
    [
        ({"test_claims": "def test_it(claim"}, []),
        ({"test_other": "import no_such"}, []),
        ({"conftest": "import no_such"}, []),
        ({}, ["--no-such-flag"]),
        ({}, ["--circuit-model=x="]),
        ({}, ["-kmisspelt"]),
    ],
)
def test_a_run_that_stops_early_leaves_no_green_summary(pytester, files, args):
    run(pytester, source=HOLDS)
    assert summary(pytester).startswith("**Verified: 1")
    for name, text in files.items():
        pytester.makepyfile(**{name: text})
    assert pytester.runpytest("--circuit-report=out", *args).ret != 0
    assert summary(pytester).startswith("**No finding was tested")
    assert json.loads((pytester.path / "out" / "run.json").read_text())["problems"]


@pytest.mark.parametrize(
    "args",
    [
        ["--collect-only"],
        ["--help"],
        ["--markers"],
        ["--setup-plan"],
        ["-kother"],
        ["-kother", "-n1", "--circuit-model=m"],
    ],
)
def test_a_run_that_is_not_about_the_claims_leaves_the_report_alone(pytester, args):
    run(pytester, source=HOLDS + "def test_other(): pass")
    before = summary(pytester)
    pytester.runpytest("--circuit-report=out", *args)
    assert summary(pytester) == before


@pytest.mark.parametrize(
    ("stop", "finished", "problem"),
    [(signal.SIGTERM, ["test_holds"], "interrupted"), (signal.SIGKILL, ["test_holds"], "killed")],
)
def test_a_run_that_is_stopped_from_outside_says_so(pytester, stop, finished, problem):
    stopper = (
        f"def test_stop():\n    import os, time\n    os.kill(os.getpid(), {int(stop)})\n   "
        " time.sleep(9)\n"
    )
    pytester.makepyfile(test_claims=with_prelude(HOLDS + stopper + FALSE))
    assert pytester.runpytest_subprocess("--circuit-report=out").ret != 0
    record = json.loads((pytester.path / "out" / "run.json").read_text())
    assert [claim["id"] for claim in record["claims"]] == finished
    assert problem in summary(pytester)


@pytest.mark.parametrize("name", ["summary.md", "report.html", "run.json"])
def test_a_file_that_no_run_wrote_is_not_overwritten(pytester, name):
    run(pytester, source=HOLDS)
    own = shutil.copytree(pytester.path / "out", pytester.path / "docs") / name
    own.write_text("Our notes")
    outcome = run(pytester, "--circuit-report=docs")
    assert (outcome.exit, "would be overwritten" in outcome.output, own.read_text()) == (
        4,
        True,
        "Our notes",
    )
