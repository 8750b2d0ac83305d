"""The plugin's fixtures."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest
from syrupy.assertion import SnapshotAssertion

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.plugin.claims import Claim, ClaimState
from gps_metrics.plugin.collecting import CLAIM
from gps_metrics.plugin.options import SETTINGS, Settings
from gps_metrics.plugin.snapshots import Expected, Incomparable
from gps_metrics.verdicts.baselines.advice import how_to_record, how_to_renew
from gps_metrics.verdicts.baselines.files import names_on_record, snapshot_name
from gps_metrics.verdicts.baselines.in_use import Baseline, BaselineInUse
from gps_metrics.verdicts.figures import Snapshot

if TYPE_CHECKING:
    from gps_metrics.engine.model import Model


@pytest.fixture(scope="session")
def _circuit_model_name(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        raise CircuitError(
            "No model is named. Pass --circuit-model=ID, or set circuit_model in pytest.ini."
        )
    return request.param


@pytest.fixture(scope="session")
def baseline(pytestconfig: pytest.Config, _circuit_model_name: str) -> Baseline:
    """What is on record for the model under test. `baseline.keep(name, choose)` stores a choice."""
    return Baseline(pytestconfig.stash[SETTINGS].baseline_for(_circuit_model_name))


@pytest.fixture(scope="session")
def circuit_model(
    pytestconfig: pytest.Config, request: pytest.FixtureRequest, _circuit_model_name: str
) -> Iterator["Model"]:
    """Each model of --circuit-model in turn, one in memory at a time."""
    from gps_metrics.experiments.harness import progress
    from gps_metrics.plugin import loading

    settings = pytestconfig.stash[SETTINGS]
    if settings.stand_in:
        yield settings.stand_in
        return
    record, in_use = (
        settings.models[_circuit_model_name],
        settings.baseline_for(_circuit_model_name),
    )
    loading.free_previous_model(request.session.items)
    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
    with uncaptured():
        terminal = os.fdopen(os.dup(2), "w")
    with terminal, loading.device_for(settings) as device:
        # A first download takes minutes, so a person at a terminal sees its progress.
        with uncaptured() if terminal.isatty() else nullcontext():
            model = loading.load(settings, record, device)
        in_use.meet(record.shape)
        settings.executors[record.name] = model.executors
        progress.stream = terminal
        yield model
        progress.stream = None


@pytest.fixture(scope="session")
def circuit_gate(pytestconfig: pytest.Config) -> Callable[..., None]:
    """`circuit_gate(reason, known_on=())` raises `Inconclusive`, except under --circuit-null.

    Call it where a model has failed a precondition that random weights would fail too. The mixed
    models of --circuit-blame pass it as well, since their value is needed in any case.
    """

    def close(reason: str, *, known_on: Sequence[str] = ()) -> None:
        settings = pytestconfig.stash[SETTINGS]
        if not (settings.null or settings.stand_in):
            raise Inconclusive(reason, known_on=known_on)

    return close


@pytest.fixture
def _circuit_claim(request: pytest.FixtureRequest) -> ClaimState:
    if CLAIM not in request.node.stash:
        raise CircuitError(
            "The claim fixture was requested at run time. Name it among the test's arguments."
        )
    return request.node.stash[CLAIM]


@pytest.fixture
def claim(_circuit_claim: ClaimState) -> Claim:
    """`assert claim(measured) >= bound` records value, interval and bound,
    whether it holds or not.
    """
    return Claim(_circuit_claim)


@pytest.fixture
def circuit_snapshot(
    pytestconfig: pytest.Config,
    snapshot: SnapshotAssertion,
    _circuit_model_name: str,
    _circuit_claim: ClaimState,
) -> Callable[..., Expected]:
    """`assert {name: values} == circuit_snapshot(tolerance=0.03)` draws curves and holds them to
    the baseline.
    """
    settings, claim_id = pytestconfig.stash[SETTINGS], _circuit_claim.record.id
    in_use = settings.baseline_for(_circuit_model_name)

    def within(
        tolerance: float,
        unit: str = "",
        *,
        title: str | None = None,
        over: str = "layer",
        caption: str = "",
    ) -> Expected:
        template = Snapshot(
            series={}, baseline=in_use.snapshot(claim_id), tolerance=tolerance, unit=unit, over=over
        )
        path, obstacle = in_use.stored.folder / snapshot_name(claim_id), _obstacle(settings, in_use)
        return Expected(
            _circuit_claim,
            snapshot,
            path,
            title or claim_id,
            caption,
            template,
            settings.updating,
            obstacle,
            how_to_record(settings.held_to),
            in_use.stored.snapshot_items.get(snapshot_name(claim_id), {}),
        )

    return within


def _obstacle(settings: Settings, in_use: BaselineInUse) -> Incomparable | CircuitError | None:
    """Why snapshots cannot be compared.

    A baseline that is only mislaid is an error, since it could hide drift.
    """
    if in_use.other_shape:
        return Incomparable(
            "The baseline is of another shape, so its layers and heads are not this model's."
        )
    if in_use.stored.recorded or settings.updating:
        return None
    if in_use.mislaid:
        return CircuitError(in_use.mislaid)
    if settings.held_to:
        return Incomparable(
            f"There is no snapshot yet. Record one {how_to_renew(settings.held_to)}."
        )
    reason = "The model has no baseline to compare with. Record one with --snapshot-update."
    if others := names_on_record(settings.baseline_dir, settings.stimuli):
        reason += f" To compare it with another model, pass --circuit-baseline={others[0]}."
    return Incomparable(reason)
