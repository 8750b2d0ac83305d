"""Baselines of earlier releases: they read as today's, and a run that differs from one says so."""

import json

import pytest
from support.many_claims import views_of
from support.on_record import claim_of, content, record, stored
from support.suite import run

from gps_metrics.verdicts.baselines.files import RecordedClaim
from gps_metrics.verdicts.comparison import change_from, changed_items
from gps_metrics.verdicts.record import ModelRecord
from gps_metrics.verdicts.versions import METHOD_VERSION

SOURCE = """
    def test_bound(circuit_model, claim):
        assert claim({0}) < 1

    def test_curve(circuit_snapshot):
        assert {{"a": [{0}]}} == circuit_snapshot(tolerance=0.01)
"""
CAVEAT = "see the CHANGELOG.md of gps-metrics"


@pytest.fixture
def folder(pytester):
    folder = pytester.path / "baselines" / "default" / "m"
    record(folder, ["test_bound"], {"test_curve": 0.5})
    return folder


def rewrite(folder, **fields):
    """A field that is None is taken out."""
    file = folder / "baseline.json"
    changed = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({name: it for name, it in changed.items() if it is not None}))


def test_a_difference_is_red_and_every_view_points_to_the_changelog(pytester, checkpoint, folder):
    def at(value):
        return run(pytester, f"--circuit-model=m={checkpoint}", source=SOURCE.format(value))

    of_todays_version = at(2)
    rewrite(folder, methods=None)  # the first release wrote none
    same = at(0.5)
    assert (same.exit, of_todays_version.exit) == (0, 1)
    assert CAVEAT not in same.output + of_todays_version.output
    outcome = at(2)
    assert (outcome.exit, set(outcome.verdicts.values())) == (1, {"fails"})
    for view in views_of(pytester, outcome):
        assert ("is of version 1 of" in view, CAVEAT in view) == (True, True)


@pytest.mark.parametrize("version", [METHOD_VERSION - 1, METHOD_VERSION + 1])
def test_any_other_version_counts(folder, version):
    rewrite(folder, methods=version)
    assert stored(folder).other_methods == version


def test_only_a_full_update_brings_a_baseline_up_to_date(folder):
    rewrite(folder, methods=None)
    record(folder, ["test_bound"])
    assert stored(folder).other_methods == 1
    record(folder, ["test_bound"], {"test_curve": 0.7})
    assert stored(folder).recorded.methods == METHOD_VERSION


def test_a_reason_is_read_in_todays_words(folder):
    reasons = {"same": "(a b) minus (a b): no gap", "different": "(a) minus (b): no gap"}
    entries = {name: {"verdict": "inconclusive", "reason": its} for name, its in reasons.items()}
    rewrite(folder, claims=entries)
    assert [entry.reason for entry in stored(folder).claims.values()] == [
        "the difference between two measurements of a b: no gap",
        reasons["different"],
    ]


def test_an_unlisted_snapshot_is_its_namesakes_or_else_on_record_by_its_file(folder):
    rewrite(folder, claims={})
    owned = stored(folder, ["test_curve"])
    assert owned.snapshot_of("test_curve").series == {"a": [0.5]}
    assert (owned.has_result("test_curve"), owned.apart_from(["test_curve"])) == (True, [])
    assert stored(folder, ["other"]).apart_from(["other"]) == ["snapshots/test_curve.json"]
    record(folder, ["other"])
    assert "snapshots/test_curve.json" in content(folder)


def test_an_unlisted_snapshot_whose_claim_is_gone_is_red_until_an_update_drops_it(pytester, folder):
    rewrite(folder, claims={})
    source = "def test_other(baseline, claim):\n    assert claim(1) > 0"
    outcome = run(pytester, "--circuit-model=m", source=source)
    assert (outcome.exit, "in the suite: snapshots/test_curve.json" in outcome.output) == (1, True)
    assert run(pytester, "--circuit-model=m", "--snapshot-update").exit == 0
    assert list(content(folder)) == ["baseline.json"]


def test_items_without_ids_are_known_by_their_older_digests():
    recorded = RecordedClaim(
        verdict="holds", value=2, by_item={"0": 1, "1": 3}, contents={"0": "a", "1": "b"}
    )
    today = {"value": 2, "by_item": {"0": 3, "1": 1}, "inputs": {"0": "x", "1": "y"}}
    exchanged = claim_of("F1", contents={"0": "b", "1": "a"}, **today)
    assert changed_items(recorded, exchanged) is None
    assert change_from(recorded, exchanged).interval == (0, 0)
    edited = claim_of("F1", contents={"0": "a", "1": "c"}, **today)
    assert '(edited: "1")' in changed_items(recorded, edited)


def test_an_older_record_keeps_the_corrections_that_it_named():
    stored = {"name": "m", "source": "m", "corrections": ["edge ablation"], "notes": ["a note"]}
    assert ModelRecord.model_validate(stored).notes == [
        "a note",
        "the baseline is from before the library corrected edge ablation",
    ]
