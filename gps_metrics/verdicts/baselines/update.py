"""`--snapshot-update`: merging a run's results into a model's baseline."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.divergences import OWN_REFERENCE
from gps_metrics.data.results.sample import digest
from gps_metrics.verdicts.baselines.files import RECORD, BaselineFile, RecordedClaim
from gps_metrics.verdicts.baselines.folders import change_together, locked
from gps_metrics.verdicts.baselines.snapshot_files import snapshot_name, snapshots_in
from gps_metrics.verdicts.baselines.stored import StoredBaseline, read_baseline
from gps_metrics.verdicts.comparison import as_recorded
from gps_metrics.verdicts.judging import How, is_a_result
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Origin, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION

_LONGEST_NAME, _START_OF_NAME = 255, 40  # bytes, and characters


def require_results(folder: Path, ended: Sequence[tuple[ClaimRecord, How]]) -> None:
    """Raise unless each claim, with how its test ended, is fit to be recorded in that folder."""
    if any(claim.error for claim, _ in ended):
        raise CircuitError(
            f"{folder}: not updated, since an error stopped some claims. Mend it first."
        )
    if skipped := [claim.id for claim, how in ended if not is_a_result(claim, how)]:
        raise CircuitError(
            f"{folder}: not updated, since some claims were skipped, tried again or compared"
            f" nothing ({', '.join(skipped)}). Mend them, or leave them out with -k."
        )


def update_baseline(
    folder: Path,
    stimuli: StimulusSet,
    model: ModelRecord,
    claims: Sequence[ClaimRecord],
    snapshots: Mapping[str, str],
    gone: Collection[str] = (),
    commit: str | None = None,
) -> None:
    """Record what ran, drop the claims that are `gone`, and leave the rest as it stands.

    Args:
        snapshots: The text of each new snapshot, by its claim's id.
        commit: The suite's.
    """
    with locked(folder):
        # Read anew, since another run may have updated it while this one measured.
        ran = [claim.id for claim in claims]
        stored = read_baseline(folder, stimuli, model.name, [*ran, *gone], updating=True)
        _require_own(stored, model)
        _require_no_loss(stored, claims, snapshots)
        left_out = set(stored.apart_from(ran)) - set(gone)
        origin, methods = _origin_and_methods(stored, model, left_out)

        entries = {name: entry for name, entry in stored.claims.items() if name in left_out}
        kept_files = {file for name, file in stored.snapshot_file.items() if name in left_out}
        files: dict[str, str | None] = dict.fromkeys(set(snapshots_in(folder)) - kept_files)
        file_of = _files_for(snapshots, stored, taken=kept_files)
        files |= {file_of[claim]: text for claim, text in snapshots.items()}
        for claim in claims:
            if claim.id in snapshots or claim.verdict not in ("not run", "passes"):
                entries[claim.id] = _entry(claim, file_of.get(claim.id))

        in_order = dict.fromkeys([*stored.claims, *entries])  # so that the file's diff is small
        new = BaselineFile(
            **origin.model_dump(),
            methods=methods,
            name=model.name,
            commit=commit,
            stimuli=stimuli,
            choices=_merged_choices(stored, model, origin),
            claims={name: entries[name] for name in in_order if name in entries},
        )
        change_together(folder, files | {RECORD: new.model_dump_json(indent=1) + "\n"})


def _entry(claim: ClaimRecord, snapshot: str | None) -> RecordedClaim:
    file = claim.test.partition("::")[0]
    if snapshot:
        return RecordedClaim(verdict="holds", file=file, snapshot=snapshot, inputs=claim.inputs)
    missed_bound = claim.bound.value if claim.bound and claim.verdict == "fails" else None
    reason = claim.reason if claim.verdict == "inconclusive" else None
    return as_recorded(claim).model_copy(
        update={"file": file, "missed_bound": missed_bound, "reason": reason}
    )


def _files_for(claims: Iterable[str], stored: StoredBaseline, taken: set[str]) -> dict[str, str]:
    """A file for each one's snapshot, which no other has, even on a disk that ignores case."""
    in_use, file_of = {file.casefold() for file in taken}, {}
    for claim in sorted(claims, key=lambda claim: claim not in stored.snapshot_file):
        file = stored.snapshot_file.get(claim) or snapshot_name(claim)
        if file.casefold() in in_use or len(file.encode()) > _LONGEST_NAME:
            file = snapshot_name(f"{claim[:_START_OF_NAME]}-{digest(claim)}")
        in_use.add(file.casefold())
        file_of[claim] = file
    return file_of


def _require_no_loss(
    stored: StoredBaseline, claims: Sequence[ClaimRecord], snapshots: Mapping[str, str]
) -> None:
    """A result on record gives way only to another, or later runs would be held to nothing."""
    without_result = [c.id for c in claims if not (c.bound or c.id in snapshots or c.ordinary)]
    zeros = {name for name, entry in stored.claims.items() if entry.reason == OWN_REFERENCE}
    if lost := [name for name in without_result if stored.has_result(name) and name not in zeros]:
        raise CircuitError(
            f"{stored.folder / RECORD}: not updated, since it has results for {len(lost)} claims"
            f' that have none in this run, such as "{lost[0]}". Record this model under another'
            " name with --circuit-model=NAME=ID, or delete that file to start anew."
        )


def _require_own(stored: StoredBaseline, model: ModelRecord) -> None:
    old, namesake = stored.recorded, stored.is_of_a_namesake(Path(model.source))
    if old and (namesake or old.name not in (None, model.name)):
        owner = old.source if namesake else old.name
        raise CircuitError(
            f'{stored.folder / RECORD}: not updated, since it belongs to "{owner}", whose folder'
            f' "{model.name}" would share. Give this model another name with'
            " --circuit-model=NAME=ID, or delete that file."
        )


def _merged_choices(stored: StoredBaseline, model: ModelRecord, origin: Origin) -> dict[str, Any]:
    """Those on record for a model of this shape, and the run's own. The two must agree."""
    old = stored.recorded
    recorded = old.choices if old and old.shape in (None, origin.shape) else {}
    for name, choice in model.choices.items():
        if recorded.get(name, choice) != choice:
            raise CircuitError(
                f"{stored.folder / RECORD}: not updated, since another run has meanwhile recorded"
                " another choice "
                f'of "{name}". Update again, to measure on that one.'
            )
    return recorded | model.choices


def _origin_and_methods(
    stored: StoredBaseline, model: ModelRecord, left_out: Collection[str]
) -> tuple[Origin, int]:
    """What the new baseline is of. That must be true of its `left_out` claims too."""
    old, origin = stored.recorded, Origin.model_validate(model.model_dump())
    if stored.origin and model.dtype is None:  # no claim asked for the weights
        origin = stored.origin
    if not (old and left_out):
        return origin, METHOD_VERSION
    if old.dtype and not old.is_same_as(origin):
        raise CircuitError(
            f"{stored.folder / RECORD}: not updated, since it is of other weights or edits, or"
            f" another dtype ({old.dtype}) or BOS, and {len(left_out)} of its claims did not run."
            " Run them all, or delete that file to start anew."
        )
    # An older baseline does not say which BOS those claims had.
    bos = old.bos if old.dtype else origin.bos
    return origin.model_copy(update={"bos": bos}), min(old.methods, METHOD_VERSION)
