"""The parts of the check, and running one in a process of its own."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.random_gemma import TINY
from fixtures.gemma import GEMMA_27B

ROOT = Path(__file__).parents[2]
_LAST_LINES = 40  # of a failed part's output

# It has "passed", a "summary" in one line, and whatever else the part found.
Result = dict[str, Any]


class Job:
    """What a part is asked. Its processes leave their files and their output in `folder`."""

    def __init__(self, device: str, shape: str, folder: Path, seconds: float) -> None:
        self.device, self.shape, self.folder, self._seconds = device, shape, folder, seconds
        self.log = folder / "output.txt"

    def python(self, *arguments: str) -> int:
        """Run it in the checkout, and give its exit code."""
        paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            # The plugins are named, so that it does not matter which are installed.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "gps_metrics.plugin,syrupy",
            "LAWS_DEVICE": self.device,
        }
        with self.log.open("a", encoding="utf-8") as log:
            return subprocess.call(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                timeout=self._seconds,
            )

    def pytest(self, *arguments: str, selected: str = "", to_rehearse: str) -> Result:
        """It passes only if some test did, since a run that skips everything also exits 0."""
        report = self.folder / "junit.xml"
        keywords = to_rehearse if self.shape == TINY else selected
        options = ["-pno:cacheprovider", "--tb=short", f"--junitxml={report}", "-k", keywords]
        exit_code = self.python("-m", "pytest", *options, *arguments)
        cases = ElementTree.parse(report).iter("testcase")
        outcomes = [(case.attrib["name"], _outcome_of(case)) for case in cases]
        counts = Counter(outcome for _, outcome in outcomes)
        return {
            "passed": exit_code == 0 and counts["passed"] > 0,
            "summary": ", ".join(f"{count} {outcome}" for outcome, count in counts.items()),
            "selected": keywords,
            "not_passed": {name: outcome for name, outcome in outcomes if outcome != "passed"},
        }


def _outcome_of(case: ElementTree.Element) -> str:
    endings = (tag for tag in ("failure", "error", "skipped") if case.find(tag) is not None)
    return next(endings, "passed")


def _cuda_tests(job: Job) -> Result:
    """Without a card, their twins on pretend GPUs."""
    kind = "cuda" if job.device.startswith("cuda") else "fake"
    return job.pytest("tests/test_gpu.py", selected=kind, to_rehearse=f"{kind} and random_weights")


def _laws(job: Job) -> Result:
    return job.pytest("tests/laws/test_laws.py", to_rehearse="parts_add_up")


def _other_laws(job: Job) -> Result:
    return job.pytest("tests/laws", "--ignore=tests/laws/test_laws.py", to_rehearse="top_tokens")


def _study(job: Job) -> Result:
    """On the model with a planted circuit, under 27b's name, so that every claim must hold."""
    model, baselines = job.folder / "planted", job.folder / "baselines"
    baselines.mkdir()
    job.python("-c", f"from support.planted import Circuit; Circuit().save({str(model)!r})")
    return job.pytest(
        f"--circuit-model={GEMMA_27B}={model}",
        f"--circuit-device={job.device}",
        "--circuit-dtype=float32",
        f"--circuit-baseline-dir={baselines}",
        f"--circuit-report={job.folder / 'report'}",
        f"--gps-stimuli={ROOT / 'tests' / 'support' / 'toy_stimuli'}",
        # Its clear sentences have their cue before the word, where the route does not read.
        "--deselect=circuit_tests/test_5_the_route.py::test_at_least_half_as_well",
        to_rehearse="P1a",
    )


def _workload(name: str, job: Job) -> Result:
    file = job.folder / "result.json"
    job.python("-m", "benchmarks.gpu.measuring", name, job.device, job.shape, str(file))
    return json.loads(file.read_text(encoding="utf-8"))


PARTS: dict[str, Callable[[Job], Result]] = {
    "cuda_tests": _cuda_tests,
    "laws": _laws,
    "other_laws": _other_laws,
    "study": _study,
    **{name: partial(_workload, name) for name in WORKLOADS},
}


def run_part(name: str, device: str, shape: str, folder: Path, seconds: float) -> Result:
    """What that part found or, if it crashed or ran out of `seconds`, the end of its output."""
    job = Job(device, shape, folder, seconds)
    try:
        result = PARTS[name](job)
    except subprocess.TimeoutExpired:
        result = {"passed": False, "summary": f"stopped after {seconds:g} s"}
    except (FileNotFoundError, ElementTree.ParseError, json.JSONDecodeError):
        result = {"passed": False, "summary": "ended without a result"}
    if not result["passed"]:
        lines = job.log.read_text(encoding="utf-8", errors="replace").splitlines()
        result["output"] = lines[-_LAST_LINES:]
    return result
