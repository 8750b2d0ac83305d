"""A small project of claims, which a test can edit, and run in a process that may be killed."""

import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
from dataclasses import dataclass
from functools import cache

import pytest
import torch

import gps_metrics.report.page
from gps_metrics import Pair, load_model, logit_diff
from support.suite import Outcome
from support.tiny import tiny_module, word_tokenizer

# For each version of the weights: what its gate measures, and what its published miss does.
WEIGHTS = {"first": (1, 0.38), "tuned": (1, 0.38), "worse": (1, -50), "broken": (-1, 0.38)}
SENTENCES = {"first": "w3 w4 w5", "edited": "w3 w9 w5"}
PRELUDE = """
import pytest
from gps_metrics import load_pairs, logit_diff
from support.lab import WEIGHTS, now

def measured(model):
    return logit_diff(model, load_pairs("items.csv"))
"""
# By label: its file, and its text.
CLAIMS = {
    "gate": (
        "test_a.py",
        """
@pytest.mark.finding("gate", gate=True)
def test_gate(circuit_model, claim):
    assert claim(WEIGHTS[now.weights][0]) > 0
""",
    ),
    "value": (
        "test_b.py",
        """
@pytest.mark.finding("value")
def test_value(circuit_model, claim):
    assert abs(claim(measured(circuit_model))) < 100
""",
    ),
    "miss": (
        "test_b.py",
        """
@pytest.mark.published("miss")
@pytest.mark.circuit_miss("m", "M")
def test_miss(circuit_model, claim):
    recovered = measured(circuit_model) * 1e-9 + WEIGHTS[now.weights][1]
    assert claim(recovered, published=0.38) >= 0.4
""",
    ),
    "curve": (
        "test_c.py",
        """
@pytest.mark.finding("curve")
@pytest.mark.parametrize("word", ["are", "are?"])
def test_curve(circuit_model, circuit_gate, circuit_snapshot, word):
    if WEIGHTS[now.weights][0] < 0:
        circuit_gate("It cannot do the task.")
    assert {"a": [measured(circuit_model) * len(word)]} == circuit_snapshot(1e-4)
""",
    ),
}
IDS = {label: [label] for label in CLAIMS} | {"curve": ["curve[are]", "curve[are?]"]}


@dataclass
class Setup:
    """What the user has chosen."""

    weights: str = "first"
    sentence: str = "first"
    bos: bool = True
    name: str = "m"
    deleted: frozenset = frozenset()  # labels
    hidden: str | None = None  # a file that a hook keeps from pytest


now = Setup()


@cache
def model_of(weights, bos):
    module = tiny_module("llama", num_hidden_layers=1)
    module.model.norm.weight.data *= 1 + list(WEIGHTS).index(weights) / 10
    model = load_model(module, word_tokenizer(), bos=bos)
    # These are done once here, and not in each fork.
    logit_diff(model, [Pair("w3", None, " w1", " w2")])
    gps_metrics.report.page._template()
    return model


class _Hooks:
    def __init__(self, model, mishap, after):
        self._model, self._mishap, self._n_left = model, mishap, after

    def pytest_circuit_load_model(self):
        return self._model

    def pytest_ignore_collect(self, collection_path):
        return collection_path.name == now.hidden or None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        self._count_down()

    def pytest_collection(self):
        self._count_down()

    def _count_down(self):
        self._n_left -= 1
        if self._n_left == -1 and self._mishap == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        elif self._n_left == -1 and self._mishap:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}[self._mishap])


def run(folder, setup, *args, mishap=None, after=0):
    """Run pytest in a fork. Any `mishap` comes `after` so many claims, or with 0 in collection."""
    _write_project(folder, setup)
    hooks, (reading, writing) = _Hooks(model_of(setup.weights, setup.bos), mishap, after), os.pipe()

    def child():
        vars(now).update(vars(setup))
        os.chdir(folder)
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = os.fdopen(writing, "w")
        sys.dont_write_bytecode = True
        torch.set_num_threads(1)
        gc.freeze()
        gps_metrics.report.page.figures = lambda *_: []  # drawing would take most of the time
        plugins = ["-pgps_metrics.plugin", "-psyrupy", "-pno:cacheprovider", "--capture=sys"]
        sys.exit(pytest.main([*plugins, f"--circuit-model={setup.name}=lab", *args], [hooks]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writing)
    with os.fdopen(reading) as printed:
        output = printed.read()
    process.join()
    record = folder / "out" / "run.json"
    content = json.loads(record.read_text()) if record.exists() else None
    return Outcome(process.exitcode, output, content)


def _write_project(folder, setup):
    files = {
        "pytest.ini": "[pytest]\ncircuit_report = out\naddopts = --assert=plain",
        "items.csv": "id,clean,answer,foil\n"
        f"one,{SENTENCES[setup.sentence]},w1,w2\ntwo,w6 w7,w1,w2\nthree,w8 w7,w1,w2\n",
        # What the hook's model would have been loaded from.
        "lab/weights.txt": f"{setup.weights} {setup.bos}",
    }
    (folder / "lab").mkdir(exist_ok=True)
    for label, (file, text) in CLAIMS.items():
        files[file] = files.get(file, PRELUDE) + ("" if label in setup.deleted else text)
    for name, text in files.items():
        (folder / name).write_text(text)
