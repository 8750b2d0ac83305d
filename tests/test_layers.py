"""Imports run one way."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest
from support.suite import ROOT

import gps_metrics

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
    sources = [*(ROOT / "gps_metrics").glob("[!e]*/*.py"), *ROOT.glob("gps_metrics/exp*/*.py")]
    assert [path.name for path in sources if re.search(r"\bmodel\._", path.read_text())] == []


RELEASED_PATHS = {
    "models.hardware": "allowed_devices choose_dtype gpus_among largest_gpu_bytes",
    "models.placement": "gpus_hold",
    "models.loading": "load_model",
    "models.model": "Model",
    "experiments.ablation": "Fill Means site_means sweep_ablations",
    "experiments.controls": "mediation random_heads random_vectors",
    "experiments.instrument": "footprint log_odds self_patch",
    "experiments.observation": "attention_by_head attention_by_word require_answers tokens_at",
    "experiments.properties": "Trial draw_distinct",
}


@pytest.mark.parametrize("path", RELEASED_PATHS)
def test_a_copy_of_the_released_study_still_finds_what_it_imports(path):
    module = import_module(f"gps_metrics.{path}")
    assert [name for name in RELEASED_PATHS[path].split() if not hasattr(module, name)] == []
