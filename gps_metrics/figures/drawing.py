"""From a figure to its markup, for a notebook and for the report alike."""

from html import escape
from typing import Any

from gps_metrics.figures.kinds import Figure, Tabular
from gps_metrics.figures.text import with_unit

_LONG_TEXT = 20  # characters, from which a cell is given room


def draw(figure: Figure) -> str:
    """A chart as SVG that needs no script and says by itself what it shows, or a table as HTML."""
    if isinstance(figure.content, Tabular):
        return _table(figure.heading, figure.content)
    from gps_metrics.figures.charts import as_svg  # Altair takes a second to import

    return as_svg(figure)


def _table(title: str, table: Tabular) -> str:
    """Flagged rows come first."""
    columns = list(dict.fromkeys(name for row in table.rows for name in row))
    numeric = {name for name in columns if _is_numeric([row.get(name) for row in table.rows])}

    def cell(tag: str, column: str, text: str) -> str:
        # A notebook has no style sheet of ours, and would push text to the right and reflow it.
        style = "" if column in numeric else ' style="text-align: left; white-space: pre-wrap"'
        kind = "number" if column in numeric else "text" if len(text) > _LONG_TEXT else ""
        kind += " flag" if tag == "td" and column == table.flag else ""
        return f'<{tag} data-label="{escape(column)}" class="{kind}"{style}>{escape(text)}</{tag}>'

    def line(row: dict[str, Any], kind: str) -> str:
        texts = {name: _text(row.get(name), table.units.get(name, "number")) for name in columns}
        return f'<tr class="{kind}">{"".join(cell("td", *each) for each in texts.items())}</tr>'

    flagged = table.flagged
    lines = [line(row, "flagged") for row in flagged]
    lines += [line(row, "") for row in table.rows if row not in flagged]
    caption = f"<caption>{escape(title)}</caption>" if title else ""
    header = "".join(cell("th", name, name) for name in columns)
    body = "\n".join(lines)
    # Without the last two classes, Jupyter reads what stands between dollar signs as maths.
    return (
        f'<table class="stacks tex2jax_ignore mathjax_ignore">{caption}'
        f"<thead><tr>{header}</tr></thead>\n<tbody>{body}</tbody></table>"
    )


def _is_numeric(values: list[Any]) -> bool:
    types = {type(value) for value in values if value is not None}
    return bool(types) and types <= {int, float}


def _text(value: Any, unit: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " | ".join(_text(part, unit) for part in value)
    if isinstance(value, float):
        return with_unit(value, unit)
    return "" if value is None else str(value)
