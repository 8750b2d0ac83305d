"""Claims that are on record, and that a run does not find in the suite."""

import pytest
from support.on_record import record, stored
from support.suite import run

NEW_CLAIM = "def test_new(baseline, claim):\n    assert claim(1) > 0"
MODEL, UPDATE = "--circuit-model=m", "--snapshot-update"


@pytest.fixture
def folder(pytester):
    """A baseline with two claims of test_claims.py."""
    folder = pytester.path / "baselines" / "default" / "m"
    record(folder, ["test_value"], {"test_curve": 0.5})
    return folder


@pytest.mark.parametrize(
    ("args", "is_unfiltered"),
    [([], True), (["."], True), (["-n1"], True), (["-knew"], False), (["-mfinding"], False)],
)
def test_an_unfiltered_run_lists_what_is_gone_and_its_update_prunes_it(
    pytester, folder, args, is_unfiltered
):
    misses = '[misses.test_old]\nvalue = 0\ntolerance = 0\nreason = "small"'
    (folder / "known_misses.toml").write_text(misses)
    outcome = run(pytester, MODEL, UPDATE, *args, source=f"@pytest.mark.finding\n{NEW_CLAIM}")
    notes = ["less test_value, test_curve", "test_old is no claim of this suite"]
    assert (outcome.exit, [note in outcome.output for note in notes]) == (0, [is_unfiltered] * 2)
    are_kept = ["test_value" in stored(folder).claims, any(folder.glob("snapshots/*"))]
    assert are_kept == [not is_unfiltered] * 2
    assert (folder / "known_misses.toml").read_text() == misses


@pytest.mark.parametrize(
    ("args", "ini", "exit"),
    [
        (["test_claims.py"], "", 1),
        (["--ignore=docs"], "", 1),
        ([], "addopts = -m 'not slow'", 1),
        (["-kother or new"], "", 0),
        (["test_other.py"], "", 0),
        (["--ignore=test_claims.py"], "", 0),
    ],
)
def test_a_claim_on_record_that_is_gone_is_red_unless_it_is_not_selected(
    pytester, folder, args, ini, exit
):
    pytester.makeini(f"[pytest]\n{ini}")
    pytester.makepyfile(test_other="def test_other(claim):\n    assert claim(1) > 0")
    outcome = run(pytester, MODEL, *args, source=NEW_CLAIM)
    assert outcome.exit == exit
    assert ("test_value, test_curve" in outcome.output) == (exit or "-kother or new" in args)


@pytest.mark.parametrize(
    "source",
    [
        "def test_other(): pass",
        "def test_value(baseline):\n    assert 1\n" + NEW_CLAIM,
        "@pytest.mark.circuit_model('n')\n" + NEW_CLAIM.replace("new", "value") + "\n" + NEW_CLAIM,
    ],
    ids=["with all the others", "into an ordinary test", "to another model"],
)
def test_so_is_one_that_went(pytester, folder, source):
    outcome = run(pytester, MODEL, source=source)
    assert (outcome.exit, "no longer in the suite: test_value" in outcome.output) == (1, True)


@pytest.mark.parametrize("is_older", [False, True], ids=["today's", "without files"])
@pytest.mark.parametrize(
    "conftest",
    [
        "collect_ignore = ['test_claims.py']",
        "def pytest_ignore_collect(collection_path):\n"
        "    return collection_path.stem == 'test_claims' or None",
    ],
)
def test_claims_that_the_project_hides_are_red_and_stay_on_record(
    pytester, folder, conftest, is_older
):
    if is_older:
        file = folder / "baseline.json"
        file.write_text(file.read_text().replace('"file": "test_claims.py",', ""))
    pytester.makeconftest(conftest)
    pytester.makepyfile(test_more=NEW_CLAIM)
    outcome = run(pytester, MODEL, UPDATE, source="")
    assert (outcome.exit, "on record, but not collected" in outcome.output) == (1, True)
    assert set(stored(folder).claims) == {"test_value", "test_curve", "test_new"}
    assert any(folder.glob("snapshots/*"))


def test_a_claim_that_may_have_moved_is_not_dropped_by_an_update_of_its_old_file(pytester, folder):
    pytester.makepyfile(test_moved=NEW_CLAIM.replace("new", "value"))
    run(pytester, MODEL, UPDATE, "test_claims.py", source=NEW_CLAIM)
    assert set(stored(folder).claims) == {"test_value", "test_curve", "test_new"}
