"""What changed from the baseline and what stayed, in the words that every view uses; and which
of those changes --circuit-blame looks into.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gps_metrics.figures.text import (
    number,
    with_unit,
)
from gps_metrics.report.wording import drift, labels, numbers, provenance
from gps_metrics.verdicts.record import Blamed, ClaimRecord, ModelRecord, Run
from gps_metrics.verdicts.snapshot import ComparedValue, Snapshot

MOST_SUSPECTS = 3
INVITATION = "To find the weights behind these changes:"
VALUE_HEADER = ("", "on record", "now", "change", "95% CI, paired")
# Smaller changes are not listed, being about what another dtype or machine does to a value.
_NOTICEABLE = {"share": 0.01, "logits": 0.1, "bits": 0.1, "count": 1}
_NOTICEABLE_RATIO = 0.02
_SAME_WEIGHTS = (
    "The weights are those on record, so they are not the cause of what differs. Look at the test,"
    " its inputs, the model's config and tokenizer, and the device."
)
_OTHER_METHODS = (
    "The baseline is of version {} of the library's methods, and this run of another, so a"
    " difference need not come from the model: see the CHANGELOG.md of gps-metrics."
)


@dataclass
class Changes:
    heading: str
    caveat: str | None = None
    inputs: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    stayed: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    values: list[tuple[str, ...]] = field(default_factory=list)
    curves: list[str] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)
    flips: list[str] = field(default_factory=list)
    rest: str = ""

    @property
    def headline(self) -> str:
        """The culprit and the largest departure, for a reader who looks no further."""
        worst = [*self.heads, *self.curves][:1]
        sentences = [f"Against the baseline, {line.partition(': ')[2]}." for line in worst]
        return " ".join([*self.causes[:1], *([self.caveat] if self.caveat else sentences)])

    def lists(self) -> dict[str, list[str]]:
        """What is told in lines, under its heading."""
        titled = {
            "not compared, since the inputs changed": self.inputs,
            "which weights did it": self.causes,
            "what stayed": self.stayed,
            "verdicts that changed": self.verdicts,
            "heads outside their tolerance": self.heads,
            "curves outside their tolerance": self.curves,
            "items that flipped": self.flips,
        }
        return {title: lines for title, lines in titled.items() if lines}


def changes_of(model: ModelRecord | None, claims: list[ClaimRecord]) -> Changes | None:
    """None if nothing was compared with a baseline."""
    snapshots = [
        (c, each) for c in claims for _, each in c.snapshots() if each.baseline is not None
    ]
    compared = [claim for claim in claims if claim.change]
    origin = model.baseline_origin if model else None
    if model is None or model.null or not (model.baseline and model.dtype):
        return None
    other_inputs = _other_inputs(claims)
    if not (compared or snapshots or _caveat(model) or other_inputs):
        return None
    source = f", recorded from {labels.source(origin)} in {origin.dtype}" if origin else ""
    changes = Changes(
        f"Against {'its baseline' if model.baseline == model.name else 'the baseline'}{source}"
    )
    changes.caveat, changes.verdicts = _caveat(model), _verdicts(compared)
    changes.inputs = other_inputs
    changes.causes = [f"{name}: {blamed.summary}" for name, blamed in blamed_in(claims).items()]
    changes.stayed = _stayed(model, compared, snapshots)
    moved = [claim for claim in compared if has_moved(claim)]
    changes.values = [_value_row(claim) for claim in moved]
    changes.flips = _flips(
        [claim for claim in compared if claim.unit == "count" or has_moved(claim)]
    )
    for claim, snapshot in snapshots:
        lines = drift.departures(snapshot)
        (changes.heads if snapshot.is_grid else changes.curves).extend(
            f"{claim.id}: {line}" for line in lines
        )
    same = {
        "verdicts": [
            claim.change.verdict_was == claim.verdict for claim in compared if claim.change
        ],
        "values": [not has_moved(claim) for claim in compared if _has_values(claim)],
        "snapshots": [not drift.departures(snapshot) for _, snapshot in snapshots],
    }
    if not all(map(all, same.values())):
        caveats = [changes.caveat]
        if origin and origin.has_weights_of(model):
            caveats.append(_SAME_WEIGHTS)
        if model.baseline_methods:
            caveats.append(_OTHER_METHODS.format(model.baseline_methods))
        changes.caveat = " ".join(filter(None, caveats)) or None
    counts = [f"{sum(each)} of {len(each)} {what}" for what, each in same.items() if each]
    changes.rest = f"As on record: {', '.join(counts)}." if counts else ""
    return changes


def _other_inputs(claims: list[ClaimRecord]) -> list[str]:
    by_difference: dict[str, list[ClaimRecord]] = defaultdict(list)
    for claim in claims:
        if claim.other_inputs:
            by_difference[claim.other_inputs].append(claim)
    return [f"{labels.ids(alike)}: {text}" for text, alike in by_difference.items()]


def blamed_in(claims: list[ClaimRecord]) -> dict[str, Blamed]:
    """What --circuit-blame found, by the claim and the cell that it is of. Red claims are first."""
    return {
        ", ".join(filter(None, [claim.id, claim.blame.subject])): claim.blame
        for claim in sorted(claims, key=lambda claim: claim.expected)
        if claim.blame
    }


def _stayed(
    model: ModelRecord, compared: list[ClaimRecord], snapshots: list[tuple[ClaimRecord, Snapshot]]
) -> list[str]:
    lines = []
    for claim, snapshot in sorted(snapshots, key=lambda entry: not entry[1].is_grid):
        if snapshot.is_grid:
            line = drift.still_leading(snapshot, drift.chosen_heads(model, snapshot))
        else:
            line = drift.steady_curves(snapshot)
        lines += [f"{claim.id}: {line}"] if line else []
    held = [claim for claim in compared if claim.change and claim.change.verdict_was == "holds"]
    still = [claim for claim in held if claim.verdict == "holds"]
    if 0 < len(still) < len(held):
        which = f": {labels.ids(still, most=12)}" if len(still) <= 12 else ""
        lines.append(f"{len(still)} of the {len(held)} claims that held still do{which}")
    return lines


def _caveat(model: ModelRecord) -> str | None:
    origin = model.baseline_origin
    if origin and origin.shape is None and model.baseline != model.name:
        return (
            "The baseline does not give its model's shape, so this model is taken to have the same."
        )
    if origin and origin.shape and model.shape and origin.shape != model.shape:
        return (
            f"This model is of another shape: {model.shape}, against {origin.shape}. "
            "So layers and heads are chosen anew, and only verdicts are compared."
        )
    return None


def _verdicts(claims: list[ClaimRecord]) -> list[str]:
    groups: dict[str, list[ClaimRecord]] = defaultdict(list)
    for claim in claims:
        if claim.change and claim.change.verdict_was != claim.verdict:
            groups[f"{claim.change.verdict_was} -> {numbers.verdict(claim)}"].append(claim)
    return [f"{turn}: {labels.ids(group, most=12)}" for turn, group in groups.items()]


def _has_values(claim: ClaimRecord) -> bool:
    """An instrument claim's value is a rounding error, and no property of the model."""
    return bool(claim.change and claim.change.value_was is not None and claim.kind != "instrument")


def has_moved(claim: ClaimRecord) -> bool:
    """Whether its value is noticeably, or decisively, other than on record."""
    if not (
        _has_values(claim)
        and claim.change
        and claim.change.value_was is not None
        and claim.value is not None
    ):
        return False
    was = claim.change.value_was
    far = abs(claim.value - was) >= noticeable(was, claim.unit)
    changed_verdict = claim.change.verdict_was != claim.verdict
    return claim.value != was and (far or changed_verdict)


def noticeable(value: float, unit: str) -> float:
    """The least change of that value that is listed."""
    return _NOTICEABLE.get(unit, _NOTICEABLE_RATIO * abs(value))


def _value_row(claim: ClaimRecord) -> tuple[str, ...]:
    now = with_unit(claim.value, claim.unit)
    return (
        claim.id,
        numbers.on_record(claim),
        now,
        numbers.change(claim),
        numbers.change_interval(claim),
    )


def _flips(claims: list[ClaimRecord]) -> list[str]:
    lines = []
    for claim in claims:
        for item, values in claim.change.flipped.items() if claim.change else ():
            shown = [
                ("yes" if v else "no") if claim.unit == "count" else number(v, claim.unit)
                for v in values
            ]
            lines.append(f"{claim.id}, {' -> '.join(shown)}: {claim.name_of(item)}")
    return lines


class Suspect(NamedTuple):
    """A number that is not as on record: a claim's value, or its snapshot's worst `cell`."""

    claim: ClaimRecord
    was: float
    now: float
    unit: str
    interval: tuple[float, float] | None  # of the change
    cell: ComparedValue | None = None
    subject: str = ""  # the cell's name

    @property
    def is_within_noise(self) -> bool:
        return bool(self.interval and self.interval[0] <= 0 <= self.interval[1])


def suspects(claims: list[ClaimRecord]) -> list[Suspect]:
    """Those that turn the run red, and then those that moved most.

    A change beyond noise goes before one within it, and a value before a snapshot, which takes a
    whole sweep at each run.
    """

    def rank(each: Suspect) -> tuple[bool, bool, bool, float]:
        size = abs(each.now - each.was) / (noticeable(each.was, each.unit) or 1)
        return each.claim.expected, each.is_within_noise, each.cell is not None, -size

    return sorted(filter(None, map(_suspect, claims)), key=rank)[:MOST_SUSPECTS]


def _suspect(claim: ClaimRecord) -> Suspect | None:
    for _, snapshot in claim.snapshots():
        if cell := snapshot.worst_departure():
            interval, subject = snapshot.worst_interval, snapshot.name_of(cell)
            return Suspect(claim, cell.recorded, cell.now, snapshot.unit, interval, cell, subject)
    change = claim.change
    if change and change.value_was is not None and claim.value is not None and has_moved(claim):
        return Suspect(claim, change.value_was, claim.value, claim.unit, change.interval)
    return None


def why_no_blame(model: ModelRecord, claims: list[ClaimRecord]) -> str | None:
    """Why none of that model's claims can be blamed on its weights."""
    origin = model.baseline_origin
    if not model.dtype:
        return "the model was not loaded"
    if origin is None:
        return "the model has no baseline. Hold it to another's with --circuit-baseline"
    if origin.shape not in (None, model.shape):
        return "the baseline is of another shape, whose weights do not fit this model"
    if not suspects(claims):
        return "no value or snapshot differs from the baseline's, on the same inputs"
    return "the weights are those of the baseline" if origin.has_weights_of(model) else None


def how_to_blame(run: Run) -> str | None:
    """The command that says which weights did it, for the first model that turns the run red and
    can still be loaded.
    """
    made = run.provenance
    is_blamed = "--circuit-blame" in made.command or any(claim.blame for claim in run.claims)
    if is_blamed or made.null or made.history:
        return None
    for model, claims in labels.by_model(run):
        if not (model and (origin := model.baseline_origin)) or model.deleted:
            continue
        is_same = origin.has_source_of(model)
        if not (is_same or all(claim.expected for claim in claims) or why_no_blame(model, claims)):
            return f"{provenance.repeat_command(run, only=model)} --circuit-blame"
    return None
