"""The packed executor: what it supports, and how it divides its work into packs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.architecture import require_stable_length
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.user_hooks import first_users_part
from gps_metrics.engine.batching import split
from gps_metrics.engine.executors.packed.packing import Decoder
from gps_metrics.engine.executors.packed.patched import PatchedBatch, PatchedRuns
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
    joined_answers,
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
        places = {self._layout.address(site).place for site in needs.sites}
        if any(place.stage == Stage.PATTERNS for place in places):
            raise Unsupported("a pattern is a site, and a pack does not have its keys in order")
        for batch in split(range(len(groups)), self._memory.tokens_at_once, _NewTokens(groups)):
            prompts = [prompt for index in batch for prompt in groups[index]]
            cache = ActivationCache(self._decoder, self._layout, prompts, self._memory, places)
            runs = _PackedRuns(cache, self._layout, self._memory.tokens_for(needs))
            yield batch, runs
            del cache, runs.cache  # the caller still holds `runs` while the next is computed


def require_unhooked(module: Any) -> None:
    """A hook would see packed tokens in place of a prompt, and each half of a layer apart."""
    if part := first_users_part(module):
        raise Unsupported(f"{part} has a hook or a forward method of yours")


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
        # For each request, its runs' answers: of all at once, or from one pack after another.
        answers: list[list[list[Tensor]]] = [[] for _ in requests]
        by_held: dict[tuple[type[Site], ...], list[PatchedRuns]] = defaultdict(list)
        weights = self._weights([request for request in requests if not request.edits])
        for number, request in enumerate(requests):
            if request.edits:
                by_held[request.held].append(PatchedRuns(number, request, self._layout))
            else:
                answers[number].append(
                    [
                        weights[key]
                        if (key := (id(request), at)) in weights
                        else self.cache.answer(request, at)
                        for at in request.readouts
                    ]
                )
                progress(request.n_runs)

        for held, patched in by_held.items():
            for pack in self._packs(patched):
                batch = PatchedBatch(pack, self._layout, self.cache, held)
                for runs, values in zip(pack, batch.answers(), strict=True):
                    answers[runs.number].append(values)
                progress(sum(runs.request.n_runs for runs in pack))
        in_order = list(map(joined_answers, answers))
        self._apply_final_norm(requests, in_order)
        return in_order

    def _weights(self, unpatched: Sequence[Request]) -> dict[tuple[int, Readout], Tensor]:
        """Their readouts of attention weights, by each request's id. A layer's are read at once."""
        by_place: dict[Place, list[tuple[Request, Readout]]] = defaultdict(list)
        for request in unpatched:
            for readout in request.readouts:
                if (place := self._layout.address(readout.site).place).stage == Stage.WEIGHTS:
                    by_place[place].append((request, readout))
        found = {}
        for place, wanted in by_place.items():
            for some in split(wanted, self.tokens_at_once, lambda each, _: len(each[1].indices)):
                asked = [(each.prompt, list(at.indices) * each.n_runs) for each, at in some]
                for (each, at), rows in zip(some, self.cache.weights(place, asked), strict=True):
                    found[id(each), at] = self._layout.address(at.site).read(rows, slice(None))
        return found

    def _packs(self, patched: Sequence[PatchedRuns]) -> Iterator[list[PatchedRuns]]:
        """Sorted by first layer, a pack's runs start at about the same depth and keep it full."""
        pack: list[PatchedRuns] = []
        room = self.tokens_at_once
        for runs in sorted(patched, key=lambda each: each.first_layer):
            n_done, request = 0, runs.request
            while n_done < request.n_runs:
                n_that_fit = min(max(1, room // runs.n_tokens), request.most_at_once)
                some = runs.only(n_done, min(n_done + n_that_fit, request.n_runs)).beside(pack)
                if pack and some.n_rows > room:
                    yield pack
                    pack, room = [], self.tokens_at_once
                else:
                    pack.append(some)
                    room, n_done = room - some.n_rows, n_done + some.request.n_runs
        yield pack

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
            counts = [each.shape[0] for each in states]
            normed = self.cache.decoder.norm(torch.cat(states)).split(counts)
            for (values, number), state in zip(finals, normed, strict=True):
                values[number] = state
