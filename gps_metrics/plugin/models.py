"""The models of a run, and which of them a name in a flag or a marker means."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import ModelName, is_path, slug, split_revision
from gps_metrics.verdicts.record import ModelRecord


class Models(Mapping[str, ModelRecord]):
    """Those that were `named`, or else the suite's defaults, by name.

    Each record fills in as its model is loaded.
    """

    def __init__(
        self, config: pytest.Config, named: list[ModelRecord], held_to: str | None, null: bool
    ) -> None:
        self._config, self._named, self._held_to, self._null = config, named, held_to, null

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
            models = parse_models(*defaults)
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


def parse_models(texts: list[str], why: str | None = None) -> list[ModelRecord]:
    records: list[ModelRecord] = []
    for text in texts:
        try:
            model = ModelName.parse(text)
        except CircuitError as error:
            raise pytest.UsageError(f"--circuit-model: {error}") from None
        if slug(model.name).lower() in {slug(each.name).lower() for each in records}:
            raise pytest.UsageError(
                f'--circuit-model: two models are named "{model.name}". Tell them apart with'
                f" NAME={model.source}."
            )
        records.append(ModelRecord(name=model.name, source=model.source, why=why))
    return records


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
