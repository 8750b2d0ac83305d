"""The checkpoints of a training run: those in a Trainer's folder, their steps, and their order."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json
from gps_metrics.data.model_names import CHECKPOINT, ModelName, is_path, split_revision

STATE = "trainer_state.json"
# `FOLDER@final` is the model that a Trainer's folder holds itself, without its checkpoints.
FINAL = "final"
_STEP_IN_A_NAME = re.compile(r"(?:^|[-_])step[-_]?(\d+)(?:$|[-_])")
_SECONDS_TO_COPY = 60
_CONFIGS = ("config.json", "adapter_config.json")


class TrainerState(BaseModel):
    """What we read of `trainer_state.json`."""

    global_step: int
    log_history: list[dict[str, Any]] = []


def state_of(folder: Path) -> TrainerState | None:
    """None if the folder has none, or only the start of one."""
    try:
        return read_json(folder / STATE, TrainerState)
    except CircuitError:
        return None


def step_of(source: str) -> int | None:
    """The training step of a folder, or of a revision such as "step1000", if that is known."""
    location, revision = split_revision(source)
    folder = Path(location).expanduser()
    state = state_of(folder)
    return state.global_step if state else step_in(revision or folder.name)


def step_in(name: str) -> int | None:
    """The step that a revision or a checkpoint's folder is named for, if any."""
    found = _STEP_IN_A_NAME.search(name) or CHECKPOINT.fullmatch(name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class TrainerFolder:
    """A Trainer's `output_dir`, as it is now."""

    path: Path
    checkpoints: list[Path]
    # The newest, while it has no state: the Trainer writes that last.
    being_saved: Path | None

    @classmethod
    def at(cls, path: Path) -> "TrainerFolder | None":
        """None unless that is a folder with checkpoints in it."""
        found = [each for each in path.glob("*/") if CHECKPOINT.fullmatch(each.name)]
        if not found:
            return None
        found.sort(key=lambda each: int(each.name.rpartition("-")[2]))
        is_unfinished = not state_of(found[-1]) and any(map(state_of, found[:-1]))
        being_saved = found.pop() if is_unfinished else None
        return cls(path, found, being_saved)

    @property
    def has_a_final_model(self) -> bool:
        return any((self.path / name).is_file() for name in _CONFIGS)

    @property
    def has_an_older_final_model(self) -> bool:
        """By more than a copy of the folder might make it seem."""

        def saved(folder: Path) -> float:
            files = (folder / name for name in _CONFIGS)
            return max((file.stat().st_mtime for file in files if file.is_file()), default=0)

        return 0 < saved(self.path) < saved(self.checkpoints[-1]) - _SECONDS_TO_COPY


def models_in(model: ModelName) -> tuple[list[ModelName], TrainerFolder | None]:
    """The model itself; or a Trainer's checkpoints, then any final model, and their folder."""
    location, revision = split_revision(model.source)
    if revision == FINAL and Path(location).expanduser().is_dir():
        return [ModelName(model.name, location)], None
    folder = TrainerFolder.at(Path(model.source).expanduser())
    if folder is None:
        return [model], None
    checkpoints = [ModelName(model.prefix + each.name, str(each)) for each in folder.checkpoints]
    return [*checkpoints, model] if folder.has_a_final_model else checkpoints, folder


class _Version(Protocol):
    name: str
    source: str
    step: int | None
    final: bool


Version = TypeVar("Version", bound=_Version)


def in_order_of_step(models: Iterable[Version]) -> list[Version]:
    """Each training run's models are sorted among their own places, and the rest stay.

    One run's are of one folder or one id, and no two of them have one step.
    """
    ordered = list(models)
    places: dict[Path, list[int]] = defaultdict(list)
    for place, model in enumerate(ordered):
        if model.final or model.step is not None:
            places[_training_of(model)].append(place)
    for own in places.values():
        versions = [ordered[place] for place in own]
        steps = [model.step for model in versions if not model.final]
        if len(set(steps)) == len(steps):
            versions.sort(key=lambda model: (model.final, model.step or 0))
        for place, model in zip(own, versions, strict=True):
            ordered[place] = model
    return ordered


def _training_of(model: _Version) -> Path:
    location = Path(split_revision(model.source)[0])
    is_in_a_folder = is_path(model.source) or step_in(location.name) is not None
    return location.parent if is_in_a_folder and not model.final else location
