"""What a run says about its suite's questions: the first thing that a reader wants to know."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.record import ClaimRecord, Run


class Answer(NamedTuple):
    question: str
    text: str


def answers(run: Run, claims: Sequence[ClaimRecord]) -> Iterator[Answer]:
    """For one model's claims. A question is left out if only other models have claims about it."""
    for question, statements in {} if run.provenance.null else run.introduction.answers.items():
        about_it = [label for labels in statements.values() for label in labels]
        evidence = [claim for label in about_it for claim in _labelled(label, claims)]
        if any(claim.is_judged for claim in evidence):
            sentences = (_sentence(text, labels, claims) for text, labels in statements.items())
            yield Answer(question, " ".join(sentences))
        elif evidence or not any(_labelled(label, run.claims) for label in about_it):
            yield Answer(question, "Not tested.")


def _labelled(label: str, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """A label without parameters stands for all of them."""
    return [claim for claim in claims if label in (claim.id, claim.id.partition("[")[0])]


def _all_hold(label: str, claims: Sequence[ClaimRecord]) -> bool:
    held = [claim for claim in _labelled(label, claims) if claim.verdict == "holds"]
    return bool(held) and len(held) >= (1 if label.endswith("]") else held[0].cases)


def _sentence(statement: str, labels: Sequence[str], claims: Sequence[ClaimRecord]) -> str:
    evidence = [claim for label in labels for claim in _labelled(label, claims)]
    if failed := [claim for claim in evidence if claim.verdict == "fails"]:
        first = failed[0]
        values = f", {numbers.against_bound(first, with_interval=False)}" if first.bound else ""
        return f'Not confirmed: "{statement.rstrip(".")}" ({first.id}{values}).'
    if labels and all(_all_hold(label, claims) for label in labels):
        estimated = any(claim.estimated for claim in evidence)
        return statement + numbers.marks(estimated, any(claim.in_sample for claim in evidence))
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
