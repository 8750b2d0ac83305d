"""Running a small suite of claims as a user would."""

import json
from dataclasses import dataclass
from textwrap import dedent

PRELUDE = """
import pytest
from gps_metrics import *
from gps_metrics.data.measurement import Count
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


def run(pytester, *args, source=None, subprocess=False):
    # An in-process run forgets the modules that it imported, and torch cannot be imported twice.
    import scipy.stats  # noqa: F401

    import gps_metrics

    for name in gps_metrics.__all__:
        getattr(gps_metrics, name)
    if source is not None:
        pytester.makepyfile(test_claims=PRELUDE + dedent(source))
    record = pytester.path / "out" / "run.json"
    record.unlink(missing_ok=True)
    result = (pytester.runpytest_subprocess if subprocess else pytester.runpytest)("--circuit-report=out", *args)
    text = "\n".join(result.outlines + result.errlines)
    return Outcome(result.ret, text, json.loads(record.read_text()) if record.exists() else None)
