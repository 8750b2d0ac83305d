"""Reading and writing files, with errors that name the file and the place."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gps_metrics.data.errors import CircuitError

Schema = TypeVar("Schema", bound=BaseModel)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise CircuitError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    try:
        return validated(path, tomllib.loads(read_text(path)), schema)
    except tomllib.TOMLDecodeError as error:
        raise CircuitError(f"{path}: {error}. Mend the TOML there.") from None


def validated(path: Path, content: Any, schema: type[Schema]) -> Schema:
    """`content` as a `schema`.

    A schema with a `format` field reads versions up to that field's default.
    """
    if "format" in schema.model_fields and isinstance(content, dict):
        known = schema.model_fields["format"].default
        version = content.get("format", known)
        if type(version) is not int or version < 1:
            raise CircuitError(
                f"{path}, format: {version!r} is not a format's number. Correct that entry."
            )
        if version > known:
            raise CircuitError(
                f"{path}: it is in format {version}, and this release reads up to {known}. Upgrade"
                " gps-metrics."
            )
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        faults = [
            (".".join(map(str, fault["loc"])) or "content", fault["msg"])
            for fault in error.errors()
        ]
        lines = [f"{path}, {where}: {fact}. Correct that entry." for where, fact in faults]
        raise CircuitError("\n".join(lines)) from None


def read_json(path: Path, schema: type[Schema]) -> Schema:
    try:
        return validated(path, json.loads(read_text(path)), schema)
    except json.JSONDecodeError as error:
        raise CircuitError(
            f"{path}: it is damaged ({error}). Restore it from version control."
        ) from None


def write_whole(path: Path, text: str) -> None:
    """Write through a temporary file, so that an interruption leaves the old content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
