"""How models are named: `[NAME=]ID[@REVISION]`, with a folder allowed for the id."""

import re
from dataclasses import dataclass
from pathlib import Path

from gps_metrics.data.errors import CircuitError

CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def is_path(source: str) -> bool:
    """Whether it names a folder. That may be on a remote worker's disk, and not on this one; or be
    a checkpoint that the Trainer has just deleted.
    """
    path = Path(source)
    is_a_checkpoint = bool(CHECKPOINT.fullmatch(path.name)) and path.parent.is_dir()
    return source.startswith((".", "/", "~")) or path.is_dir() or is_a_checkpoint


def split_revision(source: str) -> tuple[str, str | None]:
    if Path(source).expanduser().is_dir():
        return source, None
    location, _, revision = source.partition("@")
    return location, revision or None


def slug(name: str) -> str:
    """A name as it appears in folder names and test ids."""
    safe = re.sub(r"[^\w.+-]", "_", name.replace("/", "--"))
    return safe if safe.strip(".") else safe.replace(".", "_")


@dataclass(frozen=True)
class ModelName:
    name: str
    source: str

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        name, source = "", text
        if "=" in text and not Path(text).expanduser().is_dir():
            name, source = text.split("=", 1)
        if not source:
            raise CircuitError(
                f'"{text}" names no model. Write [NAME=]ID[@REVISION], or give a folder.'
            )
        return cls(name or _default_name(source), source)

    @property
    def prefix(self) -> str:
        """What the names of its checkpoints start with, if it is a Trainer's folder."""
        return "" if self.name == _default_name(self.source) else f"{self.name}/"


def _default_name(source: str) -> str:
    location, _ = split_revision(source)
    return Path(location).expanduser().resolve().name if is_path(location) else location
