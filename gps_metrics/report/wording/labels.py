"""How models and claims are grouped and named, the same in every view."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gps_metrics.figures.text import at_most
from gps_metrics.figures.text import count as count
from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.baselines.stored import how_to_renew
from gps_metrics.verdicts.record import Chapter, ClaimRecord, ModelRecord, Origin, Run

UNGROUPED = "Other claims"
ORDINARY = "ordinary tests that pass"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_LEFT_OUT = 8


def printable(text: str, keep: str = "\n\t") -> str:
    """With each character that would steer a terminal or reorder a line spelt as its escape."""
    return _CONTROLS.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def by_model(run: Run) -> Iterator[tuple[ModelRecord | None, list[ClaimRecord]]]:
    models: dict[str | None, ModelRecord] = {model.name: model for model in run.provenance.models}
    for model in dict.fromkeys(claim.model for claim in run.claims):
        yield models.get(model), [claim for claim in run.claims if claim.model == model]


def title(run: Run) -> str:
    """What heads the report."""
    own = run.introduction.title or "Circuit claims"
    return f"Null run: {own}" if run.provenance.null else own


def source(origin: Origin) -> str:
    edited = f" (edited at {', '.join(origin.edits)})" if origin.edits else ""
    return origin.source + (f"@{origin.revision[:10]}" if origin.revision else "") + edited


def heading(model: ModelRecord) -> list[str]:
    """The model's name and source, and then how it was run."""
    named = source(model) if model.name == model.source else f"{model.name} = {source(model)}"
    named += " with random weights" if model.null else ""
    adapter = model.base and f"LoRA on {model.base}"
    engine = model.engine and f"{model.engine} engine"
    baseline = model.dtype and (f"baseline {model.baseline}" if model.baseline else "no baseline")
    if model.baseline == model.name:
        baseline = "own baseline"
    step = None if model.step is None else f"step {model.step}"
    kept = model.kept_from and f"from the run of {model.kept_from[:16].replace('T', ' ')}"
    kept = f"{kept}, since deleted" if model.deleted else kept
    facts = [named, step, adapter, model.dtype, model.device, engine, baseline, kept]
    return list(filter(None, facts))


def notes(model: ModelRecord | None) -> list[str]:
    if model is None:
        return []
    lines = list(model.notes)
    if why_not_packed := model.executors.get("general"):
        lines.append(f"the slower, general executor ran it, since {why_not_packed}")
    return lines


def how_to_renew_baseline(model: ModelRecord) -> str:
    return how_to_renew(None if model.baseline == model.name else model.baseline)


def name(claim: ClaimRecord) -> str:
    return f"{claim.id} {claim.title}".strip()


def ids(claims: list[ClaimRecord], most: int = 4) -> str:
    names = [claim.id for claim in claims]
    return (
        ", ".join(names)
        if len(names) <= most
        else f"{len(names)} claims, {names[0]} to {names[-1]}"
    )


def count_claims(claims: Sequence[ClaimRecord], one: str, several: str = "") -> str:
    """A claim that has run on several models is still one claim."""
    n_claims, n_models = len({c.id for c in claims}), len({c.model for c in claims})
    counted = count(n_claims, one, several)
    if n_claims == len(claims):
        return counted
    if n_claims * n_models == len(claims):
        return f"{counted} on {n_models} models"
    return f"{counted}, {len(claims)} times on {n_models} models"


def by_group(claims: list[ClaimRecord]) -> dict[Chapter | None, list[ClaimRecord]]:
    """The claims of each chapter, in the order in which chapters first appear."""
    groups: dict[Chapter | None, list[ClaimRecord]] = defaultdict(list)
    for claim in claims:
        groups[claim.group].append(claim)
    return dict(groups)


def left_out(run: Run) -> list[str]:
    """A line for each cause for which claims have no verdict in the run."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for each in run.left_out:
        names[each.why][each.id] = None
    return [f"{why}: {', '.join(at_most(list(its), _MOST_LEFT_OUT))}" for why, its in names.items()]


def passing(claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """The ordinary tests that pass."""
    return [claim for claim in claims if claim.verdict == "passes"]


def judged(claims: list[ClaimRecord]) -> list[ClaimRecord]:
    """Those that hold or fail."""
    return [claim for claim in claims if claim.verdict in ("holds", "fails")]


def failures_first(claims: list[ClaimRecord]) -> list[ClaimRecord]:
    order = ["fails", "inconclusive", "holds", "not run", "passes"]
    return sorted(claims, key=lambda claim: (claim.expected, order.index(claim.verdict)))


def urgent(claims: list[ClaimRecord]) -> list[ClaimRecord]:
    """The results to show before anything else: those that turn the run red, and a failed gate."""
    return [
        claim
        for claim in judged(claims)
        if (claim.gate and claim.known) or not (claim.expected or claim.known)
    ]


def by_verdict(claims: list[ClaimRecord]) -> dict[str, list[ClaimRecord]]:
    """By the verdict as it is shown, in which a known one stands apart."""
    verdicts = dict.fromkeys(map(numbers.verdict, claims))
    return {
        verdict: [claim for claim in claims if numbers.verdict(claim) == verdict]
        for verdict in verdicts
    }


def tally(claims: list[ClaimRecord]) -> str:
    return ", ".join(f"{verdict}: {len(alike)}" for verdict, alike in by_verdict(claims).items())


class Reason(NamedTuple):
    verdict: str
    subject: str  # the claims that it applies to
    text: str
    first: ClaimRecord


def reasons(claims: list[ClaimRecord], given: str | None = None) -> Iterator[Reason]:
    """Each reason once, apart from the one that is `given` already."""
    groups: dict[tuple[str, str], list[ClaimRecord]] = defaultdict(list)
    for claim in claims:
        if claim.reason and (claim.verdict, claim.reason) != ("inconclusive", given):
            groups["error" if claim.error else numbers.verdict(claim), claim.reason].append(claim)
    for (verdict, reason), group in groups.items():
        # A null run is for naming them.
        yield Reason(verdict, ids(group, len(group) if group[0].null else 4), reason, group[0])
