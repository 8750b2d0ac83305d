"""What every view opens with: a line on what was verified, what did not replicate and what was not
tested; and then what the run says to its suite's questions.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gps_metrics.figures.text import marks
from gps_metrics.report.wording import labels, numbers
from gps_metrics.verdicts.record import ClaimRecord, LeftOut, Run

Tone = Literal["good", "known", "bad", "idle"]
_MOST_NAMED = 6


class Statement(NamedTuple):
    """Of the opening line."""

    text: str
    tone: Tone


# Never "good", so that its page is not taken for a real run's.
_NULL_RUN = Statement(
    "NULL RUN on random weights: nothing here is a result about the model.", "known"
)


@dataclass(frozen=True)
class OpeningLine:
    """`reason` is why claims are inconclusive, if the line says it; a view then need not say it
    again.
    """

    parts: list[Statement]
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
    if claim.null:
        return "known" if claim.verdict == "inconclusive" else "idle"
    if claim.verdict in ("not run", "passes"):
        return "idle"
    return "good" if claim.verdict == "holds" else "known"


def outcome_of_run(run: Run) -> OpeningLine:
    reason = _only_reason(run.claims)
    problems = labels.count(len(run.problems), "problem")
    has_problems = Statement(f"The run has {problems}, given below.", "bad")
    of_problems = [has_problems] if run.problems else []
    if run.provenance.null:
        return OpeningLine([_NULL_RUN, *of_problems, *_null_outcomes(run.claims, run.left_out)])
    parts = [
        *_warnings(run.claims),
        *of_problems,
        *_outcomes(run.claims, run.left_out, reason),
    ]
    strictly = [claim for claim in run.claims if claim.strict]
    if any(claim.known for claim in strictly):
        parts.append(
            Statement("Under --circuit-strict, what is on record turns the run red too.", "bad")
        )
    if not all(claim.known for claim in strictly):
        parts.append(Statement("Under --circuit-strict, a snapshot needs a baseline.", "bad"))
    return OpeningLine(parts, reason)


def outcome_of(run: Run, claims: Sequence[ClaimRecord]) -> OpeningLine:
    """Of one model's claims."""
    left_out = [each for each in run.left_out if each.model in (None, claims[0].model)]
    if any(claim.null for claim in claims):
        return OpeningLine([_NULL_RUN, *_null_outcomes(claims, left_out)])
    return OpeningLine([*_warnings(claims), *_outcomes(claims, left_out, None)])


def _warnings(claims: Sequence[ClaimRecord]) -> list[Statement]:
    parts = []
    if not any(claim.is_finding and claim.is_judged for claim in claims):
        past_the_gate = " past the gate" if any(claim.gate for claim in claims) else ""
        parts.append(Statement(f"No finding{past_the_gate} was tested.", "known"))
    if failed := [claim for claim in claims if claim.verdict == "fails" and not claim.known]:
        parts.append(Statement(f"Failed: {_named(failed)}.", "bad"))
    return parts


def _named(claims: Sequence[ClaimRecord]) -> str:
    names = list(dict.fromkeys(claim.id for claim in claims))
    which = f" ({', '.join(names)})" if len(names) <= _MOST_NAMED else ""
    return labels.count_claims(claims, "claim") + which


def _outcomes(
    claims: Sequence[ClaimRecord], left_out: Sequence[LeftOut], reason: str | None
) -> list[Statement]:
    return [
        _verified(claims),
        *_not_compared(claims),
        *_not_replicated(claims),
        _not_tested(claims, left_out, reason),
        *_ordinary(claims),
    ]


def _not_compared(claims: Sequence[ClaimRecord]) -> list[Statement]:
    parts, snapshots = [], [claim for claim in claims if claim.is_snapshot]
    if uncompared := [claim for claim in snapshots if claim.verdict == "not run"]:
        fact = f"{len(uncompared)} of {len(snapshots)} snapshots were not compared"
        fact = "No snapshot was compared" if uncompared == snapshots else fact
        allowed = " (if_recorded=True)" if all(each.if_recorded for each in uncompared) else ""
        parts.append(Statement(f"{fact} with a baseline{allowed}.", "known"))
    if others := [claim for claim in claims if claim.other_inputs]:
        count = labels.count_claims(others, "claim has", "claims have")
        parts.append(Statement(f"{count} other inputs than on record.", "known"))
    return parts


def _ordinary(claims: Sequence[ClaimRecord]) -> list[Statement]:
    passing = labels.passing(claims)
    count = labels.count_claims(passing, "ordinary test passes", "ordinary tests pass")
    return [Statement(f"{count}, which verifies nothing.", "idle")] if passing else []


def _known_how(claims: Sequence[ClaimRecord]) -> str:
    sources = {"as published" if claim.as_published else "as on record" for claim in claims}
    return " or ".join(sorted(sources))


def _verified(claims: Sequence[ClaimRecord]) -> Statement:
    held = [claim for claim in claims if claim.verdict == "holds"]
    if not held:
        return Statement("Verified: none.", "known")
    count = labels.count_claims(held, "claim holds", "claims hold")
    if n_in_sample := len({claim.id for claim in held if claim.in_sample}):
        count += f" ({n_in_sample} in sample)"
    if any(claim.is_finding for claim in held):
        return Statement(f"Verified: {count}.", "good")
    subjects = dict.fromkeys("the gate" if claim.gate else "the instrument" for claim in held)
    return Statement(f"Only about {' and '.join(subjects)}: {count}.", "known")


def _not_replicated(claims: Sequence[ClaimRecord]) -> list[Statement]:
    misses = [claim for claim in claims if claim.verdict == "fails" and claim.known]
    if not misses:
        return []
    count = labels.count_claims(misses, "known miss", "known misses")
    held_before = [miss for miss in misses if miss.change and miss.change.verdict_was == "holds"]
    if held_before:
        text = f"Did not replicate: {count}, though the baseline has {_named(held_before)} holding."
    else:
        text = f"Did not replicate, {_known_how(misses)}: {count}."
    return [Statement(text, _tone_of_all(misses))]


def _not_tested(
    claims: Sequence[ClaimRecord], left_out: Sequence[LeftOut], reason: str | None
) -> Statement:
    inconclusive = [claim for claim in claims if claim.verdict == "inconclusive"]
    not_run = [claim for claim in claims if claim.verdict == "not run"]
    known = [claim for claim in inconclusive if claim.known]
    n_known = len({claim.id for claim in known})
    how_many = "" if all(claim.known for claim in inconclusive) else f"{n_known} "
    on_record = f" ({how_many}{_known_how(known)})" if n_known else ""
    counts = [
        labels.count_claims(some, word, word) + remark
        for some, word, remark in [
            (not_run, "not run", ""),
            (inconclusive, "inconclusive", on_record),
        ]
        if some
    ]
    why = f". Why: {reason.rstrip('.')}" if reason else "; see why below" if counts else ""
    *others, last = [*_counts_left_out(left_out), *counts] or ["none" if claims else "all"]
    listed = f"{', '.join(others)} and {last}" if others else last
    return Statement(f"Not tested: {listed}{why}.", _tone_of_all(inconclusive))


def _counts_left_out(left_out: Sequence[LeftOut]) -> list[str]:
    by_cause = Counter(why for why, _ in dict.fromkeys((each.why, each.id) for each in left_out))
    return [
        f"{labels.count(number, 'file') if why == 'not collected' else number} {why}"
        for why, number in by_cause.items()
    ]


def _null_outcomes(claims: Sequence[ClaimRecord], left_out: Sequence[LeftOut]) -> list[Statement]:
    judged = labels.judged(list(claims))
    findings = [claim for claim in judged if claim.needs_learning]
    others = [claim for claim in judged if not claim.needs_learning]
    empty = [claim for claim in findings if claim.verdict == "holds"]
    telling = [claim for claim in findings if claim.expected]
    broken = [claim for claim in judged if claim.verdict == "fails" and not claim.expected]
    sound = [claim for claim in others if claim.expected]
    headings: list[tuple[str, list[ClaimRecord], Tone]] = [
        ("Findings that hold all the same", empty, "bad"),
        ("Failed, and should not have", broken, "bad"),
        ("Findings that fail, as they should", telling, "idle"),
        ("Instrument claims and controls that hold", sound, "idle"),
    ]
    parts = [
        Statement(
            f"{text}: {_named(some) if tone == 'bad' else labels.count_claims(some, 'claim')}.",
            tone,
        )
        for text, some, tone in headings
        if some
    ]
    return [*parts, _not_tested(claims, left_out, None), *_ordinary(claims)]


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


class AnsweredQuestion(NamedTuple):
    question: str
    text: str


def answers(run: Run, claims: Sequence[ClaimRecord]) -> Iterator[AnsweredQuestion]:
    """For one model's claims. A question is left out if only other models have claims about it."""
    for question, statements in {} if run.provenance.null else run.introduction.answers.items():
        about_it = [label for ids in statements.values() for label in ids]
        evidence = [claim for label in about_it for claim in _labelled(label, claims)]
        if any(claim.is_judged for claim in evidence):
            sentences = (_as_far_as_it_holds(text, ids, claims) for text, ids in statements.items())
            yield AnsweredQuestion(question, " ".join(sentences))
        elif evidence or not any(_labelled(label, run.claims) for label in about_it):
            yield AnsweredQuestion(question, "Not tested.")


def _labelled(label: str, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """A label without parameters stands for all of them."""
    return [claim for claim in claims if label in (claim.id, claim.id.partition("[")[0])]


def _all_hold(label: str, claims: Sequence[ClaimRecord]) -> bool:
    held = [claim for claim in _labelled(label, claims) if claim.verdict == "holds"]
    return bool(held) and len(held) >= (1 if label.endswith("]") else held[0].cases)


def _as_far_as_it_holds(statement: str, ids: Sequence[str], claims: Sequence[ClaimRecord]) -> str:
    evidence = [claim for label in ids for claim in _labelled(label, claims)]
    if failed := [claim for claim in evidence if claim.verdict == "fails"]:
        first = failed[0]
        values = f", {numbers.against_bound(first, with_interval=False)}" if first.bound else ""
        return f'Not confirmed: "{statement.rstrip(".")}" ({first.id}{values}).'
    if ids and all(_all_hold(label, claims) for label in ids):
        estimated = any(claim.estimated for claim in evidence)
        return statement + marks(estimated, any(claim.in_sample for claim in evidence))
    return f'Not tested: "{statement.rstrip(".")}".'


def main_result(run: Run, claims: Sequence[ClaimRecord]) -> str | None:
    """The suite's main result in a sentence, if that claim is among these."""
    claim = next((claim for claim in claims if claim.id == run.introduction.result), None)
    if claim is None or claim.null:
        return None
    named = f'"{claim.title}" ({claim.id})' if claim.title else claim.id
    subject = f"The main claim, {named},"
    if not claim.is_judged:
        return f"{subject} was not tested."
    on_items = f" on {numbers.sample_size(claim)}" if claim.by_item else ""
    published = numbers.published(claim) and f"; the published figure is {numbers.published(claim)}"
    values = f": {numbers.against_bound(claim)}{published}" if claim.bound else ""
    return f"{subject} {numbers.verdict(claim)}{on_items}{values}."


def disclosures(claims: Sequence[ClaimRecord]) -> list[str]:
    """What the claims ask to have said first, each once."""
    real = (claim for claim in claims if not claim.null)
    return list(dict.fromkeys(text for claim in real for text in claim.disclosures))
