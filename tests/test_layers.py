"""Imports run one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from support.suite import ROOT

import gps_metrics

SOURCES = sorted((ROOT / "gps_metrics").rglob("*.py"))
MAY_IMPORT = {
    "data": set(),
    "verdicts": {"data"},
    "engine": {"data", "torch"},
    "loading": {"data", "engine", "torch"},
    "experiments": {"data", "engine", "torch"},
    "garden_path": {"data", "engine", "loading", "experiments", "report"},
    "report": {"data", "verdicts"},
    "plugin": {"data", "verdicts", "engine", "loading", "experiments", "report", "pytest", "torch"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    imported = set()
    for path in Path(gps_metrics.__file__).with_name(package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported |= {name.removeprefix("gps_metrics.").partition(".")[0] for name in names}
    assert imported & {*MAY_IMPORT, "torch", "pytest"} <= MAY_IMPORT[package] | {package}
    assert imported


@pytest.mark.parametrize("suite", ["circuit_tests", "fixtures", "examples"])
def test_a_suite_imports_only_public_names_and_the_study_also_its_own(suite):
    texts = [path.read_text() for path in (ROOT / suite).rglob("*.py")]
    packages = {name for text in texts for name in re.findall(r"from gps_metrics\.?(\w*)", text)}
    assert packages - {"garden_path"} == {""}


def test_experiments_use_no_private_member_of_a_model():
    sources = [path for path in SOURCES if "engine" not in path.parts]
    assert [path.name for path in sources if re.search(r"\bmodel\._", path.read_text())] == []


def imports_of(path):
    """The package's own modules that a file names."""
    paths = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gps_metrics."):
            paths |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return paths


def test_no_modules_import_each_other_in_a_circle():
    files = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in SOURCES}
    graph = {module: imports_of(path) & files.keys() for module, path in files.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)


def test_the_library_patches_nothing_with_mock():
    assert [path.name for path in SOURCES if "unittest" in path.read_text()] == []


def test_the_laws_reference_shares_no_code_with_the_library():
    assert "gps_metrics" not in (ROOT / "tests" / "support" / "reference.py").read_text()
