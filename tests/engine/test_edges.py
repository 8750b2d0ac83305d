"""Edge ablation, against a reference that gives every edge's target a forward pass of its own."""

import random

import pytest
import torch
import transformers as hf
from support.tiny import CONFIGS, GROUPED, tiny_model, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    Edge,
    Head,
    Key,
    MlpIn,
    MlpOut,
    Pair,
    Query,
    Value,
    ablate,
    faithfulness,
    load_model,
    logit_diff,
    necessity,
    path_patch,
    surprisal_of,
)
from gps_metrics.engine.executors.edges.graph import Graph
from gps_metrics.experiments.circuits.edge_runs import EdgeRuns
from gps_metrics.experiments.metrics.answers import LogOdds

PAIRS = [
    Pair("w3 w4 w5 w6 w7", "w3 w9 w5 w8 w7", " w1", " w2"),
    Pair("w11 w12 w13", "w14 w12 w15", " w1", " w2"),
]
FAMILIES = ["gpt2", "llama", "qwen3", "gemma2", "gemma3", "gemma3-multimodal", "gpt-neox", "olmo2"]


def model_of(family):
    if family in CONFIGS:
        return tiny_model(family)
    torch.manual_seed(0)
    config = hf.Olmo2Config(**{name: size for name, size in GROUPED.items() if name != "head_dim"})
    return load_model(hf.AutoModelForCausalLM.from_config(config), word_tokenizer())


def all_edges(model):
    with model.wired() as wiring:
        return [wiring.graph.edge(int(cell)) for cell in wiring.graph.exists.flatten().nonzero()]


def kept_score(model, pairs, edges, **options):
    left = ablate(model, pairs, keep=Circuit(edges), **{"to": "resample"} | options)
    return [scores.patched for scores in left.scores.values()]


def test_gpt2_small_has_the_published_number_of_edges():
    assert Graph([12] * 12, is_parallel=False).exists.sum() == 32_491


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


def by_reference(model, pair, edges):
    """Llama and Gemma-3, spelt out. Each target's input is the sum of what its edges carry."""
    decoder, n_heads = model.module.model, model.n_heads
    is_gemma = hasattr(decoder.layers[0], "pre_feedforward_layernorm")

    def heads_given(layer, tokens, streams):
        """With q, k and v projected from those three streams."""
        block, seen = decoder.layers[layer], []
        attention = block.self_attn
        hooks = [
            projection.register_forward_pre_hook(lambda *_, x=x: block.input_layernorm(x))
            for projection, x in zip(
                (attention.q_proj, attention.k_proj, attention.v_proj), streams, strict=True
            )
        ]
        hooks.append(attention.o_proj.register_forward_pre_hook(lambda _, z: seen.append(z[0])))
        model.module(tokens)
        for hook in hooks:
            hook.remove()
        return seen[0]

    def run(text, ablated):
        tokens = model.tokenizer(text, return_tensors="pt").input_ids
        written = {"embed": decoder.embed_tokens(tokens)}

        def stream(target):
            is_kept = [not ablated or Edge(source, target) in edges for source in written]
            return sum(
                (written if own else ablated)[s] for s, own in zip(written, is_kept, strict=True)
            )

        for layer, block in enumerate(decoder.layers):
            outputs = []
            for head in range(n_heads):
                streams = [stream(kind(layer, head)) for kind in (Query, Key, Value)]
                z = heads_given(layer, tokens, streams).unflatten(-1, (n_heads, -1))
                only_it = z * (torch.arange(n_heads) == head)[:, None]
                outputs.append(block.self_attn.o_proj(only_it.flatten(-2)))
            if is_gemma:
                norm = block.post_attention_layernorm
                scale = (sum(outputs).square().mean(-1, keepdim=True) + norm.eps).rsqrt()
                outputs = [each * scale * (1 + norm.weight) for each in outputs]
            written |= {Head(layer, head): each for head, each in enumerate(outputs)}
            before = block.pre_feedforward_layernorm if is_gemma else block.post_attention_layernorm
            after = block.post_feedforward_layernorm if is_gemma else torch.nn.Identity()
            written[MlpOut(layer)] = after(block.mlp(before(stream(MlpIn(layer)))))
        return written, model.module.lm_head(decoder.norm(stream("output")))[0, -1]

    with torch.no_grad():
        _, logits = run(pair.clean, run(pair.corrupted, None)[0])
    answer, foil = model.tokenizer.encode("w1 w2", add_special_tokens=False)
    return float(logits[answer] - logits[foil])


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_random_half_of_the_edges_matches_the_reference(family):
    model = model_of(family)
    with torch.no_grad():  # or else every norm's gain would be 1
        for name, weight in model.module.named_parameters():
            weight += 0.3 * torch.randn_like(weight) * ("norm" in name)
    edges = all_edges(model)
    half = set(random.Random(0).sample(edges, len(edges) // 2))
    expected = [by_reference(model, pair, half) for pair in PAIRS]
    assert kept_score(model, PAIRS, half) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("to", ["zero", "mean", "resample"])
@pytest.mark.parametrize("metric", [None, surprisal_of("all")], ids=["long answers", "surprisal"])
def test_all_edges_from_a_head_are_that_head(to, metric):
    model = tiny_model("llama")
    pairs = [Pair(pair.clean, pair.corrupted, " w1 w4 w5", " w2 w6") for pair in PAIRS]
    rest = [edge for edge in all_edges(model) if edge.source != Head(1, 2)]
    ablated = ablate(model, pairs, Head(1, 2), at="all", to=to, metric=metric)
    assert ablated.largest > 1e-3
    expected = [scores.patched for scores in ablated.scores.values()]
    assert kept_score(model, pairs, rest, to=to, metric=metric) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_an_edges_gradient_matches_finite_differences(family):
    model = model_of(family)
    with model.wired(gradients=True) as wiring:
        runs = EdgeRuns(model, wiring, model.encode(PAIRS), LogOdds(), "resample", None)
        drawn = torch.rand(
            2, *wiring.graph.exists.shape, generator=torch.Generator().manual_seed(0)
        )
        kept, direction, batch = drawn[0].requires_grad_(), drawn[1] - 0.5, runs.batches[0]
        (gradient,) = torch.autograd.grad(runs.scores(batch, kept).sum(), kept)
        up, down = (runs.scores(batch, kept.detach() + step * direction) for step in (0.01, -0.01))
    slope = float(up - down) / 0.02
    assert abs(slope) > 0.01
    assert float((gradient * direction).sum()) == pytest.approx(slope, rel=0.02)


def test_a_model_whose_stream_is_not_the_sum_of_its_parts_is_refused():
    config = hf.GraniteConfig(**GROUPED, residual_multiplier=0.3)
    model = load_model(hf.AutoModelForCausalLM.from_config(config), word_tokenizer())
    with pytest.raises(CircuitError, match=r"edges cannot be ablated exactly.*circuit of nodes"):
        faithfulness(model, PAIRS, keep=Circuit(["embed->output"]))


def test_an_edge_that_parallel_layers_lack_is_refused():
    with pytest.raises(CircuitError, match="L1H0->L1mlp_in is not in this model"):
        necessity(tiny_model("gpt-neox"), PAIRS, Circuit(["L1H0->L1mlp_in"]))
