"""Under which conditions a model's claims run."""

import re
from collections.abc import Generator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from gps_metrics.data.checkpoints import STATE
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.sample import digest
from gps_metrics.plugin.collecting import CLAIM
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.resume.suite_inputs import LIBRARY
from gps_metrics.plugin.session.junit import junit_path
from gps_metrics.report.writing import FILES
from gps_metrics.verdicts.finished import (
    FINISHED,
    Conditions,
    FileState,
    Training,
    states_of,
)
from gps_metrics.verdicts.versions import installed_versions

_REPORT_ATTRIBUTE = "circuit_conditions"
_FLAGS = ("baseline", "baseline_dir", "device", "dtype", "bos", "engine", "strict", "null")
# No result depends on these, which people delete to save space, or write while they train.
_OF_THE_TRAINER = re.compile(
    rf"(optimizer|scheduler|scaler|rng_state|events\.out).*|\..*|.*\.(log|xml|md)|{STATE}"
)


def conditions_on(report: pytest.TestReport) -> Conditions | None:
    sent = getattr(report, _REPORT_ATTRIBUTE, None)
    return Conditions.model_validate_json(sent) if sent else None


class Witness:
    """Whenever this process leaves a model, it sends the conditions under which that ran.

    It does so in every run with a named report, since one that is killed may be resumed.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._inputs = settings, settings.inputs
        self._root = settings.config.rootpath
        self._states: dict[Path, FileState] = {}
        self._trainings: dict[str, Training] = {}
        self._is_leaving = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """What is read now may be gone, or another, by the time that the model has finished."""
        if (model := model_of(item)) and model not in self._trainings:
            with self._inputs.passing_over(), suppress(CircuitError):
                location = self._settings.models.location_of(model)
                self._trainings[model] = Training.of(location) if location else Training()
                self._settings.baselines.digest_for(model)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self._is_leaving = model_of(item) not in (None, model_of(nextitem))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report, model = (yield), model_of(item)
        if model and report.when == "teardown" and self._is_leaving and not self._settings.stand_in:
            with self._inputs.passing_over(), suppress(CircuitError):  # its claims have said why
                setattr(report, _REPORT_ATTRIBUTE, self._conditions(model).model_dump_json())
        return report

    def _conditions(self, model: str) -> Conditions:
        location = self._settings.models.location_of(model)
        (suite, outputs), weights = self.suite_of(model), weights_at(location)
        unknown = {*suite, *weights} - self._states.keys()
        self._states |= states_of(unknown, unchanged_since=self._inputs.started)
        return Conditions(
            settings=self.settings_of(model, suite),
            suite={self.name_of(path): self._states[path] for path in sorted(suite)},
            outputs=sorted(map(self.name_of, outputs)),
            location=self.name_of(location) if location else None,
            weights={path.name: self._states[path] for path in weights},
            training=self._trainings[model],
        )

    def suite_of(self, model: str) -> tuple[set[Path], set[Path]]:
        """Its inputs so far, less what stands elsewhere in the model's conditions; its outputs."""
        settings, baselines = self._settings, self._settings.baselines
        assert settings.report, "only a run with a named report has a witness"
        apart = [settings.report / name for name in (FINISHED, *FILES)]
        apart += [
            baselines.folder_of(each) for each in {*settings.models, baselines.held_to} if each
        ]
        inputs, outputs = self._inputs.paths([*apart, *filter(None, [junit_path(settings.config)])])
        return inputs - set(weights_at(settings.models.location_of(model))), outputs

    def settings_of(self, model: str, suite: set[Path]) -> dict[str, str]:
        settings = self._settings
        flags = {f"--circuit-{each.replace('_', '-')}": settings.get(each) for each in _FLAGS}
        return {
            **{flag: digest(value) for flag, value in flags.items()},
            "the baseline or the stimulus set": settings.baselines.digest_for(model),
            "a package's version": _digest_of_packages(),
            **self._inputs.settings_named_in(suite),
        }

    def name_of(self, path: Path) -> str:
        return (
            path.relative_to(self._root) if path.is_relative_to(self._root) else path
        ).as_posix()


def model_of(item: pytest.Item | None) -> str | None:
    return item.stash[CLAIM].record.model if item and CLAIM in item.stash else None


def weights_at(location: Path | None) -> list[Path]:
    """A folder's own files, or the one file that a project's hook loads."""
    if location is None or not location.is_dir():
        return [location] if location and location.is_file() else []
    files = (file for file in sorted(location.iterdir()) if file.is_file())
    return [file for file in files if not _OF_THE_TRAINER.fullmatch(file.name)]


@cache
def _digest_of_packages() -> str:
    """With this library's source, whose version stays the same from commit to commit."""
    sources = [file.read_bytes() for file in sorted(LIBRARY.rglob("*.py"))]
    return digest(installed_versions(), sources)
