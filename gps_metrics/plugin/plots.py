"""From what a suite asks to have drawn, to the attachments that the report draws."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sample import CountedTexts
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.results.texts import Generations, TopTokens
from gps_metrics.verdicts.figures import Dots, Words, dot_row, finite, interaction_of, marked
from gps_metrics.verdicts.heatmaps import Heatmap, heatmap_of_attention, heatmap_of_sweep
from gps_metrics.verdicts.record import Attachment

_MOST_ROWS = 32
Rows = Mapping[str, Measurement | Sequence[Measurement]]


def dots(title: str, rows: Rows, axis: str | None, caption: str = "") -> Attachment:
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
    data = Dots(unit=members[0].unit, axis=axis, rows=drawn).model_dump()
    return Attachment(title=title, kind="dots", data=data, caption=caption)


def interaction(
    title: str, measured: Measurement, factors: Sequence[str], caption: str = ""
) -> Attachment:
    if not isinstance(measured, Measurement):
        raise CircuitError(
            f'"{title}": {measured!r:.60} is not a measurement. Pass one, or count.share.'
        )
    data = interaction_of(measured, factors).model_dump()
    title = marked(title, [measured])
    return Attachment(title=title, kind="interaction", data=data, caption=caption)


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
    data = Words(words=list(map(str, texts)), shares=plain).model_dump()
    return Attachment(title=title, kind="words", data=data, caption=caption)


def circuit(title: str, drawn: Circuit, caption: str = "") -> Attachment:
    if not isinstance(drawn, Circuit):
        raise CircuitError(f'"{title}": {drawn!r:.60} is not a circuit. Pass Circuit([...]).')
    data = drawn._stored().model_dump(mode="json", exclude={"chosen_on"})
    return Attachment(title=title, kind="circuit", data=data, caption=caption)


def shown(title: str, result: object, caption: str = "") -> Attachment:
    """A result, much as a notebook shows it."""
    if isinstance(result, Generations | TopTokens):
        return table(title, result._rows(), caption or f"{result.method}.")
    if isinstance(result, AttentionPattern):
        drawn: Heatmap | None = heatmap_of_attention(result)
    elif isinstance(result, Sweep) and result:
        drawn, title = heatmap_of_sweep(result), marked(title, result.values())
        if drawn is None:
            return _largest(title, result, caption)
    else:
        raise CircuitError(
            f'"{title}": {result!r:.60} cannot be shown. Pass a sweep, or what logit_lens,'
            " direct_effects, attention_pattern, top_tokens or generate gives."
        )
    return Attachment(
        title=title, kind="heatmap", data=drawn and drawn.model_dump(), caption=caption
    )


def _largest(title: str, swept: Sweep, caption: str) -> Attachment:
    """In the sweep's own order."""
    largest = set(swept.top(_MOST_ROWS))
    rows = {name: swept[key] for key, name in swept._names().items() if key in largest}
    of_all = f"The {len(rows)} largest of {len(swept)}." * (len(rows) < len(swept))
    return dots(title, rows, swept._labels.measure or None, f"{caption} {of_all}".strip())


def counted_texts(texts: CountedTexts) -> Attachment:
    rows = [
        {"prompt": prompt, texts.heading: text, "counted": is_counted}
        for prompt, text, is_counted in texts.rows.values()
    ]
    n_counted = sum(is_counted for *_, is_counted in texts.rows.values())
    return table(f"{texts.method}: {n_counted} counted", rows)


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
    return Attachment(
        title=title, kind="table", data=plain, caption=caption, units=units, flag=flag
    )


def _plain_cell(cell: Any) -> float | str | None:
    return finite(cell) if isinstance(cell, SupportsFloat) else str(cell)
