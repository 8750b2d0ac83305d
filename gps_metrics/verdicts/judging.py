"""From plain data to verdicts and an exit code.

Nothing here reads a file, or changes what it is given.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gps_metrics.verdicts.expectations import Expectation
from gps_metrics.verdicts.record import ClaimRecord, Verdict

NOTHING_VERIFIED = "No claim held or failed, so nothing was verified."
_NEVER_COMPARED = "The claim is never compared. Write: assert claim(measured) >= bound."
_USE_CLAIM = "An ordinary test does not count: write assert claim(measured) >= bound."
_NOTHING_TRIED = (
    "No finding held or failed on random weights, so the null run showed nothing. Gates and"
    " snapshots do not count."
)
_NEEDS_NO_LEARNING = (
    "It holds on random weights, so it says nothing about what the model learned. Claim something"
    " that an untrained model would fail."
)
_HAS_NO_MODEL = "It does not use circuit_model, so the random weights never reached it."

How = Literal[
    "passed",
    "unchecked",  # it returned, and had compared nothing
    "retried",  # it came out as expected, after an attempt that did not
    "assertion",  # an assert failed
    "failed",  # it called pytest.fail
    "inconclusive",
    "skipped",  # or it called pytest.xfail
    "not applicable",  # the stimuli lack an optional part
    "incomparable",  # there is no snapshot of this model's shape to compare with
    "recorded",  # it gave a snapshot to an update
    "error",
]


class Ending(NamedTuple):
    """How a claim's test ended, and the message of what it raised."""

    how: How
    message: str = ""


def meets_bound(claim: ClaimRecord) -> bool | None:
    """None if the claim has no bound."""
    return claim.bound.is_met_by(claim.subject(claim.bound.of)) if claim.bound else None


def judge(
    claim: ClaimRecord,
    ending: Ending,
    expectations: Sequence[Expectation] = (),
    *,
    on_record: Verdict | None = None,
    strict: bool = False,
) -> ClaimRecord:
    """The claim with its verdict, and with `expected` false if it turns the run red.

    Args:
        claim: What was measured, and its bound.
        ending: How its test ended.
        expectations: The ways in which it is known not to hold.
        on_record: Its verdict in the baseline.
        strict: Count what is known as red too, and a snapshot that has no baseline.
    """
    judged = claim.model_copy(update=_verdict(claim, ending, on_record))
    is_an_asserted_miss = ending.how == "assertion" and meets_bound(claim) is False
    if is_an_asserted_miss or (ending.how == "inconclusive" and judged.verdict == "inconclusive"):
        judged = judged.model_copy(update=_excuse(judged, expectations))
    if strict and (judged.known or (ending.how, judged.verdict) == ("incomparable", "not run")):
        judged = judged.model_copy(update={"expected": False, "strict": True})
    return judged


def judge_null(claim: ClaimRecord, ending: Ending, has_weights: bool) -> ClaimRecord:
    """`judge`, for a run on random weights: there a finding is expected to miss its bound.

    An instrument claim or a control is expected to hold, and an error is red as ever. Nothing on
    record applies, and an inconclusive claim is only untested. A claim is judged by its bound
    alone, so the failure of an ordinary test shows nothing. `has_weights` is false if its
    test does not use the model.
    """
    judged = claim.model_copy(update=_verdict(claim, ending, None) | {"null": True})
    has_failed = judged.verdict == "fails" and ending.how in ("assertion", "failed")
    has_failed &= ending.how == "assertion" or meets_bound(claim) is not False
    update: dict[str, Any] = {}
    if judged.verdict == "inconclusive":
        update = {"expected": not judged.error}
    elif not claim.needs_learning:
        if has_failed:
            kind = "A control" if claim.control else "An instrument claim"
            update = {"reason": f"{kind} is expected to hold on random weights too."}
    elif judged.verdict == "holds" or (has_failed and meets_bound(claim)):
        reason = _NEEDS_NO_LEARNING if has_weights else _HAS_NO_MODEL
        update = {"verdict": "holds", "expected": False, "reason": reason}
    elif has_failed:
        why_untested = _why_no_evidence(claim) if has_weights else _HAS_NO_MODEL
        untested = {"verdict": "inconclusive", "reason": why_untested} if why_untested else {}
        update = {"expected": True} | untested
    return judged.model_copy(update=update)


def _why_no_evidence(claim: ClaimRecord) -> str | None:
    """Why a finding's failure on random weights does not show that its bound can be missed."""
    if claim.ordinary:
        return "It is an ordinary test, and may have failed for any reason. Use claim()."
    if claim.bound is None:
        return "Another assertion failed before its claim was compared."
    return "Its value or its bound is NaN." if None in (claim.value, claim.bound.value) else None


def _verdict(claim: ClaimRecord, ending: Ending, on_record: Verdict | None) -> dict[str, Any]:
    how, message = ending
    failure = {"verdict": "fails", "expected": False}
    untested = {"verdict": "inconclusive", "expected": False, "reason": message}
    if how == "error":
        return untested | {"error": True}
    if how != "assertion" and meets_bound(claim) is False:
        return failure | {
            "details": [*claim.details, "The comparison is false, and the test does not assert it."]
        }
    if how in ("assertion", "failed"):
        return failure
    if how == "unchecked":
        return failure | {"reason": _NEVER_COMPARED}
    if how in ("inconclusive", "skipped", "retried"):
        return untested
    if how == "not applicable" and on_record in ("holds", "fails"):
        return untested | {
            "reason": f"{message} The baseline has a result for it, so it is expected to run."
        }
    if how in ("not applicable", "incomparable", "recorded"):
        return {"verdict": "not run", "expected": True, "reason": message}
    return {"verdict": "passes" if claim.ordinary else "holds", "expected": True}


def _excuse(claim: ClaimRecord, expectations: Sequence[Expectation]) -> dict[str, Any]:
    """The one rule for what is known: an expectation of this verdict,
    which has nothing to object.
    """
    relevant = [expectation for expectation in expectations if expectation.verdict == claim.verdict]
    if relevant and claim.kind == "instrument":
        return {
            "details": [
                *claim.details,
                "An instrument claim is never a known miss. Mend the instrument.",
            ]
        }
    objections = []
    for expectation in relevant:
        if (objection := expectation.objection_to(claim)) is None:
            reason = claim.reason or expectation.reason
            return {"expected": True, "reason": reason, "as_published": expectation.as_published}
        objections.append(objection)
    if claim.verdict == "inconclusive":
        return {"reason": " ".join([claim.reason or "", *dict.fromkeys(objections)])}
    return {"details": [*claim.details, *objections]}


def is_a_result(claim: ClaimRecord, how: How) -> bool:
    """Whether a judged claim may replace its entry in a baseline.

    A failed precondition is a result; a skip is not.
    """
    return how == "inconclusive" or not (
        claim.verdict == "inconclusive" or how in ("skipped", "unchecked")
    )


def verifies_anything(claims: Sequence[ClaimRecord]) -> bool:
    return any(claim.is_judged for claim in claims)


def why_empty(claims: Sequence[ClaimRecord], null: bool) -> str | None:
    """The problem of a run that judged nothing, or of a `null` run that judged no finding."""
    if not null:
        if verifies_anything(claims):
            return None
        has_ordinary = any(claim.verdict == "passes" for claim in claims)
        return f"{NOTHING_VERIFIED} {_USE_CLAIM}" if has_ordinary else NOTHING_VERIFIED
    findings = [claim for claim in claims if claim.is_finding and claim.needs_learning]
    # Any other weights differ from a snapshot.
    tried = [claim for claim in findings if not claim.is_snapshot]
    return None if verifies_anything(tried) else _NOTHING_TRIED


def exit_code(claims: Sequence[ClaimRecord], problems: Sequence[str], otherwise: int = 0) -> int:
    """Not 0 if a claim is unexpected or the run has a problem.

    `otherwise` is what the test runner would give.
    """
    is_red = bool(problems) or not all(claim.expected for claim in claims)
    return otherwise or int(is_red)
