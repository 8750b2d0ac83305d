"""`report.html`: one page that needs no network."""

import re
from dataclasses import dataclass, replace
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gps_metrics.data.model_names import slug
from gps_metrics.figures.drawing import draw
from gps_metrics.figures.kinds import WIDTH, Figure
from gps_metrics.report.gallery import (
    by_file_name,
    figures,
    figures_across_models,
    figures_of_changes,
    lost_and_gained,
    tables,
)
from gps_metrics.report.wording import across, changes, labels, numbers, outcome, provenance
from gps_metrics.report.wording.drift import Ranking, rankings
from gps_metrics.report.wording.terms import glossary_of, terms_of
from gps_metrics.verdicts.record import Chapter, ClaimRecord, ModelRecord, Run


@dataclass
class _ChapterView:
    group: Chapter | None
    claims: list[ClaimRecord]
    figures: dict[str, Figure]
    tables: list[Figure]


@dataclass
class _ModelView:
    """What the page says of one model."""

    model: ModelRecord | None
    claims: list[ClaimRecord]
    changes: changes.Changes | None
    lost_and_gained: dict[str, list[str]]
    figures_of_changes: dict[str, Figure]
    rankings: list[Ranking]
    chapters: list[_ChapterView]
    # The claim whose figures open the page in place of its chapter, and those.
    lead: ClaimRecord | None
    leading_figures: dict[str, Figure]


def page(run: Run) -> str:
    has_several = len(run.provenance.models) > 1
    lead = None if has_several else run.introduction.figure
    html = _template().render(
        run=run,
        sections=[_view(*of_model, has_several, lead) for of_model in labels.by_model(run)],
        rows=across.rows_of(run) if has_several else [],
        news=across.news(run) if has_several else [],
        trends=by_file_name(figures_across_models(run)),
        terms=terms_of(run),
        glossary=glossary_of(run),
    )
    return labels.printable(html, keep="\r\n\t")


def _view(
    model: ModelRecord | None, claims: list[ClaimRecord], among_others: bool, lead_id: str | None
) -> _ModelView:
    prefix = f"{slug(model.name)}-" if model and among_others else ""
    drawn = figures(model, claims)
    named = by_file_name([figure for _, figure in drawn], prefix)
    claim_of = {name: claim for name, (claim, _) in zip(named, drawn, strict=True)}
    lead = next((x for x in claims if x.id == lead_id and x.is_judged and not x.null), None)
    leading = {name: named.pop(name) for name, claim in claim_of.items() if claim is lead}
    chapters = [
        _ChapterView(
            group,
            in_group,
            {name: figure for name, figure in named.items() if claim_of[name].group == group},
            list(tables(model, in_group)),
        )
        for group, in_group in labels.by_group(claims).items()
    ]
    of_changes = by_file_name(figures_of_changes(model, claims), prefix)
    changed, leaders = changes.changes_of(model, claims), list(rankings(model, claims))
    return _ModelView(
        model, claims, changed, lost_and_gained(model), of_changes, leaders, chapters, lead, leading
    )


def _by_screen(figure: Figure) -> dict[str, Figure]:
    """By the class that has the style sheet show it: the figure, and any other one for a phone."""
    if narrow := figure.content.for_a_phone():
        return {"off-phone": figure, "on-phone": replace(figure, content=narrow)}
    return {"": figure}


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
    environment.globals.update(labels=labels, numbers=numbers, outcome=outcome, WIDTH=WIDTH)
    environment.globals.update(provenance=provenance, change_wording=changes, across=across)
    environment.filters.update(drawn=draw, with_own_ids=_with_own_ids)
    environment.filters.update(untitled=lambda figure: replace(figure, title=""))
    environment.filters.update(by_screen=_by_screen)
    return environment.get_template("report.html")
