"""`--snapshot-update`: merging a run's results into a model's baseline."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.verdicts.baselines.files import RECORD, Recorded, RecordedClaim, snapshot_name
from gps_metrics.verdicts.baselines.folders import change_together, locked
from gps_metrics.verdicts.baselines.stored import StoredBaseline, read_baseline, snapshot_files
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Origin, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION


def update_baseline(
    folder: Path,
    stimuli: StimulusSet,
    model: ModelRecord,
    claims: Sequence[ClaimRecord],
    snapshots: Mapping[str, str],
) -> None:
    """Record what ran, drop the model's `orphans`, and leave the rest as it stands.

    Args:
        snapshots: The text of each new snapshot, by its claim's id.
    """
    with locked(folder):
        # Read anew, since another run may have updated it while this one measured.
        stored = read_baseline(folder, stimuli, model.name, updating=True)
        old, origin = stored.recorded, Origin.model_validate(model.model_dump())
        kept = old if old and old.is_same_as(origin) else None
        _require_own(stored, model)
        choices = _merged_choices(stored, model)
        if kept is None:
            _require_every_claim(stored, model, claims)

        entries = {
            name: entry
            for name, entry in (kept.claims if kept else {}).items()
            if name not in model.orphans
        }
        for claim in claims:
            if claim.verdict != "not run":
                entries[claim.id] = _entry(claim)
            elif claim.id in snapshots:
                entries.pop(claim.id, None)  # it was inconclusive, and now has a snapshot instead
        is_partial = bool(_left_out(stored, model, claims))
        methods = kept.methods if kept and is_partial else METHOD_VERSION
        new = Recorded(
            **origin.model_dump(),
            methods=min(methods, METHOD_VERSION),
            name=model.name,
            stimuli=stimuli,
            choices=choices,
            claims=entries,
        )

        outdated = [
            file for file in snapshot_files(folder) if kept is None or file in model.orphans
        ]
        files: dict[str, str | None] = dict.fromkeys(outdated)
        files |= {snapshot_name(claim): text for claim, text in snapshots.items()}
        change_together(folder, files | {RECORD: new.model_dump_json(indent=1) + "\n"})


def _entry(claim: ClaimRecord) -> RecordedClaim:
    return RecordedClaim.model_validate(
        claim.model_dump(exclude=None if claim.verdict == "inconclusive" else {"reason"})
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


def _merged_choices(stored: StoredBaseline, model: ModelRecord) -> dict[str, Any]:
    """Those on record for a model of this shape, and the run's own. The two must agree."""
    old = stored.recorded
    recorded = old.choices if old and old.shape in (None, model.shape) else {}
    for name, choice in model.choices.items():
        if recorded.get(name, choice) != choice:
            raise CircuitError(
                f"{stored.folder / RECORD}: not updated, since another run has meanwhile recorded"
                " another choice "
                f'of "{name}". Update again, to measure on that one.'
            )
    return recorded | model.choices


def _left_out(
    stored: StoredBaseline, model: ModelRecord, claims: Sequence[ClaimRecord]
) -> set[str]:
    """The claims and snapshots on record that the suite still has, and that did not run."""
    return set(stored.apart_from([claim.id for claim in claims])) - set(model.orphans)


def _require_every_claim(
    stored: StoredBaseline, model: ModelRecord, claims: Sequence[ClaimRecord]
) -> None:
    left_out = _left_out(stored, model, claims)
    if stored.recorded and left_out:
        raise CircuitError(
            f"{stored.folder / RECORD}: not updated, since it is of other weights or edits, or"
            f" another dtype ({stored.recorded.dtype}), and {len(left_out)} of its claims did not"
            " run. Run them all, or delete that file to start anew."
        )
