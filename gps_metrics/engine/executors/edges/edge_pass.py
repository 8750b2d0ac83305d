"""One pass in which every head's queries, keys and values, every MLP and the output read a residual
stream of their own (`stream.py`). The model's own goes on beside them, and nothing reads it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gps_metrics.data.sites import AttnOut, Embed, Head, MlpOut, RawAttnOut, ResidPost, Site
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.points import Hook
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.edges.head_columns import LayerColumns, weight_of
from gps_metrics.engine.executors.edges.head_inputs import HeadInputs
from gps_metrics.engine.executors.edges.sources import SourceAblations
from gps_metrics.engine.executors.edges.stream import NormOfSum, Stream, StreamEdit
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.executors.general.forward_pass import Pass
from gps_metrics.engine.executors.general.runs import RequestHooks
from gps_metrics.engine.numerics.cpu_products import faster_products, float32_linear
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Request, Unsupported, Whole

# A gradient needs every target's stream, several times over. Where those together have more numbers
# than this, the backward pass computes them again, a layer at a time.
_MOST_NUMBERS_KEPT = 2**25
_LAST_ROW = slice(-1, None)


@dataclass
class Readers:
    """Where a model's layers read the residual stream."""

    head_columns: list[LayerColumns]
    mlp_inputs: list[Place]
    # An MLP that runs beside attention reads the layer's input, or even shares attention's norm.
    is_parallel: bool
    shares_norm: bool


class PassSetup:
    """What all passes with one wiring have in common."""

    def __init__(self, wiring: Wiring, readers: Readers, layout: Layout) -> None:
        self.wiring, self.readers, self.layout = wiring, readers, layout
        self.head_inputs: list[HeadInputs] = []
        self.wired_heads: list[Tensor] = []
        self.norms_of_heads: list[NormOfSum | None] = []
        for layer, block in enumerate(layout.blocks):
            columns, targets = readers.head_columns[layer], wiring.targets[2 * layer]
            head_inputs = HeadInputs(block.attention, layer, columns, targets, wiring.device)
            self.head_inputs.append(head_inputs)
            weight = weight_of(block.output_projection)
            heads = torch.tensor(wiring.sources[2 * layer + 1], dtype=torch.long)
            self.wired_heads.append(to_device(heads, weight.device))
            is_normed = block.attention_end not in (block.attention, block.output_projection)
            norm = NormOfSum(block.attention_end, like=weight.T) if is_normed else None
            self.norms_of_heads.append(norm)


class EdgePass:
    """It has a row for each of the `requests`. Hooks get [prompt, token, feature]."""

    def __init__(
        self, setup: PassSetup, run: Pass, requested: RequestHooks, requests: Sequence[Request]
    ) -> None:
        self._setup, self._run, self._requested = setup, run, requested
        self._wiring, self._readers, self._blocks = setup.wiring, setup.readers, setup.layout.blocks
        kept = [each.kept_edges for each in requests if each.kept_edges]
        self._kept = kept[:1] if all(each is kept[0] for each in kept) else kept
        # [prompt, 1, 1]: the weight of the edges that are not wired, unless all those are cut.
        others = torch.tensor([[[float(each.others)]] for each in self._kept])
        self._others = to_device(others, setup.wiring.device) if others.any() else None
        self._ablations = SourceAblations(setup.layout, requests, run, requested)
        self._call = _caller_for(run, setup.wiring)

    def run(self) -> None:
        run, place = self._run, self._place
        hooks: dict[Place, Hook] = {
            place(0, Embed): self._write_embedding,
            place(len(self._blocks) - 1, ResidPost): self._read_as_output,
        }
        with Temporary() as temporary:
            for layer, block in enumerate(self._blocks):
                project = partial(self._call, self._project_for_heads, layer)
                self._setup.head_inputs[layer].attach(temporary, project)
                _skip_next_call(temporary, block.norm_before_attention)
                if self._setup.norms_of_heads[layer]:
                    _skip_next_call(temporary, block.attention_end)
                hooks[place(layer, Head)] = partial(self._write_heads, layer)
                hooks[self._readers.mlp_inputs[layer]] = partial(self._read_as_mlp, layer)
                hooks[place(layer, MlpOut)] = partial(self._write_mlp, layer)
            hooks |= self._requested.reading()
            run.run(self._requested.token_edits.before(hooks))

    def _write_embedding(self, embedding: Tensor) -> Tensor:
        self._dtype = embedding.dtype
        kept = torch.stack([self._wiring.matrix(each) for each in self._kept])
        self._stream = Stream(self._wiring, kept, embedding, cuts_others=self._others is None)
        self._stream.write(self._terms_of_one_source(0, self._place(0, Embed), embedding))
        return embedding

    def _write_heads(self, layer: int, heads: Tensor) -> Tensor:
        block: Any = self._blocks[layer]
        if self._setup.norms_of_heads[layer] and self._models_edit(layer, RawAttnOut):
            raise Unsupported(f"it is edited between layer {layer}'s heads and their norm")
        both = self._ablations.present_and_ablated(self._place(layer, Head), heads)
        present, ablated = (each.unflatten(2, (block.n_heads, -1)) for each in both)
        wired, rest = self._setup.wired_heads[layer], ablated
        if self._others is not None:
            kept = self._others.to(present).expand(-1, 1, block.n_heads).index_fill(2, wired, 0)
            rest = torch.lerp(ablated, present, kept[..., None])
        projection = block.output_projection
        of_rest = float32_linear(rest.flatten(2), weight_of(projection), projection.bias)
        changes, weights = (present - ablated)[:, :, wired], self._stream.weights_of_next()
        terms, scales = self._call(self._terms_of_heads, layer, of_rest, changes, weights)
        self._stream.write(terms, scales, edit_of_output=self._models_edit(layer, AttnOut))
        return heads

    def _write_mlp(self, layer: int, output: Tensor) -> Tensor:
        terms = self._terms_of_one_source(2 * layer + 2, self._place(layer, MlpOut), output)
        self._stream.write(terms, edit_of_stream=self._models_edit(layer, ResidPost))
        return output

    def _terms_of_one_source(self, writer: int, place: Place, output: Tensor) -> Tensor:
        present, ablated = self._ablations.present_and_ablated(place, output)
        if self._wiring.sources[writer]:
            return torch.stack([ablated, present - ablated], dim=2)
        if self._others is None:
            return ablated[:, :, None]
        return torch.lerp(ablated, present, self._others.to(present))[:, :, None]

    def _terms_of_heads(
        self, layer: int, of_rest: Tensor, changes: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """With their scales. The wired heads' `changes` are [prompt, token, head, feature]."""
        block, wired = self._blocks[layer], self._setup.wired_heads[layer]
        by_head = weight_of(block.output_projection).T.unflatten(0, (block.n_heads, -1))
        by_head = by_head if len(wired) == block.n_heads else by_head[wired]
        # [token of any prompt, head, feature of the stream]
        projected = changes.flatten(0, 1).transpose(0, 1).bmm(by_head.float()).transpose(0, 1)
        terms = torch.cat([of_rest[:, :, None], projected.unflatten(0, of_rest.shape[:2])], dim=2)
        norm = self._setup.norms_of_heads[layer]
        return norm.apply(terms, weights.to(terms)) if norm else (terms, None)

    def _models_edit(self, layer: int, kind: type[Site]) -> StreamEdit | None:
        """What `with_edits` does at a sum of sources. It does it to each target's own sum."""
        place, token_edits = self._place(layer, kind), self._requested.token_edits

        def edit(streams: Tensor) -> Tensor:
            token_of_row = torch.arange(len(streams)).repeat_interleave(streams.shape[1])
            return token_edits.apply(place, streams, token_of_row)

        return edit if place in token_edits.places else None

    def _project_for_heads(self, layer: int) -> Sequence[Tensor]:
        norm = self._blocks[layer].norm_before_attention
        projections = self._setup.head_inputs[layer].projections
        streams = self._stream.read(2 * layer, projections.stream_rows, n_writers=1 + 2 * layer)
        streams = streams.to(self._dtype)
        return projections.project(norm(streams) if norm else streams)

    def _read_as_mlp(self, layer: int, models_stream: Tensor) -> Tensor:
        n_writers = 1 + 2 * layer + (not self._readers.is_parallel)
        stream = self._stream.read(2 * layer + 1, _LAST_ROW, n_writers)[:, :, 0].to(models_stream)
        norm = self._blocks[layer].norm_before_attention
        stream = norm(stream) if norm and self._readers.shares_norm else stream
        # Where the MLP has no norm of its own, this is its very input, which the model may edit.
        return self._requested.token_edits.apply(self._readers.mlp_inputs[layer], stream)

    def _read_as_output(self, models_stream: Tensor) -> Tensor:
        last = 2 * len(self._blocks)
        return self._stream.read(last, _LAST_ROW, last + 1)[:, :, 0].to(models_stream)

    def _place(self, layer: int, kind: type[Site]) -> Place:
        return self._setup.layout.address(Whole(layer, kind)).place


def _skip_next_call(temporary: Temporary, norm: nn.Module | None) -> None:
    """That call is of the model's own stream, which nothing reads."""
    if norm is None:
        return
    forward = norm.forward

    def skipped(stream: Tensor) -> Tensor:
        temporary.set(norm, "forward", forward)
        return stream

    temporary.set(norm, "forward", skipped)


def _caller_for(run: Pass, wiring: Wiring) -> Callable[..., Any]:
    """What calls a function on tensors, and may leave what its gradient needs to be computed again.

    It must not refer to the pass: in a cycle, gigabytes would wait for the garbage collector.
    """
    width = run.module.get_input_embeddings().weight.shape[1]
    n_numbers = sum(map(len, run.rows)) * width * sum(wiring.rows_by_reader)
    if not (torch.is_grad_enabled() and n_numbers > _MOST_NUMBERS_KEPT):
        return lambda function, *args: function(*args)
    return partial(
        checkpoint,
        use_reentrant=False,
        # A backward pass runs outside torch's function modes, and must repeat the same operations.
        context_fn=lambda: (nullcontext(), faster_products(run.module)),
        preserve_rng_state=False,
        determinism_check="none",
    )
