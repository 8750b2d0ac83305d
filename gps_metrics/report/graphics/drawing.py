"""Which figures a run gets, with their titles, keys and captions."""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from gps_metrics.data.results.circuit_changes import CircuitChange
from gps_metrics.data.results.circuit_files import StoredCircuit
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.report.graphics import charts
from gps_metrics.report.graphics.blame_chart import share_bars
from gps_metrics.report.graphics.circuit_chart import change_drawn, circuit_drawn, sizes_drawn
from gps_metrics.report.graphics.finishing import Figure, finished, with_own_names
from gps_metrics.report.graphics.heatmap_chart import heatmap_drawn
from gps_metrics.report.graphics.interaction_chart import interaction_key, interaction_lines
from gps_metrics.report.wording import drift, labels, numbers
from gps_metrics.report.wording.changes import blamed_in
from gps_metrics.report.wording.leaders import chosen_heads
from gps_metrics.verdicts.figures import DotRow, Dots, Interaction, Snapshot, Words
from gps_metrics.verdicts.heatmaps import Heatmap
from gps_metrics.verdicts.record import Attachment, ClaimRecord, ModelRecord, Run

_SMALL_WIDTH = 260


def figures_of(model: ModelRecord | None, claims: Sequence[ClaimRecord]) -> list[Figure]:
    """Snapshots first, then the rest in the claims' order."""
    on, figures = _measured_on(model), []
    for claim in claims:
        for attachment, snapshot in drift.snapshots_of(claim):
            drawn = _snapshot(attachment, snapshot, chosen_heads(model, snapshot), on)
            figures += [figure._replace(group=claim.group) for figure in drawn]
    done = set()
    for claim in claims:
        for attachment in claim.attachments:
            if attachment.kind == "words":
                caption = (
                    attachment.caption
                    or "Each column gives a share for each word. A stronger blue is larger."
                )
                chart = charts.words(Words.model_validate(attachment.data))
                figures.append(
                    finished(chart, attachment.title, on, caption)._replace(group=claim.group)
                )
            elif attachment.kind == "interaction":
                figures.append(_interaction(attachment, on)._replace(group=claim.group))
            elif attachment.kind == "heatmap":
                figures.append(_heatmap(attachment, on)._replace(group=claim.group))
            elif attachment.kind == "circuit":
                drawn = _circuit(attachment, model, on)
                figures += [figure._replace(group=claim.group) for figure in drawn]
            elif (
                attachment.kind == "dots"
                and (key := (attachment.title, attachment.data["unit"])) not in done
            ):
                done.add(key)
                figures.append(_dots(*key, claims, on)._replace(group=claim.group))
    return with_own_names(figures)


def figures_of_changes(model: ModelRecord, claims: list[ClaimRecord]) -> list[Figure]:
    """Against its baseline: which weights did it, and what its circuits lost and gained."""
    figures, on = [], [f"{each}, against {model.baseline}" for each in _measured_on(model)]
    for name, blamed in blamed_in(claims).items():
        if blamed.shares:
            chart, key = share_bars(blamed.shares)
            title = f"{name}: what each part's old weights undo"
            figures.append(finished(chart, title, on + key, blamed.summary))
    for name, kept in model.circuits.items():
        if kept.fresh:
            change = CircuitChange(*map(Circuit._from_stored, (kept.recorded, kept.fresh)))
            chart, key, width = change_drawn(change)
            title, caption = f"{name}: lost and gained", f"A fresh selection {change}."
            figures.append(finished(chart, title, on + key, caption, width))
    return with_own_names(figures)


def _measured_on(model: ModelRecord | None) -> list[str]:
    facts = [model.name, "random weights" * model.null, model.dtype] if model else []
    return [", ".join(filter(None, facts))] if model else []


def _circuit(attachment: Attachment, model: ModelRecord | None, on: list[str]) -> Iterator[Figure]:
    stored = StoredCircuit.model_validate(attachment.data)
    circuit, title = Circuit._from_stored(stored), attachment.title
    on_record = (kept.recorded for kept in model.circuits.values()) if model else ()
    if model and any(_as_found(each) == _as_found(stored) for each in on_record):
        on = [f"On record, from {model.baseline}"]
    chart, key, width = circuit_drawn(circuit)
    about = "The input is at the bottom. Choose a node to see its edges alone."
    caption = attachment.caption or (about if circuit.edges else "Each square is a head or an MLP.")
    yield finished(chart, title, [*on, str(circuit), *key], caption, width)
    if circuit.faithfulness_by_size:
        chart, key, width = sizes_drawn(circuit)
        yield finished(chart, f"{title}: its size", on + key, "How much each size kept on dev.")


def _as_found(circuit: StoredCircuit) -> object:
    """Another model's search may find the same parts, but not with the same weights."""
    return circuit.nodes, circuit.edges, circuit.search


def trends(run: Run) -> list[Figure]:
    """Each value that two models or more have, as a line across them."""
    names = [model.name for model in run.provenance.models]
    shared = re.sub(r"[^/_@-]*$", "", commonprefix(names))  # noqa: RUF071
    short = [name.removeprefix(shared) or name for name in names]
    figures = []
    for row in labels.across_models(run):
        valued = [claim for claim in row if claim and claim.bound and claim.value is not None]
        if len(valued) > 1:
            first = valued[0]
            chart = charts.trend(row, short, first.unit)
            figures.append(finished(chart, first.id, [], first.title or first.id, _SMALL_WIDTH))
    return with_own_names(figures)


def _snapshot(
    attachment: Attachment, snapshot: Snapshot, chosen: list[str], on: list[str]
) -> Iterator[Figure]:
    title, caption = attachment.title, attachment.caption
    tolerance, departures = (
        numbers.distance(snapshot.tolerance, snapshot.unit),
        snapshot.departures(),
    )
    if snapshot.is_of_single_values:
        outside = [cell.series for cell in departures]
        key = [f"Moved by over {tolerance}{_listed(outside)}"] if outside else []
        values = [value for (value,) in snapshot.series.values()]
        chart = charts.bars(list(snapshot.series), values, snapshot.unit)
        yield finished(chart, title, on + key, caption or "Each bar is one value.")
        return
    if not snapshot.is_grid:
        rings = "; rings: outside it" if departures else ""
        key = [f"Shaded: the baseline ± {tolerance}{rings}"] if snapshot.cells() else []
        yield finished(
            charts.curves(snapshot),
            title,
            on + key,
            caption or f"Each curve's value by {snapshot.over}.",
        )
        return
    key = [f"Outlined: the chosen heads{_listed(chosen)}"] if chosen else []
    yield finished(
        charts.grid(snapshot, chosen),
        title,
        on + key,
        caption or "Each square is one head's value.",
    )
    if departures:
        moved = [
            drift.head_name(cell) for cell in sorted(departures, key=lambda cell: -abs(cell.change))
        ]
        key = [f"Outlined: moved by over {tolerance}{_listed(moved)}"]
        chart, caption = (
            charts.grid(snapshot, moved, change=True),
            "Each head's value now, less its value on record.",
        )
        yield finished(chart, f"{title}: change from the baseline", on + key, caption)


def _listed(heads: list[str]) -> str:
    return f", {', '.join(heads[:8])}{', ...' * (len(heads) > 8)}"


def _interaction(attachment: Attachment, on: list[str]) -> Figure:
    drawn = Interaction.model_validate(attachment.data)
    caption = attachment.caption or "Each point is the mean of one condition."
    notes = [*on, interaction_key(drawn)]
    return finished(interaction_lines(drawn), attachment.title, notes, caption)


def _heatmap(attachment: Attachment, on: list[str]) -> Figure:
    drawn = Heatmap.model_validate(attachment.data)
    chart, key, width = heatmap_drawn(drawn)
    caption = attachment.caption or "Each square is one value. A stronger colour is larger."
    return finished(chart, attachment.title, on + key, caption, width)


def _dots(title: str, unit: str, claims: Sequence[ClaimRecord], on: list[str]) -> Figure:
    parts = [
        (claim, attachment)
        for claim in claims
        for attachment in claim.attachments
        if (attachment.kind, attachment.title) == ("dots", title)
        and attachment.data["unit"] == unit
    ]
    rows: list[DotRow] = []
    bounds: list[tuple[int, float]] = []
    needs = []
    for claim, attachment in parts:
        for row in Dots.model_validate(attachment.data).rows:
            if claim.bound and claim.bound.value is not None and dict(row.dots) == claim.by_item:
                sides = (1, -1) if claim.bound.of == "abs" else (1,)
                bounds += [(len(rows), side * claim.bound.value) for side in sides]
                needs.append(f"Dashed: {row.label} needs {numbers.needs(claim)}.")
            rows.append(
                row.model_copy(update={"dots": [(claim.name_of(item), x) for item, x in row.dots]})
            )
    caption = next(
        (each.caption for _, each in parts if each.caption), "Each row is one measurement."
    )
    chart = charts.dots(rows, unit, parts[0][1].data["axis"], bounds)
    return finished(chart, title, [*on, " ".join([*key_of(rows), *needs])], caption)


def key_of(rows: Sequence[DotRow]) -> Iterator[str]:
    """What the marks in those rows of dots mean."""
    if of_items := [row for row in rows if row.of == "items"]:
        divisor = next(
            (f", as a share of the mean {row.divisor}" for row in of_items if row.weights), ""
        )
        yield f"Blue: one item each{divisor}. Diamond: their mean. Bar: the mean's 95% interval."
    if len(of_items) < len(rows):
        yield "Grey: the mean of one draw each."
