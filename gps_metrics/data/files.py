"""Reading and writing files, with errors that name the file and the place."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gps_metrics.data.errors import CircuitError

Schema = TypeVar("Schema", bound=BaseModel)

DEEPEST_NESTING = 100


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without any BOM."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise CircuitError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    """A TOML file that a user wrote, as a `schema`."""
    try:
        return validated(path, _parsed(path, tomllib.loads, read_text(path)), schema)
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
    """A JSON file that a program wrote, as a `schema`. For one by hand, see `parse_json`."""
    try:
        return validated(path, _parsed(path, json.loads, read_text(path)), schema)
    except json.JSONDecodeError as error:
        raise CircuitError(
            f"{path}: it is damaged ({error}). Restore it from version control."
        ) from None


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    """The value in `text`, which starts on that line of the file. A repeated key is an error."""

    def without_repeats(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(by_key := dict(entries)) < len(entries):
            ((name, _),) = Counter(name for name, _ in entries).most_common(1)
            raise CircuitError(
                f'{path}: the key "{name}" occurs twice in {json.dumps(by_key):.80}. Remove one.'
            )
        return by_key

    try:
        return _parsed(path, json.JSONDecoder(object_pairs_hook=without_repeats).decode, text)
    except json.JSONDecodeError as error:
        raise CircuitError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}. Mend"
            " the JSON there."
        ) from None


def _parsed(path: Path, parse: Callable[[str], Any], text: str) -> Any:
    try:
        content = parse(text)
    except RecursionError:
        raise _too_deep(path) from None
    require_shallow(path, content)
    return content


def require_shallow(subject: object, content: Any) -> None:
    """Raise if lists and objects are nested so deeply that code which walks them would overflow."""
    level = [content]
    for _ in range(DEEPEST_NESTING + 1):
        holders = [each for each in level if isinstance(each, list | dict)]
        if not holders:
            return
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep(subject)


def _too_deep(subject: object) -> CircuitError:
    return CircuitError(
        f"{subject}: it nests lists or objects more than {DEEPEST_NESTING} deep, which is the"
        " limit. Flatten it."
    )


def write_whole(path: Path, text: str) -> None:
    """Write through a temporary file, so that an interruption leaves the old content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_json(path: Path, content: BaseModel) -> None:
    """For a user's `save`. It has an entry on each line, so that diffs are readable."""
    try:
        write_whole(path, content.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None
