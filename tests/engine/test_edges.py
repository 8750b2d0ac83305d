"""Edge ablation, against what nodes and paths give. The laws hold it to a reference."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
import transformers as hf
from support.tiny import CONFIGS, GROUPED, WORDS, tiny_model, tiny_module, word_tokenizer

from benchmarks.families.tiny_models import tiny_module as tiny_of_any_family
from gps_metrics import (
    Circuit,
    CircuitError,
    Edge,
    Key,
    MlpIn,
    MlpOut,
    Noise,
    Pair,
    Query,
    Value,
    ablate,
    faithfulness,
    load_model,
    logit_diff,
    necessity,
    path_patch,
)
from gps_metrics.engine.executors.edges import edge_pass, stream
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.edges.graph import EdgeGraph
from gps_metrics.engine.executors.edges.projections import Projections
from gps_metrics.engine.executors.edges.table import Table
from gps_metrics.engine.executors.general.shortcuts import Shortcuts, ShortcutTrials
from gps_metrics.experiments.circuits.objective import Objective
from gps_metrics.experiments.circuits.spaces import Edges, Nodes
from gps_metrics.experiments.harness.ablations import Ablations

PAIRS = [
    Pair("w3 w4 w5 w6 w7", "w3 w9 w5 w8 w7", " w1", " w2"),
    Pair("w11 w12 w13", "w14 w12 w15", " w1", " w2"),
]
FAMILIES = [
    "gpt2",
    "llama",
    "qwen3",
    "gemma2",
    "gemma3",
    "gemma3-multimodal",
    "gpt-neox",
    "olmo2",
    "phi",
    "glm4",
]


def model_of(family):
    if family in CONFIGS:
        return tiny_model(family)
    return load_model(tiny_of_any_family(family), word_tokenizer())


def all_edges(model):
    return [
        model.backend.graph.edge(int(cell))
        for cell in model.backend.graph.exists.flatten().nonzero()
    ]


def kept_score(model, pairs, edges, **options):
    left = ablate(model, pairs, keep=Circuit(edges), **{"to": "resample"} | options)
    return [scores.patched for scores in left.scores.values()]


def test_gpt2_small_has_the_published_number_of_edges():
    assert EdgeGraph([12] * 12, is_parallel=False).exists.sum() == 32_491


@pytest.mark.parametrize("family", FAMILIES)
def test_all_edges_are_the_model_and_a_dead_end_is_the_corrupted_run(family):
    model = model_of(family)
    for edges, side in [(all_edges(model), "clean"), (["embed->L1H0q"], "corrupted")]:
        expected = list(logit_diff(model, PAIRS, on=side).by_item.values())
        assert kept_score(model, PAIRS, edges) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", [Query(2, 1), Key(2, 1), Value(2, 2), MlpIn(2), "output"])
def test_one_ablated_edge_is_a_direct_path(family, target):
    model, edge = model_of(family), Edge(MlpOut(0), target)
    to = target if target == "output" else [target]
    options = {"to": to, "at": "all", "into": "clean", "unit": "raw", "direct": True}
    path = path_patch(model, PAIRS, edge.source, **options)
    assert path.largest > 1e-4
    expected = [scores.patched for scores in path.scores.values()]
    assert kept_score(model, PAIRS, set(all_edges(model)) - {edge}) == pytest.approx(
        expected, abs=3e-5
    )


@pytest.mark.parametrize("space", [Edges, Nodes])
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_searchs_gradient_matches_finite_differences(family, space):
    model = model_of(family).with_edits({"L1resid": torch.tanh, "L2attn": lambda x: 2 * x})
    parts = space(model)
    ablations = Ablations(model, PAIRS, parts.sites, "resample", None, None, edges=space is Edges)
    objective = Objective(ablations, parts)
    drawn = torch.rand(2, len(parts), generator=torch.Generator().manual_seed(0))
    weights, batch = drawn[0], objective.batches(objective.items)[0]
    kept = parts.keeping(torch.arange(len(parts)))
    gradient = objective.gradient(batch, kept, weights, lambda errors: errors)
    direction = (drawn[1] - 0.25) * gradient.sign()  # mostly uphill, so that there is a slope
    up, down = (objective.errors(batch, kept, weights + x * direction) for x in (0.01, -0.01))
    slope = float(up - down) / 0.02
    assert abs(slope) > 0.01
    assert float(gradient @ direction) == pytest.approx(slope, rel=0.02)


def gradient_of_edges(model, numbers, weights):
    edges = Edges(model)
    start = "w20 w21 w22 w23 w24 w25 w26 w27"
    pairs = [Pair(f"{start} {word} w5 w6", f"{start} w9 w5 w6", " w1", " w2") for word in WORDS[:3]]
    ablations = Ablations(model, pairs, edges.sites, "resample", None, None, edges=True)
    objective = Objective(ablations, edges)
    (batch,) = objective.batches(objective.items)
    return objective.gradient(batch, edges.keeping(numbers), weights, torch.square)


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "olmo2", "gpt-neox"])
@pytest.mark.parametrize("edits", [{}, {"L1resid": torch.tanh, "L2attn": torch.sin}])
def test_what_a_search_leaves_out_does_not_change_its_gradient(family, edits, monkeypatch):
    model = model_of(family).with_edits(edits) if edits else model_of(family)
    every_edge = torch.arange(len(Edges(model)))
    shuffled = torch.randperm(len(every_edge), generator=torch.Generator().manual_seed(0))
    candidates = (
        torch.cat([shuffled[:60], every_edge[-20::2]]).unique() if edits else every_edge[::3]
    )
    weights = torch.rand(len(candidates), generator=torch.Generator().manual_seed(0))
    of_every_edge = torch.zeros(len(every_edge)).index_put((candidates,), weights)
    with monkeypatch.context() as whole_passes:
        whole_passes.setattr(ShortcutTrials, "shortcuts", lambda *_: Shortcuts())
        expected = gradient_of_edges(model, every_edge, of_every_edge)[candidates]
    rounding = 1e-3 * float(expected.abs().max())
    assert rounding > 0

    # Only the candidates, from the first difference on.
    assert (gradient_of_edges(model, candidates, weights) - expected).abs().max() < rounding
    # With each reader's rows of the table gathered, however many they are.
    monkeypatch.setattr(stream, "_SHARE_TO_GATHER", 2)
    assert (gradient_of_edges(model, candidates, weights) - expected).abs().max() < rounding
    # And with the streams computed again in the backward pass.
    monkeypatch.setattr(edge_pass, "_MOST_NUMBERS_KEPT", 0)
    assert (gradient_of_edges(model, candidates, weights) - expected).abs().max() < rounding


@pytest.mark.parametrize(
    ("family", "edges", "n_rounds"),
    [
        ("gpt2", ["embed->L1H0k", "embed->L1H1k"], 1),
        ("olmo2", ["embed->output"], 1),
        ("olmo2", ["embed->L1H2q"], 2),
        ("olmo2", ["embed->L1H0q", "embed->L1H2q", "embed->L1H2k"], 3),
    ],
)
def test_attention_runs_only_the_rounds_that_the_edges_need(family, edges, n_rounds, monkeypatch):
    model, outputs, counts = model_of(family), Projections.outputs, []
    kept_score(model, PAIRS, edges)  # the executor's checks

    def counted(*args):
        counts.append(len(by_round := outputs(*args)))
        return by_round

    monkeypatch.setattr(Projections, "outputs", counted)
    kept_score(model, PAIRS[:1], edges)
    assert counts == [n_rounds if layer == 1 else 1 for layer in range(model.n_layers)]


@pytest.mark.parametrize("most_kept", [0, 2**25])
def test_the_streams_of_a_pass_are_freed_without_the_garbage_collector(most_kept, monkeypatch):
    model, tables, build = model_of("gemma3"), weakref.WeakSet(), Table.__init__
    monkeypatch.setattr(edge_pass, "_MOST_NUMBERS_KEPT", most_kept)
    monkeypatch.setattr(Table, "__init__", lambda *args: tables.add(args[0]) or build(*args))
    gc.disable()
    try:
        every_edge = torch.arange(len(Edges(model)))
        assert gradient_of_edges(model, every_edge, torch.full(every_edge.shape, 0.5)).any()
        assert not tables
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "olmo2"])
@pytest.mark.parametrize("to", ["zero", "mean", torch.sin, Noise(0.5)])
def test_a_search_among_nodes_goes_by_what_their_ablation_measures(family, to):
    model = model_of(family)
    nodes, numbers = Nodes(model), torch.arange(0, 20, 3)
    objective = Objective(Ablations(model, PAIRS, nodes.sites, to, None, None), nodes)
    kept, weights = nodes.keeping(numbers), torch.ones(len(numbers))
    errors = [
        float(objective.errors(batch, kept, weights))
        for batch in objective.batches(objective.items)
    ]
    ablated = ablate(model, PAIRS, keep=Circuit(map(nodes.part, numbers)), to=to)
    assert errors == pytest.approx(list(ablated.by_item.values()), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [Query, Key, Value, MlpIn])
def test_the_self_check_notices_edges_that_cannot_be_cut(kind, dtype, monkeypatch):
    run_requests = EdgeExecutor.run_requests

    def keeping_those(self, requests, *others):
        def spared(request):
            if not ((kept := request.kept_edges) and kept.others):
                return request
            is_cut = [not isinstance(self.graph.edge(int(c)).target, kind) for c in kept.cells]
            return replace(request, kept_edges=replace(kept, cells=kept.cells[is_cut]))

        run_requests(self, list(map(spared, requests)), *others)

    monkeypatch.setattr(EdgeExecutor, "run_requests", keeping_those)
    model = load_model(tiny_module("llama").to(dtype), word_tokenizer())
    with pytest.raises(CircuitError, match=f"without the edges into its {kind.__name__}"):
        necessity(model, PAIRS, Circuit(["embed->output"]))


def test_a_path_among_zeros_that_carries_nothing_scores_exactly_0_in_bfloat16():
    model = load_model(tiny_module("llama").bfloat16(), word_tokenizer(bos=False))
    path = ["embed->L0mlp_in", "L0mlp->L1mlp_in", "L1mlp->L3H0q", "L3H0->output"]
    assert kept_score(model, PAIRS, path, to="zero") == [0, 0]


def test_a_model_whose_stream_is_not_the_sum_of_its_parts_is_refused():
    config = hf.GraniteConfig(**GROUPED, residual_multiplier=0.3)
    model = load_model(hf.AutoModelForCausalLM.from_config(config), word_tokenizer())
    with pytest.raises(CircuitError, match=r"edges cannot be ablated exactly.*circuit of nodes"):
        faithfulness(model, PAIRS, keep=Circuit(["embed->output"]))


def test_so_is_sparse_attention_whose_choice_of_keys_no_trial_is_long_enough_to_show():
    model = load_model(tiny_of_any_family("deepseek_v32"), word_tokenizer())
    with pytest.raises(CircuitError, match="reads more than queries, keys and values"):
        faithfulness(model, PAIRS, keep=Circuit(["embed->output"]))


def test_an_edge_that_parallel_layers_lack_is_refused():
    with pytest.raises(CircuitError, match="L1H0->L1mlp_in is not in this model"):
        necessity(tiny_model("gpt-neox"), PAIRS, Circuit(["L1H0->L1mlp_in"]))
