"""A baseline of another method version: a run that differs from it says so."""

import json

import pytest
from support.suite import run

from gps_metrics.verdicts.record import ModelRecord
from gps_metrics.verdicts.versions import METHOD_VERSION

SOURCE = """
    import os

    @pytest.fixture
    def value(circuit_model):
        return float(os.environ["VALUE"])

    def test_bound(value, claim):
        assert claim(value) < 1

    def test_curve(value, circuit_snapshot):
        assert {"curve": [value]} == circuit_snapshot(tolerance=0.01)
"""
CAVEAT = "see the CHANGELOG.md of gps-metrics"


@pytest.fixture
def project(pytester, checkpoint, monkeypatch):
    def pytest_with(*args, value):
        monkeypatch.setenv("VALUE", str(value))
        return run(pytester, f"--circuit-model={checkpoint}", *args, source=SOURCE)

    assert pytest_with("--snapshot-update", value=0.5).exit == 0
    return pytest_with


@pytest.fixture
def file(project, pytester):
    return pytester.path / "baselines" / "default" / "tiny" / "baseline.json"


def set_version(file, version):
    """The first release wrote none."""
    recorded = json.loads(file.read_text())
    assert recorded.pop("methods") == METHOD_VERSION
    file.write_text(json.dumps(recorded | ({"methods": version} if version else {})))


@pytest.mark.parametrize("version", [None, METHOD_VERSION - 1, METHOD_VERSION + 1])
def test_a_difference_is_red_and_every_view_points_to_the_changelog(
    project, file, pytester, version
):
    set_version(file, version)
    outcome = project(value=2)
    assert (outcome.exit, set(outcome.verdicts.values())) == (1, {"fails"})
    pages = [(pytester.path / "out" / name).read_text() for name in ("summary.md", "report.html")]
    for view in (outcome.output, *pages):
        assert f"is of version {version or 1} of" in view
        assert CAVEAT in view


def test_nothing_is_said_of_todays_version_or_if_nothing_moved(project, file):
    drifted = project(value=2)
    set_version(file, None)
    same = project(value=0.5)
    assert (same.exit, drifted.exit) == (0, 1)
    assert CAVEAT not in same.output + drifted.output


def test_only_a_full_update_brings_a_baseline_up_to_date(project, file):
    set_version(file, None)
    project("--snapshot-update", "-kbound", value=0.7)
    assert CAVEAT in project(value=0.7).output
    project("--snapshot-update", value=0.7)
    assert json.loads(file.read_text())["methods"] == METHOD_VERSION


def test_an_older_record_keeps_the_corrections_that_it_named():
    stored = {"name": "m", "source": "m", "corrections": ["edge ablation"], "notes": ["a note"]}
    assert ModelRecord.model_validate(stored).notes == [
        "a note",
        "the baseline is from before the library corrected edge ablation",
    ]
