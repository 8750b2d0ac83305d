"""Continuing many prompts, in the fastest way that gives what plain passes give.

Some families misread padding on the left, and some go on wrongly from their own cache. So two texts
of each batch are read again by a plain pass, and if that differs, the next way is tried.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from textwrap import shorten

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.batching import split
from gps_metrics.engine.executors.checked import Executors
from gps_metrics.engine.executors.general.executor import is_opaque
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.generation.batch import Batch, Start, Written
from gps_metrics.engine.generation.choosing import Decoding
from gps_metrics.engine.memory import is_out_of_memory
from gps_metrics.engine.request import EditedToken, Needs, Progress, Unsupported

GENERATION = "generation"
# A step computes one token of each row, so a batch may have this many passes' worth of tokens.
_PASSES_IN_A_BATCH = 8


class _Way(IntEnum):
    PADDED = auto()
    EQUAL_LENGTHS = auto()
    ALONE = auto()
    ALONE_WITHOUT_CACHE = auto()


_WHY_SLOWER = {
    _Way.EQUAL_LENGTHS: "only prompts of one length ran together, since it misreads padding",
    _Way.ALONE: "one prompt ran at a time, since it has hooks or misreads a batch",
    _Way.ALONE_WITHOUT_CACHE: "each token took a whole pass, since it misreads its own cache",
}


class Continuer:
    """`edited` are the sites of the model's edits. `ends` are the tokens that end a text."""

    def __init__(self, backend: Backend, edited: Sequence[Site], decoding: Decoding) -> None:
        self._backend, self._edited, self._decoding = backend, edited, decoding
        self._way = _Way.ALONE if is_opaque(backend.module) else _Way.PADDED
        self.ends = backend.ends

    def continued(self, starts: Sequence[Start], progress: Progress) -> list[list[int]]:
        """Each one's new tokens, of which the last may be one of the `ends`."""
        done: dict[Start, list[int]] = {}

        def work(executors: Executors) -> None:
            while left := [start for start in starts if start not in done]:
                batch = self._next_batch(left)
                if (written := self._attempt(executors, batch)) is None:
                    self._way = _Way(self._way + 1)
                    continue
                done.update(zip(batch, (each.tokens for each in written), strict=True))
                progress(len(batch))

        prompts = [start.prompt for start in starts]
        self._backend.runner.run_module(prompts, Needs(self._edited), work)
        ran = self._backend.runner.ran
        ran[GENERATION] = _WHY_SLOWER.get(self._way, ran.get(GENERATION))
        return [done[start] for start in starts]

    def _next_batch(self, left: Sequence[Start]) -> list[Start]:
        """From the longest prompt down."""
        by_length = sorted(left, key=lambda start: -len(start.prompt))
        longest = len(by_length[0].prompt)
        if self._way >= _Way.ALONE:
            return by_length[:1]
        if self._way == _Way.EQUAL_LENGTHS:
            by_length = [start for start in by_length if len(start.prompt) == longest]
        most_tokens = _PASSES_IN_A_BATCH * self._backend.runner.memory.tokens_at_once
        return next(split(by_length, most_tokens, lambda *_: longest + self._decoding.max_tokens))

    def _attempt(self, executors: Executors, starts: Sequence[Start]) -> list[Written] | None:
        """None if the present way does not serve."""
        uses_cache = self._way < _Way.ALONE_WITHOUT_CACHE
        batch = Batch(self._backend.module, executors.layout, starts, uses_cache)
        try:
            written = batch.generate(self._decoding, self.ends)
        except CircuitError:
            # The logits are NaN. Padding can make them so, as in a row that is all masked.
            if self._way == _Way.PADDED:
                return None
            raise
        except Exception as error:  # an unknown model may break in any way
            if is_out_of_memory(error):
                raise
            if uses_cache:
                return None
            fact = shorten(str(error).strip().partition("\n")[0], 200).rstrip(".")
            raise Unsupported(f"transformers cannot generate with it ({fact})") from error
        # The least padded, and the most.
        checked = {0, len(starts) - 1} if uses_cache else ()
        is_right = all(self._is_as_plain(executors, starts[n], written[n]) for n in checked)
        return written if is_right else None

    def _is_as_plain(self, executors: Executors, start: Start, written: Written) -> bool:
        later = zip(written.tokens[:-1], start.later, strict=False)
        whole = start.prompt + tuple(
            EditedToken(token, stand_in.edits) if isinstance(stand_in, EditedToken) else token
            for token, stand_in in later
        )
        visits = TokenEdits(executors.layout, whole).before({})
        (expected,) = run_pass(self._backend.module, [whole], visits)
        # The prompt's own states give the spread by which an error is judged.
        found = torch.cat([expected[: len(start.prompt) - 1], written.states.to(expected)])
        return executors.trials.are_close(found, expected, whole)
