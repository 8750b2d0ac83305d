"""A gate that does not hold closes the findings after it, however they are selected."""

import pytest
from support.suite import run, with_prelude

GATE = """
    def test_early(baseline, claim):
        assert claim(1) > 0

    class TestTask:
        @pytest.mark.finding("gate", gate=True)
        def test_gate(self, baseline, claim):
            assert claim(16 if baseline.name == "weak" else 20) >= 18

    def test_beside(baseline, claim):
        assert claim(1) > 0
"""
LATER = """
    def test_later(baseline, claim):
        assert claim(1) > 0

    @pytest.mark.instrument
    def test_tool(baseline, claim):
        assert claim(0) == 0

    @pytest.mark.published
    def test_figure(baseline, claim):
        assert claim(1) > 0

    @pytest.mark.published
    def test_gated_figure(baseline, circuit_gate, claim):
        circuit_gate()
        assert claim(1) > 0

    def test_curve(circuit_snapshot):
        assert {"a": 1} == circuit_snapshot(0.1, if_recorded=True)
"""


@pytest.fixture
def suite(pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile(test_a=with_prelude(GATE), test_b=with_prelude(LATER))
    return pytester


@pytest.mark.parametrize("workers", [[], ["-d", "--tx=2*popen"]], ids=["alone", "on workers"])
def test_it_closes_the_later_findings_of_its_model_and_nothing_else(suite, workers):
    models = ["--circuit-model=weak", "--circuit-model=good"]
    outcome = run(suite, *models, *workers)
    weak = outcome.of("weak")
    assert weak.labels("inconclusive") == {"test_beside", "test_later", "test_gated_figure"}
    assert weak.labels("holds") == {"test_early", "test_tool", "test_figure"}
    assert "gate measured 16, needs >= 18" in weak.claims["test_later"]["reason"]
    assert (outcome.exit, len(outcome.of("good").labels("holds"))) == (1, 7)


@pytest.mark.parametrize(
    ("args", "finding"),
    [
        (["test_b.py::test_later"], "test_later"),
        (["test_a.py::test_beside"], "test_beside"),
        (["test_b.py", "test_a.py", "-klater or TestTask"], "test_later"),
        (["--deselect=test_a.py", "-kgated"], "test_gated_figure"),
        (["test_b.py::test_later", "-n1"], "test_later"),
    ],
)
def test_a_finding_meets_its_gate_however_it_is_selected(suite, args, finding):
    outcome = run(suite, "--circuit-model=weak", "--circuit-model=good", *args)
    assert outcome.of("weak").verdicts == {"gate": "fails", finding: "inconclusive"}
    assert outcome.of("good").verdicts == {"gate": "holds", finding: "holds"}


ONLY_A_GATE = """
    @pytest.mark.{}("gate", gate=True)
    def test_gate(baseline, claim):
        assert claim(0) > 1
"""


@pytest.mark.parametrize(
    ("ini", "folder", "kind"),
    [(None, "tests", "finding"), ("testpaths = quick", "slow", "finding"), ("", ".", "instrument")],
)
def test_a_file_of_gates_comes_first_wherever_it_lies(pytester, ini, folder, kind):
    if ini is not None:
        pytester.makeini(f"[pytest]\n{ini}")
    pytester.mkdir("quick")
    files = {f"{folder}/test_gate": ONLY_A_GATE.format(kind), f"{folder}/test_findings": LATER}
    pytester.makepyfile(**{name: with_prelude(text) for name, text in files.items()})
    outcome = run(pytester, "--circuit-model=m", f"{folder}/test_findings.py::test_later")
    assert outcome.verdicts == {"gate": "fails", "test_later": "inconclusive"}


@pytest.mark.parametrize("way", ["a class's marker", "a link", "--pyargs"])
def test_it_is_met_by_other_ways_to_lay_a_suite_out(pytester, way):
    pytester.makeini("[pytest]\ntestpaths = claims\npythonpath = .")
    folder, gate = pytester.mkpydir("claims"), with_prelude(GATE)
    (folder / "test_b.py").write_text(with_prelude(LATER))
    if way == "a class's marker":
        gate = gate.replace(", gate=True", "")
        gate = gate.replace("class Test", "@pytest.mark.finding(gate=True)\nclass Test")
    if way == "a link":
        (folder / "test_a.py").symlink_to(pytester.path / "shared.py")
    (folder / "test_a.py").write_text(gate)
    args = ["--pyargs", "claims.test_b"] if way == "--pyargs" else ["claims/test_b.py"]
    outcome = run(pytester, "--circuit-model=weak", "-klater", *args)
    assert outcome.verdicts == {"gate": "fails", "test_later": "inconclusive"}


def test_the_last_failures_meet_their_gate_too(suite):
    suite.makepyfile(test_b=with_prelude(LATER.replace("claim(1) > 0", "claim(0) > 1", 1)))
    run(suite, "--circuit-model=good")
    suite.makepyfile(test_a=with_prelude(GATE.replace("else 20", "else 2")))
    outcome = run(suite, "--circuit-model=good", "--lf")
    assert outcome.verdicts == {"gate": "fails", "test_later": "inconclusive"}


def test_a_misspelt_argument_of_the_marker_is_refused(pytester):
    source = ONLY_A_GATE.format("finding").replace("gate=", "gates=")
    assert "has no argument gates=" in run(pytester, source=source).output


def test_a_claim_that_needs_no_gate_runs_alone(suite):
    outcome = run(suite, "--circuit-model=weak", "test_b.py::test_tool")
    assert (outcome.exit, outcome.verdicts) == (0, {"test_tool": "holds"})


def test_what_a_known_miss_of_the_gate_closes_is_known_unless_it_once_had_a_result(suite):
    folder = suite.path / "baselines" / "default"
    run(suite, "--circuit-model=good", "--snapshot-update")
    for name in ("weak", "good"):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "known_misses.toml").write_text(
            '[misses.gate]\nvalue = 16\ntolerance = 0\nreason = "It is too small."'
        )
    assert run(suite, "--circuit-model=weak").exit == 0
    suite.makepyfile(test_a=with_prelude(GATE.replace("else 20", "else 16")))
    assert run(suite, "--circuit-model=good").exit == 1
    assert (
        "has results for 3 claims" in run(suite, "--circuit-model=good", "--snapshot-update").output
    )


def test_a_finding_that_runs_apart_from_its_gate_is_not_verified(suite):
    outcome = run(suite, "--circuit-model=weak", "-n2", "--dist=loadfile")
    assert outcome.verdicts["test_later"] == "inconclusive"


def test_a_null_run_passes_over_it(suite):
    outcome = run(suite, "--circuit-model=weak", "--circuit-null", "-klater or gated")
    assert outcome.verdicts == {"test_later": "holds", "test_gated_figure": "holds"}


def test_to_ask_for_a_gate_where_there_is_none_is_an_error(pytester):
    outcome = run(pytester, "--circuit-model=m", "-kgated", source=LATER)
    assert (outcome.exit, "knows of no gate" in outcome.output) == (1, True)
