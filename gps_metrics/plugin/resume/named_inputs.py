"""The inputs that a suite's code names in quotes: files, options and environment variables.

Python does not hear of a file that compiled code opens, or that a package finds in its own cache.
"""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from gps_metrics.data.model_names import CHECKPOINT

_QUOTED = re.compile(r"""["']([^"'\s]+)(?=["'])""")
# An f-string's slots, and the punctuation of a URI.
_BETWEEN_NAMES = re.compile(r"\{[^}]*\}|[:?]")
_DATA = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".arrow", ".safetensors", ".h5")
_ABSOLUTE = re.compile(r"(~|/[\w.-]+)(/[\w.-]+)+/?")
_SUFFIX = re.compile(r"\.\w+")
_PART_OF_A_VARIABLE = re.compile(r"_[A-Z_]{2,}|[A-Z_]{2,}_")


class Names:
    """The words that those Python files have in quotes."""

    def __init__(self, paths: Iterable[Path]) -> None:
        sources = [path for path in paths if path.suffix == ".py" and path.is_file()]
        self._folders = {source.parent for source in sources}
        code = "\n".join(source.read_text(errors="replace") for source in sources)
        quoted = _QUOTED.findall(code)
        self._words = {word for text in quoted for word in _BETWEEN_NAMES.split(text) if word}
        self._options = {word.lstrip("-").replace("-", "_") for word in self._words}
        self._segments = {segment for word in self._words for segment in word.split("/")}
        self.patterns = {f"*{each}" for each in self._segments if _SUFFIX.fullmatch(each)}
        self.patterns |= {each for each in self._segments if "*" in each and "." in each}

    def has_option(self, dest: str) -> bool:
        return dest in self._options

    def has_variable(self, name: str) -> bool:
        parts = filter(_PART_OF_A_VARIABLE.fullmatch, self._words)
        return name in self._words or any(part in name for part in parts)

    def files(self, root: Path) -> set[Path]:
        """Those that the words lead to, from the project's `root` or a file's own folder."""
        starts = {root, *self._folders}
        starts |= {start.parent for start in starts if ".." in self._segments}
        found = {file for start in starts for file in self._files_in(start, is_named=False)}
        for word in filter(_ABSOLUTE.fullmatch, self._words):
            path = Path(word).expanduser()
            found |= {path} if os.path.isfile(path) else set(self._files_in(path, is_named=True))  # noqa: PTH113 (never raises)
        return found

    def _files_in(self, folder: Path, is_named: bool) -> Iterator[Path]:
        """A named folder's data count too, unless it is a model's or a Trainer's."""
        try:
            entries = {entry.name: entry for entry in folder.iterdir()}
        except OSError:
            return
        has_models = "config.json" in entries or any(map(CHECKPOINT.fullmatch, entries))
        for name, entry in entries.items():
            is_data = is_named and not has_models and name.endswith(_DATA)
            if not (
                name in self._segments or is_data or any(fnmatch(name, p) for p in self.patterns)
            ):
                continue
            if entry.is_file():
                yield entry
            # A link may lead back up.
            elif name in self._segments and not folder.resolve().is_relative_to(entry.resolve()):
                yield from self._files_in(entry, is_named=True)
