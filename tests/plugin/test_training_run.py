"""Following a training run: a Trainer's folder, and --circuit-resume.

The models are stand-ins, whose one weight is a number in a file. Each load is logged.
"""

import csv
import json
import os
import shutil
import time
from xml.etree import ElementTree

import pytest
from support.suite import run

from gps_metrics.data.checkpoints import step_of
from gps_metrics.plugin.models import Models

CONFTEST = """
import os
from pathlib import Path
import pytest

def pytest_addoption(parser):
    parser.addoption("--my-offset", default="0")

@pytest.fixture(scope="session")
def weight(_circuit_model_name, pytestconfig):
    from gps_metrics.plugin.options import SETTINGS
    settings = pytestconfig.stash[SETTINGS]
    folder = settings.models.location_of(_circuit_model_name)
    with open("loads.log", "a") as log:
        print(_circuit_model_name, file=log)
    with settings.inputs.passing_over(folder):
        text = (folder / "model.safetensors").read_text()
    if text == "kill":
        os._exit(9)
    return float(text) + float(pytestconfig.getoption("my_offset"))
"""
SUITE = """
import os
from pathlib import Path
import helper

@pytest.mark.finding("gate", gate=True)
def test_gate(weight, claim):
    assert claim(weight) > -10

@pytest.mark.finding("size")
def test_size(weight, claim):
    extra = sum(float(file.read_text()) for file in Path("extras").glob("*.txt"))
    bound = float(Path("bound.txt").read_text()) + float(os.environ.get("MY_SHIFT", 0))
    assert claim(weight * helper.SCALE + extra) > bound
"""


class Training:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makeini("[pytest]\npythonpath = .")
        pytester.makeconftest(CONFTEST)
        pytester.makepyfile(helper="SCALE = 1")
        (self.path / "bound.txt").write_text("0")
        (self.path / "extras").mkdir()
        self._source = SUITE

    def save(self, step, weight, loss=1.0, has_state=True):
        folder = self.path / "train" / (f"checkpoint-{step}" if step else "")
        folder.mkdir(parents=True, exist_ok=True)
        files = {"config.json": "{}", "model.safetensors": str(weight), "optimizer.pt": ""}
        if step and has_state:
            state = {"global_step": step, "log_history": [{"loss": loss}]}
            files["trainer_state.json"] = json.dumps(state)
        for name, text in files.items():
            (folder / name).write_text(text)

    def delete(self, step):
        shutil.rmtree(self.path / "train" / f"checkpoint-{step}")

    def check(self, *args, resume=True, model="train"):
        """In a process of its own, whose modules are the suite's alone."""
        log, source, self._source = self.path / "loads.log", self._source, None
        log.write_text("")
        args = f"--circuit-model={model}", *["--circuit-resume"] * resume, *args
        outcome = run(self.pytester, *args, source=source, subprocess=True)
        outcome.loaded = [name.removeprefix("checkpoint-") for name in log.read_text().split()]
        outcome.models = outcome.record["provenance"]["models"] if outcome.record else []
        return outcome


@pytest.fixture
def training(pytester):
    found = Training(pytester)
    for step, weight in {6: 1, 12: -1, 100: 2}.items():
        found.save(step, weight)
    return found


def results(outcome):
    return [(c["model"], c["id"], c["value"], c["verdict"]) for c in outcome.record["claims"]]


def lined_up(pytester, *texts):
    return [(m.name, m.step) for m in Models(pytester.parseconfig(), texts, None, False).values()]


def test_a_trainers_folder_is_its_checkpoints_and_then_its_final_model(training, pytester):
    in_order = [(f"checkpoint-{step}", step) for step in (6, 12, 100)]
    assert lined_up(pytester, "train") == in_order
    as_a_shell_has_them = sorted(map(str, (training.path / "train").iterdir()))
    assert lined_up(pytester, "a/base", *as_a_shell_has_them) == [("a/base", None), *in_order]
    training.save(None, 3)
    assert lined_up(pytester, "train") == [*in_order, ("train", None)]
    assert lined_up(pytester, "train@final") == [("train", None)]
    shutil.copytree(training.path / "train", training.path / "other")
    assert lined_up(pytester, "base=other/checkpoint-100", "train")[0] == ("base", 100)
    two_runs = [name for name, _ in lined_up(pytester, "a=train", "b=other")]
    assert two_runs[2:5] == ["a/checkpoint-100", "a", "b/checkpoint-6"]


def test_revisions_are_named_and_ordered_by_their_steps(pytester):
    asked = "a/pythia@step1000", "a/pythia@step2", "a/other@step1"
    assert lined_up(pytester, *asked) == [(asked[1], 2), (asked[0], 1000), ("a/other", 1)]
    assert step_of("a/olmo@stage1-step300-tokens1B") == 300
    assert step_of("a/footstep9@main") is None


def test_a_checkpoint_that_is_being_saved_is_left_out_and_named(training):
    training.save(200, "half", has_state=False)
    outcome = training.check()
    assert outcome.loaded == ["6", "12", "100"]
    assert "checkpoint-200: left out" in outcome.record["warnings"][0]


@pytest.mark.parametrize("workers", [(), ("-n2",)])
def test_only_new_checkpoints_run_and_deleted_ones_stay(training, workers):
    first = training.check(*workers, resume=False)
    training.delete(12)
    (training.path / "train/checkpoint-6/optimizer.pt").unlink()
    training.save(200, 3)
    second = training.check(*workers, "--junitxml=junit.xml")
    assert (second.loaded, second.exit, second.record["warnings"]) == (["200"], 1, [])
    assert results(second)[:-2] == results(first)
    assert [bool(model.get("kept_from")) for model in second.models] == [True, True, True, False]
    assert "checkpoint-12, checkpoint-100 (1 since deleted)" in second.output
    assert "1 failed, 7 passed" in second.output

    junit = ElementTree.parse(training.path / "junit.xml")
    assert len(junit.findall(".//testcase/failure")) == 1
    values = {each.get("name"): each.get("value") for each in junit.iter("property")}
    assert (values["checkpoint-12/size/value"], values["checkpoint-12/size/step"]) == ("-1.0", "12")
    with (training.path / "out/metrics.csv").open(encoding="utf-8-sig") as file:
        rows = [(r["step"], r["value"]) for r in csv.DictReader(file) if r["claim"] == "size"]
    assert rows == [("6", "1.0"), ("12", "-1.0"), ("100", "2.0"), ("200", "3.0")]

    third = training.check(*workers)
    assert (third.loaded, third.exit, results(third)) == ([], 1, results(second))


def test_a_checkpoint_that_is_deleted_as_pytest_starts_is_kept(training):
    rotate = """
def pytest_collection():
    if Path("out/finished").exists():
        os.system("rm -r train/checkpoint-12")
"""
    training.pytester.makeconftest(CONFTEST + rotate)
    first, second = training.check(), training.check()
    assert (second.loaded, results(second)) == ([], results(first))


def test_a_killed_run_goes_on_with_the_model_that_it_died_on(training):
    training.save(100, "kill")
    assert training.check().exit == 9
    assert training.check("--no-such-flag").exit == pytest.ExitCode.USAGE_ERROR
    training.save(100, "no number")
    assert training.check().loaded == ["100"]
    assert training.check().loaded == ["100"], "an error is no result"


def rewrite(path, text):
    """So that only its content tells."""
    was = path.stat()
    path.write_text(text)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def test_any_change_of_what_a_result_rests_on_runs_it_again(pytester, monkeypatch):
    training, root = Training(pytester), pytester.path
    training.save(6, 1)
    assert training.check().exit == 0
    changes = {
        "the model's model.safetensors": lambda: rewrite(
            root / "train/checkpoint-6/model.safetensors", "2"
        ),
        "bound.txt": lambda: rewrite(root / "bound.txt", "1"),
        "helper.py": lambda: (root / "helper.py").write_text("SCALE = 1.5"),
        "extras": lambda: (root / "extras/new.txt").write_text("1"),
        "an environment variable": lambda: monkeypatch.setenv("MY_SHIFT", "0.5"),
        "test_more.py": lambda: (root / "test_more.py").write_text(""),
        "the baseline": lambda: training.check("--snapshot-update", resume=False),
    }
    for name, change in changes.items():
        change()
        outcome = training.check()
        assert outcome.loaded == ["6"], name
        assert f"run again, since {name}" in outcome.record["warnings"][0]
    assert training.check("-v", "-x", "-k", "gate").loaded == []
    assert training.check("--circuit-strict").loaded == ["6"]
    assert training.check("--circuit-strict", "--my-offset=-5").exit == 1


def test_a_copy_of_the_project_keeps_its_models(training):
    training.check()
    for file in [*training.path.glob("*.*"), *training.path.glob("train/*/*")]:
        if file.is_file():
            file.write_bytes(file.read_bytes())
    assert training.check().loaded == []


def test_a_file_that_changes_during_a_run_spoils_it(training):
    edit = "import helper\ndef test_edit():\n    import os; os.system('echo 5 > bound.txt')"
    training.pytester.makepyfile(test_a_first=edit)
    training.check()
    time.sleep(0.02)  # a file's times are coarse
    assert training.check().loaded == ["6", "12", "100"]


def test_a_selection_does_not_stand_for_the_suite(training):
    assert training.check("-k", "gate").exit == 0
    training.delete(6)
    outcome = training.check()
    assert (outcome.loaded, outcome.exit) == (["12", "100"], 1)
    assert [model["name"] for model in outcome.models] == ["checkpoint-12", "checkpoint-100"]
    assert "checkpoint-6: left out" in outcome.output
    assert outcome.record["problems"] == []
    assert "Not tested: 2 on deleted checkpoints." in outcome.output


def test_a_failure_outlasts_its_checkpoint_a_selection_and_a_change_of_the_suite(training):
    training.check()
    training.check("-k", "gate", resume=False)
    training.delete(12)
    kept = training.check()
    assert (kept.loaded, kept.exit, kept.record["problems"]) == ([], 1, [])
    (training.path / "helper.py").write_text("SCALE = 1.5")
    assert "It did not pass size" in training.check().record["problems"][0]
    (training.path / "out/finished/checkpoint-12.json").unlink()
    assert training.check().exit == 0


def test_files_that_python_does_not_open_are_inputs_too(pytester):
    training, root = Training(pytester), pytester.path
    training.save(6, 1)
    reads = """
    import os, pathlib
    def test_reads(weight, claim, name="c"):
        os.system("cat " + " ".join(["a.csv", os.path.join("data", f"{name}.jsonl")]))
        assert claim(weight - pathlib.Path("optional.csv").exists()) > -5
    """
    pytester.makepyfile(test_reads=reads)
    (root / "data").mkdir()
    for file in ("a.csv", "data/c.jsonl"):
        (root / file).write_text("1")
    assert [training.check().loaded for _ in range(2)] == [["6"], []]
    for file in ("a.csv", "data/c.jsonl", "optional.csv"):
        (root / file).write_text("2")
        assert training.check().loaded == ["6"], file


@pytest.mark.parametrize(("step", "loss"), [(200, 2.0), (100, 1.0)], ids=["log", "weights"])
def test_an_earlier_training_in_the_same_folder_is_not_kept(training, step, loss):
    training.check()
    shutil.rmtree(training.path / "train")
    training.save(step, 5, loss=loss)
    first, second = training.check(), training.check()
    assert [(each.exit, len(each.models)) for each in (first, second)] == [(0, 1), (0, 1)]
    assert "another training run" in first.output


def test_a_fixture_that_fails_after_a_claim_is_not_forgotten(training):
    spoil = "\n@pytest.fixture(autouse=True)\ndef spoil():\n    yield\n    raise OSError"
    training.pytester.makeconftest(CONFTEST + spoil)
    training.delete(12)
    assert [training.check().exit for _ in range(2)] == [1, 1]


def test_resuming_needs_a_report_and_no_update(pytester):
    assert "Pass --circuit-report" in pytester.runpytest("--circuit-resume").stderr.str()
    assert "Drop one" in run(pytester, "--circuit-resume", "--snapshot-update").output
