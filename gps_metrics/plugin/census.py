"""What a run is to do, and what it leaves out: the selected claims beside the suite's and the
baselines'.
"""

import re
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.collecting import CLAIM, ClaimCollector
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.suite_files import SuiteFiles
from gps_metrics.verdicts.baselines.stored import StoredBaseline, how_to_renew
from gps_metrics.verdicts.record import ClaimRecord, LeftOut

_REPORT_ATTRIBUTE = "circuit_census"
_COMPARISON = re.compile(rb"\b(claim|circuit_snapshot)\(")


class Uncollected(BaseModel):
    """The claims that a model's baseline has, and that were not collected."""

    # The suite surely lacks these, so an update drops them.
    gone: list[str] = []
    # These may be in a file that pytest did not look at.
    unseen: list[str] = []

    def left_out(self, model: str) -> list[LeftOut]:
        names = [*self.gone, *self.unseen]
        return [LeftOut(id=name, model=model, why="only on record") for name in names]

    def problems(self, model: str, held_to: str | None) -> list[str]:
        problems = []
        if gone := ", ".join(self.gone):
            problems.append(
                f"{model}: on record, but no longer in the suite: {gone}. Restore them, or drop"
                f" them {how_to_renew(held_to)}."
            )
        if unseen := ", ".join(self.unseen):
            problems.append(
                f"{model}: on record, but not collected: {unseen}. Have pytest collect the whole"
                " suite, or leave their files out with --ignore. If they are gone for good and an"
                " update keeps them, take them out of the baseline's files."
            )
        return problems


class Census(BaseModel):
    # As they will be left out, if the run stops before them.
    selected: list[LeftOut] = []
    left_out: list[LeftOut] = []
    # For the models that have any.
    missing: dict[str, Uncollected] = {}
    warnings: list[str] = []
    problems: list[str] = []


def census_on(report: pytest.TestReport) -> Census | None:
    sent = getattr(report, _REPORT_ATTRIBUTE, None)
    return Census.model_validate_json(sent) if sent else None


class CensusTaker:
    """It has `taken` one once collection is over. xdist's controller collects nothing, so a worker
    sends it with its first report.
    """

    def __init__(self, settings: Settings, collector: ClaimCollector, files: SuiteFiles) -> None:
        self._settings, self._collector, self._files = settings, collector, files
        self._is_to_be_sent = settings.is_worker
        self.taken: Census | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        models = self._settings.models
        census = self.taken = Census(warnings=models.warnings, problems=models.problems)
        selected = [item.stash[CLAIM].record for item in session.items if CLAIM in item.stash]
        census.selected = [LeftOut(id=c.id, model=c.model, why="not reached") for c in selected]
        if selected:
            census.left_out = self._left_out(selected)
        may_be_the_suite = self._collector.claims or self._files.covers_every_path
        if self._settings.null or not may_be_the_suite:
            return
        for model in (
            each for each in self._settings.models if each not in self._collector.dropped
        ):
            with suppress(CircuitError):  # the claims that it stops report it
                missing = self._missing(model, self._settings.baselines.open(model).stored)
                if self._picks_tests:  # so those may not have been selected in any case
                    census.left_out += missing.left_out(model)
                elif missing.gone or missing.unseen:
                    census.missing[model] = missing

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_to_be_sent and self.taken:
            setattr(report, _REPORT_ATTRIBUTE, self.taken.model_dump_json())
            self._is_to_be_sent = False
        return report

    @property
    def sees_the_whole_suite(self) -> bool:
        files = self._files
        may_lack_files = files.is_ignored_by_a_flag(None) or files.may_hide_files
        return self._asks_for_everything and not may_lack_files

    @property
    def _asks_for_everything(self) -> bool:
        files = self._files
        return files.covers_every_path and not (self._picks_tests or files.has_lost_a_file)

    @property
    def _picks_tests(self) -> bool:
        """A filter in the project's `addopts` is part of its usual run, and picks nothing."""
        config = self._settings.config
        usual = " ".join(config.getini("addopts"))
        filters = [config.getoption(name) for name in ("keyword", "markexpr")]
        resumes = any(config.getoption(name, False) for name in ("lf", "stepwise"))
        return resumes or any(each not in usual for each in filters)

    def _left_out(self, selected: list[ClaimRecord]) -> list[LeftOut]:
        to_run = {(claim.model, claim.id) for claim in selected}
        suite = [item.stash[CLAIM].record for item in self._collector.claims]
        left_out = [
            LeftOut(id=claim.id, model=claim.model, why="deselected")
            for claim in suite
            if (claim.model, claim.id) not in to_run
        ]
        left_out += [
            LeftOut(id=claim, model=model, why="on deleted checkpoints")
            for model, claims in self._collector.dropped.items()
            for claim in claims
        ]
        of_some_model = {claim.id for claim in suite}
        about_others = (item.stash[CLAIM].record.id for item in self._collector.about_other_models)
        left_out += [
            LeftOut(id=claim, why="about other models")
            for claim in dict.fromkeys(about_others)
            if claim not in of_some_model
        ]
        root = self._settings.config.rootpath
        return left_out + [
            LeftOut(id=file.as_posix().removeprefix(f"{root.as_posix()}/"), why="not collected")
            for file in self._files.files_with(_COMPARISON, apart_from=self._files.collected)
        ]

    def _missing(self, model: str, stored: StoredBaseline) -> Uncollected:
        # A claim that has become an ordinary test no longer verifies what is on record.
        suite = [
            claim.id
            for claim in self._collector.claims_of(model)
            if not (claim.ordinary and stored.has_result(claim.id))
        ]
        missing, files = Uncollected(), self._files
        for name in stored.apart_from(suite):
            file = self._file_of(name, stored)
            is_selected = files.covers_every_path or bool(file and files.is_asked_for(file))
            if not is_selected or files.is_ignored_by_a_flag(file):
                continue
            if file is None:
                is_gone = self.sees_the_whole_suite
            else:  # it may have moved to another file, so the others must have been looked at too
                is_not_there = file in files.collected or not file.exists()
                is_gone = is_not_there and self._asks_for_everything
            (missing.gone if is_gone else missing.unseen).append(name)
        return missing

    def _file_of(self, claim: str, stored: StoredBaseline) -> Path | None:
        entry = stored.claims.get(claim)
        root = self._settings.config.rootpath
        return root / entry.file if entry and entry.file else None
