"""Saved runs as one record, whose views then show each claim from model to model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gps_metrics.data.checkpoints import in_order_of_step, step_in
from gps_metrics.data.errors import CircuitError
from gps_metrics.figures.text import distinct_names, listed
from gps_metrics.report.wording.across import not_compared
from gps_metrics.verdicts.record import ClaimRecord, LeftOut, ModelRecord, Run, StimulusSet

_MOST_NAMED = 4


@dataclass
class _Entry:
    """One model of one run."""

    model: ModelRecord
    claims: list[ClaimRecord]
    left_out: list[LeftOut]

    def is_same_as(self, other: "_Entry") -> bool:
        """As when a resumed run has kept a model, or a checkpoint has been run twice."""
        own, its = self.model, other.model
        is_one_run = own.kept_from == its.kept_from or own.step is not None
        is_one_model = is_one_run and (own.name, own.step) == (its.name, its.step)
        return is_one_model and own.is_same_as(its) and self._results() == other._results()

    def _results(self) -> dict[str, object]:
        return {claim.id: (claim.verdict, claim.value, claim.inputs) for claim in self.claims}


def history(runs: Mapping[Path, Run], command: str) -> Run:
    """Their models in the order given, or in that of their steps. `command` made this history."""
    for path, run in runs.items():
        if run.provenance.null:
            raise CircuitError(f"{path}: it is a null run, on random weights. Leave it out.")
    entries: list[_Entry] = []
    for entry in (entry for run in runs.values() for entry in _entries_of(run)):
        if not any(map(entry.is_same_as, entries)):
            entries.append(entry)
    _tell_apart([entry.model for entry in entries])
    by_name = {entry.model.name: entry for entry in entries}
    models = in_order_of_step(entry.model for entry in entries)

    latest = max(runs.values(), key=lambda run: run.provenance.started)
    provenance = latest.provenance.model_copy(
        update={"models": models, "history": True, "command": command, "commit": None}
    )
    if len({model.stimuli.model_dump_json() for model in models if model.stimuli}) > 1:
        provenance.stimuli = StimulusSet(name="of several sets")
    for model in models:
        model.versions = dict(sorted(model.versions.items() - provenance.versions.items()))
    joined = Run(
        provenance=provenance,
        introduction=latest.introduction,
        claims=[claim for claim in latest.claims if claim.model is None],
        left_out=[each for each in latest.left_out if each.model is None],
        problems=[f"{path}: {each}" for path, run in runs.items() for each in run.problems],
    )
    for model in models:
        entry, renamed = by_name[model.name], {"model": model.name}
        joined.claims += [claim.model_copy(update=renamed) for claim in entry.claims]
        joined.left_out += [each.model_copy(update=renamed) for each in entry.left_out]
    joined.warnings = [*not_compared(joined), *_of_the_models(joined), *_caveats(runs)]
    return joined


def _entries_of(run: Run) -> list[_Entry]:
    made = run.provenance
    return [
        _Entry(
            model.model_copy(
                update={
                    "step": _step_of(model),
                    "kept_from": model.kept_from or made.started,
                    "stimuli": model.stimuli or made.stimuli,
                    "versions": made.versions | model.versions,
                }
            ),
            [claim for claim in run.claims if claim.model == model.name],
            [each for each in run.left_out if each.model == model.name],
        )
        for model in made.models
    ]


def _step_of(model: ModelRecord) -> int | None:
    """An older record has none. Its folder's name may tell, whatever that folder holds by now."""
    return step_in(Path(model.source).name) if model.step is None else model.step


def _tell_apart(models: list[ModelRecord]) -> None:
    """Those of one name get their steps, or else the times of their runs, or else numbers."""
    n_named = Counter(model.name for model in models)
    n_at_step = Counter((model.name, model.step) for model in models)
    for model in (model for model in models if n_named[model.name] > 1):
        is_its_own_step = model.step is not None and n_at_step[model.name, model.step] == 1
        when = f" ({str(model.kept_from)[:19].replace('T', ' ')})"
        name = model.name + (f"@step{model.step}" if is_its_own_step else when)
        model.baseline = name if model.baseline == model.name else model.baseline
        model.name = name
    for model, name in zip(models, distinct_names([each.name for each in models]), strict=True):
        model.name = name


def _of_the_models(joined: Run) -> Iterator[str]:
    models = joined.provenance.models
    n_at = Counter((model.source, model.step) for model in models if model.step is not None)
    if max(n_at.values(), default=0) > 1:
        yield (
            "Some checkpoints are there twice, with other weights or results, so the runs may be of"
            " several trainings. They stand in the order given."
        )
    n_models = Counter(claim.id for claim in joined.claims if claim.model)
    if len(models) > 1 and max(n_models.values(), default=0) < 2:
        yield "No two models have a claim in common, so nothing is compared."


def _caveats(runs: Mapping[Path, Run]) -> list[str]:
    caveats = []
    if len(versions := {run.provenance.methods for run in runs.values()}) > 1:
        caveats.append(
            f"The runs are of versions {', '.join(map(str, sorted(versions)))} of the library's"
            " methods, so a change need not come from the model: see the CHANGELOG.md of"
            " gps-metrics."
        )
    if len({run.provenance.commit for run in runs.values()} - {None}) > 1:
        caveats.append("The runs are of several commits, so a claim's test may have changed too.")
    unknown = [str(path) for path, run in runs.items() if _lacks_digests(run)]
    if unknown and len(runs) > 1:
        caveats.append(
            f"{listed(unknown, _MOST_NAMED)}: the record does not say what its items' texts were,"
            " so items with the same ids are taken to be the same."
        )
    return caveats


def _lacks_digests(run: Run) -> bool:
    has_bare_items = any(claim.by_item and not claim.inputs for claim in run.claims)
    return has_bare_items and run.provenance.stimuli.hash is None
