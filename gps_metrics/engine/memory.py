"""What bounds an executor's memory: the tokens that it runs at once, and the passes it keeps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from gps_metrics.engine.request import Needs

# A CPU gains nothing from more tokens than it takes to keep the matrix products busy.
CPU_TOKENS = 512
GPU_TOKENS = 2048
# A backward pass keeps every activation of its tokens.
_TOKENS_WITH_GRADIENTS = 256
# A pass by edges keeps every source's output besides.
TOKENS_WITH_EDGES = 128
# CUDA's libraries allocate outside torch, and their failures come as a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED")


class UnpatchedPass(Protocol):
    """The activations of some tokens."""

    @property
    def n_tokens(self) -> int: ...


Kind = TypeVar("Kind", bound=UnpatchedPass)


class Memory:
    """How many tokens run at once, and the unpatched passes that were used most recently.

    Passes are kept only while `tokens_to_keep` is above 0, and the latest whatever its size.
    """

    def __init__(self, module: Any) -> None:
        embeddings = module.get_input_embeddings().weight
        # In a very narrow model, attention outweighs the products sooner.
        on_cpu = min(CPU_TOKENS, 3 * embeddings.shape[1])
        self._most_at_once = on_cpu if embeddings.device.type == "cpu" else GPU_TOKENS
        self.tokens_at_once = self._most_at_once
        self.tokens_to_keep = 0
        self._passes: list[UnpatchedPass] = []  # the latest first
        self._state_of_model: object = None
        # Once glibc has freed a block this large, it reuses smaller ones and maps no fresh pages.
        torch.empty(31 << 20, dtype=torch.uint8)

    def tokens_for(self, needs: Needs, that_fit: float = math.inf) -> int:
        """How many tokens a pass with edits may compute. Every `shrink` halves it."""
        by_gradients = _TOKENS_WITH_GRADIENTS if needs.gradients else math.inf
        by_edges = TOKENS_WITH_EDGES if needs.edges else math.inf
        at_first = min(self._most_at_once, by_gradients, by_edges, that_fit)
        return max(1, int(at_first * self.tokens_at_once / self._most_at_once))

    def drop_unless(self, state_of_model: object) -> None:
        """Drop the passes, unless they are of a model in this state."""
        if state_of_model != self._state_of_model:
            self._passes, self._state_of_model = [], state_of_model

    def mark_unrepeatable(self) -> None:
        """Keep the passes for now, but not through the next `drop_unless`."""
        self._state_of_model = object()

    def passes(self, kind: type[Kind]) -> list[Kind]:
        """The kept passes of one executor."""
        return [kept for kept in self._passes if isinstance(kept, kind)]

    def keep(self, used: UnpatchedPass) -> None:
        """Add a pass, or mark it as the latest."""
        if self.tokens_to_keep:
            self._passes = [used, *(kept for kept in self._passes if kept is not used)]

    def make_room(self, n_tokens: int) -> None:
        """Drop the oldest passes before a new one is computed, so that both are never held."""
        room = self.tokens_to_keep - n_tokens
        while self._passes and sum(kept.n_tokens for kept in self._passes) > room:
            self._passes.pop()

    def forget(self) -> None:
        """Drop every pass, and keep no more."""
        self.tokens_to_keep, self._passes = 0, []
        self.mark_unrepeatable()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within this block no pass is used, kept or dropped."""
        kept = self.tokens_to_keep, self._passes
        self.tokens_to_keep, self._passes = 0, []
        try:
            yield
        finally:
            self.tokens_to_keep, self._passes = kept

    def shrink(self) -> bool:
        """Need less from now on: keep no passes, or else run half as many tokens at once.

        False if there is no less to need.
        """
        if self.tokens_to_keep:
            self.forget()
            return True
        # Where no size helps, the size was not the trouble, and later work should not crawl for it.
        halved = self.tokens_at_once // 2
        self.tokens_at_once = halved or self._most_at_once
        return halved > 0


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch, or one of CUDA's libraries, failed to allocate."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def free_bytes(gpu: torch.device) -> int:
    """What a CUDA GPU has left for us. Another kind of device is taken to have nothing."""
    if gpu.type != "cuda":
        return 0
    try:
        kept_by_torch = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        return torch.cuda.mem_get_info(gpu)[0] + kept_by_torch
    except RuntimeError:  # so full, or so exclusively another's, that it cannot even be asked
        return 0
