"""What --snapshot-update may touch, and what is left when it is cut short."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from support.suite import run
from support.tiny import tiny_module

from gps_metrics import CircuitError
from gps_metrics.verdicts.baselines.folders import change_together, locked
from gps_metrics.verdicts.baselines.stored import folder_of
from gps_metrics.verdicts.record import StimulusSet

SOURCE = """
    import os
    VALUE = float(os.environ["VALUE"])

    def test_value(circuit_model, claim):
        assert claim(VALUE) >= 0.4

    def test_curve(circuit_model, circuit_snapshot):
        assert {"quoted": [VALUE]} == circuit_snapshot(tolerance=0.03)
"""
OLD = {
    "baseline.json": "old",
    "snapshots/a.json": "old",
    "snapshots/gone.json": "old",
    "notes.txt": "mine",
}
CHANGE = {"baseline.json": "new", "snapshots/a.json": "new", "snapshots/gone.json": None}
NEW = {"baseline.json": "new", "snapshots/a.json": "new", "notes.txt": "mine"}


def content(folder):
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.fixture
def update(pytester, checkpoint, monkeypatch):
    def go(value, names, *args, **how):
        monkeypatch.setenv("VALUE", str(value))
        named = [f"--circuit-model={name}={checkpoint}" for name in names]
        return run(pytester, *named, "--snapshot-update", *args, source=SOURCE, **how)

    return go


@pytest.mark.parametrize(
    ("names", "args"),
    [
        (["new"], []),
        (["new"], ["-kcurve"]),
        (["other", "new"], ["-knew"]),
        (["other", "new"], ["-n2", "-knew"]),
    ],
)
def test_an_update_never_touches_another_models_baseline(update, pytester, names, args):
    update(0.5, ["other", "new"])
    root = pytester.path / "baselines" / "default"
    before = content(root / "other")
    assert update(0.9, names, *args, subprocess="-n2" in args).exit == 0
    assert content(root / "other") == before
    assert "0.9" in content(root / "new")["snapshots/test_curve.json"]
    assert {path.name for path in root.iterdir()} == {"other", "new"}


@pytest.mark.parametrize(("first", "second"), [("org/a", "org--a"), ("a b", "a_b")])
def test_nor_one_whose_name_gives_the_same_folder(update, pytester, first, second):
    update(0.5, [first])
    before = content(pytester.path / "baselines")
    outcome = update(0.9, [second])
    assert (outcome.exit, f'it belongs to "{first}"' in outcome.output) == (1, True)
    assert content(pytester.path / "baselines") == before


def test_a_name_of_dots_stays_in_its_own_folder(tmp_path):
    assert folder_of(tmp_path, StimulusSet(), "..").resolve().parent == tmp_path / "default"


def test_an_update_makes_no_miss_known_and_no_known_miss_wider(update, pytester):
    misses = pytester.path / "baselines" / "default" / "m" / "known_misses.toml"
    assert (update(0.3, "m").exit, update(0.3, "m").exit, misses.exists()) == (1, 1, False)
    misses.write_text(
        text := '[misses.test_value]\nvalue = 0.3\ntolerance = 0.03\nreason = "small"'
    )
    assert [update(value, "m").exit for value in (0.3, 0.2, 0.2)] == [0, 1, 1]
    assert misses.read_text() == text


def test_snapshots_of_two_dtypes_are_never_mixed(update, pytester):
    update(0.5, "m", "--circuit-dtype=float32")
    assert (
        "1 of its claims did not run"
        in update(0.51, "m", "--circuit-dtype=bfloat16", "-kvalue").output
    )
    update(0.51, "m", "--circuit-dtype=bfloat16")
    assert "0.51" in content(pytester.path / "baselines")["default/m/snapshots/test_curve.json"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError, "kill"])
def test_an_update_cut_short_at_any_step_leaves_one_whole_baseline(tmp_path, monkeypatch, stop):
    outcomes = []
    for step in count():
        root, calls = tmp_path / str(step), count()
        change_together(folder_of(root, StimulusSet(), "m"), OLD)

        def cut(function, root=root, calls=calls, step=step):
            def call(*args, **kwargs):
                if next(calls) == step:
                    # What the disk holds if the process dies here, and so cleans nothing up.
                    os.system(f"cp -r '{root}' '{root}-killed'")
                    raise OSError("full") if stop == "kill" else stop
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patched:
            for owner, name in [
                (Path, "rename"),
                (Path, "write_text"),
                (Path, "unlink"),
                (shutil, "rmtree"),
            ]:
                patched.setattr(owner, name, cut(getattr(owner, name)))
            try:
                change_together(root / "default" / "m", CHANGE)
                break
            except (KeyboardInterrupt, OSError, CircuitError):
                pass
        folder = folder_of(Path(f"{root}-killed") if stop == "kill" else root, StimulusSet(), "m")
        with locked(folder):
            outcomes.append([OLD, NEW].index(content(folder)))
            change_together(folder, CHANGE)
        assert (content(folder), os.listdir(folder.parent)) == (NEW, ["m"])  # noqa: PTH208
    assert outcomes == [0] * 9 + [1] * 2


def test_two_folders_with_one_name_do_not_share_a_baseline(pytester, checkpoint, monkeypatch):
    monkeypatch.setenv("VALUE", "0.5")
    for parent in "ab":
        shutil.copytree(checkpoint, pytester.path / parent / "final")
    assert run(pytester, "--circuit-model=./a/final", "--snapshot-update", source=SOURCE).exit == 0
    before = content(pytester.path / "baselines")
    assert (
        'belongs to "./a/final"'
        in run(pytester, "--circuit-model=./b/final", "--snapshot-update").output
    )
    assert content(pytester.path / "baselines") == before
    assert run(pytester, "--circuit-model=./b/final", "--circuit-baseline=./a/final").exit == 0
    assert (
        "of another folder"
        in run(pytester, "--circuit-model=./a/final", "--circuit-baseline=./b/final").output
    )


@pytest.mark.parametrize(("value", "exit"), [(0.3, 0), (0.2, 0), (0.1, 1)])
def test_a_published_miss_that_gets_worse_than_its_baseline_fails(
    pytester, checkpoint, value, exit
):
    source = """
        def test_other(claim):
            assert claim(1) > 0

        @pytest.mark.circuit_miss("m")
        def test_it(circuit_model, claim):
            assert claim({}) >= 0.4
    """
    model = f"--circuit-model=m={checkpoint}"
    run(pytester, model, "--snapshot-update", source=source.format("0.20"))
    assert run(pytester, model, source=source.format(value)).exit == exit


def test_a_model_without_a_baseline_is_told_of_the_others(update, pytester, checkpoint):
    update(0.5, ["old"])
    output = run(pytester, f"--circuit-model=new={checkpoint}").output
    assert ("--circuit-baseline=old" in output, "snapshot failed" in output) == (True, False)


def recorded(pytester):
    return json.loads(
        (pytester.path / "baselines" / "default" / "m" / "baseline.json").read_text()
    )["claims"]


UPDATER = """
import sys
from pathlib import Path
from gps_metrics.verdicts.baselines.update import update_baseline
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, StimulusSet

print(flush=True)
input()
for name in (f"{sys.argv[1]}{n}" for n in range(25)):
    claim = ClaimRecord(id=name, title="", test="", model="m", kind="finding", verdict="holds")
    snapshots = {f"curve-{name}": '{"series": {"a": [0]}}'}
    update_baseline(Path("baselines/default/m"), StimulusSet(),
        ModelRecord(name="m", source="m"), [claim], snapshots)
"""


def test_updates_at_the_same_time_lose_nothing(pytester):
    folder = pytester.path / "baselines" / "default" / "m"
    change_together(folder, {"known_misses.toml": "# mine"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    updaters = [subprocess.Popen([sys.executable, "-c", UPDATER, name], **pipes) for name in "abc"]
    for updater in updaters:
        updater.stdout.readline()
    for updater in updaters:
        os.write(updater.stdin.fileno(), b"\n")
    assert [updater.communicate() and updater.returncode for updater in updaters] == [0] * 3
    assert len(recorded(pytester)) == len(list(folder.glob("snapshots/*"))) == 75
    assert (content(folder)["known_misses.toml"], list(folder.parent.iterdir())) == (
        "# mine",
        [folder],
    )


@pytest.mark.parametrize(
    ("choice", "claims"), [(1, {"test_first", "test_second"}), (2, {"test_second"})]
)
def test_an_update_merges_with_one_that_finished_while_it_measured(
    pytester, checkpoint, choice, claims
):
    source = f"""
        import subprocess, sys

        def test_first(circuit_model, baseline, claim, pytestconfig):
            args, own = pytestconfig.invocation_params.args, "--circuit-report=second"
            subprocess.run([sys.executable, "-m", "pytest", *args, "-ksecond", own], check=True)
            assert claim(baseline.keep("layer", lambda: 1)) > 0

        def test_second(circuit_model, baseline, claim):
            assert claim(baseline.keep("layer", lambda: {choice})) > 0
    """
    outcome = run(
        pytester, f"--circuit-model=m={checkpoint}", "--snapshot-update", "-kfirst", source=source
    )
    assert (set(recorded(pytester)), outcome.exit) == (claims, choice != 1)


def test_a_result_gives_way_only_to_another_and_a_skip_is_never_known(pytester, checkpoint):
    def exit_of(body, *args):
        source = (
            "def test_other(claim):\n    assert claim(1) > 0\ndef test_it(circuit_model, claim):\n"
            f"    {body}"
        )
        return run(pytester, f"--circuit-model=m={checkpoint}", *args, source=source).exit

    exit_of("assert claim(0.5) > 0", "--snapshot-update")
    stops = ["pytest.skip('no gap')", "pytest.xfail('no gap')", "raise Inconclusive('no gap')"]
    for body in (*stops, "pass", "assert False"):
        assert (exit_of(body, "--snapshot-update"), recorded(pytester)["test_it"]["value"]) == (
            1,
            0.5,
        )
    shutil.rmtree(pytester.path / "baselines")
    exit_of("raise Inconclusive('no gap')", "--snapshot-update")
    bodies = [
        "raise Inconclusive('no gap')",
        "raise Inconclusive('no gate')",
        "pytest.skip('no gap')",
    ]
    assert list(map(exit_of, bodies)) == [0, 1, 1]


def test_new_weights_in_the_same_folder_are_not_mixed_with_the_old(
    pytester, checkpoint, monkeypatch
):
    monkeypatch.setenv("VALUE", "0.5")
    folder = shutil.copytree(checkpoint, pytester.path / "m")
    update = ["--circuit-model=./m", "--snapshot-update"]
    assert (run(pytester, *update, source=SOURCE).exit, run(pytester, *update, "-kvalue").exit) == (
        0,
        0,
    )
    module = tiny_module("llama")
    module.model.layers[2].mlp.up_proj.weight.data[7, 3] += 1e-3
    module.save_pretrained(folder)
    assert "it is of other weights" in run(pytester, *update, "-kvalue").output
    assert run(pytester, *update).exit == 0


@pytest.mark.parametrize(
    ("args", "is_unfiltered"),
    [
        ([], True),
        (["."], True),
        (["-n1"], True),
        (["-knew"], False),
        (["-mfinding"], False),
    ],
)
def test_an_unfiltered_run_lists_what_is_gone_and_its_update_prunes_it(
    update, pytester, checkpoint, args, is_unfiltered
):
    update(0.5, "m")
    folder = pytester.path / "baselines" / "default" / "m"
    (folder / "known_misses.toml").write_text(
        misses := '[misses.test_old]\nvalue = 0\ntolerance = 0\nreason = "small"'
    )
    source = "@pytest.mark.finding\ndef test_new(circuit_model, claim):\n    assert claim(1) > 0"
    args = [f"--circuit-model=m={checkpoint}", *args, "--snapshot-update"]
    outcome = run(pytester, *args, source=source, subprocess="-n1" in args)
    notes = [
        "less test_value, test_curve",
        "test_old is no claim of this suite",
    ]
    assert (outcome.exit, [note in outcome.output for note in notes]) == (0, [is_unfiltered] * 2)
    assert ("test_value" in recorded(pytester), any(folder.glob("snapshots/*"))) == (
        not is_unfiltered,
    ) * 2
    assert (folder / "known_misses.toml").read_text() == misses


NEW_CLAIM = "def test_new(circuit_model, claim):\n    assert claim(1) > 0"


@pytest.mark.parametrize(
    ("args", "ini", "exit"),
    [
        ([], "", 1),
        (["test_claims.py"], "", 1),
        (["--ignore=docs"], "", 1),
        ([], "addopts = -m 'not slow'", 1),
        (["-kother or new"], "", 0),
        (["test_other.py"], "", 0),
        (["--ignore=test_claims.py"], "", 0),
    ],
)
def test_a_claim_on_record_that_is_gone_is_red_unless_it_is_not_selected(
    update, pytester, checkpoint, args, ini, exit
):
    pytester.makeini(f"[pytest]\n{ini}")
    update(0.5, "m")
    pytester.makepyfile(test_other="def test_other(claim):\n    assert claim(1) > 0")
    args = [f"--circuit-model=m={checkpoint}", *args]
    outcome = run(pytester, *args, source=NEW_CLAIM)
    assert outcome.exit == exit
    assert ("test_value, test_curve" in outcome.output) == (exit or "-kother or new" in args)


@pytest.mark.parametrize(
    "source",
    [
        "def test_other(): pass",
        "def test_value(circuit_model):\n    assert 1\n" + NEW_CLAIM,
        "@pytest.mark.circuit_model('n')\n" + NEW_CLAIM.replace("new", "value") + "\n" + NEW_CLAIM,
    ],
    ids=["with all the others", "into an ordinary test", "to another model"],
)
def test_so_is_one_that_went(update, pytester, checkpoint, source):
    update(0.5, "m", "-kvalue")
    outcome = run(pytester, f"--circuit-model=m={checkpoint}", source=source)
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
    update, pytester, conftest, is_older
):
    update(0.5, "m")
    file = pytester.path / "baselines" / "default" / "m" / "baseline.json"
    file.write_text(file.read_text().replace('"file": "test_claims.py",' * is_older, ""))
    pytester.makeconftest(conftest)
    pytester.makepyfile(test_more=NEW_CLAIM)
    outcome = update(0.5, "m")
    assert (outcome.exit, "on record, but not collected" in outcome.output) == (1, True)
    assert set(recorded(pytester)) == {"test_value", "test_curve", "test_new"}
    assert any(file.parent.glob("snapshots/*"))


def test_a_claim_that_has_moved_is_not_dropped_by_an_update_of_its_old_file(
    update, pytester, checkpoint
):
    update(0.5, "m")
    (pytester.path / "test_claims.py").rename(pytester.path / "test_moved.py")
    args = [f"--circuit-model=m={checkpoint}", "--snapshot-update", "test_claims.py"]
    run(pytester, *args, source=NEW_CLAIM)
    assert set(recorded(pytester)) == {"test_value", "test_curve", "test_new"}


def test_claims_with_like_names_keep_a_snapshot_each(pytester, checkpoint):
    source = """
        WORDS = ["are", "are?", "Are", "a re", "a_re", "are" * 100]

        @pytest.mark.parametrize("word", WORDS)
        def test_it(circuit_snapshot, word):
            assert {"a": WORDS.index(word)} == circuit_snapshot(0.1)
    """
    # No test asks for circuit_model, so no weights are loaded.
    model = f"--circuit-model=m={checkpoint}"
    assert run(pytester, model, "--snapshot-update", source=source).exit == 0
    files = (pytester.path / "baselines").rglob("snapshots/*")
    assert len({file.name.casefold() for file in files}) == 6
    run(pytester, model, "--snapshot-update", "test_claims.py::test_it[m-are?]")
    assert list(run(pytester, model).verdicts.values()) == ["holds"] * 6
