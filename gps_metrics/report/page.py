"""`report.html`: one page that needs no network."""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gps_metrics.data.model_names import slug
from gps_metrics.report.wording import answers, blame, items, labels, numbers, outcome, provenance
from gps_metrics.report.wording.changes import VALUE_HEADER, Changes, changes_of
from gps_metrics.report.wording.leaders import Ranking, rankings
from gps_metrics.report.wording.tables import Table, tables_of
from gps_metrics.report.wording.terms import terms_of
from gps_metrics.verdicts.record import ClaimRecord, Group, ModelRecord, Run

if TYPE_CHECKING:
    from gps_metrics.report.graphics.finishing import Figure


@dataclass
class _Chapter:
    group: Group | None
    claims: list[ClaimRecord]
    figures: list["Figure"]
    tables: list[Table]


@dataclass
class _Section:
    """What the page says of one model."""

    model: ModelRecord | None
    claims: list[ClaimRecord]
    changes: Changes | None
    figures_of_changes: list["Figure"]
    rankings: list[Ranking]
    chapters: list[_Chapter]


def page(run: Run) -> str:
    sections = [
        _section(model, claims, len(run.provenance.models) > 1)
        for model, claims in labels.by_model(run)
    ]
    across = labels.across_models(run) if len(run.provenance.models) > 1 else []
    html = _template().render(
        run=run,
        sections=sections,
        across=across,
        trends=_trends(run) if across else [],
        terms=terms_of(run),
    )
    return labels.printable(html, keep="\r\n\t")


def _section(model: ModelRecord | None, claims: list[ClaimRecord], among_others: bool) -> _Section:
    prefix = f"{slug(model.name)}-" if model and among_others else ""
    drawn, of_changes = (
        [figure._replace(name=prefix + figure.name) for figure in draw(model, claims)]
        for draw in (figures, figures_of_changes)
    )
    chapters = [
        _Chapter(
            group,
            in_group,
            [figure for figure in drawn if figure.group == group],
            list(tables_of(in_group)),
        )
        for group, in_group in labels.by_group(claims).items()
    ]
    changes, leaders = changes_of(model, claims), list(rankings(model, claims))
    return _Section(model, claims, changes, of_changes, leaders, chapters)


def figures(model: ModelRecord | None, claims: list[ClaimRecord]) -> list["Figure"]:
    if all(attachment.kind == "table" for claim in claims for attachment in claim.attachments):
        return []
    from gps_metrics.report.graphics.drawing import figures_of  # Altair takes a second to import

    return figures_of(model, claims)


def figures_of_changes(model: ModelRecord | None, claims: list[ClaimRecord]) -> list["Figure"]:
    if not (model and (model.circuits or any(claim.blame for claim in claims))):
        return []
    from gps_metrics.report.graphics import drawing

    return drawing.figures_of_changes(model, claims)


def _trends(run: Run) -> list["Figure"]:
    from gps_metrics.report.graphics.drawing import trends

    return trends(run)


def _with_own_ids(svg: str, number: int) -> str:
    """Ids are the page's, so two figures' colour gradients would otherwise be one."""
    return re.sub(r'(<\w+ id="| (?:fill|clip-path)="url\(#)', rf"\g<1>figure{number}-", svg)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("gps_metrics.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        items=items, labels=labels, numbers=numbers, outcome=outcome, provenance=provenance
    )
    environment.globals.update(answers=answers, blame=blame, VALUE_HEADER=VALUE_HEADER)
    environment.filters.update(with_own_ids=_with_own_ids)
    return environment.get_template("report.html")
