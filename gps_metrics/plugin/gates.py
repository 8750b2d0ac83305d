"""Gates: claims that must hold before later findings mean anything.

A finding is closed if a gate before it does not hold. Its gates run whenever it does, even if the
command selects only the finding.
"""

import re
from collections.abc import Generator
from pathlib import Path

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.plugin.collecting import CLAIM, ClaimCollector
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.suite_files import SuiteFiles
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.record import ClaimRecord

_GATE_MARKER = re.compile(rb"\bgate\s*=\s*True")


class Closed(Inconclusive):
    """Those `gates` do not hold."""

    def __init__(self, gates: list[ClaimRecord]) -> None:
        labels = ", ".join(dict.fromkeys(gate.id.partition("[")[0] for gate in gates))
        verb = "fails" if all(gate.verdict == "fails" for gate in gates) else "is not passed"
        facts = "; ".join(
            f"{gate.id} {numbers.against_bound(gate, with_interval=False)}"
            if gate.bound
            else f"{gate.id}: {gate.verdict}"
            for gate in gates
        )
        super().__init__(
            f"The gate ({labels}) {verb}, so the measure does not work on this model: {facts}."
        )
        self.gates = gates


class Gates:
    def __init__(self, settings: Settings, collector: ClaimCollector, files: SuiteFiles) -> None:
        self._settings, self._collector, self._files = settings, collector, files
        self._gates: list[pytest.Item] = []
        self._added_files: list[Path] = []
        self._files_of_findings: set[Path] = set()
        self._not_asked_for: set[pytest.Item] = set()
        self._brought_back: list[pytest.Item] = []
        self._gates_of: dict[pytest.Item, list[pytest.Item]] = {}
        self._outcomes: dict[pytest.Item, ClaimRecord] = {}
        self._running: pytest.Item | None = None

    # Selection: whatever the command leaves out, a finding's gates run before it.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Have pytest also collect the files with gates that lie outside the given paths."""
        files, config = self._files, session.config
        given = files.given_paths
        if files.covers_every_path or not (
            self._may_have_gates and any(map(files.has_claims, given))
        ):
            return
        self._added_files = [
            file
            for file in files.files_with(_GATE_MARKER, apart_from=set(given))
            if not files.is_asked_for(file)
            and not files.is_ignored_by_a_flag(file)
            and not config.hook.pytest_ignore_collect(collection_path=file, config=config)
        ]
        config.args = [*config.args, *map(str, self._added_files)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """--lf passes over a file in which nothing failed, though it may have gates."""
        report = yield
        is_empty = isinstance(collector, pytest.Module) and report.passed and not report.result
        may_be_skipped = is_empty and collector.config.getoption("lf", False)
        if (
            may_be_skipped
            and self._may_have_gates
            and _GATE_MARKER.search(collector.path.read_bytes())
        ):
            report.result = list(collector.collect())
        return report

    @property
    def _may_have_gates(self) -> bool:
        """In a project that names no model, other files are not read for them."""
        return self._settings.models.may_be_any and not self._settings.null

    @pytest.hookimpl(wrapper=True, trylast=True)  # so after the collector has made the records
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        claims = [] if self._settings.null else self._collector.claims
        # A published figure about the gate only says how that came out.
        self._gates = [c for c in claims if _record(c).gate and _record(c).kind != "published"]
        self._files_of_findings = {claim.path for claim in claims if _can_be_closed(claim)}
        if self._gates or self._added_files:
            asked_for = [item for item in items if item.path not in self._added_files]
            self._not_asked_for = {*items, *self._gates} - set(asked_for)
            # Other plugins must see every gate, since xdist gives a test its group only now.
            items[:] = dict.fromkeys([*asked_for, *self._gates])
        if self._settings.is_worker:
            are_all_gated_alike = any(_record(gate).model is None for gate in self._gates)
            self._collector.group_for_workers(together=are_all_gated_alike)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._gates:
            return
        selected = [item for item in session.items if item not in self._not_asked_for]
        self._gates_of = {item: self._gates_before(item) for item in selected}
        in_order = (each for item in selected for each in (*self._gates_of[item], item))
        session.items[:] = dict.fromkeys(in_order)
        self._brought_back = [gate for gate in session.items if gate not in self._gates_of]
        self._gates_of |= {gate: self._gates_before(gate) for gate in self._brought_back}
        if terminal := session.config.pluginmanager.getplugin("terminalreporter"):
            counted = terminal.stats.get("deselected", [])
            counted[:] = [item for item in counted if item not in self._brought_back]

    def pytest_report_collectionfinish(self) -> list[str]:
        gates = ", ".join(dict.fromkeys(_record(gate).id for gate in self._brought_back))
        return [f"Gates of the selected claims, which run too: {gates}"] if gates else []

    def _gates_before(self, item: pytest.Item) -> list[pytest.Item]:
        asks_for_them = CLAIM in item.stash and "circuit_gate" in getattr(item, "fixturenames", ())
        if not (asks_for_them or _can_be_closed(item)):
            return []
        return [
            gate
            for gate in self._gates
            if _record(gate).model in (None, _record(item).model)
            and self._place(gate) < self._place(item)
        ]

    def _place(self, item: pytest.Item) -> tuple[bool, int, tuple[str, ...], int]:
        """Where it stands in the whole suite, in whatever order the command names its files.

        A gate in a file without findings comes before all else, whatever that file is called.
        """
        is_first = _record(item).gate and item.path not in self._files_of_findings
        file, test_paths = item.path, self._files.test_paths
        within = (number for number, path in enumerate(test_paths) if file.is_relative_to(path))
        return not is_first, next(within, len(test_paths)), file.parts, item.stash[CLAIM].order

    # Closing.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._running = item
        if self._gates_of.get(item) and _can_be_closed(item):
            self.require_passed()

    def note(self, item: pytest.Item, claim: ClaimRecord) -> None:
        if claim.gate:
            self._outcomes[item] = claim

    def require_passed(self) -> None:
        """Raise `Closed` unless the gates before the running test hold."""
        if self._settings.null or self._settings.stand_in or self._running is None:
            return
        gates = self._gates_of.get(self._running)
        if not gates:
            raise CircuitError(
                "circuit_gate() knows of no gate before this test. Mark an earlier claim"
                " finding(gate=True), and name circuit_gate among the arguments of the test or of a"
                " fixture that it names."
            )
        if any(gate not in self._outcomes for gate in gates):
            raise CircuitError(
                "Some findings ran apart from their gates, or before them. With xdist, pass"
                " --dist=loadgroup."
            )
        outcomes = [self._outcomes[gate] for gate in gates]
        if failed := [each for each in outcomes if each.verdict in ("fails", "inconclusive")]:
            if model := _record(self._running).model:
                self._settings.baselines.open(model)  # which says whether that is known
            raise Closed(failed)


GATES = pytest.StashKey[Gates]()


def _record(item: pytest.Item) -> ClaimRecord:
    return item.stash[CLAIM].record


def _can_be_closed(item: pytest.Item) -> bool:
    """A snapshot still says what has moved in a model that fails its gate."""
    if CLAIM not in item.stash or "circuit_snapshot" in getattr(item, "fixturenames", ()):
        return False
    claim = _record(item)
    return claim.kind == "finding" and not (claim.gate or claim.ordinary)
