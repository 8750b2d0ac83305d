"""The general executor: any request, as forward passes of the model itself with hooks.

It is differentiable, and assumes nothing about what a layer does. Only prompts of equal length
share a pass, so no model is ever asked to ignore padding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.points import Visit
from gps_metrics.engine.executors.passes import Passes, run_pass
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.request import (
    Edit,
    Needs,
    Progress,
    Prompt,
    PromptGroup,
    Readout,
    Request,
    Runs,
    no_progress,
)

# Where only final states are kept, a batch is this many passes long, so that equal lengths meet.
_PASSES_WITHOUT_SITES = 8


class GeneralExecutor:
    def __init__(self, module: Any, layout: Layout, memory: Memory) -> None:
        self._module, self._layout, self._memory = module, layout, memory

    def needs_eager_attention(self, needs: Needs) -> bool:
        return any(self._layout.tap(site).place.point.needs_eager_attention for site in needs.sites)

    def batches(self, groups: Sequence[PromptGroup], needs: Needs) -> Iterator[tuple[range, Runs]]:
        places = {self._layout.tap(site).place for site in needs.sites}
        passes = Passes(self._module, self._memory.tokens_at_once)
        most_tokens = self._memory.tokens_at_once * (1 if places else _PASSES_WITHOUT_SITES)
        for batch in _batches(groups, most_tokens):
            prompts = [prompt for index in batch for prompt in groups[index]]
            yield batch, _GeneralRuns(passes, self._layout, self._memory, prompts, places)


def _batches(groups: Sequence[PromptGroup], most_tokens: int) -> Iterator[range]:
    start, n_tokens = 0, 0
    for index, group in enumerate(groups):
        size = sum(map(len, group))
        if n_tokens and n_tokens + size > most_tokens:
            yield range(start, index)
            start, n_tokens = index, 0
        n_tokens += size
    if groups:
        yield range(start, len(groups))


@dataclass(eq=False)
class _Unpatched:
    prompt: Prompt
    kernel: str
    activations: dict[Place, Tensor]

    @property
    def n_tokens(self) -> int:
        return len(self.prompt)


class _GeneralRuns:
    shares_prefixes = False

    def __init__(
        self,
        passes: Passes,
        layout: Layout,
        memory: Memory,
        prompts: Sequence[Prompt],
        places: set[Place],
    ) -> None:
        self._passes, self._layout, self._memory = passes, layout, memory
        self._prompts = list(dict.fromkeys(prompts))
        # Patterns grow with the square of the length, so they are read when asked for.
        self._kept = {place for place in places if place.stage != Stage.PATTERNS}
        self._kept.add(layout.final_state)
        self._unpatched = {
            kept.prompt: kept.activations
            for kept in memory.passes(_Unpatched)
            if kept.kernel == passes.kernel and self._kept <= kept.activations.keys()
        }

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        tap = self._layout.tap(site)
        return tap.read(self._activations(prompt)[tap.place], list(indices))

    def answer(
        self, requests: Sequence[Request], progress: Progress = no_progress
    ) -> list[list[Tensor]]:
        answers: dict[int, list[Tensor]] = {}
        for number, request in enumerate(requests):
            places = {self._layout.tap(readout.site).place for readout in request.readouts}
            if not request.edits and places <= self._kept:
                read = partial(self.read, request.prompt)
                answers[number] = [read(each.site, each.indices) for each in request.readouts]
        progress(len(answers))

        left = {n: request.prompt for n, request in enumerate(requests) if n not in answers}
        for numbers in self._passes.split(left):
            answers.update(zip(numbers, self._run([requests[n] for n in numbers]), strict=True))
            progress(len(numbers))
        return [answers[number] for number in range(len(requests))]

    def _activations(self, prompt: Prompt) -> dict[Place, Tensor]:
        """The prompt's unpatched activations. The first call runs the whole batch."""
        if prompt not in self._unpatched:
            new = [each for each in self._prompts if each not in self._unpatched]
            for numbers in self._passes.split(dict(enumerate(new))):
                self._run_unpatched([new[number] for number in numbers])
        return self._unpatched[prompt]

    @torch.no_grad()
    def _run_unpatched(self, prompts: list[Prompt]) -> None:
        found = [_Unpatched(prompt, self._passes.kernel, {}) for prompt in prompts]

        def store(place: Place, activation: Tensor) -> Tensor:
            for unpatched, rows in zip(found, activation, strict=True):
                # A copy, since the model or the user's hook may go on to write into it.
                unpatched.activations[place] = rows.clone()
            return activation

        self._memory.make_room(sum(map(len, prompts)))
        run_pass(
            self._passes.module, prompts, {place: partial(store, place) for place in self._kept}
        )
        for unpatched in found:
            self._unpatched[unpatched.prompt] = unpatched.activations
            self._memory.keep(unpatched)

    def _run(self, requests: list[Request]) -> list[list[Tensor]]:
        """One pass, with a row of the batch for each request."""
        tap_of = self._layout.tap
        holds: dict[Place, list[tuple[int, Tensor]]] = defaultdict(list)
        edits: dict[Place, list[tuple[int, Edit]]] = defaultdict(list)
        readouts: dict[Place, list[tuple[int, Readout]]] = defaultdict(list)
        for row, request in enumerate(requests):
            for place in (each for kind in request.held for each in self._layout.places_of(kind)):
                holds[place].append((row, self._activations(request.prompt)[place]))
            for edit in request.edits:
                edits[tap_of(edit.site).place].append((row, edit))
            for readout in request.readouts:
                readouts[tap_of(readout.site).place].append((row, readout))
        seen: list[dict[Readout, Tensor]] = [{} for _ in requests]

        def visit(place: Place, activation: Tensor) -> Tensor:
            if holds[place] or edits[place]:
                activation = activation.clone()
            for row, unpatched in holds[place]:
                activation[row] = unpatched
            for row, edit in edits[place]:
                tap, tokens, values = tap_of(edit.site), list(edit.indices), edit.values
                if callable(values):
                    values = values(tap.read(activation[row], tokens), seen[row])
                tap.write(activation[row], tokens, values, edit.adds)
            for row, readout in readouts[place]:
                tap, tokens = tap_of(readout.site), list(readout.indices)
                seen[row][readout] = tap.read(activation[row], tokens)
            return activation

        visits: dict[Place, Visit] = {at: partial(visit, at) for at in {*holds, *edits, *readouts}}
        run_pass(self._passes.module, [request.prompt for request in requests], visits)
        return [
            [found[readout] for readout in request.readouts]
            for request, found in zip(requests, seen, strict=True)
        ]
