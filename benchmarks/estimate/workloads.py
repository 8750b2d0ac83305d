"""The work whose costs are counted. Each function gives the costs of one row of the table."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import torch

from benchmarks.estimate.costs import Costs
from benchmarks.estimate.counter import Counter
from benchmarks.estimate.search_steps import sampled_steps
from benchmarks.study_sweeps import run_sweeps
from gps_metrics import Model, Pair, find_circuit, surprisal, sweep
from gps_metrics.experiments import screening
from gps_metrics.experiments.circuits.objective import Objective
from gps_metrics.experiments.circuits.spaces import Edges
from gps_metrics.experiments.harness.ablations import Ablations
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


def step(model: Model, counter: Counter, stimuli: Stimuli, n_edges: int | None = 5000) -> Costs:
    """One of that search's steps, on its largest batch and so many random edges, or else all."""
    edges, pairs = Edges(model), _dev(stimuli)
    drawn = torch.randperm(len(edges), generator=torch.Generator().manual_seed(0))[:n_edges]
    kept, weights = edges.keeping(drawn), torch.ones(len(drawn))
    with model.backend.one_experiment():
        ablations = Ablations(model, pairs, edges.sites, "resample", None, None, edges=True)
        objective = Objective(ablations, edges)
        batch = max(objective.batches(objective.items), key=len)
        objective.gradient(batch, kept, weights, torch.square)  # which also lays the edges out
        with counter.counting() as costs:
            objective.gradient(batch, kept, weights, torch.square)
    return costs


def plain_step(model: Model, counter: Counter, _: Stimuli) -> Costs:
    """The floor of a step: the layers' own pass of as many tokens, forward and back."""
    decoder = model.module.get_decoder().requires_grad_(False)
    embeddings = decoder.embed_tokens.weight
    inputs = embeddings.new_empty(8, 14, embeddings.shape[1], requires_grad=True)
    with counter.counting() as costs:
        decoder(inputs_embeds=inputs, use_cache=False).last_hidden_state.sum().backward()
    costs.runs, costs.batches = len(inputs), 1
    return costs


def _dev(stimuli: Stimuli) -> list[Pair]:
    return Prompts(stimuli).pairs(stimuli.split("dev"))


WORKLOADS: dict[str, Workload] = {
    "study": study,
    "screened": screened,
    "surprisal": surprisals,
    "search": search,
    "proposing_step": partial(step, n_edges=None),
    "step": step,
    "plain_step": plain_step,
}
