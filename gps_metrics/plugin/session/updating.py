"""What a finished run does about its baselines: it updates them, and names what they have that it
lacks.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.options import Settings
from gps_metrics.plugin.results import Result
from gps_metrics.verdicts.baselines.advice import how_to_renew
from gps_metrics.verdicts.baselines.files import folder_of
from gps_metrics.verdicts.baselines.update import update_baseline
from gps_metrics.verdicts.judging import is_a_result
from gps_metrics.verdicts.record import ModelRecord


def update(
    settings: Settings,
    model: ModelRecord,
    results: Sequence[Result],
    gone: Sequence[str],
    commit: str | None,
) -> Path:
    """Record the model's `results`, drop the claims that are `gone`, and give the folder."""
    stimuli, claims = settings.stimuli, [result.claim for result in results]
    folder = folder_of(settings.baseline_dir, stimuli, model.name)
    if any(claim.error for claim in claims):
        raise CircuitError(
            f"{folder}: not updated, since an error stopped some claims. Mend it first."
        )
    if skipped := [each.claim.id for each in results if not is_a_result(each.claim, each.ending)]:
        raise CircuitError(
            f"{folder}: not updated, since some claims were skipped, tried again or compared"
            f" nothing ({', '.join(skipped)}). Mend them, or leave them out with -k."
        )
    snapshots = {each.claim.id: each.new_snapshot for each in results if each.new_snapshot}
    update_baseline(folder, stimuli, model, claims, snapshots, gone, commit)
    return folder


def missing_claims(settings: Settings, model: str, is_gone: Mapping[str, bool]) -> list[str]:
    """The problems of a model whose baseline has claims that were not collected."""
    gone = ", ".join(name for name in is_gone if is_gone[name])
    unseen = ", ".join(name for name in is_gone if not is_gone[name])
    problems = []
    if gone:
        problems.append(
            f"{model}: on record, but no longer in the suite: {gone}. Restore them, or drop them"
            f" {how_to_renew(settings.held_to)}."
        )
    if unseen:
        problems.append(
            f"{model}: on record, but not collected: {unseen}. Have pytest collect the whole suite,"
            " or leave their files out with --ignore. If they are gone for good and an update keeps"
            " them, take them out of the baseline's files."
        )
    return problems
