"""pytest-xdist: local workers, a remote one, and their shares of a machine."""

import os
import shutil

import pytest
import torch
from execnet import XSpec
from support.fake_gpus import fake_gpus
from support.remote_worker import remote_worker
from support.suite import ROOT, run
from support.watch_loads import loads_in

from gps_metrics import CircuitError
from gps_metrics.loading.load import size_of
from gps_metrics.loading.sharing import most_workers, share_of_machine
from gps_metrics.plugin.session.workers import _machine_of

CLAIMS = """
    @pytest.mark.parametrize("head", range(4))
    def test_effect(circuit_model, head, claim):
        assert abs(claim(patch(circuit_model, PAIRS, Head(1, head), at="last", unit="logits"))) > 0

    def test_miss(circuit_model, claim):
        assert claim(logit_diff(circuit_model, PAIRS)) > 99

    def test_curve(circuit_model, circuit_snapshot):
        score = logit_diff(circuit_model, PAIRS)
        assert {"score": [score]} == circuit_snapshot(0.01, if_recorded=True)
"""
WITHOUT_TORCH = "def test_it(baseline, claim):\n    assert claim(1) > 0"


@pytest.fixture
def loads(pytester, monkeypatch):
    """Makes the plugins in support/ importable, and gives what `watch_loads` has seen."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("LOADS", str(pytester.path / "loads"))
    return lambda: loads_in(pytester.path / "loads")


def named(checkpoint, names):
    return [f"--circuit-model={name}={checkpoint}" for name in names]


def verdicts(outcome):
    return [(claim["model"], claim["id"], claim["verdict"]) for claim in outcome.record["claims"]]


def test_two_workers_share_the_cores_and_write_one_record(pytester, checkpoint, loads, tmp_path):
    args = [*named(checkpoint, "zab"), "--circuit-device=cpu", "--circuit-dtype=float32"]
    alone = run(pytester, *args, source=CLAIMS)
    elsewhere = shutil.copytree(
        pytester.path, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("out")
    )
    with remote_worker(elsewhere) as one, remote_worker(elsewhere) as other:
        workers = ["-d", one, other, "-psupport.watch_loads"]
        together = run(pytester, *args, *workers, "--snapshot-update", subprocess=True)
    assert (verdicts(together), together.exit) == (verdicts(alone), 1)
    assert len(loads()) == 3
    assert len({load["process"] for load in loads()}) == 2
    assert {load["threads"] for load in loads()} == {max(1, torch.get_num_threads() // 2)}
    assert {load["others alive"] for load in loads()} == {0}
    # What they measured is written here, and is right.
    assert not {"out", "baselines"} & {path.name for path in elsewhere.iterdir()}
    assert [verdict for _, _, verdict in verdicts(run(pytester, *args, "-kcurve"))] == ["holds"] * 3


def test_a_remote_checkout_that_differs_turns_the_run_red(pytester, tmp_path):
    hook = "def pytest_circuit_stimuli(config):\n    return 'set', {!r}"
    pytester.makepyfile(test_claims=WITHOUT_TORCH)
    pytester.makeconftest(hook.format("new"))
    (tmp_path / "test_claims.py").write_text(WITHOUT_TORCH)
    (pytester.path / "baselines/set/only_here").mkdir(parents=True)
    (pytester.path / "baselines/set/only_here/baseline.json").write_text("{}")

    def differing(remote_stimuli):
        (tmp_path / "conftest.py").write_text(hook.format(remote_stimuli))
        models = ["--circuit-model=/only/there/tiny", "--circuit-model=only_here"]
        with remote_worker(tmp_path) as remote:
            outcome = run(pytester, *models, "-d", remote)
        assert (outcome.exit, [verdict for *_, verdict in verdicts(outcome)]) == (1, ["holds"] * 2)
        return [each.partition(": its worker has other")[0] for each in outcome.record["problems"]]

    assert differing("new") == ["only_here"]
    assert differing("older") == ["tiny", "only_here"]


def test_workers_take_a_gpu_each(pytester, checkpoint, loads, monkeypatch):
    monkeypatch.setenv("FAKE_GPUS", "1e9,1e9")
    args = [*named(checkpoint, "abc"), "-psupport.fake_gpus", "-psupport.watch_loads", "-keffect"]
    with remote_worker(pytester.path) as one, remote_worker(pytester.path) as other:
        outcome = run(pytester, *args, "-d", one, other, source=CLAIMS, subprocess=True)
    assert (len(verdicts(outcome)), outcome.exit, len(loads())) == (12, 0, 3), outcome.output
    places = {(load["process"], load["device"]) for load in loads()}
    assert sorted(device for _, device in places) == ["cuda:0", "cuda:1"]


def test_local_workers_are_no_more_than_the_gpus(pytester, checkpoint):
    with fake_gpus(1e9, 1e9):
        outcome = run(pytester, *named(checkpoint, "abc"), "-n8", source=WITHOUT_TORCH)
    assert (len(verdicts(outcome)), outcome.exit) == (3, 0)
    assert "circuit workers: 2 instead of 8, one for each GPU" in outcome.output
    assert ("2 workers [3 items]" in outcome.output, "warning" in outcome.output) == (True, False)


@pytest.mark.parametrize(
    ("cards", "device", "models", "workers"),
    [
        ([9] * 4, None, 4, 4),
        ([9] * 4, "cuda", 3, 3),
        ([9] * 4, "cuda:1", 4, 1),
        ([9] * 4, "cuda:1,cuda:3", 4, 2),
        ([0.7] * 4, None, 4, 2),
        ([0.7] * 3, None, 4, 1),
    ],
)
def test_each_worker_gets_the_gpus_for_the_largest_model(
    checkpoint, cards, device, models, workers
):
    size = size_of(str(checkpoint), torch.float32)
    with fake_gpus(*(share * size for share in cards)):
        assert (
            most_workers(8, ["./missing"] + [str(checkpoint)] * (models - 1), device, None)[0]
            == workers
        )


def test_no_more_models_run_at_once_than_there_are_cores():
    cores = torch.get_num_threads()
    assert most_workers(cores + 1, ["a"] * (cores + 1), "cpu", None)[0] == cores
    assert most_workers(cores + 1, ["a"], "cpu", None)[0] == cores + 1
    with share_of_machine("cpu", index=3, workers=4, models=1):
        assert torch.get_num_threads() == cores


def test_shares_of_the_gpus_do_not_overlap_and_surplus_workers_are_refused():
    with fake_gpus(*[1e9] * 4):
        with share_of_machine(None, index=1, workers=2, models=4) as device:
            assert (device, torch.cuda.current_device()) == ("cuda:1,cuda:3", 1)
        with pytest.raises(CircuitError, match="5 workers share a machine with 4 GPUs"):
            share_of_machine(None, index=0, workers=5, models=5).__enter__()


def test_workers_are_counted_by_machine():
    machines = [
        ["popen", "socket=127.0.0.1:1", "socket=localhost:2", "ssh=localhost"],
        ["ssh=me@left", "ssh=-p 2222 left", "socket=left:1"],
        ["ssh=right"],
        ["popen//via=proxy"],
    ]
    seen = [{_machine_of(XSpec(spec)) for spec in specs} for specs in machines]
    assert [len(each) for each in seen] == [1] * 4
    assert len(set.union(*seen)) == 4


@pytest.mark.parametrize("dies_in", ["pytest_runtest_call", "pytest_sessionfinish"])
def test_a_lost_worker_is_red_and_is_not_replaced(pytester, dies_in):
    pytester.makeconftest(
        f"import os\ndef {dies_in}():\n    if 'PYTEST_XDIST_WORKER' in os.environ: os._exit(1)"
    )
    pytester.makepyfile(test_claims=WITHOUT_TORCH)
    outcome = run(pytester, "--circuit-model=a", "--tx=popen", "-d")
    (problem, *_), summary = (
        outcome.record["problems"],
        (pytester.path / "out" / "summary.md").read_text(),
    )
    assert (outcome.exit, "was lost" in problem, summary.count("was lost")) == (1, True, 1)


def test_numpy_values_cross_from_a_worker_and_a_lost_worker_is_red(pytester):
    pytester.makepyfile(
        test_claims="""
        import os, numpy

        def test_it(claim):
            assert claim(numpy.float64(0.5), published=numpy.float32(1)) > numpy.float64(0)

        def test_dies(claim):
            os._exit(1)
    """
    )
    outcome = run(pytester, "-n1", "--max-worker-restart=0")
    assert (outcome.verdicts, outcome.exit) == ({"test_it": "holds"}, 1)
    assert "was lost" in outcome.record["problems"][0]
