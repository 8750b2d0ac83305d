"""The general executor's passes: which prompts share one, and how it goes on from a cache."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.batching import grouped, split_evenly
from gps_metrics.engine.executors.passes import Hooks, run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Prompt, Unsupported

Member = TypeVar("Member")

# A pass costs about this share of a full one, however few tokens it has.
LEAST_COST = 1 / 8
# Prompts may be padded by this share of a full pass, all together, to share one.
_MOST_PADDING = 1 / 8
# Of the memory that a computed token takes, a cached one takes about this share.
CACHED_SHARE = 1 / 16
# A pass of one token takes a model's code for decoding, which no trial has seen.
FEWEST_TOKENS = 2
# The longest prompt that is better run in one pass than in pieces.
LONGEST_WHOLE = 2048
# Even a trial's short prompt then goes through the cache.
_FEWEST_PIECES = 3


class Prefixes:
    """The model's own cache, with a row for each of some equally long starts of prompts."""

    def __init__(self, prefixes: Sequence[Prompt], cache: Cache, kernel: str) -> None:
        self._row_of = {prefix: row for row, prefix in enumerate(prefixes)}
        self._cache, self.kernel = cache, kernel
        self.length = len(prefixes[0])
        self.n_tokens = len(prefixes) * self.length

    def __contains__(self, prefix: Prompt) -> bool:
        return prefix in self._row_of

    @property
    def recurrent_states(self) -> list[Tensor]:
        """What its layers of linear attention or Mamba have gathered from earlier tokens."""
        layers = getattr(self._cache, "layers", ())
        states = (s for layer in layers for s in getattr(layer, "recurrent_states", {}).values())
        return [state for state in states if state is not None]

    def cache_for(self, prompts: Sequence[Prompt], device: torch.device) -> Cache:
        """A copy for a pass to continue, with a row for each prompt."""
        # Keys and values are most of a cache, and `reorder_cache` copies them anyway.
        layers = getattr(self._cache, "layers", ())
        uncopied = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        cache = copy.deepcopy(self._cache, memo={id(each): each for each in uncopied})
        rows = torch.tensor([self._row_of[each[: self.length]] for each in prompts])
        cache.reorder_cache(cast(torch.LongTensor, to_device(rows, device)))
        return cache


@dataclass(frozen=True)
class Pass:
    """It computes the prompts' tokens `after` their prefixes, and pads them on the right."""

    module: Any
    prompts: Sequence[Prompt]
    after: Prefixes | None = None

    @property
    def start(self) -> int:
        """The index of the first token that it computes."""
        return self.after.length if self.after else 0

    @cached_property
    def rows(self) -> list[Prompt]:
        """The tokens that it computes."""
        return [each[self.start :] for each in self._padded]

    @cached_property
    def _padded(self) -> list[Prompt]:
        """Padding repeats a prompt's last token, without its edits."""
        length = max(map(len, self.prompts))
        return [each + (int(each[-1]),) * (length - len(each)) for each in self.prompts]

    def run(self, hooks: Hooks) -> None:
        """Hooks see the `rows` alone."""
        cache: Any = self._cache()
        if cache is not None:
            # Nothing will read the new state, and written over the old it would spoil a gradient.
            cache.update_recurrent_state = lambda state, *_, **__: state
        run_pass(self.module, self.rows, hooks, cache, self.start, seen=self._padded)

    def run_into_cache(self, hooks: Hooks, first_layer: nn.Module) -> Prefixes:
        """`run`, for equally long prompts that later passes continue."""
        # A pass ends before it returns its cache, so that is taken from a layer's arguments.
        with noting_arguments(first_layer) as arguments:
            run_pass(
                self.module,
                self.rows,
                hooks,
                self._cache(),
                self.start,
                use_cache=True,
                seen=self._padded,
            )
        if not (caches := [each for each in arguments.values() if isinstance(each, Cache)]):
            raise Unsupported("its layers are given no cache")
        return Prefixes(self.prompts, caches[0], kernel_of(self.module))

    def _cache(self) -> Cache | None:
        device = self.module.get_input_embeddings().weight.device
        return self.after.cache_for(self.prompts, device) if self.after else None


def final_states_in_pieces(
    module: Any, layout: Layout, prompt: Prompt, tokens_at_once: int
) -> Tensor:
    """[token, feature], from passes of a few tokens, each after a cache of those before.

    In one pass, masks and attention scores grow with the square of a prompt's length. Here only the
    cached keys and values grow, in proportion.
    """
    # The longer the prompt, the shorter its pieces, so that their scores take the same room.
    size = min(tokens_at_once * LONGEST_WHOLE // len(prompt), len(prompt) // _FEWEST_PIECES) or 1
    # Without a config it keeps every key, and leaves a sliding window to the model's mask. The
    # model's own would drop keys at a length that no trial of a short prompt reaches.
    cache, states = DynamicCache(), []
    for start in range(0, len(prompt), size):
        piece = prompt[start : start + size]
        edits = TokenEdits(layout, piece).before({})
        states.append(run_pass(module, [piece], edits, cache, start)[0])
    return torch.cat(states)


@contextmanager
def noting_arguments(layer: nn.Module) -> Iterator[dict[int | str, Any]]:
    """What the layer is called with within this block, by position or by name."""
    forward, arguments = layer.forward, dict[int | str, Any]()

    def noting(*args: Any, **options: Any) -> Any:
        arguments.update(enumerate(args), **options)
        return forward(*args, **options)

    with Temporary() as temporary:
        temporary.set(layer, "forward", noting)
        yield arguments


def kernel_of(module: Any) -> str:
    """The attention kernel that it runs with now. Two kernels round differently."""
    return module.config.get_text_config()._attn_implementation


def is_worth_a_pass(n_tokens_saved: float, memory: Memory) -> bool:
    """Whether a further pass pays, which spares the others so many tokens."""
    return n_tokens_saved > LEAST_COST * memory.tokens_at_once


def into_passes(
    members: Iterable[Member],
    length_of: Callable[[Member], int],
    start: int,
    most_tokens: int,
    memory: Memory,
    may_pad: Callable[[], bool],
) -> Iterator[list[Member]]:
    """Lists that can each be one pass, from the token `start` on. They keep the members' order.

    A pass computes `most_tokens` at most, and with its cache takes no more than a full plain one.
    """
    members = list(members)
    padded_to, longest = dict[int, int](), 0
    for alike in sorted(grouped(members, length_of), key=lambda each: -length_of(each[0])):
        length = length_of(alike[0])
        is_near = 0 < (longest - length) * len(alike) <= _MOST_PADDING * most_tokens
        fits_beside = 2 * (longest - start) <= most_tokens
        longest = padded_to[length] = longest if is_near and fits_beside and may_pad() else length
    for alike in grouped(members, lambda member: padded_to[length_of(member)]):
        n_computed = padded_to[length_of(alike[0])] - start
        n_that_fit = memory.tokens_at_once / (n_computed + CACHED_SHARE * start)
        yield from split_evenly(alike, int(min(most_tokens / n_computed, n_that_fit)), size=1)
