"""A baseline's folder stays whole, whenever an update is cut short and however many there are."""

import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from support.on_record import content, stored

from gps_metrics import CircuitError
from gps_metrics.verdicts.baselines.folders import change_together, locked
from gps_metrics.verdicts.baselines.stored import folder_of
from gps_metrics.verdicts.record import StimulusSet

OLD = {
    "baseline.json": "old",
    "snapshots/a.json": "old",
    "snapshots/gone.json": "old",
    "notes.txt": "mine",
}
CHANGE = {"baseline.json": "new", "snapshots/a.json": "new", "snapshots/gone.json": None}
NEW = {"baseline.json": "new", "snapshots/a.json": "new", "notes.txt": "mine"}


def test_a_name_of_dots_stays_in_its_own_folder(tmp_path):
    assert folder_of(tmp_path, StimulusSet(), "..").resolve().parent == tmp_path / "default"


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


UPDATER = """
import sys
from pathlib import Path
from support.on_record import record

print(flush=True)
input()
for name in (f"{sys.argv[1]}{n}" for n in range(15)):
    record(Path(sys.argv[2]), [name], {f"curve-{name}": 0})
"""


def test_updates_at_the_same_time_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    folder = tmp_path / "m"
    change_together(folder, {"known_misses.toml": "# mine"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    commands = [[sys.executable, "-c", UPDATER, name, folder] for name in "abc"]
    updaters = [subprocess.Popen(command, **pipes) for command in commands]
    for updater in updaters:
        updater.stdout.readline()
    for updater in updaters:
        os.write(updater.stdin.fileno(), b"\n")
    assert [updater.communicate() and updater.returncode for updater in updaters] == [0] * 3
    assert (len(stored(folder).claims), len(stored(folder).snapshots)) == (90, 45)
    assert (content(folder)["known_misses.toml"], list(tmp_path.iterdir())) == ("# mine", [folder])
