"""The memory budget: how many tokens run at once, and how much is kept between runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.request import Needs

# A CPU gains nothing from more tokens than it takes to keep the matrix products busy.
CPU_TOKENS = 512
GPU_TOKENS = 2048
# A backward pass keeps every activation of its tokens.
_TOKENS_WITH_GRADIENTS = 256
# A pass by edges keeps every source's output besides.
TOKENS_WITH_EDGES = 128
# Those outputs, in float32. A token's are 0.5 MB in GPT-2, 6.5 in a 1.7B model and 44 in 27b.
# With their gradients, those of a whole step of a search just fit beside 27b on a card of 80 GB.
_BYTES_OF_SOURCES = 6e9
# What an experiment of many steps keeps between them, so as to compute it only once.
BYTES_TO_KEEP = 1.2e9
# A kept token has this many rows in each layer: its keys, values, heads and output.
_ROWS_IN_A_LAYER = 4
# A large model keeps this many tokens though they take more, or a search would redo every prefix.
_FEWEST_TOKENS_KEPT = 2400
# And a cache holds this many passes' worth.
_FEWEST_PASSES_CACHED = 8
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
        self._module, embeddings = module, module.get_input_embeddings().weight
        self._most_at_once = CPU_TOKENS if embeddings.device.type == "cpu" else GPU_TOKENS
        self.tokens_at_once = self._most_at_once
        self.tokens_to_keep = 0
        self._passes: list[UnpatchedPass] = []  # the latest first
        # Once glibc has freed a block this large, it reuses smaller ones and maps no fresh pages.
        torch.empty(31 << 20, dtype=torch.uint8)

    def tokens_for(self, needs: Needs, n_sources: int = 0) -> int:
        """How many tokens a pass with edits may compute. Every `shrink` halves it.

        A pass by edges keeps the outputs of `n_sources`.
        """
        limits = [self._most_at_once]
        if needs.gradients:
            limits.append(_TOKENS_WITH_GRADIENTS)
        if needs.edges:
            limits.append(TOKENS_WITH_EDGES)
        if n_sources:
            width = self._module.get_input_embeddings().weight.shape[1]
            limits.append(int(_BYTES_OF_SOURCES / (n_sources * width * torch.float32.itemsize)))
        return max(1, min(limits) * self.tokens_at_once // self._most_at_once)

    @property
    def tokens_in_budget(self) -> int:
        """How many tokens of unpatched passes an experiment of many steps may keep."""
        row = self._module.get_input_embeddings().weight[0]
        bytes_of_a_token = _ROWS_IN_A_LAYER * len(blocks_of(self._module)) * row.nbytes
        return max(_FEWEST_TOKENS_KEPT, int(BYTES_TO_KEEP / bytes_of_a_token))

    @property
    def tokens_in_a_cache(self) -> int:
        """How many tokens' keys and values a batch may hold. Every `shrink` halves it."""
        config: Any = vars(self._module.config.get_text_config())
        n_heads, n_keys = config.get("num_attention_heads"), config.get("num_key_value_heads")
        are_given = isinstance(n_heads, int) and isinstance(n_keys, int) and n_keys > 0
        n_sharing = n_heads // n_keys if are_given else 1
        in_budget = self.tokens_in_budget * n_sharing * _ROWS_IN_A_LAYER // 2
        most = max(in_budget, _FEWEST_PASSES_CACHED * self._most_at_once)
        return most * self.tokens_at_once // self._most_at_once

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

    def drop_passes(self) -> None:
        """Drop those that there are, and go on keeping new ones."""
        self._passes = []

    def forget(self) -> None:
        """Drop every pass, and keep no more."""
        self.tokens_to_keep, self._passes = 0, []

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
