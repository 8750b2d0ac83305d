"""Running a small suite of claims as a user would."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

# pytester forgets the modules that a test imported, and compiled ones cannot be imported twice.
import scipy.stats  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import gps_metrics.figures.charts
import gps_metrics.plugin.loading
import gps_metrics.report.page
from support.processes import run_module

for name in gps_metrics.__all__:
    getattr(gps_metrics, name)

ROOT = Path(__file__).parents[2]
PRELUDE = """
import pytest
from gps_metrics import *
PAIRS = [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2")]
"""


@dataclass
class Outcome:
    exit: int
    output: str
    record: dict | None

    @property
    def claims(self):
        return {claim["id"]: claim for claim in self.record["claims"]}

    @property
    def verdicts(self):
        return {name: claim["verdict"] for name, claim in self.claims.items()}

    def of(self, model):
        """The same run, seen for one model."""
        claims = [claim for claim in self.record["claims"] if claim["model"] == model]
        return Outcome(self.exit, self.output, self.record | {"claims": claims})

    def labels(self, verdict):
        """The claims with that verdict, without their parameters."""
        return {name.partition("[")[0] for name, found in self.verdicts.items() if found == verdict}


def _in_new_process(*args, **options):
    # Some of what the process starts with are plugins, whose asserts pytest would like to rewrite.
    quiet = "-Wignore:Module already imported:pytest.PytestAssertRewriteWarning"
    done = run_module("pytest", quiet, *args, **options)
    return done.returncode, done.stdout


def _read(record):
    return json.loads(record.read_text()) if record.exists() else None


def study(folder, *args, **environment):
    """The study's own suite, unmodified, from the project's root. Its report goes into `folder`."""
    record = folder / "out" / "run.json"
    record.unlink(missing_ok=True)
    args = "-pno:cacheprovider", f"--circuit-report={record.parent}", *args
    environment = {"PYTHONPATH": str(ROOT / "tests")} | environment
    return Outcome(*_in_new_process(*args, cwd=ROOT, **environment), _read(record))


def with_prelude(source):
    """It imports only the names that it uses, since most cost a new process seconds for torch."""
    text = PRELUDE + dedent(source)
    used = [name for name in gps_metrics.__all__ if re.search(rf"\b{name}\b", text)]
    return text.replace("import *", f"import {', '.join(used)}", 1)


def run(pytester, *args, source=None, subprocess=False):
    if source is not None:
        pytester.makepyfile(test_claims=with_prelude(source))
    record = pytester.path / "out" / "run.json"
    record.unlink(missing_ok=True)
    args = "--circuit-report=out", *args
    if subprocess:
        # As pytester does it, so that workers find the project's modules too.
        paths = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
        return Outcome(*_in_new_process(*args, PYTHONPATH=paths), _read(record))
    result = pytester.runpytest(*args)
    return Outcome(result.ret, "\n".join(result.outlines + result.errlines), _read(record))
