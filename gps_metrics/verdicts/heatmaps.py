"""What a heatmap holds: a sweep over layers and positions, or an attention pattern."""

import math

from pydantic import BaseModel

from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Position, Site

# More would be too small to read, and slow to draw.
_MOST_ROWS = 150


class HeatCell(BaseModel):
    row: int
    column: int
    value: float
    # Written in it, such as the token that a lens reads there.
    text: str = ""


class Heatmap(BaseModel):
    """`measure` names the colour scale. A cell that was not measured is left out."""

    unit: str
    measure: str
    row_title: str
    column_title: str
    rows: list[str]
    columns: list[str]
    cells: list[HeatCell]
    note: str = ""


def heatmap_of_sweep(swept: Sweep) -> Heatmap | None:
    """Its sites by their positions, if there are several of each and they share a unit."""
    sites, units = list(swept), {each.unit for each in swept.values()}
    if len(units) != 1 or not all(isinstance(x, Site) and x.position is not None for x in sites):
        return None
    # A search finds another direction at each position, so those share the row of their site.
    is_one_in_each = len({(site.host.name, site.position) for site in sites}) == len(sites)
    name_of = {site: (site.host if is_one_in_each else site).name for site in sites}
    rows = list(dict.fromkeys(name_of[site] for site in sorted(sites, key=lambda x: x.depth)))
    positions = list(dict.fromkeys(site.position for site in sites))
    are_apart = len({(name_of[site], site.position) for site in sites}) == len(sites)
    if not (are_apart and 1 < len(rows) <= _MOST_ROWS and 1 < len(positions) <= _MOST_ROWS):
        return None

    labels, unit = swept._labels, units.pop()
    cells = [
        HeatCell(
            row=rows.index(name_of[site]),
            column=positions.index(site.position),
            value=measured.value,
            text=visible(labels.cells.get(site, "")),
        )
        for site, measured in swept.items()
        if math.isfinite(measured.value)
    ]
    return Heatmap(
        unit=unit,
        measure=labels.measure or {"number": "value"}.get(unit, unit),
        row_title="site",
        column_title="position",
        rows=rows,
        columns=[_label(position, labels.tokens.get(position)) for position in positions],
        cells=cells,
        note="In each cell: its likeliest token." if labels.cells else "",
    )


def heatmap_of_attention(pattern: AttentionPattern) -> Heatmap:
    """Of a long prompt, the last tokens."""
    tokens, weights = pattern.tokens[-_MOST_ROWS:], pattern.weights[-_MOST_ROWS:, -_MOST_ROWS:]
    cells = [
        HeatCell(row=query, column=key, value=weight)
        for query, row in enumerate(weights.tolist())
        for key, weight in enumerate(row)
        if key <= query or weight
    ]
    is_cut = len(tokens) < len(pattern.tokens)
    return Heatmap(
        unit="share",
        measure="attention",
        row_title="from (query)",
        column_title="to (key)",
        rows=list(map(visible, tokens)),
        columns=list(map(visible, tokens)),
        cells=cells,
        note=f"Only the last {len(tokens)} of {len(pattern.tokens)} tokens are drawn." * is_cut,
    )


def visible(token: str) -> str:
    """Without the space before a word. Other white space would not show, and so is quoted."""
    word = token.removeprefix(" ")
    return word if not token or (word and word == word.strip()) else repr(token)


def _label(position: Position, token: str | None) -> str:
    return str(position) if token is None else f"{position} {visible(token)}"
