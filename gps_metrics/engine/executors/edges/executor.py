"""The edge executor: the general one, for requests whose edits reach only along cut edges.

In its passes every head's queries, keys and values, every MLP and the output read a residual stream
of their own (`stream.py`). The model's own stream is computed on the side, and nothing reads it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.results.circuits import OUTPUT
from gps_metrics.data.sites import AttnOut, Embed, Head, MlpIn, MlpOut, Query, ResidPost, Site
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.points import Input, Output, Visit
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.edges.graph import Graph
from gps_metrics.engine.executors.edges.head_columns import find_columns, weight_of
from gps_metrics.engine.executors.edges.head_inputs import HeadInputs, Inputs
from gps_metrics.engine.executors.edges.stream import Stream, StreamEdit
from gps_metrics.engine.executors.general import GeneralExecutor
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.request_visits import RequestVisits
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.request import Needs, Prompt, Request, Whole


class EdgeExecutor(GeneralExecutor):
    """For a model whose every layer has heads and one MLP. Raises `Unsupported` for another."""

    def __init__(self, module: Any, layout: Layout, memory: Memory, sample: Prompt) -> None:
        super().__init__(module, layout, memory)
        by_layer = enumerate(find_columns(module, layout, sample))
        self.head_inputs = [HeadInputs(layout, layer, columns) for layer, columns in by_layer]
        self.mlp_inputs = list(map(self._stream_before_mlp, range(len(layout.blocks))))
        # An MLP that runs beside attention reads the layer's input, or shares attention's norm.
        norm = layout.blocks[0].norm_before_attention
        normed = norm and Place(0, Stage.HEAD_INPUTS, Output(norm), "", "the norm before attention")
        self.shares_norm = bool(normed and self._are_equal(normed, self.mlp_inputs[0], sample))
        is_parallel = self.shares_norm or self._are_equal(
            self.place(0, Embed), self.mlp_inputs[0], sample
        )
        self.graph = Graph([block.n_heads for block in layout.blocks], is_parallel)

    def needs_eager_attention(self, needs: Needs) -> bool:
        return True

    def run_requests(self, requests: Sequence[Request], visits: RequestVisits) -> None:
        kept = [request.kept_edges() for request in requests if request.kept_edges]
        if kept:
            assert len(kept) == len(requests), "edits go along edges in all requests, or in none"
            _EdgePass(self, visits, torch.stack(kept)).run([each.prompt for each in requests])
        else:
            super().run_requests(requests, visits)

    def place(self, layer: int, kind: type[Site]) -> Place:
        """Where all of a layer's sites of that kind are."""
        return self.layout.tap(Whole(layer, kind)).place

    def _stream_before_mlp(self, layer: int) -> Place:
        mlp_in, norm = self.place(layer, MlpIn), self.layout.blocks[layer].norm_before_mlp
        description = f"the input of the norm before layer {layer}'s MLP"
        return Place(layer, Stage.AFTER_HEADS, Input(norm), "", description) if norm else mlp_in

    def _are_equal(self, first: Place, second: Place, sample: Prompt) -> bool:
        seen: list[Tensor] = []

        def note(activation: Tensor) -> Tensor:
            seen.append(activation.clone())
            return activation

        run_pass(self.module, [sample], {first: note, second: note})
        return seen[0].equal(seen[1])


class _EdgePass:
    """One pass. `kept` is [prompt, target, source]. Visits get [prompt, token, feature]."""

    def __init__(self, executor: EdgeExecutor, requested: RequestVisits, kept: Tensor) -> None:
        self._executor, self._requested, self._kept = executor, requested, kept
        self._graph, self._blocks = executor.graph, executor.layout.blocks

    def run(self, prompts: Sequence[Prompt]) -> None:
        executor, place = self._executor, self._executor.place
        visits: dict[Place, Visit] = {
            place(0, Embed): self._write_embedding,
            place(len(self._blocks) - 1, ResidPost): self._read_as_output,
        }
        with Temporary() as temporary:
            for layer, head_inputs in enumerate(executor.head_inputs):
                head_inputs.attach(temporary, partial(self._read_as_heads, layer))
                visits[place(layer, Head)] = partial(self._write_heads, layer)
                visits[executor.mlp_inputs[layer]] = partial(self._read_as_mlp, layer)
                visits[place(layer, MlpOut)] = partial(self._write_mlp, layer)
            visits |= self._requested.reading()
            run_pass(executor.module, prompts, self._requested.token_edits.before(visits))

    def _write_embedding(self, embedding: Tensor) -> Tensor:
        self._n_prompts, self._n_tokens, _ = embedding.shape
        self._dtype, self._kept = embedding.dtype, self._kept.to(embedding.device)
        n_writers, n_sources = 1 + 2 * len(self._blocks), len(self._graph.sources)
        self._stream = Stream(n_writers, n_sources, like=embedding.flatten(0, 1))
        self._stream.write(*self._present_and_ablated(0, Embed, embedding))
        return embedding

    def _write_heads(self, layer: int, heads: Tensor) -> Tensor:
        block: Any = self._blocks[layer]
        projection = block.output_projection
        # [head, feature of the head, feature of the stream]
        weight = weight_of(projection).T.unflatten(0, (block.n_heads, -1)).float()

        def project(side_by_side: Tensor) -> Tensor:
            by_head = side_by_side.to(weight).view(len(side_by_side), block.n_heads, -1)
            return torch.bmm(by_head.transpose(0, 1), weight).transpose(0, 1)

        present, ablated = map(project, self._present_and_ablated(layer, Head, heads))
        is_normed = block.attention_end not in (block.attention, projection)
        self._stream.write(
            present,
            ablated,
            bias=projection.bias,
            norm=block.attention_end if is_normed else None,
            edit_of_output=self._models_edit(layer, AttnOut),
        )
        return heads

    def _write_mlp(self, layer: int, output: Tensor) -> Tensor:
        outputs = self._present_and_ablated(layer, MlpOut, output)
        self._stream.write(*outputs, edit_of_stream=self._models_edit(layer, ResidPost))
        return output

    def _present_and_ablated(
        self, layer: int, kind: type[Site], present: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each is [token of any prompt, 1, feature], in float32."""
        # A copy, since some layers go on to add to it in place.
        present = present.to(torch.float32, copy=True)
        ablated = self._requested.edited(self._executor.place(layer, kind), present)
        return present.flatten(0, 1)[:, None], ablated.flatten(0, 1)[:, None]

    def _models_edit(self, layer: int, kind: type[Site]) -> StreamEdit | None:
        """What `with_edits` does at a sum of sources. It does it to each target's own sum."""
        place, token_edits = self._executor.place(layer, kind), self._requested.token_edits

        def edit(streams: Tensor) -> Tensor:
            token_of_row = torch.arange(len(streams)).repeat_interleave(streams.shape[1])
            return token_edits.apply(place, streams, token_of_row)

        return edit if place in token_edits.places else None

    def _read_as_heads(self, layer: int) -> Inputs:
        block = self._blocks[layer]
        streams = self._read(Query(layer, 0), 3 * block.n_heads, n_writers=1 + 2 * layer)
        normed = block.norm_before_attention(streams) if block.norm_before_attention else streams
        return normed.unbind(dim=2)

    def _read_as_mlp(self, layer: int, models_stream: Tensor) -> Tensor:
        n_writers = 1 + 2 * layer + (not self._graph.is_parallel)
        stream = self._read(MlpIn(layer), 1, n_writers)[:, :, 0].to(models_stream)
        norm = self._blocks[layer].norm_before_attention
        stream = norm(stream) if norm and self._executor.shares_norm else stream
        # Where the MLP has no norm of its own, this is its very input, which the model may edit.
        return self._requested.token_edits.apply(self._executor.mlp_inputs[layer], stream)

    def _read_as_output(self, models_stream: Tensor) -> Tensor:
        return self._read(OUTPUT, 1, 1 + 2 * len(self._blocks))[:, :, 0].to(models_stream)

    def _read(self, first: Site | str, n_targets: int, n_writers: int) -> Tensor:
        """[prompt, token, target, feature], for so many targets from the `first` on."""
        row = self._graph.row_of[first]
        kept = self._kept[:, row : row + n_targets].repeat_interleave(self._n_tokens, dim=0)
        streams = self._stream.read(kept, n_writers).to(self._dtype)
        return streams.unflatten(0, (self._n_prompts, self._n_tokens))
