"""A run's numbers for other tools: `metrics.csv`, and the properties of the JUnit file."""

import csv
import io
from collections.abc import Iterator

from gps_metrics.report.wording.labels import printable
from gps_metrics.verdicts.record import Run

NUMBERS = ("value", "low", "high")
COLUMNS = ("model", "step", "claim", *NUMBERS, "unit", "verdict", "expected", "on_record", "title")
# A spreadsheet runs a cell that starts so as a formula, even after spaces.
_FORMULA_SIGNS = ("=", "+", "-", "@")


def rows_of(run: Run) -> Iterator[dict[str, object]]:
    """One for each claim and model, by `COLUMNS`. What is not known is None."""
    steps: dict[str | None, int | None] = {each.name: each.step for each in run.provenance.models}
    for claim in run.claims:
        low, high = claim.interval or (None, None)
        yield {
            "model": f"{claim.model} with random weights" if claim.null else claim.model,
            "step": steps.get(claim.model),
            "claim": claim.id,
            "value": claim.value,
            "low": low,
            "high": high,
            "unit": None if claim.value is None else claim.unit,
            "verdict": claim.verdict,
            "expected": claim.expected,
            "on_record": claim.change.value_was if claim.change else None,
            "title": claim.title,
        }


def metrics_csv(run: Run) -> str:
    """It starts with a byte-order mark, without which Excel does not read it as UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[column]) for column in COLUMNS] for row in rows_of(run))
    return "\ufeff" + text.getvalue()


def _cell(content: object) -> object:
    if not isinstance(content, str):
        return content
    text = printable(content, keep="")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
