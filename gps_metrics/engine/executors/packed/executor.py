"""The packed executor: what it supports, and how it divides its work into packs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Head, Site
from gps_metrics.engine.anatomy.architecture import require_stable_length
from gps_metrics.engine.anatomy.layout import Layout, Stage
from gps_metrics.engine.anatomy.user_hooks import first_hooked_part
from gps_metrics.engine.batching import split
from gps_metrics.engine.executors.packed.packing import Decoder
from gps_metrics.engine.executors.packed.patched import PatchedBatch, PatchedRun
from gps_metrics.engine.executors.packed.unpatched import ActivationCache, PrefixTree
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.settings import eager_attention
from gps_metrics.engine.request import (
    FINAL_STATE,
    Needs,
    Progress,
    Prompt,
    PromptGroup,
    Readout,
    Request,
    Runs,
    Unsupported,
    longest_in,
    no_progress,
)


class PackedExecutor:
    def __init__(self, module: Any, layout: Layout, memory: Memory) -> None:
        self._module, self._layout, self._memory = module, layout, memory
        with eager_attention(module):
            self._decoder = Decoder(module, layout.blocks)

    def needs_eager_attention(self, needs: Needs) -> bool:
        return True

    def batches(
        self, groups: Sequence[PromptGroup], needs: Needs
    ) -> Iterator[tuple[list[int], Runs]]:
        require_stable_length(self._module, longest_in(groups))
        for batch in split(range(len(groups)), self._memory.tokens_at_once, _NewTokens(groups)):
            prompts = [prompt for index in batch for prompt in groups[index]]
            cache = ActivationCache(self._decoder, self._layout, prompts, self._memory)
            runs = _PackedRuns(cache, self._layout, self._memory.tokens_for(needs))
            yield batch, runs
            del cache, runs.cache  # the caller still holds `runs` while the next is computed


def require_unhooked(module: Any) -> None:
    """A hook would see packed tokens in place of a prompt, and each half of a layer apart."""
    if hooked := first_hooked_part(module):
        raise Unsupported(f"{hooked} has a hook or a forward method of yours")


class _NewTokens:
    """How many tokens a group adds to a batch, in which prompts share the start that they can.

    A batch's first group counts as none, or else a long common start would leave room for no other.
    """

    def __init__(self, groups: Sequence[PromptGroup]) -> None:
        self._groups, self._in_batch = groups, PrefixTree()

    def __call__(self, index: int, batch: Sequence[int]) -> int:
        if not batch:
            self._in_batch = PrefixTree()
        n_before = len(self._in_batch)
        for prompt in self._groups[index]:
            self._in_batch.add(prompt)
        return len(self._in_batch) - n_before if batch else 0


class _PackedRuns:
    shares_prefixes = True

    def __init__(self, cache: ActivationCache, layout: Layout, tokens_at_once: int) -> None:
        self.cache, self._layout, self.tokens_at_once = cache, layout, tokens_at_once

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        values = self.cache.read(prompt, self._layout.address(site), indices)
        return self.cache.decoder.norm(values) if site is FINAL_STATE else values

    def answer(
        self, requests: Sequence[Request], progress: Progress = no_progress
    ) -> list[list[Tensor]]:
        answers: dict[int, list[Tensor]] = {}
        # By whether they hold the heads, the runs under their requests' numbers.
        patched: dict[bool, dict[int, PatchedRun]] = {False: {}, True: {}}
        for number, request in enumerate(requests):
            if request.edits:
                self._require_supported(request)
                patched[Head in request.held][number] = PatchedRun(
                    request, self._layout, self.cache
                )
            else:
                answers[number] = [self._unpatched(request.prompt, at) for at in request.readouts]
        progress(len(answers))

        for holds_heads, runs in patched.items():
            for pack in self._packs(runs):
                batch = PatchedBatch(list(pack.values()), self._layout, self.cache, holds_heads)
                answers.update(zip(pack, batch.answers(), strict=True))
                progress(len(pack))
        in_order = [answers[number] for number in range(len(requests))]
        self._apply_final_norm(requests, in_order)
        return in_order

    def _unpatched(self, prompt: Prompt, readout: Readout) -> Tensor:
        return self.cache.read(prompt, self._layout.address(readout.site), readout.indices)

    def _require_supported(self, request: Request) -> None:
        held = chain.from_iterable(map(self._layout.places_of, request.held))
        if any(place.stage not in (Stage.HEADS, Stage.AFTER_HEADS) for place in held):
            raise Unsupported("a layer's output, or what its heads read, is held")
        stages = [self._layout.address(readout.site).place.stage for readout in request.readouts]
        if Stage.PATTERNS in stages:
            raise Unsupported("a patched run's attention pattern is asked for")

    def _packs(self, runs: dict[int, PatchedRun]) -> Iterator[dict[int, PatchedRun]]:
        """Sorted by first layer, a pack's runs start at about the same depth and keep it full."""
        in_pack: dict[int, PatchedRun] = {}  # each run as it is beside those before it in its pack

        def n_rows(number: int, pack: Sequence[int]) -> int:
            in_pack[number] = runs[number].beside(in_pack[other] for other in pack)
            return len(in_pack[number].recomputed_rows)

        by_first_layer = sorted(runs, key=lambda number: runs[number].first_layer)
        for pack in split(by_first_layer, self.tokens_at_once, n_rows):
            yield {number: in_pack[number] for number in pack}

    def _apply_final_norm(self, requests: Sequence[Request], answers: list[list[Tensor]]) -> None:
        """To all final states in one call, so that equal ones stay equal to the bit."""
        finals = [
            (values, number)
            for request, values in zip(requests, answers, strict=True)
            for number, readout in enumerate(request.readouts)
            if readout.site is FINAL_STATE
        ]
        if finals:
            states = [values[number] for values, number in finals]
            normed = self.cache.decoder.norm(torch.cat(states)).split(list(map(len, states)))
            for (values, number), state in zip(finals, normed, strict=True):
                values[number] = state
