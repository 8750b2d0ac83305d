"""A rehearsal of `make gpu-check`, so that a card's minutes are not spent on a typo."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support.broken_engine import misread
from support.fake_gpus import fake_gpus
from support.planted import STIMULI
from support.processes import run_module

from benchmarks import study_sweeps
from benchmarks.gpu import measuring, parts
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.workloads import WORKLOADS, Agreement, model_for
from benchmarks.random_gemma import TINY, gemma_config
from gps_metrics import Sweep, sweep
from gps_metrics.garden_path.stimuli import load_stimuli

pytestmark = pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")


def measured(name, device="cpu", dtype="bfloat16"):
    """The sweeps are quicker on toy stimuli, whose few items would leave blame in the noise."""
    stimuli = load_stimuli(study_sweeps.STIMULI if name == "blame" else STIMULI)
    if name == "direct_paths":
        model = model_for(name, TINY, stimuli, device)
    else:
        config = gemma_config(TINY, num_hidden_layers=4)
        model = study_sweeps.random_model(config, stimuli, device, dtype)
    return json.loads(json.dumps(measuring.measure(name, model, stimuli)))


def rehearsed(folder, *names, options=()):
    exit_code = main(
        ["--device=cpu", "--shape=tiny", f"--out={folder}", *options, "--only", *names]
    )
    return exit_code, json.loads((folder / "cpu.json").read_text())["parts"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_agrees_with_plain_hooks(name, monkeypatch):
    monkeypatch.setattr("gps_metrics.experiments.circuits.descent._ATTRIBUTION_BATCHES", 2)
    monkeypatch.setattr("benchmarks.gpu.workloads._ALL_STEPS", 2)
    monkeypatch.setattr("benchmarks.gpu.workloads._PATH_PAIRS", 8)
    result = measured(name)
    assert result["passed"], result["summary"]
    assert min(result["seconds"], result["peak_gb"]) > 0


@pytest.mark.parametrize("name", ["sweeps", "heads", "screened"])
def test_it_notices_an_engine_that_is_wrong(monkeypatch, name):
    misread(monkeypatch, lambda values: 1.05 * values)
    assert "not so: it agrees with plain hooks" in measured(name, dtype="float32")["summary"]


@pytest.mark.parametrize("name", ["heads", "screened"])
def test_it_notices_a_sweep_that_finds_no_effect(monkeypatch, name):
    def idle(*args, **options):
        return Sweep((site, 0 * each) for site, each in sweep(*args, **options).items())

    monkeypatch.setattr("benchmarks.gpu.workloads.sweep", idle)
    assert "not so: it agrees with plain hooks" in measured(name)["summary"]


@pytest.mark.parametrize(
    ("found", "expected", "holds"),
    [(1.2, 1, True), (1.4, 1, False), (float("nan"), 1, False), (0.1, 0.1, False)],
)
def test_agreement_needs_a_value_that_could_have_been_missed(found, expected, holds):
    assert Agreement([0, found], [0, expected], bound=0.3).holds == holds


def test_on_a_card_it_reads_memory_from_torch_and_the_busy_share_from_the_driver(
    tmp_path, monkeypatch
):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\nprintf '20\\n[N/A]\\n60\\n'\nexec sleep 60\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(measuring, "_LEAST_SECONDS", 1)
    with fake_gpus(1e9) as gpus, monkeypatch.context() as card:
        card.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0"))
        result = measured("null_weights", "cuda:0")
    assert (result["passed"], result["busy_share"]) == (True, pytest.approx(0.4))
    assert 0 < result["peak_gb"] <= gpus.peak[0] / 1e9


@pytest.fixture
def modules_in_forks(monkeypatch):
    """`python -c` still starts afresh, which shows that a part's environment is enough."""
    call = subprocess.call

    def forking(command, *, cwd, env, stdout, **options):
        if command[1] != "-m":
            return call(command, cwd=cwd, env=env, stdout=stdout, **options)
        done = run_module(*command[2:], cwd=cwd, **env)
        stdout.write(done.stdout)
        return done.returncode

    monkeypatch.setattr(subprocess, "call", forking)


@pytest.mark.usefixtures("modules_in_forks")
def test_the_command_runs_each_kind_of_part_and_says_what_it_ran_on(tmp_path):
    names = [*(name for name in parts.PARTS if name not in WORKLOADS), "null_weights"]
    exit_code, record = rehearsed(tmp_path, *names, options=["--commit=abc"])
    assert (exit_code, list(record)) == (0, names), record
    for part in record.values():
        assert (part["passed"], part["commit"], part["shape"]) == (True, "abc", TINY)
        assert torch.__version__.startswith(part["versions"]["torch"])


def test_it_goes_on_past_a_crash_and_a_hang_and_keeps_the_parts_of_an_earlier_go(
    tmp_path, monkeypatch
):
    def running(code):
        def part(job):
            job.python("-c", code)
            return json.loads((job.folder / "result.json").read_text())

        return part

    monkeypatch.setitem(parts.PARTS, "laws", running("raise SystemExit('a crash')"))
    monkeypatch.setitem(parts.PARTS, "study", running("import time; time.sleep(60)"))
    monkeypatch.setitem(parts.PARTS, "blame", lambda _: {"passed": True, "summary": ""})
    assert rehearsed(tmp_path, "laws", "study", "blame", options=["--seconds=1"])[0] == 1
    exit_code, record = rehearsed(tmp_path, "blame")
    assert (exit_code, record["laws"]["output"]) == (0, ["a crash"])
    assert [part["passed"] for part in record.values()] == [False, False, True]


def test_tests_that_all_skip_have_not_passed(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip()")
    job = parts.Job("cpu", "27b", tmp_path, seconds=60)
    result = job.pytest(str(tmp_path), to_rehearse="")
    assert (result["passed"], result["summary"]) == (False, "1 skipped")


def test_a_shape_that_does_not_fit_is_refused(tmp_path):
    with fake_gpus(40e9), pytest.raises(SystemExit, match="take 54 GB in bfloat16"):
        measuring.main("sweeps", "cuda:0", "27b", str(tmp_path / "result.json"))
