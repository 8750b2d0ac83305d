"""The pytest plugin. Loading it imports no torch, and it is silent in a project with no claims.

`options` reads the flags, which name the `models` and their `baselines`. `collecting` finds the
claims, `gates` adds those that the selected ones depend on, and `census` notes what is left out.
While a test runs, `claims`, `comparing` and `snapshots` fill in its `claim_state`. `results` then
has that judged, and sends the record on pytest's report to `session/recording`, which writes the
run down and sets the exit code. `resume/` stands in for the models that an earlier run finished.
"""

import pytest

from gps_metrics.plugin import hookspecs, startup
from gps_metrics.plugin.blame.reruns import Reruns
from gps_metrics.plugin.blame.session import Blamer
from gps_metrics.plugin.census import CensusTaker
from gps_metrics.plugin.collecting import KINDS, ClaimCollector
from gps_metrics.plugin.fixtures import (
    _circuit_claim,
    _circuit_model_name,
    baseline,
    circuit_gate,
    circuit_model,
    circuit_reference,
    circuit_snapshot,
    claim,
)
from gps_metrics.plugin.gates import GATES, Gates
from gps_metrics.plugin.options import SETTINGS, Settings, pytest_addoption, require_joined_flags
from gps_metrics.plugin.results import ResultMaker
from gps_metrics.plugin.resume.keeping import Keeper
from gps_metrics.plugin.resume.suite_inputs import SuiteInputs
from gps_metrics.plugin.resume.witness import Witness
from gps_metrics.plugin.session.problems import RunProblems
from gps_metrics.plugin.session.recording import Recorder
from gps_metrics.plugin.session.report_folder import ReportFolder
from gps_metrics.plugin.session.workers import Distributor, is_controller
from gps_metrics.plugin.suite_files import SuiteFiles

__all__ = [
    "_circuit_claim",
    "_circuit_model_name",
    "baseline",
    "circuit_gate",
    "circuit_model",
    "circuit_reference",
    "circuit_snapshot",
    "claim",
    "pytest_addoption",
]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    folder = ReportFolder.of(early_config)
    early_config.add_cleanup(folder.close)
    folder.set_earlier_run_aside()
    require_joined_flags(early_config, args)
    if folder.named:
        SuiteInputs.of(early_config).start()


def pytest_configure(config: pytest.Config) -> None:
    for kind, meaning in KINDS.items():
        arguments = "label=None, gate=False, control=False"
        config.addinivalue_line("markers", f"{kind}({arguments}): {meaning}")
    config.addinivalue_line(
        "markers", "circuit_group(title, about=''): the chapter in which reports show a claim"
    )
    config.addinivalue_line("markers", "circuit_model(id): a claim about that model alone")
    config.addinivalue_line(
        "markers", "circuit_miss(id, reason): a claim that is published as failing on that model"
    )
    settings = config.stash[SETTINGS] = Settings(config)
    if startup.is_about_to_import_torch(settings):
        config.pluginmanager.register(startup, "circuit-startup")
    collector, files = ClaimCollector(settings), SuiteFiles(settings)
    config.pluginmanager.register(collector, "circuit-collector")
    config.pluginmanager.register(files, "circuit-files")
    gates = config.stash[GATES] = Gates(settings, collector, files)
    config.pluginmanager.register(gates, "circuit-gates")
    census = CensusTaker(settings, collector, files)
    config.pluginmanager.register(census, "circuit-census")
    config.pluginmanager.register(ResultMaker(settings, collector, census), "circuit-results")
    if settings.report and not settings.updating:
        settings.inputs.start()
        witness = Witness(settings)
        config.pluginmanager.register(witness, "circuit-witness")
        config.pluginmanager.register(Keeper(settings, collector, witness), "circuit-keeper")
    reruns = Reruns(settings)
    blamer = Blamer(settings, reruns)
    if settings.blame:
        config.pluginmanager.register(reruns, "circuit-reruns")
        config.pluginmanager.register(blamer, "circuit-blamer")
    if settings.worker:
        # xdist's workers read --dist from the command, and so miss the controller's change to it.
        config.option.loadgroup = settings.worker.grouped
    if settings.is_worker:
        ReportFolder.of(config).give_back()  # only the controller writes one
    else:
        run_problems = RunProblems(settings, collector)
        config.pluginmanager.register(run_problems, "circuit-problems")
        recorder = Recorder(settings, run_problems, census, blamer.blamed)
        config.pluginmanager.register(recorder, "circuit-recorder")
        if is_controller(config) and settings.models:
            config.pluginmanager.register(Distributor(settings), "circuit-distributor")
