"""The tables that claims attach, as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gps_metrics.data.results.circuit_files import StoredCircuit
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.report.wording import numbers
from gps_metrics.report.wording.circuits import ranked_nodes
from gps_metrics.verdicts.record import Attachment, ClaimRecord


class Row(NamedTuple):
    cells: dict[str, str]
    flagged: bool


@dataclass(frozen=True)
class Table:
    """`flag` is the column that says what is wrong with a row."""

    title: str
    caption: str
    columns: list[str]
    numeric: set[str]
    flag: str | None
    rows: list[Row]


def tables_of(claims: Sequence[ClaimRecord]) -> Iterator[Table]:
    for claim in claims:
        for attachment in claim.attachments:
            if attachment.kind == "table":
                yield _table(claim, attachment)
            elif attachment.kind == "circuit":
                yield _table(claim, _ranking(attachment))


def _ranking(drawn: Attachment) -> Attachment:
    """A circuit's nodes, as a table."""
    circuit, rows = Circuit._from_stored(StoredCircuit.model_validate(drawn.data)), []
    has_weights = bool(circuit.weights)
    for node, weight, inputs, outputs in ranked_nodes(circuit):
        row: dict[str, Any] = {"part": str(node)} | ({"weight": weight} if has_weights else {})
        if circuit.edges:
            row |= {"edges in": len(inputs), "edges out": len(outputs)}
        if circuit.edges and has_weights:
            row |= {"strongest in": list(map(str, inputs[:1]))}
            row |= {"strongest out": list(map(str, outputs[:1]))}
        rows.append(row)
    caption = (
        "A weight estimates the share of the behaviour that the circuit loses without the part."
    ) * has_weights
    title = f"{drawn.title}, its parts ranked"
    return Attachment(
        title=title, kind="table", data=rows, caption=caption, units={"weight": "share"}
    )


def _table(claim: ClaimRecord, attachment: Attachment) -> Table:
    given, flag = attachment.data, attachment.flag
    columns = list(dict.fromkeys(name for row in given for name in row))
    kinds = {
        name: {type(row[name]) for row in given if row.get(name) is not None} for name in columns
    }
    rows = [
        Row(
            {name: _cell(row.get(name), attachment.units.get(name, "number")) for name in columns},
            bool(row.get(flag)),
        )
        for row in given
    ]
    return Table(
        title=f"{claim.id}: {attachment.title}",
        caption=attachment.caption,
        columns=columns,
        numeric={name for name, types in kinds.items() if types and types <= {int, float}},
        flag=flag,
        rows=sorted(rows, key=lambda row: not row.flagged),
    )


def _cell(value: Any, unit: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " | ".join(_cell(part, unit) for part in value)
    if isinstance(value, float):
        return numbers.with_unit(value, unit)
    return "" if value is None else str(value)
