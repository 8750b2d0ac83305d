"""Baselines: kept choices, snapshots, known misses, and what --snapshot-update may touch."""

import pytest
from support.suite import run

SOURCE = """
    import os
    VALUE = lambda: float(os.environ["VALUE"])

    def test_choice(circuit_model, baseline, claim):
        heads = baseline.keep("heads", lambda: [Head(int(VALUE() > 0.6), 1)])
        baseline.compare("heads", [Head(int(VALUE() > 0.6), 1)])
        assert claim(heads[0].layer) >= 0

    def test_value(circuit_model, claim):
        assert claim(VALUE()) >= 0.4

    @pytest.mark.instrument
    def test_tool(circuit_model, claim):
        assert claim(VALUE()) >= 0.4

    def test_curve(circuit_model, circuit_snapshot):
        assert {"quoted": [0.0, VALUE()]} == circuit_snapshot(tolerance=0.03)

    def test_gap(circuit_model, claim):
        if VALUE() == 0:
            raise Inconclusive("no gap")
        assert claim(1) > 0
"""


@pytest.fixture
def at(pytester, checkpoint, monkeypatch):
    """Run the suite on a model that measures `value`."""

    def go(value, *args, name="tiny"):
        monkeypatch.setenv("VALUE", str(value))
        return run(pytester, f"--circuit-model={name}={checkpoint}", *args, source=SOURCE)

    return go


@pytest.fixture
def folder(pytester):
    return pytester.path / "baselines" / "default" / "tiny"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_without_a_baseline_a_snapshot_is_red(at):
    outcome = at(0.5)
    assert (outcome.verdicts["test_curve"], outcome.exit) == ("inconclusive", 1)


def test_a_snapshot_has_a_tolerance_and_names_the_cells_outside_it(at):
    recorded = at(0.5, "--snapshot-update", "-ktest_curve")
    assert (recorded.verdicts["test_curve"], recorded.exit) == ("not run", 0)
    assert at(0.52).exit == 0
    drifted = at(0.55)
    assert (drifted.verdicts["test_curve"], drifted.exit) == ("fails", 1)
    assert "quoted is higher at layer 1: 50% -> 55%" in drifted.output


def test_a_snapshot_missing_from_a_baseline_fails(at, folder):
    at(0.5, "--snapshot-update")
    (folder / "snapshots" / "test_curve.json").unlink()
    outcome = at(0.5)
    assert (outcome.verdicts["test_curve"], outcome.exit) == ("fails", 1)


def test_a_recorded_choice_is_used_and_a_fresh_one_reported(at):
    at(0.5, "--snapshot-update")
    outcome = at(0.9, "-ktest_choice")
    assert (outcome.claims["test_choice"]["value"], outcome.exit) == (0, 0)
    assert (
        "a fresh selection of heads adds [L1H1] and drops [L0H1]; the claims use the baseline's"
        in outcome.output
    )


def test_a_model_can_be_held_to_anothers_baseline(at):
    at(0.5, "--snapshot-update")
    assert at(0.9, "--circuit-baseline=tiny", name="new").verdicts["test_curve"] == "fails"


def test_an_update_touches_only_what_ran(at, folder):
    at(0.5, "--snapshot-update")
    before = files_in(folder)
    at(0.9, "--snapshot-update", name="other")
    at(0.5, "--snapshot-update", "-ktest_value")
    assert files_in(folder) == before


def test_an_interrupted_update_writes_nothing(at, folder, pytester):
    at(0.5, "--snapshot-update")
    before = files_in(folder)
    pytester.makepyfile(
        test_z="import pytest\ndef test_stop(circuit_model):\n    pytest.exit('stop')"
    )
    assert at(0.9, "--snapshot-update").exit == pytest.ExitCode.INTERRUPTED
    assert files_in(folder) == before


@pytest.mark.parametrize(
    ("value", "args", "message"),
    [
        ("broken", [], "an error stopped some claims"),
        (0.9, ["-ktest_curve", "--circuit-dtype=bfloat16"], "4 of its"),
    ],
)
def test_an_update_that_would_spoil_the_baseline_is_refused(at, folder, value, args, message):
    at(0.5, "--snapshot-update", "--circuit-dtype=float32")
    before = files_in(folder)
    outcome = at(value, "--snapshot-update", *args)
    assert (outcome.exit, files_in(folder)) == (1, before)
    assert message in outcome.output


def test_a_recorded_failure_is_still_a_failure(at):
    at(0.3, "--snapshot-update")
    assert at(0.3, "-ktest_value").exit == 1


@pytest.mark.parametrize(
    ("claim", "value", "exit"),
    [
        ("test_value", 0.33, 0),
        ("test_value", 0.26, 1),
        ("test_value", "nan", 1),
        ("test_tool", 0.3, 1),
    ],
)
def test_a_known_miss_passes_only_within_its_tolerance(at, folder, claim, value, exit):
    folder.mkdir(parents=True)
    (folder / "known_misses.toml").write_text(
        f'[misses.{claim}]\nvalue = 0.3\ntolerance = 0.03\nreason = "small"'
    )
    outcome = at(value, f"-k{claim}")
    assert (outcome.verdicts[claim], outcome.exit) == ("fails", exit)
    assert ("fails (known)" in outcome.output and "1 xfailed" in outcome.output) == (exit == 0)


def test_an_inconclusive_claim_passes_only_if_it_is_on_record(at):
    select = "-ktest_gap or test_choice"
    assert at(0, select).exit == 1
    at(0, select, "--snapshot-update")
    assert at(0, select).exit == 0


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
        ("snapshots/test_curve.json", "0.5", '"half"', "series.quoted.1"),
        ("snapshots/test_curve.json", "0.5", "NaN", "series.quoted.1"),
        ("snapshots/test_curve.json", '"format": 1', '"format": 2', "it is in format 2"),
        ("baseline.json", '"format": 1', '"format": "2"', "is not a format's number"),
        ("baseline.json", '"L0H1"', '"LOH1"', "baseline.json, choices"),
    ],
)
def test_an_unusable_baseline_is_refused_with_the_cause(at, folder, name, old, new, message):
    at(0.5, "--snapshot-update")
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    before = files_in(folder)
    for outcome in (at(0.5), at(0.5, "--snapshot-update")):
        assert (outcome.exit, outcome.output.count(message)) == (1, 1)
    assert files_in(folder) == before


def test_under_anothers_baseline_the_advice_is_a_command_that_runs(at):
    at(0.5, "--snapshot-update", name="old")
    drifted = at(0.9, "--circuit-baseline=old", name="new")
    assert "--snapshot-update in place of --circuit-baseline" in " ".join(drifted.output.split())
    assert at(0.9, "--snapshot-update", name="new").exit == 0


NAMED_HEADS = """
    import os

    @pytest.mark.parametrize("as_key", [str, parse_site])
    def test_heads(circuit_model, circuit_snapshot, as_key):
        values = {"L1H3": 0.1, "L1H1": float(os.environ["VALUE"]), "L3H0": 0.3}
        assert {as_key(name): x for name, x in values.items()} == circuit_snapshot(0.03)
"""


def test_a_snapshot_may_be_of_a_few_named_heads(pytester, checkpoint, monkeypatch):
    def at(value, *args):
        monkeypatch.setenv("VALUE", str(value))
        return run(pytester, f"--circuit-model=tiny={checkpoint}", *args, source=NAMED_HEADS)

    assert at(0.5, "--snapshot-update").exit == 0
    assert set(at(0.51).verdicts.values()) == {"holds"}
    drifted = at(0.2)
    assert list(drifted.verdicts.values()) == ["fails", "fails"]
    assert "L1H1 lost 30 points: 50% -> 20%" in drifted.output
