"""The summary at the end of a run, and the text of a failure."""

from collections.abc import Iterator, Sequence

from gps_metrics.figures.text import at_most
from gps_metrics.report.wording import across, labels, numbers
from gps_metrics.report.wording.changes import (
    INVITATION,
    VALUE_HEADER,
    Changes,
    changes_of,
    how_to_blame,
)
from gps_metrics.report.wording.drift import rankings
from gps_metrics.report.wording.outcome import (
    disclosures,
    outcome_of,
    outcome_of_run,
    tone_of,
)
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Run

Line = tuple[str, str | None]  # text and colour
_COLOURS = {"good": "green", "known": "yellow", "bad": "red", "idle": "yellow"}
_MOST_LINES = 12


def summary(run: Run) -> Iterator[Line]:
    return ((labels.printable(text, keep=""), colour) for text, colour in _lines(run))


def _lines(run: Run) -> Iterator[Line]:
    outcome, sections = outcome_of_run(run), list(labels.by_model(run))
    yield outcome.line, _COLOURS[outcome.tone]
    yield from ((line, "red") for problem in run.problems for line in problem.split("\n"))
    for warning in run.warnings:
        yield from ((line, "yellow") for line in f"warning: {warning}".split("\n"))
    yield from ((line, None) for line in labels.left_out(run))
    for model, claims in sections:
        yield "", None
        if model:
            yield "   ".join(labels.heading(model)), "bold"
        if len(sections) > 1:
            of_model = outcome_of(run, claims)
            yield of_model.line, _COLOURS[of_model.tone]
        yield from _section(model, claims, outcome.reason)
    if len(run.provenance.models) > 1 and (news := across.news(run)):
        yield from [("", None), ("Across models", "bold"), *((line, None) for line in news)]
    if kept := across.kept(run):
        yield kept, "yellow"
    if command := how_to_blame(run):
        yield from [(INVITATION, None), (f"    {command}", None)]


def _section(
    model: ModelRecord | None, claims: list[ClaimRecord], given_reason: str | None
) -> Iterator[Line]:
    if model and model.why:
        yield model.why, None
    yield from ((text, None) for text in disclosures(claims))
    yield from _table(labels.judged(claims))
    for reason in labels.reasons(claims, given_reason):
        yield f"{reason.verdict}: {reason.subject}", _colour(reason.first)
        yield from ((f"    {line}", None) for line in reason.text.split("\n"))
    if passing := labels.passing(claims):
        yield f"{labels.ORDINARY}: {', '.join(claim.id for claim in passing)}", None
    yield from ((ranking.line, None) for ranking in rankings(model, claims))
    if changes := changes_of(model, claims):
        yield from _changes(changes)
    for note in labels.notes(model):
        yield f"note: {note}", "yellow"
    yield labels.tally(claims), "bold"


def _table(claims: list[ClaimRecord]) -> Iterator[Line]:
    """Titles come last, so that the numbers stay in line where a terminal wraps them."""
    if not claims:
        return
    groups = labels.by_group(claims)
    columns = (numbers.measured, numbers.interval, numbers.needs, numbers.published)
    rows = [
        (numbers.verdict(c), c.id, *(cell(c) for cell in columns), c.title)
        for in_group in groups.values()
        for c in in_group
    ]
    published = "publ." if numbers.have_published(claims) else ""
    header = ("", "", "measured", "95% CI", "needs", published, "")
    lines = _aligned([header, *rows], "<<><<><")
    yield next(lines), None
    for group, in_group in groups.items():
        if group or len(groups) > 1:
            yield group.title if group else labels.UNGROUPED, "bold"
        yield from ((next(lines), _colour(claim)) for claim in in_group)


def _aligned(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{align}{width}}" for cell, align, width in cells if width).rstrip()


def _changes(changes: Changes) -> Iterator[Line]:
    yield changes.heading, "bold"
    if changes.caveat:
        yield f"  {changes.caveat}", "yellow"
    for title, lines in changes.lists().items():
        shown = at_most(lines, _MOST_LINES, "in report.html")
        yield f"  {title}", "yellow"
        yield from ((f"    {line}", None) for line in shown)
    if changes.values:
        rows = [
            ("values that moved", *VALUE_HEADER[1:]),
            *((f"  {name}", *rest) for name, *rest in changes.values),
        ]
        yield from (
            (f"  {line}", None if n else "yellow") for n, line in enumerate(_aligned(rows, "<>>><"))
        )
    if changes.rest:
        yield f"  {changes.rest}", None


def _colour(claim: ClaimRecord) -> str:
    return _COLOURS[tone_of(claim)]


def failure(claim: ClaimRecord) -> str:
    """What was measured, and what explains it."""
    lines = [
        labels.name(claim),
        numbers.against_bound(claim),
        *filter(
            None,
            [numbers.what_is_measured(claim), *claim.details, claim.reason if claim.null else None],
        ),
    ]
    if worst := numbers.worst_items(claim):
        lines += ["worst items:", *(f"  {line}" for line in worst)]
    return "\n".join(lines)
