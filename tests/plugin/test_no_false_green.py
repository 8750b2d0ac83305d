"""Ways in which a run could exit 0, or leave a green report, without having verified its claims."""

import json
import shutil

import pytest
from support.many_claims import field_of, run_each, views_of
from support.suite import run

HOLDS = "def test_holds(claim):\n    assert claim(1) > 0\n"
FALSE = "def test_false(claim):\n    assert claim(0) > 1\n"


def summary(pytester):
    return (pytester.path / "out" / "summary.md").read_text()


@pytest.mark.parametrize(
    ("where", "skip"),
    [
        ("file", "pytest.skip('later', allow_module_level=True)"),
        ("conftest", "pytest.importorskip('no_such')"),
        ("worker", "pytest.importorskip('no_such')"),
    ],
)
def test_claims_that_are_skipped_whole_turn_the_run_red(pytester, skip, where):
    files = (
        {"more/conftest": skip, "more/test_more": FALSE}
        if where == "conftest"
        else {"test_more": f"{skip}\n{FALSE}"}
    )
    pytester.makepyfile(**{name: f"import pytest\n{text}" for name, text in files.items()})
    outcome = run(pytester, *(["-n1"] if where == "worker" else []), source=HOLDS)
    assert outcome.exit == 1
    assert "its claims did not run" in outcome.record["problems"][0]


FIXTURE = "import pytest\n@pytest.fixture\ndef {}: pass\n"


@pytest.mark.parametrize(
    ("conftest", "without_claims", "with_claims"),
    [
        (
            FIXTURE.format("a(circuit_model)") + FIXTURE.format("b(a)"),
            [
                "def test_it(): pass",
                "def make(claim): pass",
                "@pytest.mark.parametrize('claim', ['exp'])\ndef test_it(claim): pass",
                f"from insurance import claim\n{FALSE}",
            ],
            [
                FALSE,
                "from helpers import circuit_model\ndef test_it(circuit_model): pass",
                "def test_it(b): pass",
                "@pytest.mark.finding\ndef test_it(): pass",
            ],
        ),
        (FIXTURE.format("circuit_model(circuit_model)"), [], ["def test_it(circuit_model): pass"]),
        (FIXTURE.format("claim()"), [FALSE], []),
    ],
    ids=["ours", "wrapped", "replaced"],
)
def test_a_skipped_file_counts_only_if_its_tests_are_claims(
    pytester, conftest, without_claims, with_claims
):
    pytester.makeconftest(conftest)
    for n, text in enumerate([*with_claims, *without_claims]):
        pytester.makepyfile(
            **{f"test_{n}": f"import pytest\npytest.importorskip('no_such')\n{text}"}
        )
    outcome = run(pytester, source="def test_other(): pass")
    assert (outcome.exit, bool(outcome.record)) == (bool(with_claims),) * 2
    problems = outcome.record["problems"] if outcome.record else []
    named = [each.partition(":")[0] for each in problems if "its claims did not run" in each]
    assert named == [f"test_{n}.py" for n in range(len(with_claims))]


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


def test_a_finding_without_fixtures_is_on_the_record(pytester):
    finding = "@pytest.mark.finding"
    verdicts = {
        (finding, "assert 1 + 1 == 2"): "passes",
        (finding, "pass"): "fails",
        (f"@pytest.mark.skip\n{finding}", "assert False"): "inconclusive",
        (f"@pytest.mark.xfail\n{finding}", "assert False"): "fails",
        (f"@pytest.mark.xfail(run=False)\n{finding}", "assert False"): "inconclusive",
        (finding, "pytest.xfail('later')"): "inconclusive",
    }
    _, claims = run_each(pytester, verdicts, fixtures="")
    assert field_of(claims, "verdict") == verdicts
    assert [case for case in claims if claims[case]["expected"]] == [(finding, "assert 1 + 1 == 2")]


@pytest.mark.parametrize(
    ("ini", "marker"), [("markers = finding: ours", "finding"), ("", "published")]
)
def test_unless_the_marker_is_the_projects_own(pytester, ini, marker):
    pytester.makeini(f"[pytest]\n{ini}")
    outcome = run(pytester, source=f"@pytest.mark.{marker}\n@pytest.mark.skip\ndef test_it(): pass")
    assert (outcome.exit, outcome.record) == (0, None)
    assert run(pytester, "--circuit-model=m").exit == 1


def test_an_ordinary_test_is_listed_apart_and_verifies_nothing(pytester):
    alone = run(pytester, source="@pytest.mark.finding\ndef test_it():\n    assert 1 + 1 == 2")
    assert (alone.exit, "Verified: none." in alone.output) == (1, True)
    pytester.makepyfile(test_more=HOLDS)
    beside = run(pytester)
    assert beside.exit == 0
    for view in views_of(pytester, beside):
        assert "Verified: 1 claim holds." in view
        assert "1 ordinary test passes, which verifies nothing." in view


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


RETRIED = """
    import collections
    ATTEMPTS = collections.Counter()

    @pytest.fixture
    def attempt(request, claim):
        ATTEMPTS[request.node.name] += 1
        claim.explain(f"attempt {ATTEMPTS[request.node.name]}")
        return ATTEMPTS[request.node.name]

    def test_false(attempt, claim):
        assert claim(0) > 0

    def test_by_chance(attempt, claim):
        assert claim(attempt) > 1

    def test_stopped_once(attempt, claim):
        assert claim(1 / (attempt - 1)) > 0
"""


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["alone", "on a worker"])
def test_a_second_attempt_can_mend_an_error_but_not_a_miss(pytester, workers):
    outcome = run(pytester, "--reruns=2", "--junitxml=junit.xml", *workers, source=RETRIED)
    assert [
        (each["id"], each["expected"], *each["details"]) for each in outcome.record["claims"]
    ] == [
        ("test_false", False, "attempt 3"),
        ("test_by_chance", False, "attempt 2"),
        ("test_stopped_once", True, "attempt 2"),
    ]
    assert "chance decides" in outcome.claims["test_by_chance"]["reason"]
    junit = (pytester.path / "junit.xml").read_text()
    assert (outcome.exit, junit.count("<failure"), "circuit_red" in junit) == (1, 2, False)
    assert run(pytester, "--reruns=2", "-kstopped").exit == 0


def test_a_fixture_that_fails_afterwards_is_in_the_report(pytester):
    source = "@pytest.fixture\ndef guard():\n    yield\n    assert False\n" + HOLDS.replace(
        "(claim)", "(guard, claim)"
    )
    assert "a fixture failed after the claim" in run(pytester, source=source).record["problems"][0]


@pytest.mark.parametrize(
    ("files", "args"),
    [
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


def test_a_run_that_is_not_about_the_claims_leaves_the_report_alone(pytester):
    run(pytester, source=HOLDS + "def test_other(): pass")
    before, listings = summary(pytester), ["--collect-only", "--help", "--markers", "--setup-plan"]
    for args in [*listings, "-kother", "-kother -n1 --circuit-model=m"]:
        pytester.runpytest("--circuit-report=out", *args.split())
        assert summary(pytester) == before, args


def test_a_run_that_is_terminated_keeps_its_finished_claims_and_says_so(pytester):
    stopper = """
def test_stop():
    import os, signal, time
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(9)
"""
    outcome = run(pytester, source=HOLDS + stopper + FALSE, subprocess=True)
    assert (outcome.exit != 0, list(outcome.claims)) == (True, ["test_holds"])
    assert "interrupted" in summary(pytester)


def test_a_file_that_no_run_wrote_is_not_overwritten(pytester):
    run(pytester, source=HOLDS)
    for name in ("summary.md", "report.html", "run.json"):
        own = shutil.copytree(pytester.path / "out", pytester.path / f"docs-{name}") / name
        own.write_text("Our notes")
        outcome = run(pytester, f"--circuit-report={own.parent}")
        assert (outcome.exit, own.read_text()) == (4, "Our notes")
        assert "would be overwritten" in outcome.output
