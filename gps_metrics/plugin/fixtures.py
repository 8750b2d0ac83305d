"""The plugin's fixtures."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.plugin.claim_state import ClaimState
from gps_metrics.plugin.claims import Claim
from gps_metrics.plugin.collecting import CLAIM
from gps_metrics.plugin.gates import GATES
from gps_metrics.plugin.options import SETTINGS
from gps_metrics.plugin.snapshots import ExpectedSnapshot
from gps_metrics.verdicts.baselines.in_use import Baseline
from gps_metrics.verdicts.snapshot import Snapshot

if TYPE_CHECKING:
    from gps_metrics.model import Model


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
    return Baseline(pytestconfig.stash[SETTINGS].baselines.open(_circuit_model_name))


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
    record = settings.models[_circuit_model_name]
    in_use = settings.baselines.open(_circuit_model_name)
    loading.free_previous_model(request.session.items)
    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
    with uncaptured():
        terminal = os.fdopen(os.dup(2), "w")
    # They are its weights, and no input of the later models' claims.
    location = settings.models.location_of(record.name)
    its_own_files = settings.inputs.passing_over(location) if location else nullcontext()
    with terminal, loading.device_for(settings) as device:
        # A first download takes minutes, so a person at a terminal sees its progress.
        with uncaptured() if terminal.isatty() else nullcontext(), its_own_files:
            model = loading.load(settings, record, device)
        in_use.note_model(record)
        settings.executors[record.name] = model.executors
        progress.stream = terminal
        yield model
        progress.stream = None


@pytest.fixture(scope="session")
def circuit_reference(
    pytestconfig: pytest.Config, circuit_model: "Model", _circuit_model_name: str
) -> "Model | str":
    """The version that the baseline was recorded from, for `divergence(..., reference=)`.

    In an update, without a baseline and on the baseline's own model, it is the model itself. Such
    a claim is inconclusive.
    """
    from gps_metrics.plugin import loading

    settings = pytestconfig.stash[SETTINGS]
    own = settings.models[_circuit_model_name]
    stored = settings.baselines.open(_circuit_model_name).stored
    origin = None if settings.updating else stored.origin
    if origin is None:
        return circuit_model
    if origin.base and not origin.files:
        raise CircuitError(
            f"{origin.source}: the baseline does not say what this adapter's files were, so it"
            " cannot be told from a later one. Record it anew with --snapshot-update."
        )
    loading.require_files_as_recorded(origin)
    if origin.source == own.source and origin.has_weights_of(own):
        return circuit_model
    return loading.recorded_version(settings, stored.name, origin, circuit_model.dtype)


@pytest.fixture(scope="session")
def circuit_gate(pytestconfig: pytest.Config) -> Callable[..., None]:
    """`circuit_gate()` makes a claim inconclusive if one of the suite's gates before it has failed.

    Findings are closed without it; it is for snapshots and published figures.
    `circuit_gate(reason, known_on=())` raises `Inconclusive`, for a precondition that is no claim.
    Both let the random weights of --circuit-null pass, and the mixed models of --circuit-blame.
    """

    def close(reason: str | None = None, *, known_on: Sequence[str] = ()) -> None:
        settings = pytestconfig.stash[SETTINGS]
        if reason is None:
            pytestconfig.stash[GATES].require_passed()
        elif not (settings.null or settings.stand_in):
            raise Inconclusive(reason, known_on=known_on)

    return close


@pytest.fixture
def _circuit_claim(request: pytest.FixtureRequest) -> ClaimState:
    if CLAIM not in request.node.stash:
        raise CircuitError(
            "The claim fixture was requested at run time. Name it among the test's arguments."
        )
    state = request.node.stash[CLAIM]
    if "circuit_reference" in request.fixturenames:
        model, reference = map(request.getfixturevalue, ("circuit_model", "circuit_reference"))
        state.is_own_reference = model is reference
    return state


@pytest.fixture
def claim(_circuit_claim: ClaimState) -> Claim:
    """`assert claim(measured) >= bound` records value, interval and bound,
    whether it holds or not.
    """
    return Claim(_circuit_claim)


@pytest.fixture
def circuit_snapshot(
    pytestconfig: pytest.Config,
    _circuit_model_name: str,
    _circuit_claim: ClaimState,
) -> Callable[..., ExpectedSnapshot]:
    """`assert {name: values} == circuit_snapshot(tolerance=0.03)` draws curves and holds them to
    the baseline. Without a baseline that is an error, unless it is given `if_recorded=True`.

    The unit defaults to the measurements', and for plain numbers to "share". `over` names a curve's
    axis. `if_recorded` does not hold under --circuit-strict, nor where the baseline seems to be
    looked for in the wrong place: under another case of the model's name, another name for the same
    stimuli, or a named folder that is missing or holds other things.
    """
    settings, claim_id = pytestconfig.stash[SETTINGS], _circuit_claim.record.id
    in_use = settings.baselines.open(_circuit_model_name)

    def within(
        tolerance: float,
        unit: str = "",
        *,
        title: str | None = None,
        over: str = "layer",
        caption: str = "",
        if_recorded: bool = False,
    ) -> ExpectedSnapshot:
        if not 0 <= tolerance < math.inf:
            raise CircuitError(
                f"circuit_snapshot({tolerance}) could not fail, or not hold. Give a finite"
                " tolerance, of 0 or more."
            )
        _circuit_claim.record.if_recorded = bool(if_recorded)
        template = Snapshot(series={}, baseline=None, tolerance=tolerance, unit=unit, over=over)
        return ExpectedSnapshot(
            _circuit_claim, settings, in_use, template, title or claim_id, caption
        )

    return within
