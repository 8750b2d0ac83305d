"""The unpatched run of a batch of prompts, in which tokens that prompts share are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gps_metrics.data.sites import AttnOut, Head, MlpOut, Site
from gps_metrics.models.architecture import UnsupportedLayout
from gps_metrics.models.engine import Prompt, columns_of
from gps_metrics.models.layers import Visits, from_heads, up_to_heads
from gps_metrics.models.memory import Memory
from gps_metrics.models.packing import Context, Pack, Stack


@dataclass
class _LayerTrace:
    heads: Tensor
    keys: Tensor
    values: Tensor
    output: Tensor
    # What attention and the MLP add. Few experiments read it, so it is computed when one does.
    added: dict[type[Site], Tensor] = field(default_factory=dict)

    def take(self, rows: list[int]) -> "_LayerTrace":
        return _LayerTrace(self.heads[rows], self.keys[:, :, rows], self.values[:, :, rows], self.output[rows])


def _joined(parts: list[_LayerTrace]) -> _LayerTrace:
    return _LayerTrace(
        torch.cat([part.heads for part in parts]),
        torch.cat([part.keys for part in parts], dim=2),
        torch.cat([part.values for part in parts], dim=2),
        torch.cat([part.output for part in parts]),
    )


class Trace:
    """Every layer's activations, a row for each distinct prefix of the prompts.

    Rows that a trace in `memory` has are copied from it. A trace that computes any joins the memory.
    """

    def __init__(self, stack: Stack, prompts: Sequence[Prompt], memory: Memory) -> None:
        self.stack = stack
        prompts = list(dict.fromkeys(prompts))
        origin = {p[: i + 1]: (number, i) for number, p in enumerate(prompts) for i in range(len(p))}
        known, self._layers = self._recall(list(origin), memory)
        prefixes = list(dict.fromkeys([*known, *origin]))
        self.n_tokens = len(prefixes)
        self._row_of: dict[Prompt, int] = {prefix: row for row, prefix in enumerate(prefixes)}
        self.rows = {p: torch.tensor([self._row_of[p[: i + 1]] for i in range(len(p))]) for p in prompts}
        owners, self.positions = torch.tensor([origin[prefix] for prefix in prefixes]).T

        embeddings, self.calls = stack.capture(prompts)
        self._embeddings = embeddings[owners, self.positions]
        if len(known) < len(prefixes):
            memory.make_room(self.n_tokens)
            in_prompt = torch.zeros(len(prompts), len(prefixes), dtype=torch.bool)
            for number, prompt in enumerate(prompts):
                in_prompt[number, self.rows[prompt]] = True
            new = slice(len(known), None)
            visible = in_prompt[owners[new]] & (self.positions <= self.positions[new, None])
            self._compute(Pack(self.calls, self.positions, visible), self._embeddings[new])
            memory.keep(self)

    @staticmethod
    def _recall(prefixes: list[Prompt], memory: Memory) -> tuple[list[Prompt], list[_LayerTrace]]:
        """The prefixes that are in memory, and every layer's rows for them, in that order."""
        known: list[Prompt] = []
        sources: list[tuple[list[_LayerTrace], list[int]]] = []
        for earlier in memory.of_kind(Trace):
            if shared := [prefix for prefix in prefixes if prefix in earlier._row_of]:
                prefixes = [prefix for prefix in prefixes if prefix not in earlier._row_of]
                known += shared
                sources.append((earlier._layers, [earlier._row_of[prefix] for prefix in shared]))
                memory.keep(earlier)
        n_layers = len(sources[0][0]) if sources else 0
        return known, [_joined([layers[n].take(rows) for layers, rows in sources]) for n in range(n_layers)]

    def _compute(self, pack: Pack, hidden: Tensor) -> None:
        kept, self._layers = self._layers, []
        for layer, block in enumerate(self.stack.blocks):
            old = kept.pop(0) if kept else None
            context = Context(old.keys, old.values) if old else Context()
            heads = up_to_heads(block, hidden, pack.call(layer, len(hidden), context), {})
            hidden = from_heads(block, hidden, heads, self.calls[layer], {})
            if context.keys is None or context.values is None:
                raise UnsupportedLayout(f"layer {layer} bypasses its cache")
            self._layers.append(
                _LayerTrace(
                    torch.cat([old.heads, heads]) if old else heads,
                    context.keys,
                    context.values,
                    torch.cat([old.output, hidden]) if old else hidden,
                )
            )

    def entering(self, layer: int) -> Tensor:
        """The residual stream that enters a layer, or, one past the last, the final norm."""
        return self._layers[layer - 1].output if layer else self._embeddings

    def heads(self, layer: int) -> Tensor:
        return self._layers[layer].heads

    def context(self, layer: int, rows: Tensor) -> Context:
        return Context(self._layers[layer].keys[:, :, rows], self._layers[layer].values[:, :, rows])

    def _added(self, layer: int) -> dict[type[Site], Tensor]:
        known = self._layers[layer]
        if not known.added:
            added: dict[type[Site], Tensor] = {}
            visits: Visits = {kind: partial(added.__setitem__, kind) for kind in (AttnOut, MlpOut)}
            from_heads(self.stack.blocks[layer], self.entering(layer), known.heads, self.calls[layer], visits)
            known.added = added
        return known.added

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        layer = self._layers[site.layer]
        if isinstance(site, AttnOut | MlpOut):
            source = self._added(site.layer)[type(site)]
        else:
            source = layer.heads if isinstance(site, Head) else layer.output
        return source[self.rows[prompt][list(indices)], columns_of(site, source.shape[1], self.stack.n_heads)]
