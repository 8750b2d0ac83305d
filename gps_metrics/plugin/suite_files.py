"""The files of a suite: which of them the command asks for, which pytest collected, and whether
the others have claims, which only their source can tell.
"""

import ast
import glob
import os
import re
from collections.abc import Generator, Iterable, Iterator
from fnmatch import fnmatch
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from gps_metrics.plugin.collecting import kinds_that_make_claims
from gps_metrics.plugin.options import Settings

# On the report of a file or folder that has claims, and could not be collected.
HIDES_CLAIMS = "circuit_hides_claims"
_FIXTURES = {"claim", "circuit_model", "circuit_snapshot"}
_WAYS_TO_IGNORE = ("collect_ignore", "collect_ignore_glob", "pytest_ignore_collect")


class SuiteFiles:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._config = settings, settings.config
        self._here = self._config.invocation_params.dir
        self._arguments = list(self._config.args)  # as they are before any gate's file is added
        self.collected: set[Path] = set()
        self.has_lost_a_file = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self.has_lost_a_file = True
            setattr(report, HIDES_CLAIMS, self.has_claims(collector.path))
        elif isinstance(collector, pytest.File) and (report.result or not self._skips_files):
            self.collected.add(collector.path)
        return report

    @property
    def _skips_files(self) -> bool:
        """--lf gives an empty report of each file in which nothing failed."""
        return bool(self._config.getoption("lf", False))

    def has_claims(self, path: Path) -> bool:
        """Whether the source of a file, or of one in a folder, has one of our markers or a test
        that comes to use one of our fixtures.
        """
        in_path = _nodes_of(path.rglob("*.py") if path.is_dir() else [path])
        markers = {
            node.attr
            for node in in_path
            if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("mark")
        }
        if markers & kinds_that_make_claims(self._settings):
            return True
        conftests = [Path(each.__file__) for each in self._project_plugins() if each.__file__]
        fixtures = _leading_to_ours([*in_path, *_nodes_of(conftests)])
        functions = [node for node in in_path if isinstance(node, ast.FunctionDef)]
        tests = [function for function in functions if function.name.startswith("test")]
        return any(_fixtures_of(test) & fixtures for test in tests)

    @cached_property
    def given_paths(self) -> list[Path]:
        """Those of the command, with the files of the tests that it names."""
        return [self._path_of(each.partition("::")[0]) for each in self._arguments]

    @cached_property
    def test_paths(self) -> list[Path]:
        """Where the whole suite is."""
        root, paths = self._config.rootpath, []
        for pattern in self._config.getini("testpaths") or ["."]:
            matches = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (pytest's own rule)
            module = self._module_named(pattern)
            paths += [module] if module else [_absolute(root / match) for match in matches]
        return paths

    def _path_of(self, argument: str) -> Path:
        return self._module_named(argument) or _absolute(self._here / argument)

    def _module_named(self, name: str) -> Path | None:
        """Its file or folder, if --pyargs has pytest take that for a module's name."""
        try:
            spec = find_spec(name) if self._config.getoption("pyargs") else None
        except (AttributeError, ImportError, ValueError):  # pytest then takes it for a path
            return None
        place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
        return Path(place) if place else None

    def is_asked_for(self, path: Path) -> bool:
        """Whether the command names all of that file or folder."""
        given = zip(self._arguments, self.given_paths, strict=True)
        return any(path.is_relative_to(its) for argument, its in given if "::" not in argument)

    @cached_property
    def covers_every_path(self) -> bool:
        return bool(self.test_paths) and all(map(self.is_asked_for, self.test_paths))

    def is_ignored_by_a_flag(self, file: Path | None) -> bool:
        """For None, whether any file may be."""
        paths, patterns = (self._config.getoption(name) or [] for name in ("ignore", "ignore_glob"))
        if file is None:
            return bool(paths or patterns)
        return any(file.is_relative_to(_absolute(self._here / path)) for path in paths) or any(
            fnmatch(str(place), str(self._here / pattern))
            for pattern in patterns
            for place in (file, *file.parents)
        )

    @property
    def may_hide_files(self) -> bool:
        """Whether the project's own code can keep some from pytest."""
        plugins = self._project_plugins()
        return any(vars(plugin).get(name) for plugin in plugins for name in _WAYS_TO_IGNORE)

    def files_with(self, text: re.Pattern[bytes], apart_from: set[Path]) -> list[Path]:
        """The suite's test files in whose source that text occurs."""
        files = (file for file in self._test_files() if file not in apart_from)
        readable = (file for file in files if os.access(file, os.R_OK))
        return [file for file in readable if text.search(file.read_bytes())]

    @cached_property
    def _suite_paths(self) -> list[Path]:
        """The test paths; or, for a given path outside them, its folder in the project's root."""
        root, paths = self._config.rootpath, []
        for given in self.given_paths:
            if any(given.is_relative_to(it) or it.is_relative_to(given) for it in self.test_paths):
                paths += self.test_paths
            elif root in given.parents:
                paths.append(root / given.relative_to(root).parts[0])
        return list(dict.fromkeys(paths))

    def _test_files(self) -> Iterator[Path]:
        names, skipped = map(self._config.getini, ("python_files", "norecursedirs"))
        # Without an ini file, the root is wherever pytest was started.
        root_is_no_project = Path.home().is_relative_to(self._config.rootpath)

        def is_of_the_suite(folder: Path) -> bool:
            if root_is_no_project and not self._config.inipath:
                return any(given.is_relative_to(folder) for given in self.given_paths)
            is_an_environment = os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (never raises)
            return not (is_an_environment or any(map(folder.match, skipped)))

        for top in self._suite_paths:
            yield from [top] if top.is_file() else []
            for folder, inner, files in os.walk(top):
                inner[:] = [name for name in sorted(inner) if is_of_the_suite(Path(folder, name))]
                paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
                yield from (path for path in paths if any(map(path.match, names)))

    def _project_plugins(self) -> list[ModuleType]:
        """The conftest files, and the modules that they name as plugins."""
        manager = self._config.pluginmanager
        installed = [plugin for plugin, _ in manager.list_plugin_distinfo()]
        modules = [plugin for plugin in manager.get_plugins() if isinstance(plugin, ModuleType)]
        return [
            module
            for module in modules
            if module not in installed and not module.__name__.startswith("_pytest")
        ]


def _absolute(path: Path) -> Path:
    """As pytest has it: without "..", and with links as they are."""
    return Path(os.path.normpath(path))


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
