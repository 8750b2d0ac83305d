"""Forward passes in which each edge carries its source's output, its ablated value, or a mix.

The residual stream is the sum of all sources so far. So a target reads that stream, less the change
in each source, from its ablated value to its present one, whose edge to it is not kept.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.results.circuits import OUTPUT
from gps_metrics.data.sites import AttnOut, Head, MlpIn, MlpOut, Query, ResidPost, Site
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.points import Input, Visit
from gps_metrics.engine.executors.edges.graph import Graph
from gps_metrics.engine.executors.edges.head_inputs import find_head_inputs, weight_of
from gps_metrics.engine.executors.edges.table import Changes
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.request import Prompt, Whole

# The outputs of the embedding, and of each layer's heads and its MLP in turn. Each is source by
# prompt by token by feature, in float32.
Outputs = list[Tensor]


class Ablation(NamedTuple):
    """`kept` has a weight for each edge of the graph: 1 keeps it, and 0 ablates it.

    Edges are ablated to `values`, where `tokens`, which is prompt by token, has a 1.
    """

    values: Outputs
    tokens: Tensor
    kept: Tensor


class Wiring:
    """A model whose every layer has heads and one MLP. Raises `Unsupported` for another."""

    def __init__(self, module: Any, layout: Layout, sample: Prompt) -> None:
        self.module, self.layout = module, layout
        self.head_inputs = find_head_inputs(module, layout, sample)
        self.layer_inputs, self.mlp_inputs = [], []
        for layer, block in enumerate(layout.blocks):
            self.layer_inputs.append(_input_of(block.layer, layer))
            mlp_in = self.place(layer, MlpIn)
            norm = block.norm_before_mlp
            self.mlp_inputs.append(_input_of(norm, layer) if norm else mlp_in)
        self.is_parallel = self._reads_the_same(self.layer_inputs[0], self.mlp_inputs[0], sample)
        self.graph = Graph([block.n_heads for block in layout.blocks], self.is_parallel)

    @torch.no_grad()
    def outputs(self, prompts: Sequence[Prompt]) -> Outputs:
        """What every source writes in a plain pass of prompts that are equally long."""
        return _WiredPass(self, None).run(prompts).written

    def final_states(self, prompts: Sequence[Prompt], ablation: Ablation | None) -> Tensor:
        """Prompt by token by feature. Gradients reach the ablation's weights."""
        return _WiredPass(self, ablation).run(prompts).final_states

    def place(self, layer: int, kind: type[Site]) -> Place:
        """Where all of a layer's sites of that kind are."""
        return self.layout.tap(Whole(layer, kind)).place

    def _reads_the_same(self, first: Place, second: Place, sample: Prompt) -> bool:
        seen: list[Tensor] = []

        def note(activation: Tensor) -> Tensor:
            seen.append(activation.clone())
            return activation

        run_pass(self.module, [sample], {first: note, second: note})
        return seen[0].equal(seen[1])


def _input_of(part: Any, layer: int) -> Place:
    description = f"the input of layer {layer}'s {type(part).__name__}"
    return Place(layer, Stage.AFTER_HEADS, Input(part), "", description)


class _WiredPass:
    """Without an ablation, `written` gathers the sources' outputs."""

    def __init__(self, wiring: Wiring, ablation: Ablation | None) -> None:
        self._wiring, self._ablation = wiring, ablation
        self.written: Outputs = []
        self._ablated_values = iter(ablation.values if ablation else ())
        self.final_states = self._stream = self._heads = torch.empty(0)

    def run(self, prompts: Sequence[Prompt]) -> "_WiredPass":
        wiring = self._wiring
        visits: dict[Place, Visit] = {wiring.layout.final_state: self._note_final_states}
        with ExitStack() as hooks:
            for layer, head_inputs in enumerate(wiring.head_inputs):
                visits[wiring.layer_inputs[layer]] = partial(self._enter_layer, layer)
                visits[wiring.place(layer, Head)] = self._note_heads
                visits[wiring.place(layer, AttnOut)] = partial(self._add_heads, layer)
                visits[wiring.place(layer, MlpOut)] = self._add_mlp
                if self._ablation:
                    visits[wiring.mlp_inputs[layer]] = partial(self._read_as, MlpIn(layer))
                    hooks.enter_context(head_inputs.reading(partial(self._inputs_of_heads, layer)))
            if self._ablation:
                visits[wiring.place(layer, ResidPost)] = partial(self._read_as, OUTPUT)
            run_pass(wiring.module, prompts, visits)
        return self

    def _note_final_states(self, states: Tensor) -> Tensor:
        self.final_states = states
        return states

    def _enter_layer(self, layer: int, stream: Tensor) -> Tensor:
        self._stream = stream
        if layer == 0:
            self._changes = Changes(len(self._wiring.graph.sources), like=stream)
            self._add(stream[None])
        return stream

    def _note_heads(self, heads: Tensor) -> Tensor:
        self._heads = heads
        return heads

    def _add_heads(self, layer: int, attention_output: Tensor) -> Tensor:
        block = self._wiring.layout.blocks[layer]
        weight = weight_of(block.output_projection).T.unflatten(0, (block.n_heads, -1)).float()
        by_head = self._heads.to(weight).flatten(0, 1).unflatten(1, (block.n_heads, -1))
        outputs = torch.bmm(by_head.transpose(0, 1), weight).unflatten(1, self._heads.shape[:2])
        if block.attention_end not in (block.attention, block.output_projection):
            outputs = _shares_of_norm(block.attention_end, outputs, attention_output.float())
        self._add(outputs)
        return attention_output

    def _add_mlp(self, output: Tensor) -> Tensor:
        self._add(output[None])
        return output

    def _add(self, outputs: Tensor) -> None:
        if self._ablation is None:
            # A copy, since some layers add to their input in place.
            self.written.append(outputs.to(torch.float32, copy=True))
        else:
            changes = outputs.float() - next(self._ablated_values)
            self._changes.add(changes * self._ablation.tokens[..., None].to(changes))

    def _inputs_of_heads(self, layer: int) -> Tensor:
        block = self._wiring.layout.blocks[layer]
        streams = self._streams(Query(layer, 0), 3 * block.n_heads, self._stream)
        return block.norm_before_attention(streams) if block.norm_before_attention else streams

    def _read_as(self, target: Site | str, stream: Tensor) -> Tensor:
        return self._streams(target, 1, stream)[0]

    def _streams(self, first: Site | str, count: int, stream: Tensor) -> Tensor:
        """The residual stream as it reaches `count` targets, which have the same sources."""
        assert self._ablation is not None, "only an ablated pass reads by edge"
        graph, row = self._wiring.graph, self._wiring.graph.row_of[first]
        ablated = 1 - self._ablation.kept[row : row + count, graph.exists[row]]
        return (stream - self._changes.sums(ablated).to(stream.device)).to(stream.dtype)


def _shares_of_norm(norm: Any, outputs: Tensor, normed: Tensor) -> Tensor:
    """Each head's share of what a norm makes of their sum, under the scale of this run.

    An RMS norm multiplies by a gain for each feature, which it shows on a row of ones, and by a
    scale for each token, which shows in its output.
    """
    gained = outputs * norm.forward(outputs.new_ones(1, 1, outputs.shape[-1])).float()
    total = gained.sum(dim=0)
    scale = (normed * total).sum(-1, keepdim=True) / total.square().sum(-1, keepdim=True)
    return gained * scale
