"""The models of a run, and which of them a name in a flag or a marker means."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pytest

from gps_metrics.data.checkpoints import (
    STATE,
    TrainerFolder,
    in_order_of_step,
    models_in,
    step_of,
)
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import CHECKPOINT, ModelName, is_path, slug, split_revision
from gps_metrics.verdicts.finished import Finished
from gps_metrics.verdicts.record import ModelRecord


class Models(Mapping[str, ModelRecord]):
    """Those that were `named`, or else the suite's defaults, by name.

    A Trainer's folder stands for its checkpoints, with those that it has deleted since they
    `finished`. Each record fills in as its model is loaded.
    """

    def __init__(
        self,
        config: pytest.Config,
        named: Sequence[str | ModelRecord],
        held_to: str | None,
        null: bool,
        finished: Iterable[Finished] = (),
    ) -> None:
        self._config, self._held_to, self._null = config, held_to, null
        self._finished = list(finished)
        # What is to be said of those that are left out, or are not kept.
        self.warnings: list[str] = []
        self.problems: list[str] = []
        self._named = self._line_up(named)

    def __getitem__(self, name: str) -> ModelRecord:
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def may_be_any(self) -> bool:
        """Unlike a look at the models, this calls no hook, which may import torch."""
        return bool(self._named or self._config.hook.pytest_circuit_default_models.get_hookimpls())

    @cached_property
    def _as_asked(self) -> dict[str, ModelRecord]:
        models, config = self._named, self._config
        if not models and (defaults := config.hook.pytest_circuit_default_models(config=config)):
            models = self._line_up(*defaults)
        return {model.name: model for model in models}

    @cached_property
    def _records(self) -> dict[str, ModelRecord]:
        return {
            name: record.model_copy(deep=True, update={"null": self._null})
            for name, record in self._as_asked.items()
        }

    def as_asked(self, model: str) -> ModelRecord:
        """A record to load that model by once more."""
        return self._as_asked[model].model_copy(deep=True)

    def location_of(self, model: str) -> Path | None:
        """Its folder, or the file that the project's hook loads; None for a Hugging Face id."""
        source = self._as_asked[model].source
        path = self._absolute(source)
        return path if is_path(source) or path.exists() else None

    def _absolute(self, source: str) -> Path:
        return Path(
            os.path.normpath(self._config.invocation_params.dir / Path(source).expanduser())
        )

    def header(self) -> list[str]:
        why = dict.fromkeys(model.why for model in self.values())
        weights = ", with random weights" if self._null else ""
        return [f"circuit models: {', '.join(self)}{weights}", *filter(None, why)]

    def is_among(self, model: str, names: Iterable[str], *, only_as_held: bool = False) -> bool:
        """Whether a marker's `names` mean that model: by its own name, its id, `id@revision`, its
        folder, or the name that it is held to. With `only_as_held`, that last one comes first.
        """
        source, revision = split_revision(self._as_asked[model].source)
        own = {each.casefold() for each in (model, source, f"{source}@{revision or 'main'}")}
        folder = Path(source).expanduser().resolve() if is_path(source) else None

        def is_its_own(name: str) -> bool:
            starts = (self._config.rootpath, self._config.invocation_params.dir)
            folders = {(start / Path(name).expanduser()).resolve() for start in starts}
            return name.casefold() in own or folder in folders

        return any(
            baseline_name(name) == self._held_to
            or (is_its_own(name) and not (only_as_held and self._held_to))
            for name in map(str, names)
        )

    def _line_up(
        self, named: Sequence[str | ModelRecord], why: str | None = None
    ) -> list[ModelRecord]:
        """A worker is given records, and everyone else the texts of --circuit-model."""
        models = [
            model
            for each in named
            for model in ([each] if isinstance(each, ModelRecord) else self._models_in(each, why))
        ]
        _name_by_revision(models)
        seen: set[str] = set()
        for model in models:
            if (name := slug(model.name).lower()) in seen:
                raise pytest.UsageError(
                    f'--circuit-model: two models are named "{model.name}". Tell them apart with'
                    f" NAME={_as_given(model)}."
                )
            seen.add(name)
        return in_order_of_step(models)

    def _models_in(self, text: str, why: str | None) -> list[ModelRecord]:
        try:
            asked = ModelName.parse(text)
        except CircuitError as error:
            raise pytest.UsageError(f"--circuit-model: {error}") from None
        names, trainer = models_in(asked)
        if trainer and trainer.being_saved:
            self.warnings.append(
                f"{trainer.being_saved}: left out, since it has no {STATE} yet, which the Trainer"
                " saves last. Run again when it has, or name that folder itself."
            )
        if trainer and trainer.has_an_older_final_model:
            self.warnings.append(
                f"{trainer.path}: its own model is older than its newest checkpoint, so it may be"
                " of an earlier training run. Delete it, if so."
            )
        present = [
            ModelRecord(name=each.name, source=each.source, step=step_of(each.source), why=why)
            for each in names
        ]
        # Named alone, as a command to repeat the run names it, it must not bring the others.
        present[-1].final = bool(TrainerFolder.at(Path(present[-1].source).expanduser()))
        return [*self._deleted_from(asked, why), *present]

    def _deleted_from(self, asked: ModelName, why: str | None) -> Iterator[ModelRecord]:
        for finished in self._finished:
            was, model = (
                self._config.rootpath / (finished.conditions.location or ""),
                finished.model,
            )
            is_its_own = was.parent == self._absolute(asked.source) and CHECKPOINT.fullmatch(
                was.name
            )
            if is_its_own and model.name == asked.prefix + was.name and not was.exists():
                source = str(Path(asked.source).expanduser() / was.name)
                yield ModelRecord(name=model.name, source=source, step=model.step, why=why)


def _name_by_revision(models: list[ModelRecord]) -> None:
    """Several steps of one id would all have the id for their name."""
    n_named = Counter(model.name for model in models)
    for model in models:
        is_named_by_id = model.name == split_revision(model.source)[0]
        if n_named[model.name] > 1 and is_named_by_id and model.step is not None:
            model.name = model.source


def _as_given(model: ModelRecord) -> str:
    """For a checkpoint, naming its Trainer's folder tells all of them apart."""
    source = Path(model.source)
    return str(source.parent) if CHECKPOINT.fullmatch(source.name) else model.source


def baseline_name(baseline: str | None) -> str | None:
    """A path stands for its folder's name, as in --circuit-model.

    An id is a name, whatever folders there are.
    """
    spelt_as_path = (
        baseline
        and (baseline.startswith((".", "/", "~")) or baseline.endswith("/"))
        and "/" in baseline
    )
    return Path(baseline).expanduser().resolve().name if baseline and spelt_as_path else baseline
