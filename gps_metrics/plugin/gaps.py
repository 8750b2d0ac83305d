"""What of a suite was not collected: filtered out by the user, or skipped or broken as a whole
file.
"""

import glob
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from types import ModuleType

import pytest

from gps_metrics.plugin.collecting import kinds_that_make_claims
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.unimported import has_claims

# On the report of a file or folder that has claims, and could not be collected.
HIDES_CLAIMS = "circuit_hides_claims"
_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_IGNORE_LISTS = ("collect_ignore", "collect_ignore_glob")


class Gaps:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._config = settings, settings.config
        self._has_lost_a_file = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._has_lost_a_file = True
            conftests = [
                Path(module.__file__) for module in self._project_plugins() if module.__file__
            ]
            setattr(
                report,
                HIDES_CLAIMS,
                has_claims(collector.path, conftests, kinds_that_make_claims(self._settings)),
            )
        return report

    @cached_property
    def is_unfiltered(self) -> bool:
        """Whether a claim that was not collected can be taken to be gone.

        Ask once collection is over.
        """
        has_filter = any(self._config.getoption(name, None) for name in _FILTERS)
        ignores_files = any(
            vars(module).get(name) for module in self._project_plugins() for name in _IGNORE_LISTS
        )
        return self._covers_every_path() and not (
            has_filter or ignores_files or self._has_lost_a_file
        )

    def _covers_every_path(self) -> bool:
        config, root = self._config, self._config.rootpath
        given = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
        test_paths = [
            (root / match).resolve()
            for pattern in config.getini("testpaths") or ["."]
            for match in glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (pytest's own rule)
        ]
        return bool(test_paths) and all(any(map(path.is_relative_to, given)) for path in test_paths)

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
