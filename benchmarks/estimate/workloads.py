"""The work whose costs are counted. Each function gives the costs of one row of the table."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from unittest import mock

from benchmarks.estimate.costs import Costs
from benchmarks.estimate.counter import Counter
from benchmarks.estimate.search_steps import sampled_steps
from benchmarks.study_sweeps import run_sweeps
from gps_metrics import Model, Pair, find_circuit, surprisal, sweep
from gps_metrics.experiments import screening
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import Stimuli

Workload = Callable[[Model, Counter, Stimuli], Costs]


def study(model: Model, counter: Counter, stimuli: Stimuli) -> Costs:
    """The "sweeps" of `benchmarks.gpu`."""
    with counter.counting() as costs, redirect_stdout(io.StringIO()):
        run_sweeps(model, stimuli)
    return costs


def screened(model: Model, counter: Counter, stimuli: Stimuli) -> Costs:
    """The top 4 of all heads at the quoted word, on the study's sample of dev.

    Whether more than a first round of 12 heads is measured depends on their effects. In
    SmolLM2-1.7B no more is, and so none is here.
    """
    pairs = _dev(stimuli)[: stimuli.study.sample.dev]
    with mock.patch.object(screening, "_contenders", return_value=[]), counter.counting() as costs:
        sweep(model, pairs, model.heads, at="quoted", unit="logits", top=4)
    return costs


def surprisals(model: Model, counter: Counter, stimuli: Stimuli) -> Costs:
    """Of every token of each of the study's garden-path prompts."""
    prompts = [pair.clean for pair in Prompts(stimuli).pairs(stimuli.items)]
    with counter.counting() as costs:
        surprisal(model, prompts)
    return costs


def search(model: Model, counter: Counter, stimuli: Stimuli) -> Costs:
    """A circuit of 500 edges on all of dev. A few steps of each phase are counted, and scaled."""
    _ = model.backend.graph  # builds the edge executor
    with sampled_steps(counter) as scaled, counter.counting() as costs:
        find_circuit(model, _dev(stimuli), edges=500)
    costs.add(scaled)
    return costs


def _dev(stimuli: Stimuli) -> list[Pair]:
    return Prompts(stimuli).pairs(stimuli.split("dev"))


WORKLOADS: dict[str, Workload] = {
    "study": study,
    "screened": screened,
    "surprisal": surprisals,
    "search": search,
}
