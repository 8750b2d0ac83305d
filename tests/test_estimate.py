"""The counts behind the estimate for a GPU, and what they show of the library's waits."""

import pytest
import torch
from support.tiny import CONFIGS, WORDS, tiny_module, word_tokenizer
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.estimate import __main__ as estimate
from benchmarks.estimate.costs import FLOP_RATES, MEMORY_RATE, Costs
from benchmarks.estimate.counter import Counter
from benchmarks.estimate.stand_ins import counted_model
from benchmarks.estimate.workloads import WORKLOADS
from benchmarks.random_gemma import gemma_config
from benchmarks.study_sweeps import STIMULI, tokenizer_for
from gps_metrics import (
    Pair,
    ablate,
    attention,
    attribute,
    kl_from_clean,
    prob_diff,
    surprisal,
    surprisal_of,
    sweep,
)
from gps_metrics.engine.memory import TOKENS_WITH_EDGES, Memory
from gps_metrics.engine.request import Needs
from gps_metrics.experiments.circuits.objective import Objective
from gps_metrics.experiments.circuits.spaces import Edges
from gps_metrics.experiments.harness.ablations import Ablations
from gps_metrics.garden_path.stimuli import load_stimuli
from gps_metrics.loading.placement import skeleton_of

pytestmark = pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")
PAIRS = [Pair(f"w3 {w} w6 w7 w8", f"w3 {w} w5 w9 w8", " w1", " w2") for w in WORDS[10:18]]


def test_products_memory_and_time_are_as_the_formulas_have_them():
    weight = torch.empty(4096, 8192, dtype=torch.bfloat16, device="meta")
    with Counter([weight]) as counter, counter.counting() as costs:
        for _ in range(2):
            (weight @ weight.T).float()
    square = 4096**2
    assert (costs.operations, costs.waits, costs.flops) == (4, 0, 2 * 2 * square * 8192)
    assert costs.peak_bytes == weight.nbytes + (2 + 4) * square
    expected = costs.flops / FLOP_RATES[torch.bfloat16] + 2 * (2 + 4) * square / MEMORY_RATE
    assert costs.device_seconds == pytest.approx(expected)


@pytest.mark.parametrize(
    ("step", "waits", "bytes_to_host"),
    [
        (lambda x: x.cpu(), 1, 400),
        (lambda x: x[:2].tolist(), 1, 80),
        (lambda x: float(x.sum()), 1, 4),
        (lambda x: x[[1, 3]], 1, 0),
        (lambda x: x[torch.tensor([1, 3])], 1, 0),
        (lambda x: x + torch.ones(10).to(x), 1, 0),
        (lambda x: x + torch.ones(10).to(x, non_blocking=True), 0, 0),
        (lambda x: 2 * x[1:3], 0, 0),
    ],
)
def test_what_counts_as_a_wait(step, waits, bytes_to_host):
    values = torch.empty(10, 10, device="meta")
    with Counter([values]) as counter, counter.counting() as costs:
        step(values)
    assert (costs.waits, costs.bytes_to_host) == (waits, bytes_to_host)


def test_it_counts_the_products_that_a_real_model_does_forward_and_back():
    def forward_and_back(module):
        tokens = torch.ones(3, 7, dtype=torch.long, device=module.device)
        module(input_ids=tokens).logits.sum().backward()

    with FlopCounterMode(display=False) as real:
        forward_and_back(tiny_module("gemma3"))
    skeleton = skeleton_of(CONFIGS["gemma3"](), torch.float32)
    skeleton.set_attn_implementation("eager")
    with Counter(skeleton.parameters()) as counter, counter.counting() as costs:
        forward_and_back(skeleton)
    assert costs.flops == real.get_total_flops() > 0


def heads(metric=None, at="last"):
    def run(model, pairs):
        sweep(model, pairs, model.heads[: 2 * len(pairs)], at=at, unit="raw", metric=metric)

    return run


def step_of_a_search(model, pairs):
    edges = Edges(model)
    ablations = Ablations(model, pairs, edges.sites, "resample", None, None, edges=True)
    candidates = torch.arange(0, len(edges), 3)
    kept, weights = edges.keeping(candidates), torch.ones(len(candidates))
    Objective(ablations, edges).gradient(ablations.loop.items, kept, weights, torch.square)


WORK = {
    "search": step_of_a_search,
    "sweep": heads(),
    "kl_from_clean": heads(kl_from_clean),
    "prob_diff": heads(prob_diff),
    "surprisal_of": heads(surprisal_of("all"), at=3),
    "mean": lambda model, pairs: ablate(model, pairs, model.heads[:3], at="all", to="mean"),
    "attention": lambda model, pairs: attention(model, pairs, "L1H1", query="last", key=2),
    "attribute": lambda model, pairs: attribute(model, pairs, model.heads, at="last", unit="raw"),
    "surprisal": lambda model, pairs: surprisal(model, pairs, whole_word=True),
}


@pytest.mark.parametrize("name", WORK)
def test_waits_do_not_grow_with_the_runs_in_a_batch(name):
    def costs_of(pairs):
        tokenizer = word_tokenizer(more_tokens=["▁a"])  # "a" shows where words start
        config = CONFIGS["gemma3"]()
        with counted_model(config, tokenizer) as (model, counter), counter.counting() as costs:
            WORK[name](model, pairs)
        return costs

    few, many = costs_of(PAIRS[:2]), costs_of(PAIRS)
    assert many.runs >= 4 * few.runs > 0
    assert (many.batches, many.waits) == (few.batches, few.waits)
    assert 0 < many.waits <= 10 * many.batches


def test_a_step_of_a_search_at_27bs_width_takes_twice_the_operations_of_a_plain_pass():
    stimuli, config = load_stimuli(STIMULI), gemma_config("27b", num_hidden_layers=4)
    with counted_model(config, tokenizer_for(stimuli)) as (model, counter):
        step, floor = (WORKLOADS[name](model, counter, stimuli) for name in ("step", "plain_step"))
    assert step.runs == floor.runs
    assert floor.operations < step.operations < 2.3 * floor.operations


def test_all_the_tokens_of_a_step_fit_one_pass_at_27bs_shape():
    memory = Memory(skeleton_of(gemma_config("27b"), torch.bfloat16))
    needs = Needs(gradients=True, edges=True)
    assert memory.tokens_for(needs, n_sources=1 + 62 * 33) == TOKENS_WITH_EDGES


def test_only_the_logits_that_are_picked_reach_the_host():
    config = CONFIGS["gemma3"](vocab_size=100_000)
    with counted_model(config, word_tokenizer()) as (model, counter), counter.counting() as costs:
        surprisal(model, PAIRS)
        heads(kl_from_clean)(model, PAIRS)
    assert 0 < costs.bytes_to_host < 4 * config.vocab_size  # one row of them


def test_a_miss_is_shown_as_one():
    within = Costs(batches=2, waits=4, device_seconds=3, python_seconds=1, peak_bytes=60e9)
    beyond = Costs(batches=2, waits=400, device_seconds=3, python_seconds=70, peak_bytes=90e9)
    assert list(estimate.targets("study", within).values()) == [True] * 4
    assert list(estimate.targets("study", beyond).values()) == [False] * 4
