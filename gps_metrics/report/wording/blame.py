"""Which claims --circuit-blame looks into, and how to ask for it."""

from typing import NamedTuple

from gps_metrics.report.wording import drift, provenance
from gps_metrics.report.wording.changes import has_moved, noticeable
from gps_metrics.verdicts.figures import Cell
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Run

MOST_SUSPECTS = 3
INVITATION = "To find the weights behind these changes:"


class Suspect(NamedTuple):
    """A number that is not as on record: a claim's value, or its snapshot's worst `cell`."""

    claim: ClaimRecord
    was: float
    now: float
    unit: str
    interval: tuple[float, float] | None  # of the change
    cell: Cell | None = None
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
    for _, snapshot in drift.snapshots_of(claim):
        if cell := snapshot.worst_departure():
            interval, subject = snapshot.worst_interval, drift.cell_name(cell, snapshot)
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


def how_to_blame(run: Run, model: ModelRecord | None, claims: list[ClaimRecord]) -> str | None:
    """For a red run of other weights than the baseline's: the command that says which did it."""
    origin = model and model.baseline_origin
    if not (model and origin) or model.null or "--circuit-blame" in run.provenance.command:
        return None
    is_same = (origin.source, origin.revision) == (model.source, model.revision)
    is_blamed = any(claim.blame for claim in claims)
    if is_same or is_blamed or all(c.expected for c in claims) or why_no_blame(model, claims):
        return None
    return f"{provenance.repeat_command(run)} --circuit-blame"
