"""Whether files that pytest could not import have claims. Only their source can tell."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

_FIXTURES = {"claim", "circuit_model", "circuit_snapshot"}


def has_claims(path: Path, conftests: Iterable[Path], markers: set[str]) -> bool:
    """Whether a file, or one in a folder, has one of the markers or a test that comes to use one of
    our fixtures.
    """
    in_path = _nodes_of(path.rglob("*.py") if path.is_dir() else [path])
    marked = {
        node.attr
        for node in in_path
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("mark")
    }
    tests = [
        node
        for node in in_path
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
    fixtures = _leading_to_ours([*in_path, *_nodes_of(conftests)])
    return bool(marked & markers) or any(_fixtures_of(test) & fixtures for test in tests)


def _nodes_of(files: Iterable[Path]) -> list[ast.AST]:
    nodes: list[ast.AST] = []
    for file in files:
        try:
            nodes += ast.walk(ast.parse(file.read_bytes()))
        except (OSError, SyntaxError, ValueError):  # pytest reports it, if it is a test
            continue
    return nodes


def _leading_to_ours(nodes: list[ast.AST]) -> set[str]:
    """Our fixtures, less those that the project has replaced, and its own that ask for one."""
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    defined = [
        each
        for each in functions
        if any("fixture" in ast.unparse(mark) for mark in each.decorator_list)
    ]
    imported = {
        name.asname or name.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and not (node.module or "").startswith("gps_metrics")
        for name in node.names
    }
    leading_to_claims = (
        _FIXTURES
        - (imported & {"claim"})  # the other names are ours, even if a project wraps them
        - {fixture.name for fixture in defined if fixture.name not in _fixtures_of(fixture)}
    )
    while (
        more := {fixture.name for fixture in defined if _fixtures_of(fixture) & leading_to_claims}
        - leading_to_claims
    ):
        leading_to_claims |= more
    return leading_to_claims


def _fixtures_of(function: ast.FunctionDef) -> set[str]:
    """Its arguments, less those that a decorator names and so supplies, as `parametrize` and
    `given` do.
    """
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    return {argument.arg for argument in function.args.args} - set(re.findall(r"\w+", decorators))
