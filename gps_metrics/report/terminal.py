"""The summary at the end of a run, and the text of a failure."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gps_metrics.data.record import ClaimRecord, ModelRecord, Run
from gps_metrics.report import numbers

Line = tuple[str, str | None]  # text and colour
_HEADER = ("", "", "measured", "95% CI", "needs", "publ.")


def summary(run: Run) -> Iterator[Line]:
    models: dict[str | None, ModelRecord] = {model.name: model for model in run.provenance.models}
    for name in dict.fromkeys(claim.model for claim in run.claims):
        model, claims = models.get(name), [claim for claim in run.claims if claim.model == name]
        if model:
            yield from _heading(model)
        yield from _table([claim for claim in claims if claim.verdict in ("holds", "fails")])
        yield from _reasons(claims)
        for note in model.notes if model else ():
            yield f"note: {note}", "yellow"
        tally = Counter(map(numbers.verdict, claims))
        yield ", ".join(f"{verdict}: {count}" for verdict, count in tally.items()), "bold"
    for problem in run.problems:
        yield problem, "red"


def _heading(model: ModelRecord) -> Iterator[Line]:
    source = model.source + (f"@{model.revision[:10]}" if model.revision else "")
    name = source if model.name == model.source else f"{model.name} = {source}"
    engine = model.engine and f"{model.engine} engine"
    baseline = model.dtype and (f"baseline {model.baseline}" if model.baseline else "no baseline")
    if model.baseline == model.name:
        baseline = "own baseline"
    yield "   ".join(filter(None, [name, model.dtype, model.device, engine, baseline])), "bold"
    if model.why:
        yield model.why, None


def _table(claims: list[ClaimRecord]) -> Iterator[Line]:
    if not claims:
        return
    columns = (numbers.measured, numbers.interval, numbers.needs, numbers.published)
    rows = [_HEADER, *((numbers.verdict(c), _name(c), *(cell(c) for cell in columns)) for c in claims)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, colour in zip(rows, [None, *map(_colour, claims)], strict=True):
        cells = [f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<><<>", widths, strict=True)]
        yield "  ".join(cells).rstrip(), colour


def _reasons(claims: list[ClaimRecord]) -> Iterator[Line]:
    """Each reason once, with the claims that it applies to."""
    groups: dict[tuple[str, str], list[ClaimRecord]] = defaultdict(list)
    for claim in claims:
        if claim.reason:
            groups["error" if claim.error else numbers.verdict(claim), claim.reason].append(claim)
    for (verdict, reason), group in groups.items():
        ids = [claim.id for claim in group]
        subject = ", ".join(ids) if len(ids) <= 4 else f"{len(ids)} claims, {ids[0]} to {ids[-1]}"
        yield f"{verdict}: {subject}", _colour(group[0])
        for line in reason.splitlines():
            yield f"    {line}", None


def _name(claim: ClaimRecord) -> str:
    return f"{claim.id} {claim.title}".strip()


def _colour(claim: ClaimRecord) -> str:
    return "red" if not claim.expected else "green" if claim.verdict == "holds" else "yellow"


def failure(claim: ClaimRecord) -> str:
    """What was measured, and what explains it."""
    spread = f" (95% CI {numbers.interval(claim)})" if claim.interval else ""
    lines = [_name(claim), f"measured {numbers.measured(claim)}{spread}, needs {numbers.needs(claim)}"]
    lines += filter(None, [claim.method, *claim.details])
    if worst := _worst(claim):
        lines += ["worst items:", *worst]
    return "\n".join(lines)


def _worst(claim: ClaimRecord) -> list[str]:
    assert claim.bound is not None
    if claim.unit == "count":
        wanted = claim.bound.op not in ("<", "<=") and claim.bound.value != 0
        return [f"  {item}" for item, met in claim.by_item.items() if bool(met) != wanted][:3]
    bound = claim.bound

    def badness(value: float | None) -> float:
        if value is None:
            return float("inf")
        excess = (abs(value) if bound.of == "abs" else value) - (bound.value or 0)
        return -excess if bound.op in (">", ">=") else excess if bound.op in ("<", "<=") else abs(excess)

    ranked = sorted(claim.by_item.items(), key=lambda entry: -badness(entry[1]))
    return [f"  {numbers.number(value, claim.unit):>8}  {item}" for item, value in ranked[:3]]
