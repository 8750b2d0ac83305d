"""Continuing many prompts, in the fastest way that gives what plain passes give.

Some families misread padding on the left, and some go on wrongly from their own cache. So each
batch is a trial: two of its texts are read again by a plain pass, and if that differs, the next way
is taken. The general executor's trials cannot say this, since it pads on the right and never goes
on from a cache by one token.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.executors.checked import Executors
from gps_metrics.engine.executors.general.executor import needs_plain_passes
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.executors.trials import require_same_states, trying
from gps_metrics.engine.generation.batch import Decoding, PromptBatch, Start, Written
from gps_metrics.engine.request import EditedToken, Needs, Progress, Unsupported

GENERATION = "generation"
# A step computes one token of each row, so a batch may have this many passes' worth of tokens.
_PASSES_IN_A_BATCH = 8


class _Way(NamedTuple):
    """Which prompts share a batch, and whether each step goes on from the model's cache."""

    shares: Literal["any", "equally long", "none"]
    uses_cache: bool
    why_slower: str | None = None


# The fastest first. Each is the best for some family: Llama, BART, RWKV and RoBERTa, in turn.
_WAYS = (
    _Way("any", True),
    _Way(
        "equally long", True, "only prompts of one length ran together, since it misreads padding"
    ),
    _Way("none", True, "one prompt ran at a time, since it has hooks or misreads a batch"),
    _Way("none", False, "each token took a whole pass, since it misreads its own cache"),
)


class Continuer:
    """`edited` are the sites of the model's edits."""

    def __init__(self, backend: Backend, edited: Sequence[Site], decoding: Decoding) -> None:
        self._backend, self._edited, self._decoding = backend, edited, decoding
        may_share = not needs_plain_passes(backend.module)
        # Those that have not failed.
        self._ways = [way for way in _WAYS if may_share or way.shares == "none"]

    def continued(self, starts: Sequence[Start], progress: Progress) -> list[list[int]]:
        """Each one's new tokens, of which the last may be one that ends a text."""
        done: dict[Start, list[int]] = {}

        def work(executors: Executors) -> None:
            while left := [start for start in starts if start not in done]:
                way = self._ways[0]
                batch = self._next_batch(left, way)
                try:
                    written = self._written(executors.layout, batch, way)
                except (Unsupported, CircuitError) as error:
                    # A NaN is the model's own, unless padding made it, in a row that is all masked.
                    is_nan = isinstance(error, CircuitError)
                    if len(self._ways) == 1 or (is_nan and way.shares != "any"):
                        raise
                    del self._ways[0]
                    continue
                done.update(zip(batch, (each.tokens for each in written), strict=True))
                progress(len(batch))

        runner = self._backend.runner
        runner.run_module([start.prompt for start in starts], Needs(self._edited), work)
        runner.ran[GENERATION] = self._ways[0].why_slower or runner.ran.get(GENERATION)
        return [done[start] for start in starts]

    def _next_batch(self, left: Sequence[Start], way: _Way) -> list[Start]:
        """From the longest prompt down."""
        by_length = sorted(left, key=lambda start: -len(start.prompt))
        longest = len(by_length[0].prompt)
        if way.shares == "none":
            return by_length[:1]
        if way.shares == "equally long":
            by_length = [start for start in by_length if len(start.prompt) == longest]
        most_tokens = _PASSES_IN_A_BATCH * self._backend.runner.memory.tokens_at_once
        return next(split_evenly(by_length, most_tokens, longest + self._decoding.max_tokens))

    def _written(self, layout: Layout, starts: Sequence[Start], way: _Way) -> list[Written]:
        """It raises `Unsupported` if that way does not give what plain passes give."""
        batch = PromptBatch(self._backend.module, layout, starts, way.uses_cache)
        with trying("transformers cannot generate with it"):
            written = batch.generate(self._decoding, self._backend.ends)
        least_and_most_padded = {0, len(starts) - 1}
        for row in least_and_most_padded if way.uses_cache else ():
            self._require_as_plain(layout, starts[row], written[row])
        return written

    def _require_as_plain(self, layout: Layout, start: Start, written: Written) -> None:
        module, later = self._backend.module, zip(written.tokens[:-1], start.later, strict=False)
        whole = start.prompt + tuple(
            EditedToken(token, stand_in.edits) if isinstance(stand_in, EditedToken) else token
            for token, stand_in in later
        )
        (expected,) = run_pass(module, [whole], TokenEdits(layout, whole).before({}))
        # The prompt's own states give the spread by which an error is judged.
        found = torch.cat([expected[: len(start.prompt) - 1], written.states.to(expected)])
        require_same_states(module, layout, whole, found, expected)
