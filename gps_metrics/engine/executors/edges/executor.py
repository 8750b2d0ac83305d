"""The edge executor: the general one, for requests whose edits reach only along cut edges."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Embed, Head, MlpIn, Site
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.points import Input, Output
from gps_metrics.engine.executors.edges.edge_pass import EdgePass, PassSetup, Readers
from gps_metrics.engine.executors.edges.graph import EdgeGraph
from gps_metrics.engine.executors.edges.head_columns import LayerColumns, find_columns
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.executors.general.executor import GeneralExecutor
from gps_metrics.engine.executors.general.forward_pass import Pass
from gps_metrics.engine.executors.general.runs import RequestHooks
from gps_metrics.engine.executors.general.shortcuts import Shortcuts, ShortcutTrials
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.trials import require_same_states
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    KeptEdges,
    Needs,
    Prompt,
    Readout,
    Request,
    Whole,
)


class EdgeExecutor(GeneralExecutor):
    """For a model whose every layer has heads and one MLP. Raises `Unsupported` for another."""

    def __init__(
        self, module: Any, layout: Layout, memory: Memory, trials: ShortcutTrials, sample: Prompt
    ) -> None:
        super().__init__(module, layout, memory, trials)
        self._trials, self._sample = trials, sample
        columns = list(map(LayerColumns, find_columns(module, layout, sample)))
        mlp_inputs = list(map(self._stream_before_mlp, range(len(layout.blocks))))
        norm = layout.blocks[0].norm_before_attention
        normed = norm and Place(0, Stage.HEAD_INPUTS, Output(norm), "", "the norm before attention")
        shares_norm = bool(normed and self._are_equal(normed, mlp_inputs[0], sample))
        is_parallel = shares_norm or self._are_equal(self._place(0, Embed), mlp_inputs[0], sample)
        self._readers = Readers(columns, mlp_inputs, is_parallel, shares_norm)
        self.graph = EdgeGraph([block.n_heads for block in layout.blocks], is_parallel)
        self._latest_setup: PassSetup | None = None

    def needs_eager_attention(self, needs: Needs) -> bool:
        return True

    def shortcuts(self, longest: int) -> Shortcuts:
        continues = self._trials.passes(self, self._try_after_cache)
        return super().shortcuts(longest) if continues else Shortcuts()

    def tokens_for(self, needs: Needs) -> int:
        return self.memory.tokens_for(needs, n_sources=len(self.graph.sources))

    def run_requests(
        self, requests: Sequence[Request], run: Pass, hooks: RequestHooks, skipped: Place | None
    ) -> None:
        kept = [request.kept_edges for request in requests if request.kept_edges]
        if kept:
            assert len(kept) == len(requests), "edits go along edges in all requests, or in none"
            EdgePass(self._setup_for(kept), run, hooks, requests).run()
        else:
            super().run_requests(requests, run, hooks, skipped)

    def _setup_for(self, kept: Sequence[KeptEdges]) -> PassSetup:
        """A search runs many passes with other weights on the same edges."""
        cells = list(dict.fromkeys(each.cells for each in kept))
        if not (self._latest_setup and self._latest_setup.wiring.is_for(cells)):
            wiring = Wiring(self.graph, cells, self.module.get_input_embeddings().weight.device)
            self._latest_setup = PassSetup(wiring, self._readers, self.layout)
        return self._latest_setup

    @torch.no_grad()
    def _try_after_cache(self) -> None:
        """Attention's rounds give the same after a cache, with every seventh edge cut."""
        prompt, late = self._sample, range(len(self._sample) // 2, len(self._sample))
        edits = [
            Edit(Whole(layer, Head), late, torch.neg) for layer in range(len(self.layout.blocks))
        ]
        kept = KeptEdges(self.graph.every_cell()[::7], weights=0, others=1)
        request = Request(prompt, [Readout(FINAL_STATE, late)], edits, kept_edges=kept)
        first_layer = self.layout.blocks[0].layer
        prefixes = Pass(self.module, [prompt[: late.start]]).run_into_cache({}, first_layer)

        def final_states(run: Pass) -> Tensor:
            hooks = RequestHooks(self.layout, [request], run, dict[Prompt, Any]().__getitem__)
            self.run_requests([request], run, hooks, None)
            return hooks.answers()[0][0]

        passes = map(partial(Pass, self.module, [prompt]), (prefixes, None))
        continued, whole = map(final_states, passes)
        require_same_states(self.module, self.layout, prompt, continued, whole)

    def _place(self, layer: int, kind: type[Site]) -> Place:
        return self.layout.address(Whole(layer, kind)).place

    def _stream_before_mlp(self, layer: int) -> Place:
        mlp_in, norm = self._place(layer, MlpIn), self.layout.blocks[layer].norm_before_mlp
        description = f"the input of the norm before layer {layer}'s MLP"
        return Place(layer, Stage.AFTER_HEADS, Input(norm), "", description) if norm else mlp_in

    def _are_equal(self, first: Place, second: Place, sample: Prompt) -> bool:
        seen: list[Tensor] = []

        def note(activation: Tensor) -> Tensor:
            seen.append(activation.clone())
            return activation

        run_pass(self.module, [sample], {first: note, second: note})
        return seen[0].equal(seen[1])
