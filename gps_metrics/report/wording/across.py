"""A claim from model to model: where its verdict first changes, by how much its value moves, and
the few lines that say what changed in a whole run.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from gps_metrics.figures.text import at_most, listed
from gps_metrics.report.wording import labels, numbers
from gps_metrics.report.wording.changes import has_moved
from gps_metrics.verdicts.comparison import as_recorded, change_from, changed_items, rounding_of
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord, Run, Verdict

FIRST_CHANGE = "first change of verdict"
ABOUT_CHANGES = "In brackets: the change from the model before, and its paired 95% interval."
_MOST_NEWS, _MOST_NAMED = 6, 4


@dataclass
class Cell:
    """One model's claim, and the same claim `against_the_last` model before it that has one."""

    claim: ClaimRecord
    against_the_last: ClaimRecord | None = None
    # Why it is not compared with that.
    other_inputs: str | None = None

    @property
    def change(self) -> str:
        """Such as "-0.5 logits, -0.7 to -0.3"."""
        compared = self.against_the_last
        if compared is None:
            return "other inputs" if self.other_inputs else ""
        return ", ".join(
            filter(None, [numbers.change(compared), numbers.change_interval(compared)])
        )


@dataclass
class Row:
    """A claim, with a cell for each model of the run that has it."""

    cells: list[Cell | None]
    # Those that say something of their model: they ran, and no error stopped them or their gate.
    tested: list[ClaimRecord]

    @property
    def claims(self) -> list[ClaimRecord | None]:
        return [cell.claim if cell else None for cell in self.cells]

    @property
    def first(self) -> ClaimRecord:
        return next(filter(None, self.claims))

    def turn(self) -> tuple[Verdict, ClaimRecord] | None:
        """The first claim whose verdict is not the one before it, and that one. Before the first
        model's is the baseline's.
        """
        if not (tested := self.tested):
            return None
        before = [_on_record(tested[0]) or tested[0].verdict, *(claim.verdict for claim in tested)]
        turns = (each for each in zip(before, tested, strict=False) if each[0] != each[1].verdict)
        return next(turns, None)

    @property
    def first_change(self) -> str:
        if turn := self.turn():
            was, claim = turn
            return f"at {claim.model}: {was} -> {claim.verdict}"
        tested = self.tested
        return "none" if len(tested) > 1 or any(map(_on_record, tested)) else ""


def _on_record(claim: ClaimRecord) -> Verdict | None:
    if claim.change:
        return claim.change.verdict_was
    # A baseline's snapshot is within any tolerance of itself.
    has_one = any(snapshot.baseline is not None for _, snapshot in claim.snapshots())
    is_compared = has_one and claim.is_judged and not (claim.other_inputs or claim.null)
    return "holds" if is_compared else None


def rows_of(run: Run) -> list[Row]:
    """One for each claim that holds or fails on some model, or did in its baseline.

    In a history, a claim has a row for each set of inputs that it was measured on.
    """
    models = {model.name: model for model in run.provenance.models}
    by_id: dict[str, list[ClaimRecord]] = defaultdict(list)
    for claim in run.claims:
        if claim.model in models:
            by_id[claim.id].append(claim)
    stopped = {claim.model for claim in run.claims if claim.error and claim.gate}

    def is_tested(claim: ClaimRecord) -> bool:
        is_closed = claim.model in stopped and claim.verdict == "inconclusive"
        return not (claim.verdict == "not run" or claim.error or is_closed)

    rows = []
    for claims in by_id.values():
        verdicts = {verdict for claim in claims for verdict in (claim.verdict, _on_record(claim))}
        if verdicts & {"holds", "fails"}:
            for alike in _by_inputs(claims, models) if run.provenance.history else [claims]:
                cells = {cell.claim.model: cell for cell in _cells(alike, models)}
                rows.append(Row([cells.get(name) for name in models], [*filter(is_tested, alike)]))
    return rows


def _by_inputs(
    claims: list[ClaimRecord], models: dict[str, ModelRecord]
) -> list[list[ClaimRecord]]:
    groups: list[list[ClaimRecord]] = []
    for claim in claims:
        # From the latest, since a claim without a value fits any.
        fitting = (g for g in groups[::-1] if not any(_other_inputs(c, claim, models) for c in g))
        if group := next(fitting, None):
            group.append(claim)
        else:
            groups.append([claim])
    return groups


def _cells(claims: list[ClaimRecord], models: dict[str, ModelRecord]) -> Iterator[Cell]:
    last = None
    for claim in claims:
        if last is None or claim.value is None:
            yield Cell(claim)
        elif why := _other_inputs(last, claim, models):
            yield Cell(claim, other_inputs=why)
        else:
            change = change_from(as_recorded(last), claim.model_copy(update={"other_inputs": None}))
            yield Cell(claim, claim.model_copy(update={"change": change}))
        last = last if claim.value is None else claim


def _other_inputs(
    before: ClaimRecord, claim: ClaimRecord, models: dict[str, ModelRecord]
) -> str | None:
    """Why the two do not measure the same thing, if anything says so."""
    its_model, model = models[before.model or ""], models[claim.model or ""]
    if its_model.stimuli != model.stimuli:
        return "their stimuli differ"
    if {its_model.bos, model.bos} == {True, False}:
        return "only one's prompts have a BOS"
    if before.value is None or claim.value is None:
        return None
    if before.unit != claim.unit:
        return "their units differ"
    # An older record has no digests of its items, but their ids.
    has_other_ids = not (before.inputs and claim.inputs) and {*before.by_item} != {*claim.by_item}
    if has_other_ids or changed_items(as_recorded(before), claim):
        return "their items differ"
    is_of_two_runs = its_model.kept_from != model.kept_from and model.stimuli is not None
    if is_of_two_runs and its_model.has_weights_of(model) and its_model.dtype == model.dtype:
        if before.method != claim.method:
            return "their methods differ"
        if abs(claim.value - before.value) > rounding_of(before.value, claim.unit):
            return "the same weights give another value, so the test or the config has changed"
    return None


def not_compared(run: Run) -> list[str]:
    """A line for each place at which claims go on with other inputs."""
    models = {model.name: model for model in run.provenance.models}
    by_place: dict[tuple[str | None, str | None, str], list[ClaimRecord]] = defaultdict(list)
    by_id: dict[str, list[ClaimRecord]] = defaultdict(list)
    for claim in run.claims:
        if claim.model in models and claim.value is not None:
            by_id[claim.id].append(claim)
    for claims in by_id.values():
        for before, claim in pairwise(claims):
            if why := _other_inputs(before, claim, models):
                by_place[before.model, claim.model, why].append(claim)
    return [
        f"{later} is not compared with {earlier} on {labels.ids(claims)}, since {why}."
        for (earlier, later, why), claims in by_place.items()
    ]


def news(run: Run, *, with_messages: bool = False) -> list[str]:
    """What changed and where, in a few lines. `with_messages`, an error's own is among them.

    Empty for a study: one model, whose verdicts are those of its own baseline if it has one.
    """
    models, rows = run.provenance.models, rows_of(run)
    turned = [(row, turn) for row in rows if (turn := row.turn())]
    is_a_regression_check = any(model.baseline not in (None, model.name) for model in models)
    if run.provenance.null or not (turned or is_a_regression_check or len(models) > 1):
        return []
    order: list[str | None] = [model.name for model in models]
    turned.sort(key=lambda each: (each[1][1].expected, order.index(each[1][1].model)))
    steady = [row for row in rows if not row.turn()]
    lines = [*_errors(run, with_messages), *(_turn(row, *turn) for row, turn in turned)]
    lines += filter(None, map(_red_all_along, steady))
    lines = at_most(lines, _MOST_NEWS, "below")
    if not turned and any(row.first_change for row in rows):
        lines.append("No verdict that was compared has changed.")
    if moved := [row.first for row in steady if any(map(has_moved, row.tested))]:
        lines.append(f"The same verdict, but another value than on record: {labels.ids(moved)}.")
    return lines


def _errors(run: Run, with_messages: bool) -> Iterator[str]:
    stopped = {claim.model: claim for claim in reversed(run.claims) if claim.error and claim.model}
    for model, claim in reversed(stopped.items()):
        first_line = (claim.reason or "").partition("\n")[0] if with_messages else ""
        yield f"{claim.id}: an error at {model}. {first_line}".rstrip()


def _turn(row: Row, was: Verdict, claim: ClaimRecord) -> str:
    place, tested = row.tested.index(claim), row.tested
    before = tested[place - 1] if place else None
    earlier = _on(before) if before else numbers.on_record(claim)
    earlier += " on record" if earlier and not before else ""
    values = numbers.against_bound(claim, with_interval=False) if claim.bound else ""
    facts: list[object] = [values]
    facts.append(
        numbers.what_is_measured(claim) if claim.is_snapshot else earlier and f"was {earlier}"
    )
    if before and before.bound and claim.bound and not claim.bound.measured:
        facts.append(before.bound != claim.bound and f"the bound was {numbers.needs(before)}")
    details = "; ".join(str(fact) for fact in facts if fact)
    line = f"{claim.id}: {was} -> {claim.verdict} at {claim.model}"
    line += f" ({details})." if details else "."
    if (last := tested[-1]) is not claim:
        now = ", ".join(filter(None, [numbers.verdict(last), numbers.measured(last)]))
        line += f" At {last.model}: {now}."
    return line


def _on(claim: ClaimRecord) -> str:
    return f"{numbers.measured(claim)} at {claim.model}" if claim.bound else ""


def _red_all_along(row: Row) -> str | None:
    red = [claim for claim in row.tested if not claim.expected]
    if not red:
        return None
    has_a_value = red[0].bound and not (red[0].is_snapshot and red[0].value is None)
    why = numbers.against_bound(red[0], with_interval=False) if has_a_value else ""
    why = why or next(iter([*red[0].details, *filter(None, [red[0].reason])]), "").rstrip(".")
    values = f" ({why})" if why else ""
    others = f", and at {labels.count(len(red) - 1, 'later model')}" if red[1:] else ""
    return f"{red[0].id}: {red[0].verdict} at {red[0].model}{values}{others}."


def kept(run: Run) -> str | None:
    """Which models this run did not measure itself."""
    models = [model for model in run.provenance.models if model.kept_from]
    if not models or run.provenance.history:
        return None
    names = [model.name for model in models]
    n_deleted = sum(model.deleted for model in models)
    deleted = f" ({n_deleted} since deleted)" if n_deleted else ""
    ran = [model.name for model in run.provenance.models if not model.kept_from]
    return (
        f"Kept from earlier runs: {listed(names, _MOST_NAMED)}{deleted}. Run now:"
        f" {listed(ran, _MOST_NAMED) or 'none'}."
    )
