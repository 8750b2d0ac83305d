"""The line that every view opens with: what was verified, what did not replicate, and what was not
tested.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gps_metrics.report.wording import labels
from gps_metrics.verdicts.record import ClaimRecord, Run

Tone = Literal["good", "known", "bad", "idle"]


class Part(NamedTuple):
    """A sentence of the line."""

    text: str
    tone: Tone


@dataclass(frozen=True)
class Outcome:
    """`reason` is why claims are inconclusive, if the line says it; a view then need not say it
    again.
    """

    parts: list[Part]
    reason: str | None = None

    @property
    def line(self) -> str:
        return " ".join(part.text for part in self.parts)

    @property
    def tone(self) -> Tone:
        """Good only if nothing is red, and findings were verified."""
        return "bad" if any(part.tone == "bad" for part in self.parts) else self.parts[0].tone


def tone_of(claim: ClaimRecord) -> Tone:
    if not claim.expected:
        return "bad"
    return "good" if claim.verdict == "holds" else "idle" if claim.verdict == "not run" else "known"


def outcome_of_run(run: Run) -> Outcome:
    reason = _only_reason(run.claims)
    parts = [*_warnings(run.claims, run.problems), *_three_outcomes(run.claims, reason)]
    if any(claim.strict for claim in run.claims):
        parts.append(
            Part("Under --circuit-strict, what is on record turns the run red too.", "bad")
        )
    return Outcome(parts, reason)


def outcome_of(claims: Sequence[ClaimRecord]) -> Outcome:
    """Of a part of a run, such as one model."""
    return Outcome([*_warnings(claims, []), *_three_outcomes(claims, None)])


def _warnings(claims: Sequence[ClaimRecord], problems: Sequence[str]) -> list[Part]:
    parts = []
    if not any(_is_finding(claim) and claim.verdict in ("holds", "fails") for claim in claims):
        past_the_gate = " past the gate" if any(claim.gate for claim in claims) else ""
        parts.append(Part(f"No finding{past_the_gate} was tested, so none is verified.", "known"))
    if failed := [claim for claim in claims if claim.verdict == "fails" and not claim.known]:
        names = list(dict.fromkeys(claim.id for claim in failed))
        which = f" ({', '.join(names)})" if len(names) <= 6 else ""
        parts.append(Part(f"Failed: {labels.count(len(failed), 'claim')}{which}.", "bad"))
    if problems:
        parts.append(
            Part(f"The run has {labels.count(len(problems), 'problem')}, given below.", "bad")
        )
    return parts


def _three_outcomes(claims: Sequence[ClaimRecord], reason: str | None) -> list[Part]:
    return [_verified(claims), _not_replicated(claims), _not_tested(claims, reason)]


def _is_finding(claim: ClaimRecord) -> bool:
    return claim.kind != "instrument" and not claim.gate


def _verified(claims: Sequence[ClaimRecord]) -> Part:
    held = [claim for claim in claims if claim.verdict == "holds"]
    if not held:
        return Part("Verified: none.", "known")
    count = labels.count(len(held), "claim holds", "claims hold")
    if any(map(_is_finding, held)):
        return Part(f"Verified: {count}.", "good")
    subjects = dict.fromkeys("the gate" if claim.gate else "the instrument" for claim in held)
    return Part(f"Verified: {count}, only about {' and '.join(subjects)}.", "known")


def _not_replicated(claims: Sequence[ClaimRecord]) -> Part:
    misses = [claim for claim in claims if claim.verdict == "fails" and claim.known]
    count = labels.count(len(misses), "known miss", "known misses") if misses else "none"
    return Part(f"Did not replicate, as on record: {count}.", _tone_of_all(misses))


def _not_tested(claims: Sequence[ClaimRecord], reason: str | None) -> Part:
    inconclusive = [claim for claim in claims if claim.verdict == "inconclusive"]
    not_run = [claim for claim in claims if claim.verdict == "not run"]
    known = sum(claim.known for claim in inconclusive)
    how_many = "" if known == len(inconclusive) else f"{known} "
    on_record = f" ({how_many}as on record)" if known else ""
    counts = [f"{len(not_run)} not run"] if not_run else []
    counts += [f"{len(inconclusive)} inconclusive{on_record}"] if inconclusive else []
    why = f". Why: {reason.rstrip('.')}" if reason else "; see why below" if counts else ""
    return Part(f"Not tested: {' and '.join(counts) or 'none'}{why}.", _tone_of_all(inconclusive))


def _tone_of_all(claims: Sequence[ClaimRecord]) -> Tone:
    return "idle" if not claims else "known" if all(claim.expected for claim in claims) else "bad"


def _only_reason(claims: Sequence[ClaimRecord]) -> str | None:
    """The reason that all inconclusive claims share, if it fits in a line."""
    reasons = {
        (claim.reason or "", claim.error) for claim in claims if claim.verdict == "inconclusive"
    }
    if len(reasons) != 1:
        return None
    ((reason, is_error),) = reasons
    return reason if not is_error and len(reason.splitlines()) == 1 else None
