"""Imports run one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from support.suite import ROOT

import gps_metrics

PACKAGE = Path(gps_metrics.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
MODULES = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in SOURCES}
BELOW_MODEL = {"figures", "data", "engine", "loading", "torch"}
MAY_IMPORT = {
    "figures": set(),
    "data": {"figures"},
    "verdicts": {"figures", "data"},
    "report": {"figures", "data", "verdicts"},
    "engine": {"figures", "data", "torch"},
    "loading": {"figures", "data", "engine", "torch"},
    "model": BELOW_MODEL,
    "experiments": BELOW_MODEL - {"loading"} | {"model"},
    "garden_path": BELOW_MODEL - {"torch"} | {"model", "experiments"},
    "plugin": BELOW_MODEL | {"model", "experiments", "verdicts", "report", "pytest"},
}


def imports_in(source):
    """The modules that it names, in a statement or in a string that is given to an importer."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its package"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Call) and re.search(
            r"(import_module|__import__|lazy_loader\.load)$", ast.unparse(node.func)
        ):
            names.add(ast.literal_eval(node.args[0]))  # a computed name could be any
        elif isinstance(node, ast.Constant) and node.value in MODULES:
            names.add(node.value)
    return names


@pytest.mark.parametrize(
    "source",
    [
        "def later():\n    from gps_metrics.report import page",
        "importlib.import_module('gps_metrics.report.page')",
        "VIEW = 'gps_metrics.report.page'",
    ],
)
def test_an_import_is_seen_however_it_is_written(source):
    assert "gps_metrics.report.page" in imports_in(source)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    paths = [path for module, path in MODULES.items() if module.split(".")[1] == package]
    names = {name for path in paths for name in imports_in(path.read_text())}
    imported = {name.removeprefix("gps_metrics.").partition(".")[0] for name in names}
    # Through the public names, any package could be reached.
    known = {*MAY_IMPORT, "torch", "pytest", "gps_metrics"}
    assert imported & known <= MAY_IMPORT[package] | {package}
    assert imported


@pytest.mark.parametrize("suite", ["circuit_tests", "fixtures", "examples"])
def test_a_suite_imports_only_public_names_and_the_study_also_its_own(suite):
    texts = [path.read_text() for path in (ROOT / suite).rglob("*.py")]
    packages = {name for text in texts for name in re.findall(r"from gps_metrics\.?(\w*)", text)}
    assert packages - {"garden_path"} == {""}


def test_nothing_outside_the_engine_uses_a_private_member_of_a_model():
    sources = [path for path in SOURCES if "engine" not in path.parts]
    private = re.compile(r"\b(model|backend)\._")
    assert [path.name for path in sources if private.search(path.read_text())] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imports_in(path.read_text()) & MODULES.keys() for name, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_library_patches_nothing_with_mock():
    assert [path.name for path in SOURCES if "unittest" in path.read_text()] == []


def test_the_laws_reference_shares_no_code_with_the_library():
    assert "gps_metrics" not in (ROOT / "tests" / "support" / "reference.py").read_text()
