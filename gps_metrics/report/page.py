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
from gps_metrics.report.wording import changes, labels, numbers, outcome, provenance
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


def page(run: Run) -> str:
    has_several = len(run.provenance.models) > 1
    html = _template().render(
        run=run,
        sections=[_view(model, claims, has_several) for model, claims in labels.by_model(run)],
        across=labels.across_models(run) if has_several else [],
        trends=by_file_name(figures_across_models(run)),
        terms=terms_of(run),
        glossary=glossary_of(run),
    )
    return labels.printable(html, keep="\r\n\t")


def _view(model: ModelRecord | None, claims: list[ClaimRecord], among_others: bool) -> _ModelView:
    prefix = f"{slug(model.name)}-" if model and among_others else ""
    drawn = figures(model, claims)
    named = by_file_name([figure for _, figure in drawn], prefix)
    group_of = {name: claim.group for name, (claim, _) in zip(named, drawn, strict=True)}
    chapters = [
        _ChapterView(
            group,
            in_group,
            {name: figure for name, figure in named.items() if group_of[name] == group},
            list(tables(model, in_group)),
        )
        for group, in_group in labels.by_group(claims).items()
    ]
    of_changes = by_file_name(figures_of_changes(model, claims), prefix)
    changed, leaders = changes.changes_of(model, claims), list(rankings(model, claims))
    return _ModelView(model, claims, changed, lost_and_gained(model), of_changes, leaders, chapters)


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
    environment.globals.update(provenance=provenance, change_wording=changes)
    environment.filters.update(drawn=draw, with_own_ids=_with_own_ids)
    environment.filters.update(untitled=lambda figure: replace(figure, title=""))
    return environment.get_template("report.html")
