"""The law of a run, under whatever a user does to a suite, its model and its baselines.

The machine keeps its own account of what each claim was recorded on, and reads of the project only
what a user sees: the exit code, the report's files, and the baselines' files.
"""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import lab

# A fork of a process with threads is safe here: the child uses none of them.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FILTERS = st.sampled_from([None, None, "value", "miss", "curve"])
MISHAPS = st.sampled_from(["kill", "interrupt", "full disk"])
VIEWS = ("run.json", "summary.md", "report.html")


def label_of(claim_id):
    return claim_id.partition("[")[0]


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.setup = Path(tempfile.mkdtemp()), lab.Setup()
        self.baselines = self.folder / "baselines"
        # For each name of the model, and each claim with a result on record: the setup it was of.
        self.on_record = {}
        self.moved = None  # the same, while baselines/ is elsewhere
        self.n_runs = 0

    def teardown(self):
        shutil.rmtree(self.folder)

    def check(self, law, holds):
        assert holds, f"{law}\n{self.last.output}"

    # What users change. A run follows each, since only a run can break the law.

    @initialize(recorded=st.sampled_from([True, True, False]), resumes=st.booleans())
    def start(self, recorded, resumes):
        """With `resumes`, each run asks to keep the last, and the same laws must hold of it."""
        self.resumes = resumes
        self.run_pytest(None, update=recorded)

    @rule(weights=st.sampled_from(list(lab.WEIGHTS)), only=FILTERS, update=st.booleans())
    def change_the_weights(self, weights, only, update):
        self.change(only, update, weights=weights)

    @rule(only=FILTERS, update=st.booleans())
    def edit_a_sentence(self, only, update):
        self.change(only, update, sentence=(set(lab.SENTENCES) - {self.setup.sentence}).pop())

    @rule(only=FILTERS, update=st.booleans())
    def change_the_bos(self, only, update):
        self.change(only, update, bos=not self.setup.bos)

    @rule(only=FILTERS)
    def rename_the_model(self, only):
        self.change(only, False, name=self.setup.name.swapcase())

    @rule(label=st.sampled_from(["value", "miss", "curve"]), update=st.booleans())
    def delete_or_restore_a_claim(self, label, update):
        self.change(None, update, deleted=self.setup.deleted ^ {label})

    @rule(file=st.sampled_from([None, "test_b.py", "test_c.py"]), update=st.booleans())
    def hide_a_file(self, file, update):
        self.change(None, update, hidden=file)

    @precondition(lambda self: self.baselines.exists() or self.moved)
    @rule(only=FILTERS, for_good=st.booleans())
    def move_or_delete_the_baselines(self, only, for_good):
        elsewhere = self.folder / "elsewhere"
        if self.moved:
            shutil.rmtree(self.baselines, ignore_errors=True)
            elsewhere.rename(self.baselines)
            self.on_record, self.moved = self.moved, None
        elif for_good or not self.on_record:
            shutil.rmtree(self.baselines)
            self.on_record = {}
        else:
            self.baselines.rename(elsewhere)
            self.on_record, self.moved = {}, self.on_record
        self.run_pytest(only)

    @rule(only=FILTERS, update=st.booleans())
    def run_or_record(self, only, update):
        self.run_pytest(only, update)

    @precondition(lambda self: self.resumes)
    @rule(only=FILTERS)
    def run_twice(self, only):
        self.run_pytest(only)
        first = self.last
        self.run_pytest(only)
        outcomes = [(each.exit, each.record["claims"]) for each in (first, self.last)]
        self.check(
            "a resumed run has the verdicts that it would measure", outcomes[0] == outcomes[1]
        )
        if first.claims and not any(claim["error"] for claim in first.claims.values()):
            self.check("what has finished is kept", "Kept from earlier runs" in self.last.output)

    @rule(mishap=MISHAPS, after=st.integers(0, 2), update=st.booleans())
    def meet_a_mishap(self, mishap, after, update):
        self.run_pytest(None, update, mishap, min(after, len(self.collected())))

    def change(self, only, update, **changes):
        self.setup = replace(self.setup, **changes)
        self.run_pytest(only, update)

    # The run, and what must be true after it.

    def collected(self):
        return [
            claim_id
            for label, (file, _) in lab.CLAIMS.items()
            if label not in self.setup.deleted and file != self.setup.hidden
            for claim_id in lab.IDS[label]
        ]

    def stored(self):
        return {path: path.read_text() for path in self.baselines.glob("*/[!.]*/**/*.json")}

    def run_pytest(self, only, update=False, mishap=None, after=0):
        self.n_runs += 1
        mark, before = f"run{self.n_runs}x", self.stored()
        args = [f"--junit-prefix={mark}", *["--snapshot-update"] * update]
        args += [f"-k{only}"] if only else []
        args += ["--circuit-resume"] if self.resumes and not update else []
        self.last = lab.run(self.folder, self.setup, *args, mishap=mishap, after=after)
        selected = [each for each in self.collected() if only in (None, label_of(each))]
        self.check_the_views(mark, mishap, after, update)
        if update and not mishap and "\nbaseline: " in self.last.output:
            self.check_the_update(selected, only)
        else:
            self.check("only a finished update writes a baseline", self.stored() == before)
            self.check("no update is claimed", "was recorded in this run" not in self.last.output)
        if mishap:
            self.check("a run that is cut short is red", self.last.exit != 0)
        elif selected and not update:
            self.check_the_verdicts(selected, only)

    def check_the_views(self, mark, mishap, after, is_an_update):
        files = [self.folder / "out" / name for name in VIEWS]
        texts = {file.name: file.read_text() for file in files if file.exists()}
        self.check("no view is an earlier run's", all(mark in text for text in texts.values()))
        if self.last.record and (metrics := self.folder / "out" / "metrics.csv").exists():
            n_rows = len(metrics.read_text().splitlines()) - 1
            self.check("nor are the metrics", n_rows == len(self.last.record["claims"]))
        if mishap in ("kill", "interrupt"):
            n_on_record = len(self.last.record["claims"]) if self.last.record else None
            self.check("the record has the finished claims", n_on_record == after)
        if self.last.record:
            claims, problems = self.last.claims.values(), self.last.record["problems"]
            is_red = bool(problems) or not all(claim["expected"] for claim in claims)
            self.check("the record is red if the run is", is_red == (self.last.exit != 0))
            on_record = () if is_an_update else self.on_record.get(self.setup.name, ())
            if {*self.collected(), *on_record} - set(self.last.claims):
                first_line = texts.get("summary.md", "").partition("\n")[0]
                self.check("it says what did not run", "Not tested: none." not in first_line)

    def check_the_update(self, selected, only):
        record = self.on_record.setdefault(self.setup.name, {})
        for claim_id in list(record):
            if label_of(claim_id) in self.setup.deleted and not only:
                is_hidden = lab.CLAIMS[label_of(claim_id)][0] == self.setup.hidden
                if not is_hidden:
                    del record[claim_id]
        verdicts = self.last.verdicts
        record |= {each: self.setup for each in verdicts if verdicts[each] != "inconclusive"}
        folder = self.baselines / "default" / self.setup.name
        claims = json.loads((folder / "baseline.json").read_text())["claims"]
        values = {each for each, entry in claims.items() if entry.get("value") is not None}
        curves = {each for each in record if label_of(each) == "curve"}
        self.check("an update loses no value", values == set(record) - curves)
        self.check("nor a snapshot", len(list(folder.glob("snapshots/*"))) == len(curves))
        self.check("it ran what was selected", set(selected) <= set(verdicts))

    def check_the_verdicts(self, selected, only):
        now, record = self.setup, self.on_record.get(self.setup.name, {})
        claims, (gate, miss) = self.last.claims, lab.WEIGHTS[now.weights]

        def had_these(claim_id, *settings):
            was = record.get(claim_id)
            return was and all(getattr(was, each) == getattr(now, each) for each in settings)

        for claim_id, claim in claims.items():
            has_value_on_record = (claim["change"] or {}).get("value_was") is not None
            is_compared = claim["bound"] if label_of(claim_id) == "curve" else has_value_on_record
            if is_compared and claim["value"] is not None and claim_id != "gate":
                had_them = had_these(claim_id, "sentence", "bos")
                self.check("what is compared with a record had its inputs and BOS", had_them)
        if gate < 0 and "value" in selected:
            self.check("a failed gate closes findings", claims["value"]["verdict"] != "holds")

        causes = {
            "a failed gate": gate < 0 and bool({"gate", "value"} & set(selected)),
            "a claim on record that is gone": not only and bool(set(record) - set(selected)),
            "a snapshot that is not as on record": any(
                not had_these(each, "weights", "sentence", "bos") and (gate > 0 or each in record)
                for each in selected
                if label_of(each) == "curve"
            ),
            "a miss that is worse than is known": "miss" in selected
            and miss < lab.WEIGHTS[record.get("miss", lab.Setup()).weights][1],
        }
        for cause, applies in causes.items():
            self.check(f"{cause} is red", self.last.exit != 0 or not applies)
        is_as_recorded = all(had_these(each, "weights", "sentence", "bos") for each in selected)
        if gate > 0 and is_as_recorded and not any(causes.values()):
            self.check("a run that is as on record is green", self.last.exit == 0)


TestTheLawOfARun = Project.TestCase
TestTheLawOfARun.settings = settings(
    max_examples=16,
    stateful_step_count=10,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
