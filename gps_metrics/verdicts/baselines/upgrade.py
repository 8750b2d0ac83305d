"""Reading baselines of earlier releases as today's.

A field that an older file lacks has a default which says "not known". Digests cannot be made anew
from the file alone, so older ones are compared as they are: those of items by `digests_in_common`,
and a fingerprint by as much of it as both sides have.
"""

import re
from collections.abc import Collection

from gps_metrics.data.results.measurement import difference_of
from gps_metrics.verdicts.baselines.files import BaselineFile, RecordedClaim
from gps_metrics.verdicts.baselines.snapshot_files import snapshot_name
from gps_metrics.verdicts.record import ClaimRecord

_OLDER_DIFFERENCE = re.compile(r"\((.+)\) minus \(\1\)")


def upgraded(
    recorded: BaselineFile, files: Collection[str], claims: Collection[str]
) -> tuple[BaselineFile, dict[str, str]]:
    """The baseline in today's words, and for each claim that has a snapshot, its file.

    Args:
        recorded: As it was read.
        files: The snapshots in its folder.
        claims: The ids of the run's claims. A snapshot that none of them owns goes by its file's
            name, so that it is still on record.
    """
    entries = {claim: entry.model_copy() for claim, entry in recorded.claims.items()}

    # An inconclusive claim is known by the words of its reason, which may quote a method.
    for entry in entries.values():
        entry.reason = entry.reason and _OLDER_DIFFERENCE.sub(
            lambda found: difference_of(found[1], found[1]), entry.reason
        )

    # An older baseline lists no snapshots: each is named after its claim. Its entries are told by
    # their having no `file`.
    file_of = {claim: entry.snapshot for claim, entry in entries.items() if entry.snapshot}
    unlisted = [file for file in files if file not in file_of.values()]
    for claim in [*entries, *claims]:
        is_of_today = claim in file_of or (claim in entries and entries[claim].file)
        if not is_of_today and snapshot_name(claim) in unlisted:
            file_of[claim] = snapshot_name(claim)
    owned = {*file_of.values(), *map(snapshot_name, claims)}
    file_of |= {file: file for file in unlisted if file not in owned}
    return recorded.model_copy(update={"claims": entries}), file_of


def digests_in_common(
    recorded: RecordedClaim, claim: ClaimRecord
) -> tuple[dict[str, str], dict[str, str]]:
    """Of the items on record, and of today's. An older baseline has only those without ids."""
    if recorded.inputs:
        return recorded.inputs, claim.inputs
    return recorded.contents, claim.contents
