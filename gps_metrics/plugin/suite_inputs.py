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
from gps_metrics.data.model_names import CHECKPOINT
from gps_metrics.data.results.sample import digest
from gps_metrics.plugin.file_events import Use, listen

LIBRARY = Path(__file__).parents[1]
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_OF_THE_SYSTEM = tuple(
    f"{Path(prefix, folder)}{os.sep}"
    for prefix in {sys.prefix, sys.base_prefix, "/usr", "/"}
    for folder in ("bin", "lib", "lib64", "Lib", "share", "etc", "proc", "sys", "dev", "run")
)
_PACKAGES_AND_CACHES = re.compile(
    r"(site|dist)-packages|__pycache__|\.(git|cache|pytest_cache|hypothesis|venv)"
    r"|.*\.(egg|dist)-info|(models|datasets)--.*"
)
# Compiled code opens these, and Python does not hear of it.
_OPENED_UNHEARD = (".safetensors", ".parquet", ".arrow", ".h5", ".gguf")
_QUOTED_WORD = re.compile(r"""["']-*([\w-]+)["']""")


class SuiteInputs:
    """It listens from pytest's start, so that it hears what a conftest.py reads too."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._environment = config, dict(os.environ)
        self.started = time.time()
        self._read: set[Path] = set()
        self._listed: set[Path] = set()
        self._written: set[Path] = set()
        self._is_listening = False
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

    def paths(self, apart_from: Iterable[Path]) -> set[Path]:
        """The files read and the folders listed, other than those within `apart_from`."""
        modules = [
            vars(each).get("__file__") for each in [*sys.modules.values()] if _has_vars(each)
        ]
        code = {
            Path(file) for file in modules if isinstance(file, str) and Path(file).is_absolute()
        }
        heard = {*code, *self._read, *self._listed, *filter(None, [self._config.inipath])}
        not_inputs = [LIBRARY, *apart_from]
        paths = {
            path
            for path in map(_normal, filter(self._is_the_suites, heard))
            if not any(map(path.is_relative_to, not_inputs))
        }
        paths -= {folder for folder in paths - self._listed if folder.is_dir()}
        return paths | set(self._unheard(paths))

    def _is_the_suites(self, path: Path) -> bool:
        root = self._config.rootpath
        if path.is_relative_to(root) and root != Path(root.anchor):
            parts = path.relative_to(root).parts
            is_in_an_environment = Path(sys.prefix).is_relative_to(root)
        else:
            parts, is_in_an_environment = path.parts, True
        if is_in_an_environment and str(path).startswith(_OF_THE_SYSTEM):
            return False
        return not (any(map(_PACKAGES_AND_CACHES.fullmatch, parts)) or path.is_relative_to(LIBRARY))

    def _unheard(self, paths: set[Path]) -> Iterator[Path]:
        """The weights beside a config that was read; and the project's files of a kind that Python
        does not open itself, if the suite's code speaks of that kind.
        """
        for config in (path for path in paths if path.suffix == ".json"):
            yield from config.parent.glob("*.safetensors")
        code = _code_of(paths)
        if not (suffixes := tuple(each for each in _OPENED_UNHEARD if each[1:] in code)):
            return
        for folder, inner, files in os.walk(self._config.rootpath):
            skipped = _PACKAGES_AND_CACHES.fullmatch, CHECKPOINT.fullmatch
            inner[:] = [name for name in inner if not any(skips(name) for skips in skipped)]
            if not {"config.json", "adapter_config.json"} & set(files):
                yield from (Path(folder, name) for name in files if name.endswith(suffixes))

    def settings_named_in(self, paths: Iterable[Path]) -> dict[str, str]:
        """Digests of the options and environment variables whose names that code has in quotes."""
        words = set(_QUOTED_WORD.findall(_code_of(paths)))
        options = {word.replace("-", "_") for word in words} | {"override_ini", "plugins"}
        given = sorted(each for each in vars(self._config.option).items() if each[0] in options)
        variables = sorted(each for each in self._environment.items() if each[0] in words)
        return {
            "an option that the suite reads": digest(
                [each for each in given if not each[0].startswith("circuit_")]
            ),
            "an environment variable that the suite reads": digest(
                [each for each in variables if not each[0].startswith("PYTEST_")]
            ),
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


def _code_of(paths: Iterable[Path]) -> str:
    sources = (path for path in sorted(paths) if path.suffix == ".py" and path.is_file())
    return "\n".join(path.read_text(errors="replace") for path in sources)


_INPUTS = pytest.StashKey[SuiteInputs]()
