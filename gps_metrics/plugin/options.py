"""The flags and ini keys, and the settings that they add up to."""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from gps_metrics.data.results.blame import FEWEST_EVALUATIONS, MOST_EVALUATIONS
from gps_metrics.plugin.baselines import Baselines
from gps_metrics.plugin.models import Models
from gps_metrics.plugin.resume.suite_inputs import SuiteInputs
from gps_metrics.verdicts.finished import EARLIER, finished_in, set_aside_earlier_training
from gps_metrics.verdicts.record import ModelRecord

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
        "where the report and its record go (default: a new folder under reports/)",
    ),
    "baseline_dir": ("DIR", "where baselines are kept (default: baselines/)"),
    "blame_runs": ("N", f"how often --circuit-blame may run a claim (default: {MOST_EVALUATIONS})"),
}
_SWITCHES = {
    "strict": "count known misses, known inconclusive claims and missing baselines as failures",
    "null": "run on random weights, and name the findings that hold even there",
    "resume": "keep the models that --circuit-report has finished, if nothing has changed",
    "blame": "find the weights behind the claims that differ most from the baseline",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("circuit", "circuit assertions")
    model_help = "a Hugging Face id, a folder, or a Trainer's folder of checkpoints; repeatable"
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
    """What the controller tells an xdist worker, which has that `index` among the `workers` of its
    machine.
    """

    models: list[ModelRecord]
    grouped: bool
    index: int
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
    """What the flags and ini keys ask of a run, with its `models` and their `baselines`."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        # The flag is syrupy's, so that one command updates all of a project's snapshots.
        self.updating: bool = config.getoption("--snapshot-update", False)
        self.strict, self.null = bool(self.get("strict")), bool(self.get("null"))
        self.blame = bool(self.get("blame")) and not (self.updating or self.null)
        self.resume = bool(self.get("resume")) and not self.updating
        self.report, self.inputs = option_path(config, "circuit_report"), SuiteInputs.of(config)
        self.blame_runs = _number_of_runs(self.get("blame_runs"))
        self.bos = _yes_or_no("--circuit-bos", self.get("bos"))
        root = option_path(config, "circuit_baseline_dir")
        self.baselines = Baselines(config, root, self.get("baseline"), self.updating)
        self._require_no_conflict()

        from_controller = getattr(config, "workerinput", None)  # as xdist documents it
        self.is_worker = from_controller is not None
        told = (from_controller or {}).get(WORKER_INPUT)  # only in a run that names models
        self.worker = WorkerInput.model_validate_json(told) if told else None
        # Workers must agree on the models, and their own hardware or disk could lead them to
        # others.
        named = self.worker.models if self.worker else self.get("model") or []
        self.finished, of_earlier_training = {}, []
        if self.report and not self.is_worker:  # even unasked, since this run ends the evidence
            with self.inputs.passing_over(), suppress(OSError):
                of_earlier_training = set_aside_earlier_training(self.report, config.rootpath)
        if self.report and self.resume:
            self.finished = finished_in(self.report)
        held_to = self.baselines.held_to
        self.models = Models(config, named, held_to, self.null, self.finished.values())
        if of_earlier_training and self.resume:
            self.models.warnings.append(
                f"{', '.join(of_earlier_training)}: left out, since the folder now holds another"
                f" training run. The results are in the report's {EARLIER}/."
            )
        self.executors: dict[str, Mapping[str, str | None]] = {}  # of the models loaded so far
        # While --circuit-blame runs claims again: the model that they get in place of their own.
        self.stand_in: Any = None

    def get(self, name: str) -> Any:
        """The flag `--circuit-NAME`, or else its ini key, or else None."""
        key = f"circuit_{name}"
        return self.config.getoption(key) or self.config.getini(key) or None

    def _require_no_conflict(self) -> None:
        if self.updating and self.baselines.held_to:
            raise pytest.UsageError(
                "--snapshot-update writes a model's own baseline, and --circuit-baseline holds it"
                " to another's. Drop one of them."
            )
        if self.updating and self.null:
            raise pytest.UsageError(
                "--snapshot-update would record what --circuit-null measures on random weights."
                " Drop one of them."
            )
        if self.config.getoption("circuit_resume") and self.updating:
            raise pytest.UsageError(
                "--snapshot-update records what it measures, and --circuit-resume would measure"
                " nothing of a finished model. Drop one of them."
            )
        if self.resume and not self.report:
            raise pytest.UsageError(
                "--circuit-resume keeps the models of an earlier report, and none is named. Pass"
                " --circuit-report=DIR, the same in each run."
            )
        if self.config.getoption("circuit_blame") and not self.blame:
            raise pytest.UsageError(
                "--circuit-blame explains a difference from the baseline, and neither an update nor"
                " a null run looks for one. Drop it."
            )


SETTINGS = pytest.StashKey[Settings]()
