"""Answering requests with the general executor: each from its first token and layer that matter.

Up to its first edit or readout, a request's pass is the unpatched one. So the requests are sorted
by the token at which they start, which decides the cache that they go on from, and then by the
layer, which decides how many layers their pass skips.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.flows import with_n_keys
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.executors.general.forward_pass import (
    FEWEST_TOKENS,
    Pass,
    Prefixes,
    into_passes,
    is_worth_a_pass,
)
from gps_metrics.engine.executors.general.shortcuts import Layers, Shortcuts
from gps_metrics.engine.executors.general.unpatched import PromptActivations, UnpatchedPasses
from gps_metrics.engine.executors.passes import Hooks
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.request import (
    Edit,
    Needs,
    Progress,
    Prompt,
    Readout,
    Request,
    Whole,
    no_progress,
    run_by_run,
)

# A token with a gradient or with edges costs about this many plain ones.
_COSTLY = 3


class RequestHooks:
    """What some requests ask of the pass in which each is one row, place by place.

    `unpatched` gives a prompt's activations, for held sites and skipped layers. `n_keys` is as in
    `Needs`.
    """

    def __init__(
        self,
        layout: Layout,
        requests: Sequence[Request],
        run: Pass,
        unpatched: Callable[[Prompt], PromptActivations],
        n_keys: int = 0,
    ) -> None:
        self._layout, self._requests, self._start = layout, requests, run.start
        self._unpatched, self._n_keys = unpatched, n_keys
        self.token_edits = TokenEdits(layout, chain.from_iterable(run.rows))
        # At each place, with the row of its request.
        self._holds: dict[Place, list[tuple[int, Tensor]]] = defaultdict(list)
        self._edits: dict[Place, list[tuple[int, Edit]]] = defaultdict(list)
        self._readouts: dict[Place, list[tuple[int, Readout]]] = defaultdict(list)
        for row, request in enumerate(requests):
            for place in chain.from_iterable(map(layout.places_of, request.held)):
                self._holds[place].append((row, self._as_unpatched(request, place)))
            for edit in request.edits:
                self._edits[layout.address(edit.site).place].append((row, edit))
            for readout in request.readouts:
                self._readouts[layout.address(readout.site).place].append((row, readout))
        self._seen: dict[tuple[int, Readout], Tensor] = {}

    def all_after(self, skipped: Place | None) -> Hooks:
        """Hooks that do all that is asked, in a pass that skips the layers up to that output."""

        def is_computed(place: Place) -> bool:
            return skipped is None or (place.layer, place.stage) > (skipped.layer, skipped.stage)

        def resume(place: Place, handed_on: Tensor) -> Tensor:
            known = [(n, self._as_unpatched(each, place)) for n, each in enumerate(self._requests)]
            # Skipped layers do not move what they hand on to their own GPU.
            empty = known[0][1].new_zeros(handed_on.shape)
            return self._edit_and_read(place, _with_rows(empty, known))

        places = filter(is_computed, {**self._holds, **self._edits, **self._readouts})
        asked = {place: partial(self._edit_and_read, place) for place in places}
        hooks = self.token_edits.before(asked, only=is_computed)
        return {**hooks, skipped: partial(resume, skipped)} if skipped else hooks

    def reading(self) -> Hooks:
        """Hooks that only make the readouts."""
        return {place: partial(self._read, place) for place in self._readouts}

    def edited(self, place: Place, activation: Tensor) -> Tensor:
        """The activation, [request, token, feature], after the holds and edits at a place."""
        holds, edits = self._holds.get(place, ()), self._edits.get(place, ())
        if holds or edits:
            activation = _with_rows(activation.clone(), holds)
        for row, edit in edits:
            address = self._layout.address(edit.site)
            values = edit.values
            if place.stage == Stage.PATTERNS and not callable(values):
                # A mean's prompts may be longer or shorter, past the keys that these tokens see.
                n_heads = self._layout.blocks[place.layer].n_heads // address.n_parts
                values = with_n_keys(values, n_heads, self._n_keys)
            address.write(activation[row], self._in_pass(edit.indices), values, edit.adds)
        return activation

    def answers(self) -> list[list[Tensor]]:
        """After the pass: for each request, the values of its readouts."""
        requests = enumerate(self._requests)
        return [[self._seen[row, each] for each in request.readouts] for row, request in requests]

    def _edit_and_read(self, place: Place, activation: Tensor) -> Tensor:
        if place.stage != Stage.PATTERNS:
            return self._read(place, self.edited(place, activation))
        n_heads, n_tokens = self._layout.blocks[place.layer].n_heads, activation.shape[1]
        edited = self.edited(place, with_n_keys(activation, n_heads, self._n_keys))
        return with_n_keys(self._read(place, edited), n_heads, n_tokens)

    def _read(self, place: Place, activation: Tensor) -> Tensor:
        for row, readout in self._readouts.get(place, ()):
            address = self._layout.address(readout.site)
            self._seen[row, readout] = address.read(activation[row], self._in_pass(readout.indices))
        return activation

    def _as_unpatched(self, request: Request, place: Place) -> Tensor:
        return self._unpatched(request.prompt).from_token(self._start, place)

    def _in_pass(self, indices: Sequence[int]) -> list[int]:
        return [index - self._start for index in indices]


def _with_rows(activation: Tensor, rows: Sequence[tuple[int, Tensor]]) -> Tensor:
    """Overwrite some of [request, token, feature]. A pass may pad a prompt, or cut it short."""
    for number, by_token in rows:
        activation[number, : len(by_token)] = by_token[: activation.shape[1]]
    return activation


# Runs a pass for some requests, without the layers up to an output, if one is given.
RunRequests = Callable[[Sequence[Request], Pass, RequestHooks, Place | None], None]


class _Reach(NamedTuple):
    """All that a request edits and reads is in its tokens `first:end`, after so many layers."""

    number: int
    request: Request
    first: int
    end: int
    n_layers_before: int
    reads_weights: bool = False

    @property
    def prefix(self) -> Prompt:
        """The tokens before those, which a cache can give."""
        return self.request.prompt[: self.first]


class GeneralRuns:
    """For a batch of `prompts`. With `layers`, the unpatched passes keep those layers' outputs."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        needs: Needs,
        unpatched: UnpatchedPasses,
        layers: Layers | None,
        run_requests: RunRequests,
        tokens_at_once: int,
        may_share_passes: bool,
    ) -> None:
        self._prompts, self._needs = list(dict.fromkeys(prompts)), needs
        self._unpatched, self._layers, self._run_requests = unpatched, layers, run_requests
        self._layout, self._shortcuts = unpatched.layout, unpatched.shortcuts
        self.tokens_at_once = tokens_at_once
        self._most_tokens = tokens_at_once if may_share_passes else 0
        self._known: dict[Prompt, PromptActivations] | None = None

    @property
    def shares_prefixes(self) -> bool:
        return self._shortcuts.caches(self._needs.gradients)

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        address, first = self._layout.address(site), min(indices, default=0)
        if address.place.stage == Stage.PATTERNS:
            return address.read(self._patterns[prompt, address.place], list(indices))
        rows = self._activations(prompt).from_token(first, address.place)
        return address.read(rows, [index - first for index in indices])

    def answer(
        self, requests: Sequence[Request], progress: Progress = no_progress
    ) -> list[list[Tensor]]:
        return run_by_run(requests, partial(self._answer_each, progress=progress))

    def _answer_each(self, requests: Sequence[Request], progress: Progress) -> list[list[Tensor]]:
        answers: dict[int, list[Tensor]] = {}
        for number, request in enumerate(requests):
            places = {self._layout.address(readout.site).place for readout in request.readouts}
            if not request.edits and places <= self._unpatched.places:
                read = partial(self.read, request.prompt)
                answers[number] = [read(each.site, each.indices) for each in request.readouts]
        progress(len(answers))

        left = [self._reach(n, request) for n, request in enumerate(requests) if n not in answers]
        for reaches, after, shortcuts in self._by_cache(left):
            for in_pass, pass_answers in self._run(reaches, after, shortcuts):
                answers.update(zip((each.number for each in in_pass), pass_answers, strict=True))
                progress(len(in_pass))
        return [answers[number] for number in range(len(requests))]

    @cached_property
    @torch.no_grad()
    def _patterns(self) -> dict[tuple[Prompt, Place], Tensor]:
        """Each prompt's, in the layers that are needed. Other unpatched passes keep none."""
        wholes = {self._layout.address(x).place: Whole.around(x) for x in self._needs.sites}
        wholes = {place: site for place, site in wholes.items() if place.stage == Stage.PATTERNS}
        requests = [
            Request(prompt, [Readout(site, range(len(prompt))) for site in wholes.values()])
            for prompt in self._prompts
        ]
        return {
            (prompt, place): rows
            for prompt, answers in zip(self._prompts, self.answer(requests), strict=True)
            for place, rows in zip(wholes, answers, strict=True)
        }

    def _reach(self, number: int, request: Request) -> _Reach:
        used: list[Edit | Readout] = [*request.edits, *request.readouts]
        places = {self._layout.address(each.site).place for each in used}
        if any(place.stage == Stage.WEIGHTS for place in places):  # they have every key
            return _Reach(number, request, 0, len(request.prompt), 0, reads_weights=True)
        indices = [index for each in used for index in each.indices] or [0]
        end = min(max(max(indices) + 1, FEWEST_TOKENS), len(request.prompt))
        n_layers_before = min(map(self._layers.n_before, places)) if self._layers else 0
        # A pattern has every key, and a sliding layer's cache would have dropped some.
        has_patterns = any(place.stage == Stage.PATTERNS for place in places)
        first = 0 if has_patterns else min(*indices, end - FEWEST_TOKENS)
        return _Reach(number, request, first, end, n_layers_before)

    def _by_cache(
        self, reaches: Sequence[_Reach]
    ) -> Iterator[tuple[list[_Reach], Prefixes | None, Shortcuts]]:
        """The requests in lists, each with the cache that it goes on from, and its shortcuts.

        A request goes on from its own prefix where caching that pays. Otherwise it goes on from the
        start that all prompts share, or from no cache if it reaches into that start.
        """
        # `Weights` are as wide as their prompt is long, so their pass is whole.
        yield [each for each in reaches if each.reads_weights], None, Shortcuts()

        n_shared = len(self._unpatched.shared_start)
        without_own_cache: list[_Reach] = []
        others = [each for each in reaches if not each.reads_weights]
        for starting_together in grouped(others, key=lambda each: each.first):
            by_prefix = grouped(starting_together, key=lambda each: each.prefix)
            reaches_of = {alike[0].prefix: alike for alike in by_prefix}
            n_to_cache = starting_together[0].first - n_shared
            if not self._pays_to_cache(n_to_cache, len(starting_together), len(reaches_of)):
                without_own_cache += starting_together
                continue
            for prefixes, cache in self._unpatched.prefixes(list(reaches_of)):
                served = [each for prefix in prefixes for each in reaches_of[prefix]]
                yield served, cache, self._shortcuts

        yield [each for each in without_own_cache if each.first < n_shared], None, self._shortcuts
        if later := [each for each in without_own_cache if each.first >= n_shared]:
            yield later, self._unpatched.after_shared_start, self._shortcuts

    def _pays_to_cache(self, n_tokens: int, n_requests: int, n_prefixes: int) -> bool:
        """Each request is spared `n_tokens`, and each prefix costs as many once."""
        cost_of_a_token = _COSTLY if self._needs.gradients or self._needs.edges else 1
        n_saved = n_tokens * (cost_of_a_token * n_requests - n_prefixes)
        is_worth_it = is_worth_a_pass(n_saved, self._unpatched.memory)
        # The cache's trial comes last, so that it runs only where a cache is wanted.
        return n_tokens >= FEWEST_TOKENS and is_worth_it and self.shares_prefixes

    def _run(
        self, reaches: Sequence[_Reach], after: Prefixes | None, shortcuts: Shortcuts
    ) -> Iterator[tuple[list[_Reach], list[list[Tensor]]]]:
        """Divide requests with one cache into passes, and give each pass's requests and answers."""

        def length_of(reach: _Reach) -> int:
            can_end_early = reach.end < len(reach.request.prompt) and shortcuts.pads()
            return reach.end if can_end_early else len(reach.request.prompt)

        # In this order, a pass's first request is the one that lets it skip the fewest layers.
        by_layer = sorted(reaches, key=lambda each: each.n_layers_before)
        start, memory = after.length if after else 0, self._unpatched.memory
        passes = list(
            into_passes(by_layer, length_of, start, self._most_tokens, memory, shortcuts.pads)
        )
        n_needless = [in_pass[0].n_layers_before for in_pass in passes]
        n_skippable = shortcuts.skips(n_needless, after_cache=bool(after))
        for in_pass, count in zip(passes, n_needless, strict=True):
            prompts = [each.request.prompt[: length_of(each)] for each in in_pass]
            run = Pass(self._unpatched.module, prompts, after)
            requests = [each.request for each in in_pass]
            yield in_pass, self._answers_of(requests, run, n_skippable[count])

    def _answers_of(
        self, requests: Sequence[Request], run: Pass, n_skipped: int
    ) -> list[list[Tensor]]:
        """From one pass, without its first `n_skipped` layers."""
        hooks = RequestHooks(self._layout, requests, run, self._activations, self._needs.n_keys)
        if self._layers and n_skipped:
            # The unpatched passes give the skipped layers' output, and need those layers to run.
            self._activations(requests[0].prompt)
            with self._layers.skipping(n_skipped):
                self._run_requests(requests, run, hooks, self._layers.outputs[n_skipped - 1])
        else:
            self._run_requests(requests, run, hooks, None)
        return hooks.answers()

    def _activations(self, prompt: Prompt) -> PromptActivations:
        """The first call runs the whole batch."""
        if self._known is None:
            self._known = self._unpatched.activations(self._prompts)
        return self._known[prompt]
