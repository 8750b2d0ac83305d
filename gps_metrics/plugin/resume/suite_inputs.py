"""What a suite has read so far: its code, its files, and the settings that its code names.

--circuit-resume keeps a model's results only while all of that is the same. So where there is
doubt, a thing counts as an input.
"""

import os
import re
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import pytest

from gps_metrics.data.checkpoints import STATE
from gps_metrics.data.results.sample import digest
from gps_metrics.plugin.file_events import Use, listen
from gps_metrics.plugin.resume.named_inputs import Names

LIBRARY = Path(__file__).parents[2]
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_OF_THE_SYSTEM = tuple(
    f"{Path(prefix, folder)}{os.sep}"
    for prefix in {sys.prefix, sys.base_prefix, "/usr", "/"}
    for folder in ("bin", "lib", "lib64", "Lib", "share", "etc", "proc", "sys", "dev", "run")
)
_PACKAGES_AND_CACHES = re.compile(
    r"(site|dist)-packages|__pycache__|\.(git|pytest_cache|hypothesis|venv)"
    r"|.*\.(egg|dist)-info|(models|datasets)--.*"
)


class SuiteInputs:
    """It listens from pytest's start, so that it hears what a conftest.py reads too."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._environment = config, dict(os.environ)
        self.started = time.time()
        self._read: set[Path] = set()
        self._listed: set[Path] = set()
        self._written: set[Path] = set()
        self._imported_before, self._is_listening = set(sys.modules), False
        self._is_passed_over: Callable[[Path], bool] = lambda _: False

    @classmethod
    def of(cls, config: pytest.Config) -> "SuiteInputs":
        return config.stash.setdefault(_INPUTS, cls(config))

    def start(self) -> None:
        if not self._is_listening:
            self._config.add_cleanup(listen(self._note))
            self._is_listening = True

    @contextmanager
    def passing_over(self, location: Path | None = None) -> Iterator[None]:
        """Within the block, what is read is no input of the suite: the files of the model at that
        `location`, or without one, anything.
        """
        before = self._is_passed_over
        self._is_passed_over = lambda path: location in (None, path, path.parent)
        try:
            yield
        finally:
            self._is_passed_over = before

    def _note(self, use: Use, path: Path) -> None:
        path = _normal(path)
        if use == "changed":
            self._written.add(path)
        elif path in self._written or path.name == STATE or self._is_passed_over(path):
            return
        elif use == "read":
            self._read.add(path)
        elif self._is_the_suites(_caller()):  # pytest and the packages list folders of their own
            self._listed.add(path)

    def paths(self, apart_from: Iterable[Path]) -> tuple[set[Path], set[Path]]:
        """The files read or named and the folders listed, other than those within `apart_from`;
        and the named files that this process has written, which are no inputs.
        """
        root, not_inputs = self._config.rootpath, [*apart_from]

        def among(paths: Iterable[Path]) -> set[Path]:
            own = filter(self._is_the_suites, map(_normal, paths))
            return {path for path in own if not any(map(path.is_relative_to, not_inputs))}

        files = among([*self._modules(), *self._read, *filter(None, [self._config.inipath])])
        files = {path for path in files if not path.is_dir()}
        names = Names(files)
        named = among(names.files(root))
        # Compiled code opens a model's weights, or a data set's, beside its config.
        configs = (path for path in files if path.suffix == ".json")
        beside = among(each for config in configs for each in _weights_beside(config))
        # Reports come and go in the root. What a pattern finds there is among the named files.
        listed = among(self._listed) - ({root} if names.patterns else set())
        written = named & self._written - files
        return files | beside | listed | named - written, written

    def _modules(self) -> Iterator[Path]:
        """Less those of a program that calls pytest."""
        for name, module in [*sys.modules.items()]:
            file = vars(module).get("__file__") if _has_vars(module) else None
            if isinstance(file, str) and (path := Path(file)).is_absolute():
                is_new = name not in self._imported_before or name in self._config.option.plugins
                if is_new or path.is_relative_to(self._config.rootpath):
                    yield path

    def _is_the_suites(self, path: Path) -> bool:
        root = self._config.rootpath
        if path.is_relative_to(root) and root != Path(root.anchor):
            parts = path.relative_to(root).parts
            is_in_an_environment = Path(sys.prefix).is_relative_to(root)
        else:
            parts, is_in_an_environment = path.parts, True
            if ".cache" in parts:
                return False
        if is_in_an_environment and str(path).startswith(_OF_THE_SYSTEM):
            return False
        return not (any(map(_PACKAGES_AND_CACHES.fullmatch, parts)) or path.is_relative_to(LIBRARY))

    def settings_named_in(self, paths: Iterable[Path]) -> dict[str, str]:
        """Digests of the options and environment variables whose names that code has in quotes."""
        names = Names(paths)
        options = [
            (dest, value)
            for dest, value in sorted(vars(self._config.option).items())
            if dest in ("override_ini", "plugins")
            or (names.has_option(dest) and not dest.startswith("circuit_"))
        ]
        variables = [
            (name, value)
            for name, value in sorted(self._environment.items())
            if names.has_variable(name) and not name.startswith("PYTEST_")
        ]
        return {
            "an option that the suite reads": digest(options),
            "an environment variable that the suite reads": digest(variables),
        }


def _caller() -> Path:
    """The file whose code used the path, directly or through the standard library."""
    frame: FrameType | None = sys._getframe()
    while frame and _is_a_go_between(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return LIBRARY  # an import lists folders, and needs only its module of them
        frame = frame.f_back
    file = Path(frame.f_code.co_filename) if frame else LIBRARY
    return file if file.is_absolute() else LIBRARY


def _is_a_go_between(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file in (__file__, listen.__code__.co_filename)


def _has_vars(module: object) -> bool:
    """A lazy module would be loaded by any other look at it."""
    return type(module) is type(sys)


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _weights_beside(config: Path) -> list[Path]:
    return [*config.parent.glob("*.safetensors"), *config.parent.glob("*.arrow")]


_INPUTS = pytest.StashKey[SuiteInputs]()
