"""A run's use of a baseline: kept choices, snapshots, known misses, and one that is not there."""

import re

import pytest
from support.many_claims import field_of, run_each
from support.on_record import content, record, stored
from support.suite import run

from gps_metrics import CircuitError

SOURCE = """
    VALUE = {}

    def test_choice(baseline, claim):
        heads = baseline.keep("heads", lambda: [Head(int(VALUE > 0.6), 1)])
        baseline.compare("heads", [Head(int(VALUE > 0.6), 1)])
        assert claim(heads[0].layer) >= 0

    def test_curve(circuit_snapshot):
        assert {{"quoted": [0.0, VALUE]}} == circuit_snapshot(0.03, if_recorded={})
"""
UPDATE = "--snapshot-update"


@pytest.fixture
def at(pytester):
    """Run the suite on a model that measures `value`."""

    def go(value, *args, name="m", if_recorded=False):
        source = SOURCE.format(value, if_recorded)
        return run(pytester, f"--circuit-model={name}", *args, source=source)

    return go


@pytest.fixture
def folder(pytester):
    return pytester.path / "baselines" / "default" / "m"


def test_a_snapshot_has_a_tolerance_and_names_the_cells_outside_it(at, folder):
    recorded = at(0.5, UPDATE, "-ktest_curve", "--circuit-strict")
    assert (recorded.verdicts["test_curve"], recorded.exit) == ("not run", 0)
    assert at(0.52, "--circuit-strict").exit == 0
    drifted = at(0.55)
    assert (drifted.verdicts["test_curve"], drifted.exit) == ("fails", 1)
    assert "quoted is higher at layer 1: 50% -> 55%" in drifted.output
    (folder / "snapshots" / "test_curve.json").unlink()
    missing = at(0.5)
    assert (missing.verdicts["test_curve"], missing.exit) == ("fails", 1)
    assert "The baseline has no snapshot test_curve.json" in missing.output


def test_a_snapshot_is_as_exact_as_its_tolerance_and_may_be_of_a_few_named_heads(pytester):
    def compared(values, *args):
        heads = "{{{0}('L1H3'): 0.1, {0}('L1H1'): {1}, {0}('L3H0'): 0.3}}"
        bodies = [
            f"assert {{'a': [{values[0]}]}} == circuit_snapshot(1e-8)",
            *(
                f"assert {heads.format(as_key, values[1])} == circuit_snapshot(0.03)"
                for as_key in ("str", "parse_site")
            ),
        ]
        return run_each(pytester, bodies, "--circuit-model=m", *args, fixtures="circuit_snapshot")[
            0
        ]

    assert (compared([1e-7, 0.5], UPDATE).exit, compared([1.05e-7, 0.51]).exit) == (0, 0)
    drifted = compared([4e-6, 0.2])
    assert list(drifted.verdicts.values()) == ["fails"] * 3
    assert "measured 3.9e-06, needs <= 1e-08" in drifted.output
    assert "L1H1 lost 30 points: 50% -> 20%" in drifted.output


def test_a_snapshot_beside_a_claim_is_told_as_the_error_that_it_is(pytester, folder):
    record(folder, [], {"test_0": 1})
    body = "claim(1); assert {'a': 1} == circuit_snapshot(1)"
    outcome, _ = run_each(pytester, [body], "--circuit-model=m", fixtures="claim, circuit_snapshot")
    assert (outcome.exit, "Split it in two tests" in outcome.output) == (1, True)


def test_a_recorded_choice_is_used_and_a_fresh_one_reported(at):
    at(0.5, UPDATE)
    outcome = at(0.9, "-ktest_choice")
    assert (outcome.claims["test_choice"]["value"], outcome.exit) == (0, 0)
    note = "a fresh selection of heads adds [L1H1] and drops [L0H1]; the claims use the baseline's"
    assert note in outcome.output


def test_a_model_can_be_held_to_anothers_baseline_and_the_advice_is_a_command_that_runs(at):
    at(0.5, UPDATE, name="old")
    alone = at(0.9)
    assert (alone.verdicts["test_curve"], alone.exit) == ("inconclusive", 1)
    assert "--circuit-baseline=old" in alone.output
    misspelt = at(0.9, "--circuit-baseline=odl")
    assert (misspelt.exit, "on record (old)" in misspelt.output) == (1, True)
    drifted = at(0.9, "--circuit-baseline=old")
    assert drifted.verdicts["test_curve"] == "fails"
    assert "--snapshot-update in place of --circuit-baseline" in " ".join(drifted.output.split())
    assert at(0.9, UPDATE).exit == 0


def test_a_snapshot_may_do_without_a_baseline_if_its_code_says_so(at):
    lenient = at(0.5, if_recorded=True)
    first_line = lenient.output.partition(" circuit claims =")[2].splitlines()[1]
    assert "No snapshot was compared with a baseline (if_recorded=True)." in first_line
    assert (lenient.exit, at(0.5, "--circuit-strict", if_recorded=True).exit) == (0, 1)


def test_but_not_if_the_baseline_is_looked_for_in_the_wrong_place(at, pytester, folder):
    at(0.5, UPDATE)
    for place, sign in [
        ("baselnes", "no such folder"),
        ("baselines/default", "holds no baselines"),
    ]:
        outcome = at(50, f"--circuit-baseline-dir={place}", if_recorded=True)
        assert (outcome.exit, sign in outcome.output) == (1, True)
    if not folder.with_name("M").exists():  # as it does where case is ignored
        outcome = at(50, name="M", if_recorded=True)
        assert (outcome.exit, 'but "m" has' in outcome.output) == (1, True)
    miss = ("@pytest.mark.circuit_miss('m')", "assert claim(0, published=0) > 1")
    args = "--circuit-model=m", "--circuit-baseline-dir=baselnes"
    outcome, claims = run_each(pytester, [miss], *args, fixtures="baseline, claim")
    assert (claims[miss]["expected"], "no such folder" in outcome.output) == (False, True)


def test_nor_if_the_stimulus_set_is_renamed(at, pytester):
    hook = "def pytest_circuit_stimuli():\n    return {}"
    pytester.makeconftest(hook.format(("first", "abc")))
    at(0.5, UPDATE)
    for stimuli, exit in [(("renamed", "abc"), 1), (None, 1), (("something else", "def"), 0)]:
        pytester.makeconftest(hook.format(stimuli))
        outcome = at(50, if_recorded=True)
        assert (outcome.exit, '"first"' in outcome.output) == (exit, exit)


def test_a_known_miss_passes_only_within_its_tolerance(pytester, folder):
    folder.mkdir(parents=True)
    entry = '[misses.test_{}]\nvalue = 0.3\ntolerance = 0.03\nreason = "small"\n'
    (folder / "known_misses.toml").write_text("".join(map(entry.format, range(4))))
    bodies = [f"assert claim(float('{value}')) >= 0.4" for value in (0.33, 0.26, "nan")]
    bodies.append(("@pytest.mark.instrument", "assert claim(0.3) >= 0.4"))
    _, claims = run_each(pytester, bodies, "--circuit-model=m", fixtures="baseline, claim")
    assert list(field_of(claims, "expected").values()) == [True, False, False, False]
    known = run(pytester, "--circuit-model=m", "-ktest_0")
    assert (known.exit, "fails (known)" in known.output, "1 xfailed" in known.output) == (0, 1, 1)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("baseline.json", "{", "", "it is damaged"),
        ("baseline.json", '"format": 1', '"format": 2', "it is in format 2"),
        (
            "baseline.json",
            '"hash": null',
            '"hash": "abc"',
            "recorded before the stimuli were edited",
        ),
        ("snapshots/test_curve.json", "0.5", '"half"', "series.a.0"),
        ("snapshots/test_curve.json", "0.5", "NaN", "series.a.0"),
        ("snapshots/test_curve.json", '"format": 1', '"format": 2', "it is in format 2"),
        ("baseline.json", '"format": 1', '"format": "2"', "is not a format's number"),
        ("baseline.json", '"L0H1"', '"LOH1"', "baseline.json, choices"),
    ],
)
def test_an_unusable_baseline_is_refused_with_the_cause(tmp_path, name, old, new, message):
    record(tmp_path, [], {"test_curve": 0.5}, choices={"head": {"site": "L0H1"}})
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    for updating in (False, True):
        with pytest.raises(CircuitError, match=re.escape(message)):
            stored(tmp_path, updating=updating)


def test_a_run_tells_that_once_and_an_update_leaves_it_as_it_is(at, folder):
    at(0.5, UPDATE)
    (folder / "baseline.json").write_text("{")
    before = content(folder)
    for outcome in (at(0.5), at(0.5, UPDATE)):
        assert (outcome.exit, outcome.output.count("it is damaged")) == (1, 1)
    assert content(folder) == before
