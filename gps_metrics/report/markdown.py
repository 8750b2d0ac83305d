"""`summary.md`: the run as a CI job's page or a pull request shows it."""

import re
from collections.abc import Iterator

from gps_metrics.figures.text import at_most
from gps_metrics.report.wording import across, labels, numbers, provenance
from gps_metrics.report.wording.changes import (
    INVITATION,
    VALUE_HEADER,
    Changes,
    blamed_in,
    changes_of,
    how_to_blame,
)
from gps_metrics.report.wording.drift import rankings
from gps_metrics.report.wording.outcome import (
    answers,
    disclosures,
    main_result,
    outcome_of,
    outcome_of_run,
)
from gps_metrics.report.wording.terms import terms_of
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Run

_COLUMNS = {
    "claim": labels.name,
    "measured": numbers.measured,
    "95% CI": numbers.interval,
    "needs": numbers.needs,
}
_MOST_LINES, _MOST_CAUSES, _MOST_CAVEATS = 30, 3, 2


def markdown(run: Run) -> str:
    """Where there is news of what changed, the rest is folded."""
    news = across.news(run, with_messages=True)
    body = _body(run)
    if news:
        body = ["<details><summary>Every claim, and how the run was made</summary>", "", *body]
        body += ["", "</details>"]
    return "\n".join([*_opening(run, news), *body, ""])


def _opening(run: Run, news: list[str]) -> list[str]:
    lines = [f"**{_text(outcome_of_run(run).line)}**", ""]
    for problem in run.problems:
        lines += [f"**Problem:** {_text(problem)}", ""]
    for warning in run.warnings:
        lines += [f"**Warning:** {_text(warning)}", ""]
    for line in labels.left_out(run):
        lines += [_text(line[0].upper() + line[1:]), ""]
    if news:
        causes = [
            f"{name} at {model.name}: {found.summary}"
            for model, claims in labels.by_model(run)
            if model
            for name, found in blamed_in(claims).items()
        ]
        caveats = at_most(disclosures(run.claims), _MOST_CAVEATS, "below")
        lines += [
            *(f"- {_paragraph(line)}" for line in [*causes[:_MOST_CAUSES], *news, *caveats]),
            "",
        ]
    if kept := across.kept(run):
        lines += [_text(kept), ""]
    if command := how_to_blame(run):
        lines += [INVITATION, *_code(command), ""]
    return lines


def _body(run: Run) -> list[str]:
    outcome, introduction = outcome_of_run(run), run.introduction
    lines = [f"# {_text(labels.title(run))}", ""]
    for paragraph in introduction.paragraphs:
        lines += [_paragraph(paragraph), ""]
    if len(run.provenance.models) > 1:
        lines += _grid(run)
    for model, claims in labels.by_model(run):
        lines += _section(run, model, claims, outcome.reason)
    if introduction.terms:
        terms = [[_text(term), _text(meaning)] for term, meaning in terms_of(run).items()]
        lines += ["## Terms", "", *_table(["term", "meaning"], "<<", terms)]
    lines += [
        "## Provenance",
        "",
        *(f"- {name}: {_text(fact)}" for name, fact in provenance.facts(run).items()),
    ]
    lines += [
        f"- fingerprint of {_text(model.name)}: {_text(model.fingerprint)}"
        for model in run.provenance.models
        if model.fingerprint
    ]
    return [*lines, "", "To repeat the run:", "", *_code(provenance.repeat_command(run))]


def _grid(run: Run) -> Iterator[str]:
    names = [model.name for model in run.provenance.models]
    rows = [
        [_text(labels.name(row.first)), *map(_cell, row.cells), _text(row.first_change)]
        for row in across.rows_of(run)
    ]
    header = ["claim", *map(_text, names), across.FIRST_CHANGE]
    yield from _table(header, "<" * len(header), rows)
    yield from [across.ABOUT_CHANGES, ""] if rows else []


def _cell(cell: across.Cell | None) -> str:
    if cell is None:
        return ""
    change = f"<br>({_text(cell.change)})" if cell.change else ""
    return _verdict(cell.claim, numbers.measured(cell.claim)) + change


def _section(
    run: Run, model: ModelRecord | None, claims: list[ClaimRecord], given_reason: str | None
) -> Iterator[str]:
    title, *facts = labels.heading(model) if model else ["Claims about no model"]
    yield from [f"## {_text(title)}", "", _text(", ".join(facts)), ""]
    if len(claims) < len(run.claims):
        yield from [f"**{_text(outcome_of(run, claims).line)}**", ""]
    changes = changes_of(model, claims)
    if changes and changes.causes:
        yield from [_paragraph(changes.headline), ""]
    for answer in answers(run, claims):
        yield from [f"**{_text(answer.question)}** {_text(answer.text)}", ""]
    for sentence in filter(None, [main_result(run, claims), *disclosures(claims)]):
        yield from [_paragraph(sentence), ""]
    for claim in labels.urgent(claims):
        lines = [
            labels.name(claim),
            *([numbers.against_bound(claim)] if claim.bound else []),
            *([f"What is measured: {what}."] if (what := numbers.what_is_measured(claim)) else []),
            *numbers.worst_items(claim),
        ]
        yield f"- **{numbers.verdict(claim)}:** " + "<br>".join(map(_text, lines))
    for reason in labels.reasons(claims, given_reason):
        yield f"- **{reason.verdict}:** {_text(reason.subject)}<br>{_text(reason.text)}"
    if passing := labels.passing(claims):
        yield f"- **{labels.ORDINARY}:** {_text(', '.join(claim.id for claim in passing))}"
    for ranking in rankings(model, claims):
        yield f"- **leading heads:** {_text(ranking.line)}"
    for note in filter(None, [model.why, *labels.notes(model)] if model else ()):
        yield f"- **note:** {_text(note)}"
    yield ""
    if changes:
        yield from _changes(changes)
    groups = labels.by_group(labels.judged(claims))
    columns = _COLUMNS | (
        {"published": numbers.published} if numbers.have_published(claims) else {}
    )
    for group, in_group in groups.items():
        if group or len(groups) > 1:
            yield from [f"### {_text(group.title) if group else labels.UNGROUPED}", ""]
        rows = [
            [_verdict(c), *(_text(column(c)) for column in columns.values())]
            for c in labels.failures_first(in_group)
        ]
        yield from _table(["verdict", *columns], "<<><<>"[: 1 + len(columns)], rows)


def _changes(changes: Changes) -> Iterator[str]:
    yield from [
        f"**{_text(changes.heading)}.** {_text(changes.caveat or '')} {changes.rest}".rstrip(),
        "",
    ]
    for title, lines in changes.lists().items():
        shown = at_most(lines, _MOST_LINES, "in report.html")
        yield f"- **{title}:**<br>" + "<br>".join(map(_text, shown))
    yield ""
    yield from _table(
        ["values that moved", *VALUE_HEADER[1:]],
        "<>>><",
        [list(map(_text, r)) for r in changes.values],
    )


def _verdict(claim: ClaimRecord, value: str = "") -> str:
    text = f"{numbers.verdict(claim)} {_text(value)}".rstrip()
    return text if claim.expected else f"**{text}**"


def _table(header: list[str], alignments: str, rows: list[list[str]]) -> Iterator[str]:
    if rows:
        rule = ["--:" if align == ">" else "---" for align in alignments]
        yield from ("| " + " | ".join(row) + " |" for row in [header, rule, *rows])
        yield ""


def _code(text: str) -> list[str]:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return [fence, labels.printable(text), fence]


def _paragraph(text: str) -> str:
    """At the start of a line, a dash, a plus or a number would open a list."""
    return re.sub(r"^(\d*)([-+.)=])", r"\1\\\2", _text(text))


def _text(text: str) -> str:
    """Escaped, so that nothing in it becomes markup, HTML, a link, an emoji or maths."""
    shown = "\n".join(map(labels.printable, text.strip().splitlines()))
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", shown)
    return "<br>".join(escaped.splitlines())
