"""`run.json`: the one record of a run. Every view is made from it."""

import operator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gps_metrics.data.results.blame import BlameOutcome, UndoneShare
from gps_metrics.data.results.circuits import StoredCircuit
from gps_metrics.figures.kinds import KINDS, Figure, Tabular
from gps_metrics.verdicts.introduction import Introduction
from gps_metrics.verdicts.snapshot import Snapshot

# Only an `ordinary` test "passes", which verifies nothing.
Verdict = Literal["holds", "fails", "inconclusive", "not run", "passes"]
Subject = Literal["value", "abs", "low", "high"]
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, ">": operator.gt}


class Bound(BaseModel):
    """The claim is `of` (the value, its absolute value or an end of its interval) `op` `value`."""

    op: Literal["<", "<=", "==", "!=", ">=", ">"]
    value: float | None
    of: Subject = "value"
    # How far from `value` still counts as equal.
    tolerance: float | None = Field(default=None, exclude_if=lambda tolerance: tolerance is None)
    # It is a result of the model too, and no fixed number.
    measured: bool = Field(default=False, exclude_if=operator.not_)
    # The claim rests on an estimate only through this.
    estimated: bool = Field(default=False, exclude_if=operator.not_)

    def is_met_by(self, subject: float | None) -> bool:
        """NaN, which the record holds as None, meets none."""
        if subject is None or self.value is None:
            return False
        if self.op in _OPERATORS:
            return _OPERATORS[self.op](subject, self.value)
        is_equal = abs(subject - self.value) <= (self.tolerance or 0)
        return is_equal == (self.op == "==")


class WordShares(BaseModel):
    """For each name, a share for each word."""

    words: list[str]
    shares: dict[str, list[float | None]]


# Results that a record keeps whole, since a report makes more of them than one figure.
_RESULTS: dict[str, type[BaseModel]] = {
    "snapshot": Snapshot,
    "circuit": StoredCircuit,
    "words": WordShares,
}


class CountOfTexts(BaseModel):
    """What a table of counted texts is of. Its columns are the prompt, the text and the verdict."""

    name: str
    method: str
    # The condition's name, and what its docstring says.
    condition: str
    meaning: str


class Attachment(BaseModel):
    """Data behind a claim: a kind of figure (`figures/kinds.py`), or one of the results above."""

    title: str
    kind: str
    # For a table, its rows.
    data: Any
    caption: str = ""
    # A table's columns of measurements, with their units.
    units: dict[str, str] = {}
    # A table's column that says what is wrong with a row, and is empty in the others.
    flag: str | None = None
    counted: CountOfTexts | None = Field(default=None, exclude_if=operator.not_)

    @classmethod
    def of(cls, figure: Figure) -> "Attachment":
        """The `figure`, as a record keeps it."""
        content = figure.content
        fields: dict[str, Any] = {"data": content.model_dump()}
        if isinstance(content, Tabular):
            fields = {"data": content.rows, "units": content.units, "flag": content.flag}
        return cls(title=figure.heading, kind=content.kind, caption=figure.caption, **fields)

    @property
    def content(self) -> Any:
        """Its data, as an object of its kind."""
        if self.kind == Tabular.kind:
            return Tabular(rows=self.data, units=self.units, flag=self.flag)
        return (KINDS.get(self.kind) or _RESULTS[self.kind]).model_validate(self.data)

    @property
    def shown_units(self) -> set[str]:
        """Those of its values."""
        own = self.data.get("unit") if isinstance(self.data, dict) else None
        return {own} if own else set(self.units.values())

    @model_validator(mode="after")
    def _is_of_its_kind(self) -> Self:
        if self.kind not in KINDS | _RESULTS:
            raise ValueError(f'"{self.kind}" is no kind of attachment')
        self.content  # noqa: B018
        return self


class Blamed(BaseModel):
    """What --circuit-blame found for a claim. It has no `outcome` if something stopped it."""

    # For a snapshot, which of its values.
    subject: str = ""
    summary: str
    outcome: BlameOutcome | None = None
    runs: int = 0
    shares: list[UndoneShare] = []


class Change(BaseModel):
    """A claim against its baseline. For a model of another shape there is only the verdict."""

    verdict_was: Verdict
    value_was: float | None = None
    # Of the value less the one on record, paired by item.
    interval: tuple[float, float] | None = None
    # Items that entered or left a count, or changed sign: what each was, and what it is.
    flipped: dict[str, tuple[float, float]] = {}


class Chapter(BaseModel):
    """A part of a suite, as `circuit_group` names it."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    title: str
    about: str = ""


class ClaimRecord(BaseModel):
    id: str
    title: str
    test: str
    model: str | None
    kind: str
    group: Chapter | None = None
    # It shows that the measure works on the model, and is no finding about the model yet.
    gate: bool = False
    # How many claims of its model have its label, whether they were selected or not.
    cases: int = Field(default=1, exclude_if=lambda cases: cases == 1)
    # It says that something has no effect, which needs no learning.
    control: bool = Field(default=False, exclude_if=operator.not_)
    # It compares nothing through `claim` or a snapshot, so no bound of it is known.
    ordinary: bool = Field(default=False, exclude_if=operator.not_)
    # A snapshot that needs no baseline, as its own code says.
    if_recorded: bool = Field(default=False, exclude_if=operator.not_)
    # It is of a null run, on random weights, where a finding is expected to fail.
    null: bool = Field(default=False, exclude_if=operator.not_)
    verdict: Verdict = "not run"
    # False for whatever should turn the run red.
    expected: bool = True
    # It is known not to hold, and turns the run red only because of --circuit-strict.
    strict: bool = False
    # It is known not to hold from a publication alone: no baseline has it.
    as_published: bool = Field(default=False, exclude_if=operator.not_)
    # Why a claim is inconclusive, was not run, or is a known miss.
    reason: str | None = None
    # Stopped by an exception. Never recorded in a baseline.
    error: bool = False
    value: float | None = None
    interval: tuple[float, float] | None = None
    bound: Bound | None = None
    unit: str = "number"
    published: float | None = None
    method: str = ""
    # The value or the bound comes from gradients, and not from running the intervention.
    estimated: bool = Field(default=False, exclude_if=operator.not_)
    # It is tested on pairs that its circuit or direction was chosen on.
    in_sample: bool = Field(default=False, exclude_if=operator.not_)
    by_item: dict[str, float | None] = {}
    # For each item, a digest of what the model was given. A plain number has none.
    inputs: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    # How those, or the BOS, differ from the baseline's. It is then not compared with that.
    other_inputs: str | None = Field(default=None, exclude_if=operator.not_)
    # For the items that have no id, and are named by their index: a digest of each one's prompts
    # and answers.
    contents: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    # How to show an item, where its id would mislead.
    item_names: dict[str, str] = {}
    # What a share is divided by, and that for each item, scaled to a mean of 1.
    divisor: str = "total"
    weights: list[float] | None = Field(default=None, exclude_if=lambda weights: weights is None)
    # What else its interval takes, as `Measurement` has it. `groups` numbers each item's group,
    # and is empty if all are independent.
    from_gaps: list[float] | None = Field(default=None, exclude_if=operator.not_)
    limits: tuple[float, float] | None = Field(default=None, exclude_if=operator.not_)
    never_negative: bool = Field(default=False, exclude_if=operator.not_)
    groups: list[int] = Field(default=[], exclude_if=operator.not_)
    # What a reader must know before any result, such as how much of the sample was left out.
    disclosures: list[str] = Field(default=[], exclude_if=operator.not_)
    details: list[str] = []
    attachments: list[Attachment] = []
    change: Change | None = None
    blame: Blamed | None = Field(default=None, exclude_if=operator.not_)

    @property
    def known(self) -> bool:
        """Whether it does not hold, and that is as on record or as published."""
        is_excused = (self.expected or self.strict) and not self.null
        return self.verdict in ("fails", "inconclusive") and is_excused

    @property
    def is_judged(self) -> bool:
        """Whether it held or failed as a claim, and not as an ordinary test."""
        return self.verdict in ("holds", "fails") and not self.ordinary

    @property
    def is_finding(self) -> bool:
        """Whether it says something about the model, and not only about the measure."""
        return self.kind != "instrument" and not self.gate

    @property
    def needs_learning(self) -> bool:
        """Whether it should fail on random weights."""
        return self.kind != "instrument" and not self.control

    @property
    def is_snapshot(self) -> bool:
        return any(attachment.kind == "snapshot" for attachment in self.attachments)

    def snapshots(self) -> list[tuple[Attachment, Snapshot]]:
        """One that gives no unit has the claim's."""
        unit = {"unit": self.unit} if self.bound else {}
        return [
            (each, Snapshot(**unit | each.data))
            for each in self.attachments
            if each.kind == "snapshot"
        ]

    def subject(self, of: Subject) -> float | None:
        """The number that a bound is about."""
        if self.value is None or of == "value":
            return self.value
        if of == "abs":
            return abs(self.value)
        return self.interval[of == "high"] if self.interval else None

    def name_of(self, item: str) -> str:
        return self.item_names.get(item, item)


class Shape(BaseModel):
    layers: int
    heads: int
    width: int

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads, {self.width} wide"


class Origin(BaseModel):
    """Which weights were measured."""

    source: str
    revision: str | None = None
    # What a LoRA adapter was merged into.
    base: str | None = None
    # Of `with_edits`: each one's site, and a digest of what it does.
    edits: list[str] = Field(default=[], exclude_if=operator.not_)
    dtype: str | None = None
    shape: Shape | None = None
    # Whether a BOS was added to prompts.
    bos: bool | None = None
    # A digest of the weights.
    fingerprint: str | None = Field(default=None, exclude_if=operator.not_)
    # In a baseline of a folder: a digest of its config, or of its adapter's files.
    files: str | None = Field(default=None, exclude_if=operator.not_)

    def is_same_as(self, other: "Origin") -> bool:
        """A baseline need not have a shape, a BOS setting or a fingerprint."""
        in_both = [
            name
            for name in ("shape", "bos")
            if None not in (getattr(self, name), getattr(other, name))
        ]
        fields = {"source", "revision", "base", "edits", "dtype", *in_both}
        is_alike = self.model_dump(include=fields) == other.model_dump(include=fields)
        return is_alike and self.may_have_weights(other.fingerprint)

    def has_source_of(self, other: "Origin") -> bool:
        """Whether both name one folder, or one revision of a Hub model."""
        return (self.source, self.revision) == (other.source, other.revision)

    def may_have_weights(self, fingerprint: str | None) -> bool:
        """Whether nothing speaks against it. An older fingerprint is only the start of today's."""
        shorter, longer = sorted([self.fingerprint or "", fingerprint or ""], key=len)
        return longer.startswith(shorter)

    def has_weights_of(self, other: "Origin") -> bool:
        """Whether they are known to be the same, and edited alike."""
        are_known = bool(self.fingerprint and other.fingerprint)
        return are_known and self.may_have_weights(other.fingerprint) and self.edits == other.edits


class KeptCircuit(BaseModel):
    """A circuit that was taken from the baseline, and any `fresh` one that differs from it."""

    recorded: StoredCircuit
    fresh: StoredCircuit | None = None


class StimulusSet(BaseModel):
    name: str = "default"
    hash: str | None = None


class ModelRecord(Origin):
    name: str
    # Of training, for a checkpoint.
    step: int | None = Field(default=None, exclude_if=lambda step: step is None)
    # It is what a Trainer's folder holds beside its checkpoints.
    final: bool = Field(default=False, exclude_if=operator.not_)
    # Its results are those of an earlier run, which started then.
    kept_from: str | None = Field(default=None, exclude_if=operator.not_)
    # The Trainer has deleted it since.
    deleted: bool = Field(default=False, exclude_if=operator.not_)
    # In a history: those of the run that it is from.
    stimuli: StimulusSet | None = Field(default=None, exclude_if=operator.not_)
    # Why this model ran, if the user named none.
    why: str | None = None
    # Its weights were replaced by random ones.
    null: bool = Field(default=False, exclude_if=operator.not_)
    # The project's own pytest_circuit_load_model loaded it.
    by_hook: bool = False
    device: str | None = None
    engine: str | None = None
    # Those that ran it. Where the general one stood in for the packed one, its value says why.
    executors: dict[str, str | None] = Field(default={}, exclude_if=operator.not_)
    baseline: str | None = None
    baseline_origin: Origin | None = None
    # The baseline's `METHOD_VERSION`, if the run's is another.
    baseline_methods: int | None = Field(default=None, exclude_if=operator.not_)
    choices: dict[str, Any] = {}
    # By the name of the choice that each is, or is in.
    circuits: dict[str, KeptCircuit] = Field(default={}, exclude_if=operator.not_)
    notes: list[str] = []
    # Where the worker that ran it differs from the provenance.
    versions: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, fields: Any) -> Any:
        """What older records kept in fields of their own is among the notes."""
        if not isinstance(fields, dict):
            return fields
        notes = list(fields.get("notes", []))
        if corrected := " and ".join(fields.get("corrections", ())):
            notes.append(f"the baseline is from before the library corrected {corrected}")
        if orphans := ", ".join(fields.get("orphans", ())):
            notes.append(f"on record, but no longer in the suite: {orphans}")
        return fields | {"notes": notes}

    @property
    def is_its_own_baseline(self) -> bool:
        """Whether its baseline is of these weights, edited alike, in any dtype."""
        origin = self.baseline_origin
        if not (origin and origin.fingerprint and self.fingerprint):
            return self.baseline == self.name and not self.null
        if origin.dtype == self.dtype:
            return origin.has_weights_of(self)
        # A fingerprint is of one dtype. A Hub commit tells the weights in all, if none are changed.
        is_as_published = bool(self.revision) and not (self.base or self.by_hook or self.null)
        return is_as_published and origin.has_source_of(self) and origin.edits == self.edits


class Provenance(BaseModel):
    models: list[ModelRecord]
    stimuli: StimulusSet
    seed: int
    # The library's `METHOD_VERSION`.
    methods: int = 1
    # The run was made with --circuit-null.
    null: bool = Field(default=False, exclude_if=operator.not_)
    # It is no run of its own, but saved ones put together.
    history: bool = Field(default=False, exclude_if=operator.not_)
    versions: dict[str, str]
    # The suite's, in git, with "+changes" if tracked files differ from it.
    commit: str | None = Field(default=None, exclude_if=operator.not_)
    command: str
    started: str
    seconds: float


class LeftOut(BaseModel):
    """A claim that the run has no verdict on. If it was "not collected", `id` is its file."""

    id: str
    model: str | None = None
    why: Literal[
        "not reached",
        "deselected",
        "not collected",
        "only on record",
        "about other models",
        "on deleted checkpoints",
    ]


class Run(BaseModel):
    format: int = 1
    provenance: Provenance
    introduction: Introduction = Introduction()
    claims: list[ClaimRecord]
    left_out: list[LeftOut] = Field(default=[], exclude_if=operator.not_)
    # What turns the run red apart from a claim's own verdict.
    problems: list[str] = []
    # Advice, which does not turn the run red.
    warnings: list[str] = []
