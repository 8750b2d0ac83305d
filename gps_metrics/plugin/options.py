"""The flags and ini keys, and the settings that they add up to."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import ModelName, is_path, slug, split_revision
from gps_metrics.data.results.blame import FEWEST_EVALUATIONS, MOST_EVALUATIONS
from gps_metrics.verdicts.baselines.files import (
    fingerprint,
    folder_of,
    names_on_record,
    why_misplaced,
)
from gps_metrics.verdicts.baselines.folders import locked_for_reading
from gps_metrics.verdicts.baselines.in_use import BaselineInUse
from gps_metrics.verdicts.baselines.stored import read_baseline
from gps_metrics.verdicts.record import ModelRecord, StimulusSet

_OPTIONS = {
    "baseline": ("NAME", "hold the model to that model's baseline, and to the claims about it"),
    "device": (
        "DEVICE",
        "cpu, cuda, cuda:1, or a list like cuda:0,cuda:1 (default: the best available)",
    ),
    "dtype": (
        "DTYPE",
        (
            "bfloat16 or float32 (default: bfloat16 if the checkpoint is in it and the hardware"
            " has it)"
        ),
    ),
    "bos": ("yes|no", "whether prompts start with a BOS token (default: as the tokenizer does)"),
    "engine": ("ENGINE", "fast (default), general or transformer_lens"),
    "report": (
        "DIR",
        "where run.json, report.html and summary.md go (default: a new folder under reports/)",
    ),
    "baseline_dir": ("DIR", "where baselines are kept (default: baselines/)"),
    "blame_runs": ("N", f"how often --circuit-blame may run a claim (default: {MOST_EVALUATIONS})"),
}
_SWITCHES = {
    "strict": "count known misses, known inconclusive claims and missing baselines as failures",
    "null": "run on random weights, and name the findings that hold even there",
    "blame": "find the weights behind the claims that differ most from the baseline",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("circuit", "circuit assertions")
    model_help = "a Hugging Face id or a folder; repeatable"
    group.addoption(
        "--circuit-model", action="append", metavar="[NAME=]ID[@REVISION]", help=model_help
    )
    parser.addini("circuit_model", f"{model_help}, one a line", type="linelist")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--circuit-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"circuit_{name}", text)
    for name, text in _SWITCHES.items():
        group.addoption(f"--circuit-{name}", action="store_true", help=text)
        parser.addini(f"circuit_{name}", text, type="bool")


def require_joined_flags(early_config: pytest.Config, args: list[str]) -> None:
    """pytest picks its rootdir before it knows our flags,
    and so takes their values for test paths.
    """
    ini = early_config.inipath
    if ini and early_config.invocation_params.dir.is_relative_to(ini.parent):
        return
    for flag, value in pairwise(args):
        if flag.startswith("--circuit-") and "=" not in flag and os.path.exists(value):  # noqa: PTH110
            raise pytest.UsageError(
                f"{flag} {value}: pytest takes that for a test path, and can miss its settings."
                f" Write {flag}={value}."
            )


def option_path(config: pytest.Config, key: str) -> Path | None:
    """The path in a suite's own flag or ini `key`, such as "my_stimuli"; None if neither is set.

    `config` is pytest's. A flag's path is relative to where pytest was started, and an ini key's to
    the project.
    """
    if given := config.getoption(key, None) or getattr(config.known_args_namespace, key, None):
        return config.invocation_params.dir / Path(given).expanduser()
    return config.rootpath / Path(given).expanduser() if (given := config.getini(key)) else None


WORKER_INPUT = "circuit"


class WorkerInput(BaseModel):
    """What the controller tells an xdist worker.

    It has `seat` among the `workers` of its machine.
    """

    models: list[ModelRecord]
    grouped: bool
    seat: int
    workers: int


def _yes_or_no(flag: str, given: str | None) -> bool | None:
    answers = {None: None, "yes": True, "true": True, "no": False, "false": False}
    if (key := given and given.lower()) not in answers:
        raise pytest.UsageError(f"{flag}={given}: that is neither yes nor no. Write one of them.")
    return answers[key]


def _number_of_runs(given: str | None) -> int:
    if given is not None and not (given.isdecimal() and int(given) >= FEWEST_EVALUATIONS):
        raise pytest.UsageError(
            f"--circuit-blame-runs={given}: that cannot narrow anything. Give a whole number from"
            f" {FEWEST_EVALUATIONS} up."
        )
    return int(given or MOST_EVALUATIONS)


class Settings:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.updating: bool = config.getoption("update_snapshots", False)
        self.strict, self.null = bool(self.get("strict")), bool(self.get("null"))
        self.blame = bool(self.get("blame")) and not (self.updating or self.null)
        self.blame_runs = _number_of_runs(self.get("blame_runs"))
        self.stand_in: Any = None  # while claims are run again for that: the model that they get
        self.bos = _yes_or_no("--circuit-bos", self.get("bos"))
        self.held_to = _name_of(self.get("baseline"))
        self.baseline_dir = (
            option_path(config, "circuit_baseline_dir") or config.rootpath / "baselines"
        )
        self.models_with_claims: set[str] = set()
        self.baselines: dict[
            str, BaselineInUse
        ] = {}  # of the models whose claims have asked for one
        self.executors: dict[str, Mapping[str, str | None]] = {}  # of the models loaded so far
        self._inputs: dict[str, str] = {}
        if self.updating and self.held_to:
            raise pytest.UsageError(
                "--snapshot-update writes a model's own baseline, and --circuit-baseline holds it"
                " to another's. Drop one of them."
            )
        if self.updating and self.null:
            raise pytest.UsageError(
                "--snapshot-update would record what --circuit-null measures on random weights."
                " Drop one of them."
            )
        if config.getoption("circuit_blame") and not self.blame:
            raise pytest.UsageError(
                "--circuit-blame explains a difference from the baseline, and neither an update nor"
                " a null run looks for one. Drop it."
            )
        told = getattr(config, "workerinput", {}).get(WORKER_INPUT)
        self.worker = WorkerInput.model_validate_json(told) if told else None
        # Workers must agree on the models, and their own hardware or disk could lead them to
        # others.
        self._named = (
            {model.name: model for model in self.worker.models}
            if self.worker
            else _records(self.get("model") or [], None)
        )

    def get(self, name: str) -> Any:
        return (
            self.config.getoption(f"circuit_{name}")
            or self.config.getini(f"circuit_{name}")
            or None
        )

    @cached_property
    def models(self) -> dict[str, ModelRecord]:
        """The models to run, by name. Each record fills in as its model is loaded."""
        return {
            name: record.model_copy(deep=True, update={"null": self.null})
            for name, record in self._as_asked.items()
        }

    @property
    def may_name_models(self) -> bool:
        """Unlike `models`, this calls no hook, which may import torch."""
        return bool(self._named or self.config.hook.pytest_circuit_default_models.get_hookimpls())

    @cached_property
    def _as_asked(self) -> dict[str, ModelRecord]:
        return self._named or _records(
            *self.config.hook.pytest_circuit_default_models(config=self.config) or ([], None)
        )

    def as_asked(self, model: str) -> ModelRecord:
        """A record to load that model by once more."""
        return self._as_asked[model].model_copy(deep=True)

    def header(self) -> list[str]:
        why = dict.fromkeys(model.why for model in self.models.values())
        weights = ", with random weights" * self.null
        return [f"circuit models: {', '.join(self.models)}{weights}", *filter(None, why)]

    @cached_property
    def stimuli(self) -> StimulusSet:
        answer = self.config.hook.pytest_circuit_stimuli(config=self.config)
        return StimulusSet(name=answer[0], hash=answer[1]) if answer else StimulusSet()

    def is_among(self, model: str, names: Iterable[str], *, only_as_held: bool = False) -> bool:
        """Whether a marker's `names` mean that model: by its own name, its id, `id@revision`, its
        folder, or the name that it is held to. With `only_as_held`, that last one comes first.
        """
        source, revision = split_revision(self._as_asked[model].source)
        own = {each.casefold() for each in (model, source, f"{source}@{revision or 'main'}")}
        folder = Path(source).expanduser().resolve() if is_path(source) else None

        def is_its_own(name: str) -> bool:
            starts = (self.config.rootpath, self.config.invocation_params.dir)
            folders = {(start / Path(name).expanduser()).resolve() for start in starts}
            return name.casefold() in own or folder in folders

        return any(
            _name_of(name) == self.held_to
            or (is_its_own(name) and not (only_as_held and self.held_to))
            for name in map(str, names)
        )

    def inputs_of(self, model: str) -> str:
        """A hash of the stimuli and of the baseline that the model is held to, as they are on this
        disk.
        """
        if model not in self._inputs:
            self._inputs[model] = fingerprint(
                self.baseline_dir, self.stimuli, self.held_to or model
            )
        return self._inputs[model]

    def baseline_for(self, model: str) -> BaselineInUse:
        if model not in self.baselines:
            name = self.held_to or model
            folder = folder_of(self.baseline_dir, self.stimuli, name)
            with locked_for_reading(folder):
                stored = read_baseline(folder, self.stimuli, name, updating=self.updating)
            if self.held_to and not stored.recorded and name not in self.models_with_claims:
                known = ", ".join(names_on_record(self.baseline_dir, self.stimuli)) or "none"
                raise CircuitError(
                    f"--circuit-baseline={name}: there is no baseline in {folder}, and no claim"
                    f" about that model. Name one that is on record ({known}), or run that model"
                    " with --snapshot-update first, and without this option."
                )
            if self.held_to not in (
                None,
                asked := self.get("baseline"),
            ) and stored.is_of_a_namesake(Path(asked)):
                raise CircuitError(
                    f'--circuit-baseline={asked}: the baseline "{name}" is of another folder with'
                    " that name. Record this one under a name of its own, with"
                    f" --circuit-model=NAME={asked} --snapshot-update, and no --circuit-baseline."
                )
            self.baselines[model] = BaselineInUse(stored)
            if not (stored.recorded or self.updating):
                is_named = bool(self.get("baseline_dir"))
                self.baselines[model].mislaid = why_misplaced(
                    self.baseline_dir, self.stimuli, name, root_is_named=is_named
                )
        return self.baselines[model]


def _name_of(baseline: str | None) -> str | None:
    """A path stands for its folder's name, as in --circuit-model.

    An id is a name, whatever folders there are.
    """
    spelt_as_path = (
        baseline
        and (baseline.startswith((".", "/", "~")) or baseline.endswith("/"))
        and "/" in baseline
    )
    return Path(baseline).expanduser().resolve().name if baseline and spelt_as_path else baseline


def _records(texts: list[str], why: str | None) -> dict[str, ModelRecord]:
    records: dict[str, ModelRecord] = {}
    for text in texts:
        try:
            model = ModelName.parse(text)
        except CircuitError as error:
            raise pytest.UsageError(f"--circuit-model: {error}") from None
        if slug(model.name).lower() in {slug(name).lower() for name in records}:
            raise pytest.UsageError(
                f'--circuit-model: two models are named "{model.name}". Tell them apart with'
                f" NAME={model.source}."
            )
        records[model.name] = ModelRecord(name=model.name, source=model.source, why=why)
    return records


SETTINGS = pytest.StashKey[Settings]()
