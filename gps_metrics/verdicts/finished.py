"""A model whose claims have all run, as the report's folder keeps it for --circuit-resume: its
record, and the conditions under which that still stands.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from gps_metrics.data.checkpoints import state_of
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json, write_whole
from gps_metrics.data.model_names import slug
from gps_metrics.data.results.sample import digest
from gps_metrics.verdicts.record import ModelRecord, Run

FINISHED = "finished"
EARLIER = f"{FINISHED}/earlier"
_WEIGHTS = re.compile(r".*model.*\.(safetensors|bin)")
_ARGUMENTS = "training_args.bin"
_ABSENT = "absent"


class FileState(BaseModel):
    """What a file holds, or which names a folder has."""

    # None if it changed during the run, so that nobody knows what was read.
    digest: str | None
    # It changes with every write, so a file that still has it need not be read again.
    stamp: str = ""

    @classmethod
    def of(cls, path: Path, unchanged_since: float) -> "FileState":
        """`unchanged_since` is the time at which the run began."""
        try:
            content, status = _digest_of(path), path.stat()
        except OSError:
            return cls(digest=_ABSENT)
        is_steady = path.is_dir() or status.st_ctime < unchanged_since
        return cls(digest=content if is_steady else None, stamp=_stamp(status))

    def still_holds_for(self, path: Path) -> bool:
        try:
            is_untouched = _stamp(path.stat()) == self.stamp
            return self.digest is not None and (is_untouched or _digest_of(path) == self.digest)
        except OSError:
            return self.digest == _ABSENT


def _stamp(status: os.stat_result) -> str:
    # A copy can keep a file's size and its time of modification, but not its ctime.
    return digest(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _digest_of(path: Path) -> str:
    if path.is_dir():
        names = (each.name for each in path.iterdir())
        return digest(sorted(name for name in names if not name.startswith((".", "__pycache__"))))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def states_of(paths: Iterable[Path], unchanged_since: float) -> dict[Path, FileState]:
    """In threads, since a large model has many large files."""
    with ThreadPoolExecutor() as threads:
        return dict(threads.map(lambda path: (path, FileState.of(path, unchanged_since)), paths))


def first_changed(states: Mapping[str, FileState], folder: Path) -> str | None:
    """The first of those files, named from that folder, that is no longer as it was."""
    changed = (name for name, state in states.items() if not state.still_holds_for(folder / name))
    return next(changed, None)


class Training(BaseModel):
    """What tells a checkpoint's training run from a later one in the same folder."""

    first_log: str | None = None
    arguments: str | None = None

    @classmethod
    def of(cls, checkpoint: Path) -> "Training":
        state, arguments = state_of(checkpoint), checkpoint / _ARGUMENTS
        return cls(
            first_log=digest(state.log_history[0]) if state and state.log_history else None,
            arguments=_digest_of(arguments) if arguments.is_file() else None,
        )

    def is_continued_by(self, later: "Training") -> bool:
        """Training that is restarted from a checkpoint keeps its log, but not its arguments."""
        if self.first_log and later.first_log:
            return self.first_log == later.first_log
        return self.arguments == later.arguments


class Conditions(BaseModel):
    """All that a model's results may depend on. Paths are from the project's root, if within it."""

    # Digests, each under the words that name it to a user.
    settings: dict[str, str]
    suite: dict[str, FileState]
    # Files that its code names, and that it writes.
    outputs: list[str] = []
    # Where the model is, unless on the Hub, and its files there.
    location: str | None
    weights: dict[str, FileState]
    training: Training


class Finished(Run):
    """The record of a run of that model alone."""

    conditions: Conditions

    @property
    def model(self) -> ModelRecord:
        return self.provenance.models[0]

    def save(self, report: Path) -> None:
        """Unless the same model has finished more claims there, under the same conditions."""
        file = file_of(self.model.name, report)
        with suppress(CircuitError):
            if read_json(file, Finished)._covers(self):
                return
        write_whole(file, self.model_dump_json() + "\n")

    def _covers(self, other: "Finished") -> bool:
        own, its = self.conditions, other.conditions
        has_more = {claim.id for claim in self.claims} > {claim.id for claim in other.claims}
        is_same = own.settings == its.settings and self.model.is_same_as(other.model)
        files = _contents(own.suite | own.weights), _contents(its.suite | its.weights)
        return has_more and is_same and files[0] >= files[1]


def _contents(states: Mapping[str, FileState]) -> set[tuple[str, str | None]]:
    return {(name, state.digest) for name, state in states.items()}


def file_of(model: str, report: Path) -> Path:
    return report / FINISHED / f"{slug(model)}.json"


def finished_in(report: Path) -> dict[str, Finished]:
    """By the model's name. One whose file cannot be read has not finished."""
    found: dict[str, Finished] = {}
    for file in sorted((report / FINISHED).glob("*.json")):
        try:
            finished = read_json(file, Finished)
        except CircuitError:
            continue
        found |= {model.name: finished for model in finished.provenance.models[:1]}
    return found


def set_aside_earlier_training(report: Path, root: Path) -> list[str]:
    """A checkpoint with other weights than it finished with shows that training began anew in its
    folder. So those deleted from there are of the earlier training, and go to `EARLIER`.

    It gives their names. `root` is the project's.
    """
    checkpoints = {
        name: (finished, root / finished.conditions.location)
        for name, finished in finished_in(report).items()
        if finished.conditions.location and finished.model.step is not None
    }
    deleted = {name: place for name, (_, place) in checkpoints.items() if not place.exists()}
    trained_anew = {
        place.parent
        for finished, place in checkpoints.values()
        if deleted and _has_other_weights(finished, place)
    }
    names = [name for name, place in deleted.items() if place.parent in trained_anew]
    for file in (file_of(name, report) for name in names):
        (report / EARLIER).mkdir(exist_ok=True)
        file.replace(report / EARLIER / file.name)
    return names


def _has_other_weights(finished: Finished, place: Path) -> bool:
    weights = {
        name: state
        for name, state in finished.conditions.weights.items()
        if _WEIGHTS.fullmatch(name) and state.digest and (place / name).exists()
    }
    return first_changed(weights, place) is not None
