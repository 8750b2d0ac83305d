"""Continuing many prompts, in the fastest way that gives what plain passes give.

Some families misread padding on the left, and some go on wrongly from their own cache. So a batch
is its own trial: its most telling texts are read again by a plain pass, and if that differs, a
slower way is taken. A trial that passes also stands for later batches that ask no more of the
model. The general executor's trials cannot say this, since it pads on the right and never goes on
from a cache by one token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache, cached_property, partial

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.anatomy.architecture import dense_length, stable_length
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.executors.checked import Executors
from gps_metrics.engine.executors.general.executor import needs_plain_passes
from gps_metrics.engine.executors.general.forward_pass import LEAST_COST, kernel_of
from gps_metrics.engine.executors.model_key import checksum
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.executors.trials import Evidence, require_same_states, trying
from gps_metrics.engine.generation.batch import Decoding, PromptBatch, Start, Written
from gps_metrics.engine.generation.openings import Openings, has_joinable_cache
from gps_metrics.engine.request import EditedToken, Needs, Progress, Unsupported

GENERATION = "generation"
# A batch's first pass may have this many passes' worth of tokens, since it keeps no activations.
_PASSES_IN_A_BATCH = 8


class _Way(IntEnum):
    """Each adds a shortcut to the one before. RoBERTa gets the first, then RWKV, BART and Mamba."""

    PLAIN, CACHE, BATCHES, PADDING, OPENINGS = range(5)


_WHY_SLOWER = {
    _Way.PLAIN: "each token took a whole pass, since it misreads its own cache",
    _Way.CACHE: "one prompt ran at a time, since it has code of yours or misreads a batch",
    _Way.BATCHES: "only prompts of one length ran together, since it misreads padding",
    _Way.PADDING: "no start of a prompt was shared, since it misreads a cache that was joined",
}


class Continuer:
    """For one call of `generate`."""

    def __init__(self, backend: Backend, decoding: Decoding) -> None:
        self._backend, self._module, self._decoding = backend, backend.module, decoding
        has_hooks = needs_plain_passes(self._module)
        # The fastest that has not failed.
        self._way = _Way.CACHE if has_hooks else _Way.OPENINGS
        # No trial stands for a longer prompt than this, which therefore runs alone and has its own.
        limit = min(stable_length(self._module), dense_length(self._module))
        self._longest_vouched_for = 0 if has_hooks else limit - decoding.max_tokens

    def continued(self, starts: Sequence[Start], progress: Progress) -> list[list[int]]:
        """Each one's new tokens, of which the last may be one that ends a text."""
        done: dict[Start, list[int]] = {}

        def work(executors: Executors) -> None:
            while left := [start for start in starts if start not in done]:
                batch = self._next_batch(executors.layout, left)
                try:
                    written = self._written(executors, batch)
                except (Unsupported, CircuitError) as error:
                    # A NaN is the model's own, unless padding made it, in a row that is all masked.
                    way, is_nan = _way_of(batch), isinstance(error, CircuitError)
                    if way == _Way.PLAIN or (is_nan and way < _Way.PADDING):
                        raise
                    self._way = _Way(way - 1)
                    continue
                done.update(zip(batch.starts, (each.tokens for each in written), strict=True))
                progress(len(written))

        runner, edited = self._backend.runner, [edit.site for edit in self._backend.edits]
        runner.run_module([start.prompt for start in starts], Needs(edited), work)
        runner.ran[GENERATION] = _WHY_SLOWER.get(self._way) or runner.ran.get(GENERATION)
        return [done[start] for start in starts]

    def _next_batch(self, layout: Layout, left: Sequence[Start]) -> PromptBatch:
        """From the longest prompt down."""
        memory, n_steps = self._backend.runner.memory, self._decoding.max_tokens
        starts = sorted(left, key=lambda start: -len(start.prompt))
        longest = n_last = len(starts[0].prompt)
        if self._way < _Way.PADDING:
            starts = [start for start in starts if len(start.prompt) == longest]
        n_cached = memory.tokens_in_a_cache // (longest + n_steps)
        shares = self._way >= _Way.BATCHES and longest <= self._longest_vouched_for
        starts = starts[: max(1, min(n_cached, memory.tokens_at_once)) if shares else 1]

        most_at_once = _PASSES_IN_A_BATCH * memory.tokens_at_once
        if self._way == _Way.OPENINGS and len(starts) > 1 and has_joinable_cache(self._module):
            openings = Openings([start.prompt for start in starts])
            n_last = openings.cheapest(LEAST_COST * memory.tokens_at_once, most_at_once, n_steps)
        starts = starts[: max(1, most_at_once // n_last)]
        return PromptBatch(self._module, layout, starts, self._way >= _Way.CACHE, n_last)

    def _written(self, executors: Executors, batch: PromptBatch) -> list[Written]:
        """It raises `Unsupported` if the batch does not give what plain passes give."""
        with trying("transformers cannot generate with it"):
            written = batch.generate(self._decoding, self._backend.ends)

        @cache
        def trial(row: int) -> None:
            self._require_as_plain(executors.layout, batch.starts[row], written[row])

        is_vouched_for = batch.length <= self._longest_vouched_for
        evidence = executors.of_generation if is_vouched_for else Evidence()
        # Weights or an edit may hide a fault, so a trial stands only for those. One without edits
        # stands for any, as the general executor's do.
        kind = self._kind_of(batch), is_vouched_for and self._weights
        edits = tuple(self._backend.edit_signatures)
        for role, row, size in _telling_rows(batch) if batch.uses_cache else ():
            n_steps = len(written[row].tokens)
            sizes = size, n_steps, batch.length + n_steps
            if not evidence.covers((kind, role, ()), sizes):
                evidence.require((kind, role, edits), sizes, partial(trial, row))
        return written

    @cached_property
    def _weights(self) -> int:
        return checksum(self._module)

    def _kind_of(self, batch: PromptBatch) -> tuple[object, ...]:
        """What two batches must have in common, for one's trial to say anything of the other."""
        config = self._module.config.get_text_config()
        # Some models count, or start anew, at the tokens that pad and end a text.
        special = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
        tokens = {int(token) for start in batch.starts for token in start.prompt}
        present = [isinstance(token, int) and token in tokens for token in special]
        # Any number in its config may be a length at which it changes, such as a window's. Phi-3
        # drops its cache as a text grows past one, and is right with a prompt that starts beyond.
        numbers = sorted({each for each in vars(config).values() if type(each) is int})
        ends = batch.length - batch.n_last, batch.length, batch.length + self._decoding.max_tokens
        sides = [bisect_left(numbers, end) + bisect_right(numbers, end) for end in ends]
        return _way_of(batch), kernel_of(self._module), batch.n_last == 1, *present, *sides

    def _require_as_plain(self, layout: Layout, start: Start, written: Written) -> None:
        module, later = self._module, zip(written.tokens[:-1], start.later, strict=False)
        whole = start.prompt + tuple(
            EditedToken(token, stand_in.edits) if isinstance(stand_in, EditedToken) else token
            for token, stand_in in later
        )
        (expected,) = run_pass(module, [whole], TokenEdits(layout, whole).before({}))
        # The prompt's own states give the spread by which an error is judged.
        found = torch.cat([expected[: len(start.prompt) - 1], written.states.to(expected)])
        require_same_states(module, layout, whole, found, expected)


def _way_of(batch: PromptBatch) -> _Way:
    """The first that has all the shortcuts which it takes."""
    if batch.n_last < batch.length:
        return _Way.OPENINGS
    if len(batch.starts) > 1:
        return _Way.PADDING if any(batch.n_pads) else _Way.BATCHES
    return _Way.CACHE if batch.uses_cache else _Way.PLAIN


def _telling_rows(batch: PromptBatch) -> Iterator[tuple[str, int, int]]:
    """The rows that ask most of the model: what each asks, its number, and how much it asks."""
    yield "length", 0, batch.length
    yield "padding", len(batch.starts) - 1, batch.n_pads[-1]
    openings = batch.openings.without_last(batch.n_last)
    if continued := [each for each in openings if 0 < each.n_known < each.length]:
        longest = max(continued, key=lambda each: each.length)
        yield "a pass after another's opening", longest.row, longest.length
