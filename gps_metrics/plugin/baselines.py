"""Which baseline each model of a run is held to."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.models import baseline_name
from gps_metrics.verdicts.baselines.folders import locked_for_reading
from gps_metrics.verdicts.baselines.in_use import BaselineInUse
from gps_metrics.verdicts.baselines.stored import (
    StoredBaseline,
    digest_of_files,
    folder_of,
    names_on_record,
    read_baseline,
    why_misplaced,
)
from gps_metrics.verdicts.record import StimulusSet


class Baselines:
    """Each model has its own, unless --circuit-baseline has `asked` for one for them all."""

    def __init__(
        self, config: pytest.Config, root: Path | None, asked: str | None, updating: bool
    ) -> None:
        self._config, self._asked, self._updating = config, asked, updating
        self.root, self._root_is_named = root or config.rootpath / "baselines", root is not None
        self.held_to = baseline_name(asked)
        # Collection fills these in: each model's claims, and the models that markers name.
        self.claim_ids: dict[str | None, list[str]] = defaultdict(list)
        self.models_with_claims: set[str] = set()
        self._open: dict[str, BaselineInUse] = {}
        self._digests: dict[str, str] = {}

    @cached_property
    def stimuli(self) -> StimulusSet:
        answer = self._config.hook.pytest_circuit_stimuli(config=self._config)
        return StimulusSet(name=answer[0], hash=answer[1]) if answer else StimulusSet()

    def folder_of(self, name: str) -> Path:
        return folder_of(self.root, self.stimuli, name)

    def names_on_record(self) -> list[str]:
        return names_on_record(self.root, self.stimuli)

    def get(self, model: str) -> BaselineInUse | None:
        """The one that the model is held to, if it is open."""
        return self._open.get(model)

    def open(self, model: str) -> BaselineInUse:
        """The one that the model is held to, which is read once."""
        if model not in self._open:
            self._open[model] = self._read(model)
        return self._open[model]

    def digest_for(self, model: str) -> str:
        """Of the stimuli and the baseline that the model is held to, as they are on this disk."""
        if model not in self._digests:
            self._digests[model] = digest_of_files(self.root, self.stimuli, self.held_to or model)
        return self._digests[model]

    def _read(self, model: str) -> BaselineInUse:
        name, claims = self.held_to or model, self.claim_ids[model]
        folder = self.folder_of(name)
        with locked_for_reading(folder):
            stored = read_baseline(folder, self.stimuli, name, claims, updating=self._updating)
        if self._asked:
            self._require_as_asked(stored, self._asked)
        if stored.recorded or self._updating:
            return BaselineInUse(stored)
        why = why_misplaced(self.root, self.stimuli, name, root_is_named=self._root_is_named)
        return BaselineInUse(stored, misplaced=why)

    def _require_as_asked(self, stored: StoredBaseline, asked: str) -> None:
        name = stored.name
        if not stored.recorded and name not in self.models_with_claims:
            known = ", ".join(self.names_on_record()) or "none"
            raise CircuitError(
                f"--circuit-baseline={name}: there is no baseline in {stored.folder}, and no claim"
                f" about that model. Name one that is on record ({known}), or run that model"
                " with --snapshot-update first, and without this option."
            )
        is_a_path = asked != name
        if is_a_path and stored.is_of_a_namesake(Path(asked)):
            raise CircuitError(
                f'--circuit-baseline={asked}: the baseline "{name}" is of another folder with'
                " that name. Record this one under a name of its own, with"
                f" --circuit-model=NAME={asked} --snapshot-update, and no --circuit-baseline."
            )
