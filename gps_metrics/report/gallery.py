"""Which figures and tables a run gets, from its record."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from os.path import commonprefix

from gps_metrics.data.results.blame import share_bars
from gps_metrics.data.results.circuits import Circuit, CircuitChange, StoredCircuit
from gps_metrics.figures.kinds import (
    Dots,
    Figure,
    HeatCell,
    Heatmap,
    Tabular,
    Trend,
    TrendPoint,
)
from gps_metrics.figures.text import distinct_names, number
from gps_metrics.report.wording import across, labels, numbers
from gps_metrics.report.wording.changes import blamed_in
from gps_metrics.report.wording.drift import chosen_heads
from gps_metrics.verdicts.record import Attachment, ClaimRecord, ModelRecord, Run, WordShares

# A share of attention below this is not written in its cell.
_LEAST_WRITTEN = 0.02


def figures(
    model: ModelRecord | None, claims: Sequence[ClaimRecord]
) -> list[tuple[ClaimRecord, Figure]]:
    """Each chart with its claim: snapshots first, then the rest in the claims' order."""
    on, found = _measured_on(model), []
    for claim in claims:
        for attachment, snapshot in claim.snapshots():
            drawn = snapshot.figures(
                attachment.title, attachment.caption, chosen_heads(model, snapshot)
            )
            found += [(claim, replace(figure, notes=on)) for figure in drawn]
    shared: dict[tuple[str, str], int] = {}  # by title and unit, where a figure of dots stands
    for claim in claims:
        for attachment in claim.attachments:
            if attachment.kind == "circuit":
                found += [(claim, figure) for figure in _of_circuit(attachment, model)]
            elif attachment.kind not in ("snapshot", "table"):
                figure = _as_attached(claim, attachment, on)
                place = len(found)
                if isinstance(figure.content, Dots):
                    place = shared.setdefault((figure.title, figure.content.unit), place)
                if place < len(found):
                    found[place] = found[place][0], _joined(found[place][1], figure)
                else:
                    found.append((claim, figure))
    return found


def figures_of_changes(model: ModelRecord | None, claims: list[ClaimRecord]) -> list[Figure]:
    """Against its baseline: which weights did it, and what its circuits lost and gained."""
    if model is None:
        return []
    found = [
        Figure(
            f"{name}: what each part's old weights undo",
            share_bars(blamed.shares),
            (),
            blamed.summary,
        )
        for name, blamed in blamed_in(claims).items()
        if blamed.shares
    ]
    for name, change in _changed_circuits(model):
        found.append(change.figure(f"{name}: lost and gained"))
    on = [f"{each}, against {model.baseline}" for each in _measured_on(model)]
    return [replace(figure, notes=on) for figure in found]


def lost_and_gained(model: ModelRecord | None) -> dict[str, list[str]]:
    """Under headings, all such parts of its circuits, drawn or not, from the strongest down."""
    lists = {}
    for name, change in _changed_circuits(model) if model else ():
        for verb, parts, weights, whose in (
            ("lost", change.lost, change.recorded.weights, " on record"),
            ("gained", change.gained, change.fresh.weights, ""),
        ):
            weighed = [
                f"{part}: weight {number(weight, 'share')}{whose}"
                for part, weight in weights.items()
                if part in parts
            ]
            how_many = labels.count(len(parts), parts._noun)
            lists[f"{name}: {how_many} {verb}"] = weighed or list(map(str, parts))
    return {heading: lines for heading, lines in lists.items() if lines}


def _changed_circuits(model: ModelRecord) -> Iterator[tuple[str, CircuitChange]]:
    for name, kept in model.circuits.items():
        if kept.fresh:
            yield name, CircuitChange(*map(Circuit._from_stored, (kept.recorded, kept.fresh)))


def figures_across_models(run: Run) -> list[Figure]:
    """Each value that two models or more have, as a line across them."""
    names = [model.name for model in run.provenance.models]
    shared = re.sub(r"[^/_@-]*$", "", commonprefix(names))  # noqa: RUF071
    short = [name.removeprefix(shared) or name for name in names]
    found = []
    for row in (row.claims for row in across.rows_of(run)):
        points = [_trend_point(name, claim) for name, claim in zip(short, row, strict=True)]
        valued = [c for c, point in zip(row, points, strict=True) if c and point.value is not None]
        if len(valued) > 1:
            first = valued[0]
            trend = Trend(unit=first.unit, points=points)
            found.append(Figure(first.id, trend, caption=first.title or first.id))
    return found


def tables(model: ModelRecord | None, claims: Sequence[ClaimRecord]) -> Iterator[Figure]:
    """Each claim's counted texts, the tables that it attaches, and its circuits' parts."""
    for claim in claims:
        by_prompts: dict[tuple[str, ...], list[Attachment]] = defaultdict(list)
        for each in claim.attachments:
            if each.counted:
                by_prompts[tuple(row["prompt"] for row in each.data)].append(each)
        for prompts, counts in by_prompts.items():
            yield _side_by_side(claim, prompts, counts)
        for each in claim.attachments:
            title = f"{claim.id}: {each.title}"
            if each.kind == "table" and not each.counted:
                yield Figure(title, each.content, caption=each.caption)
            elif each.kind == "circuit":
                circuit, notes = _circuit_in(each, model)
                ranked = circuit._table()
                caption = "\n".join([*notes, ranked.note]).strip()
                yield Figure(f"{title}, its parts ranked", ranked, caption=caption)


def by_file_name(drawn: Sequence[Figure], prefix: str = "") -> dict[str, Figure]:
    """A name comes from the title. Figures that would share one are numbered."""
    named: dict[str, Figure] = {}
    for figure in drawn:
        name = prefix + ("-".join(re.findall(r"\w+", figure.title.lower()))[:80] or "figure")
        candidates = chain([name], (f"{name}-{number}" for number in count(2)))
        named[next(each for each in candidates if each not in named)] = figure
    return named


def _side_by_side(claim: ClaimRecord, prompts: Sequence[str], counts: list[Attachment]) -> Figure:
    """A row for each prompt, with what each version of the model gave, and whether it counted."""
    abouts = [each.counted for each in counts if each.counted]
    _, *names = distinct_names(["prompt", *(about.name for about in abouts)])
    rows: list[dict[str, object]] = [{"prompt": prompt} for prompt in prompts]
    lines = [f'"{each.condition}": {each.meaning}' for each in abouts if each.meaning]
    for name, about, count_of_texts in zip(names, abouts, counts, strict=True):
        for row, given in zip(rows, count_of_texts.data, strict=True):
            _, text, is_counted = given.values()
            row |= {name: text, f"{name}: {about.condition or 'counted'}": is_counted}
        n_counted = sum(given["counted"] for given in count_of_texts.data)
        lines.append(f"{name}: {n_counted} of {len(rows)} counted. {about.method}.")
    conditions = " and ".join(dict.fromkeys(f'"{a.condition}"' for a in abouts if a.condition))
    title = f"{claim.id}: {' beside '.join(names)}"
    title += f", counted by {conditions}" if conditions else ""
    return Figure(title, Tabular(rows=rows), caption="\n".join(dict.fromkeys(lines)))


def _measured_on(model: ModelRecord | None) -> list[str]:
    if model is None:
        return []
    return [
        ", ".join(filter(None, [model.name, "random weights" if model.null else "", model.dtype]))
    ]


def _as_attached(claim: ClaimRecord, attachment: Attachment, on: list[str]) -> Figure:
    content, caption = attachment.content, attachment.caption
    if isinstance(content, WordShares):
        content = _word_heatmap(content)
        caption = caption or "Each column gives a share for each word. A stronger blue is larger."
    elif isinstance(content, Dots):
        _add_bound_and_names(content, claim)
    return Figure(attachment.title, content, on, caption)


def _word_heatmap(given: WordShares) -> Heatmap:
    cells = [
        HeatCell(
            row=row,
            column=column,
            value=share,
            text=number(share, "share") if share >= _LEAST_WRITTEN else "",
            label=f"{name}, {given.words[row]}: {number(share, 'share')}",
        )
        for column, (name, shares) in enumerate(given.shares.items())
        for row, share in enumerate(shares)
        if share is not None
    ]
    return Heatmap(
        unit="share",
        measure="share",
        row_title="",
        column_title="",
        rows=given.words,
        columns=list(given.shares),
        cells=cells,
        full=1,
    )


def _add_bound_and_names(dots: Dots, claim: ClaimRecord) -> None:
    """The claim's bound goes on the row that is its own measurement."""
    bound = claim.bound
    for row in dots.rows:
        if bound and bound.value is not None and dict(row.dots) == claim.by_item:
            row.bounds = [bound.value, -bound.value] if bound.of == "abs" else [bound.value]
            needs = f"Dashed: {row.label or 'it'} needs {numbers.needs(claim)}."
            dots.note = f"{dots.note} {needs}".lstrip()
        row.dots = [(claim.name_of(item), value) for item, value in row.dots]


def _joined(first: Figure, more: Figure) -> Figure:
    """Claims that plot dots under one title share the figure."""
    own, added = first.content, more.content
    assert isinstance(own, Dots) and isinstance(added, Dots)
    both = {"rows": own.rows + added.rows, "note": f"{own.note} {added.note}".strip()}
    return replace(
        first, content=own.model_copy(update=both), caption=first.caption or more.caption
    )


def _of_circuit(attachment: Attachment, model: ModelRecord | None) -> Iterator[Figure]:
    circuit, notes = _circuit_in(attachment, model)
    title, own = attachment.title, circuit._figure()
    yield Figure(title, own.content, [*notes, str(circuit)], attachment.caption or own.caption)
    if circuit.faithfulness_by_size:
        yield replace(circuit._figure_of_sizes(), title=f"{title}: its size", notes=notes)


def _circuit_in(attachment: Attachment, model: ModelRecord | None) -> tuple[Circuit, list[str]]:
    """The circuit, and where it is from. What another model's search measured is left out."""
    stored: StoredCircuit = attachment.content
    circuit = Circuit._from_stored(stored)
    if not (
        model and any(_are_one_find(stored, kept.recorded) for kept in model.circuits.values())
    ):
        return circuit, _measured_on(model)
    origin = model.baseline_origin
    in_dtype = f" in {origin.dtype}" if origin and origin.dtype not in (None, model.dtype) else ""
    notes = [f"On record, from {model.baseline}{in_dtype}"]
    if model.is_its_own_baseline or not stored.search:
        return circuit, notes
    notes.append("Its parts' weights were not measured on this model, and are left out.")
    return Circuit(circuit, shape=circuit.shape), notes


def _are_one_find(one: StoredCircuit, other: StoredCircuit) -> bool:
    """Another model's search may find the same parts, but not with the same weights."""
    return all(getattr(one, x) == getattr(other, x) for x in ("nodes", "edges", "flows", "search"))


def _trend_point(model: str, claim: ClaimRecord | None) -> TrendPoint:
    if not (claim and claim.bound and claim.value is not None):
        return TrendPoint(model=model)
    return TrendPoint(
        model=model,
        label=f"{claim.model}: {numbers.measured(claim)}, {numbers.verdict(claim)}",
        value=claim.value,
        interval=claim.interval,
        bound=claim.bound.value,
        fails=claim.verdict == "fails",
    )
