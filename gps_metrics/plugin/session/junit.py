"""Makes pytest's JUnit file agree with the exit code: whatever turns the run red is a failure in
it.

pytest writes an inconclusive claim as skipped and a fixture's error as an error, and knows nothing
of a run's other problems. It has no hook for that, so the file is amended once it is written.
"""

import os
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import pytest

from gps_metrics.data.files import write_whole
from gps_metrics.report.metrics import NUMBERS, rows_of
from gps_metrics.verdicts.record import Run

# The user property that says why a test turns the run red.
RED = "circuit_red"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit_path(config: pytest.Config) -> Path | None:
    given = config.getoption("xmlpath", None)
    return (
        config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser()
        if given
        else None
    )


def amend(path: Path, run: Run) -> None:
    """Turn each test that is marked `RED` into a failure, add a failure for each problem, and add
    the claims' values.
    """
    root, problems = ElementTree.parse(path).getroot(), run.problems
    (suite,) = root.iter("testsuite")
    _add_values(suite, run)
    if run.provenance.null:
        suite.set("name", f"{suite.get('name')}: null run on random weights")
    cases = list(suite.iter("testcase"))
    # A test that was run again has an entry for each attempt.
    last_attempts = set({(c.get("classname"), c.get("name")): c for c in cases}.values())
    for case in cases:
        reason = _take_mark(case)
        if reason is not None and case in last_attempts and case.find("failure") is None:
            _fail(case, reason)
    for number, problem in enumerate(problems, start=1):
        _fail(
            SubElement(
                suite, "testcase", classname="circuit claims", name=f"problem {number}", time="0"
            ),
            problem,
        )
    suite.set("tests", str(int(suite.get("tests", 0)) + len(problems)))
    for count, tag in [("failures", "failure"), ("errors", "error"), ("skipped", "skipped")]:
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    write_whole(path, ElementTree.tostring(root, encoding="unicode", xml_declaration=True))


def _add_values(suite: Element, run: Run) -> None:
    """As properties of the suite, such as MODEL/CLAIM/value: the schema gives a test none."""
    properties = suite.find("properties")
    if properties is None:
        suite.insert(0, properties := Element("properties"))
    for row in rows_of(run):
        for column in (each for each in (*NUMBERS, "step", "verdict") if row[each] is not None):
            name = "/".join(str(part) for part in (row["model"], row["claim"], column) if part)
            SubElement(
                properties, "property", name=_NOT_IN_XML.sub("\ufffd", name), value=str(row[column])
            )


def _take_mark(case: Element) -> str | None:
    """Read the mark and remove it, since the xunit2 schema allows a test no properties."""
    properties = case.find("properties")
    mark = case.find(f"properties/property[@name='{RED}']")
    if properties is None or mark is None:
        return None
    properties.remove(mark)
    if not len(properties):
        case.remove(properties)
    return mark.get("value", "")


def _fail(case: Element, reason: str) -> None:
    replaced = [*case.findall("skipped"), *case.findall("error")]
    failure = Element("failure", message=_NOT_IN_XML.sub("\ufffd", reason))
    failure.text = "\n".join(outcome.text or "" for outcome in replaced)
    for outcome in replaced:
        case.remove(outcome)
    case.insert(0, failure)
