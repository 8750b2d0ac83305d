"""From what a suite asks to have drawn, to the attachments that the report draws."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import Measurement, dot_row, interaction_of, marked
from gps_metrics.data.results.sample import CountedTexts
from gps_metrics.data.results.views import HasFigure
from gps_metrics.figures.kinds import Dots, Figure, Tabular, finite
from gps_metrics.verdicts.record import Attachment, CountOfTexts, WordShares

ByLabel = Mapping[str, Measurement | Sequence[Measurement]]


def dots(title: str, rows: ByLabel, axis: str | None, caption: str = "") -> Attachment:
    members = [
        each for row in rows.values() for each in (row if isinstance(row, Sequence) else [row])
    ]
    if (
        not all(isinstance(each, Measurement) for each in members)
        or len({each.unit for each in members}) != 1
    ):
        raise CircuitError(
            f'"{title}": its rows are not measurements of one unit. Pass those, or lists of them.'
        )
    drawn = [dot_row(str(label), row) for label, row in rows.items()]
    content = Dots(unit=members[0].unit, axis=axis, rows=drawn)
    return Attachment.of(Figure(title, content, caption=caption))


def interaction(
    title: str, measured: Measurement, factors: Sequence[str], caption: str = ""
) -> Attachment:
    if not isinstance(measured, Measurement):
        raise CircuitError(
            f'"{title}": {measured!r:.60} is not a measurement. Pass one, or count.share.'
        )
    content = interaction_of(measured, factors)
    return Attachment.of(Figure(marked(title, [measured]), content, caption=caption))


def words(
    title: str,
    texts: Sequence[str],
    shares: Mapping[object, Sequence[SupportsFloat]],
    caption: str = "",
) -> Attachment:
    if not texts or {len(row) for row in shares.values()} != {len(texts)}:
        raise CircuitError(
            f'"{title}": its shares do not match its {len(texts)} words. Give each word one share.'
        )
    plain = {str(name): list(map(finite, row)) for name, row in shares.items()}
    data = WordShares(words=list(map(str, texts)), shares=plain).model_dump()
    return Attachment(title=title, kind="words", data=data, caption=caption)


def circuit(title: str, drawn: Circuit, caption: str = "") -> Attachment:
    if not isinstance(drawn, Circuit):
        raise CircuitError(f'"{title}": {drawn!r:.60} is not a circuit. Pass Circuit([...]).')
    data = drawn._stored().model_dump(mode="json", exclude={"chosen_on"})
    return Attachment(title=title, kind="circuit", data=data, caption=caption)


def shown(title: str, result: object, caption: str = "") -> Attachment:
    """A result's own figure, as its `.plot()` or a notebook draws it."""
    if not isinstance(result, HasFigure):
        raise CircuitError(
            f'"{title}": {result!r:.60} cannot be shown. Pass a result, such as a sweep or what'
            " logit_lens, attention_pattern, top_tokens or generate gives."
        )
    figure = result._figure()
    return Attachment.of(replace(figure, title=title, caption=caption or figure.caption))


def counted_texts(texts: CountedTexts) -> Attachment:
    rows = [
        {"prompt": prompt, texts.heading: text, "counted": is_counted}
        for prompt, text, is_counted in texts.rows.values()
    ]
    n_counted = sum(is_counted for *_, is_counted in texts.rows.values())
    shown = table(f"{texts.method}: {n_counted} counted", rows)
    shown.counted = CountOfTexts(
        name=texts.name, method=texts.method, condition=texts.condition, meaning=texts.meaning
    )
    return shown


def table(
    title: str, rows: Iterable[Mapping[str, Any]], caption: str = "", flag: str | None = None
) -> Attachment:
    given = [dict(row) for row in rows]
    if flag is not None and given and not any(flag in row for row in given):
        raise CircuitError(
            f'"{title}": it has no column "{flag}". Name one of its columns in flag=.'
        )
    units = {
        str(name): cell.unit
        for row in given
        for name, cell in row.items()
        if isinstance(cell, Measurement)
    }
    title = marked(title, (cell for row in given for cell in row.values()))
    plain = json.loads(json.dumps(given, default=_plain_cell))
    return Attachment.of(
        Figure(title, Tabular(rows=plain, units=units, flag=flag), caption=caption)
    )


def _plain_cell(cell: Any) -> float | str | None:
    return finite(cell) if isinstance(cell, SupportsFloat) else str(cell)
