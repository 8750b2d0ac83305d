"""The general executor's unpatched passes: for their activations, and into the model's cache."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.executors.general.forward_pass import (
    LONGEST_WHOLE,
    Pass,
    Prefixes,
    final_states_in_pieces,
    into_passes,
    kernel_of,
)
from gps_metrics.engine.executors.general.shortcuts import Shortcuts
from gps_metrics.engine.executors.passes import Hooks
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.request import Prompt

# A cache of prefixes lasts for many passes and has every layer, so its tokens count for this much.
_KEPT_SHARE = 1 / 4


@dataclass(eq=False)
class PromptActivations:
    """One prompt's. Those of its first tokens are `earlier`, where other prompts have them too."""

    prompt: Prompt
    kernel: str
    by_place: dict[Place, Tensor]  # each [token, feature]
    earlier: "PromptActivations | None" = None

    @property
    def n_tokens(self) -> int:
        return len(self.prompt) - (len(self.earlier.prompt) if self.earlier else 0)

    def from_token(self, first: int, place: Place) -> Tensor:
        """[token, feature], from the token at index `first` on."""
        n_earlier = len(self.prompt) - self.n_tokens
        if self.earlier and first < n_earlier:
            return torch.cat([self.earlier.from_token(first, place), self.by_place[place]])
        return self.by_place[place][first - n_earlier :]


@dataclass
class UnpatchedPasses:
    """For one experiment, whose prompts all begin with `shared_start`, which may be empty.

    Passes keep their activations at the `places`, and compute `most_tokens` at most. With
    `in_pieces`, the final state is the only place, and long prompts run a few tokens at a time.
    """

    module: Any
    layout: Layout
    memory: Memory
    shortcuts: Shortcuts
    places: set[Place]
    shared_start: Prompt
    most_tokens: int
    in_pieces: bool

    def activations(self, prompts: Iterable[Prompt]) -> dict[Prompt, PromptActivations]:
        """Each prompt's."""
        known = self._kept_activations()
        new = [prompt for prompt in prompts if prompt not in known]
        if self.in_pieces:
            known |= {each: self._in_pieces(each) for each in new if len(each) > LONGEST_WHOLE}
            new = [prompt for prompt in new if prompt not in known]
        start = len(self.shared_start)
        for some in into_passes(
            new, len, start, self.most_tokens, self.memory, self.shortcuts.pads
        ):
            earlier = self._start_activations if start else None
            run = Pass(self.module, some, self.after_shared_start)
            self.memory.make_room(sum(map(len, run.rows)))
            stored = [PromptActivations(each, kernel_of(self.module), {}, earlier) for each in some]
            with torch.no_grad():
                run.run(self._storing(run, stored))
            for each in stored:
                known[each.prompt] = each
                self.memory.keep(each)
        return known

    def prefixes(self, wanted: Sequence[Prompt]) -> Iterator[tuple[list[Prompt], Prefixes]]:
        """Equally long prefixes, a few at a time, with a cache that has them."""
        n_shared = len(self.shared_start)
        size = len(wanted[0]) - n_shared + _KEPT_SHARE * n_shared
        for some in split_evenly(wanted, self.most_tokens, size):
            kept = self._kept_prefixes(some)
            yield some, kept or self._into_cache(Pass(self.module, some, self.after_shared_start))

    @cached_property
    def after_shared_start(self) -> Prefixes | None:
        """What every pass may continue from."""
        if not self.shared_start:
            return None
        return self._kept_prefixes([self.shared_start]) or self._run_shared_start[0]

    @cached_property
    def _start_activations(self) -> PromptActivations:
        return self._kept_activations().get(self.shared_start) or self._run_shared_start[1]

    @cached_property
    def _run_shared_start(self) -> tuple[Prefixes, PromptActivations]:
        stored = PromptActivations(self.shared_start, kernel_of(self.module), {})
        prefixes = self._into_cache(Pass(self.module, [self.shared_start]), [stored])
        self.memory.keep(stored)
        return prefixes, stored

    @torch.no_grad()
    def _in_pieces(self, prompt: Prompt) -> PromptActivations:
        at_once = self.memory.tokens_at_once
        states = final_states_in_pieces(self.module, self.layout, prompt, at_once)
        return PromptActivations(prompt, kernel_of(self.module), {self.layout.final_state: states})

    def _kept_activations(self) -> dict[Prompt, PromptActivations]:
        kernel = kernel_of(self.module)
        return {
            kept.prompt: kept
            for kept in self.memory.passes(PromptActivations)
            if kept.kernel == kernel and self.places <= kept.by_place.keys()
        }

    def _kept_prefixes(self, wanted: Sequence[Prompt]) -> Prefixes | None:
        for kept in self.memory.passes(Prefixes):
            if kept.kernel == kernel_of(self.module) and all(each in kept for each in wanted):
                self.memory.keep(kept)
                return kept
        return None

    @torch.no_grad()
    def _into_cache(self, run: Pass, stored: Sequence[PromptActivations] = ()) -> Prefixes:
        self.memory.make_room(sum(map(len, run.prompts)))
        prefixes = run.run_into_cache(self._storing(run, stored), self.layout.blocks[0].layer)
        self.memory.keep(prefixes)
        return prefixes

    def _storing(self, run: Pass, stored: Sequence[PromptActivations]) -> Hooks:
        """Hooks that make the model's own edits, and fill in any `stored`, one for each row."""

        def store(place: Place, activation: Tensor) -> Tensor:
            # A copy, since the model or the user's hook may go on to write into it.
            for each, rows in zip(stored, activation.clone(), strict=True):
                each.by_place[place] = rows[: each.n_tokens]
            return activation

        storing = {place: partial(store, place) for place in self.places if stored}
        return TokenEdits(self.layout, chain.from_iterable(run.rows)).before(storing)
