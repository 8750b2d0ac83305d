"""Running a model's own layers on a pack: any tokens of any prompts, side by side in one row.

A layer learns where a token stands only from its arguments (rope, mask, position ids). So we
capture the arguments that the model itself gives each layer, and gather their rows by position.

A layer runs in two halves. Only the first, up to the heads' outputs, lets tokens see each other. So
the second can be run on just the tokens that need it, and alone where the heads are known.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from gps_metrics.engine.anatomy.architecture import Block, final_norm
from gps_metrics.engine.anatomy.attention_function import eager_function, wrap_attention
from gps_metrics.engine.anatomy.layout import Stage
from gps_metrics.engine.anatomy.points import PassShape, first_tensor
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.executors.packed.tiles import Tiles
from gps_metrics.engine.executors.passes import Hooks, hooking, run_until
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Prompt, Unsupported

# Prompts are embedded a few at a time, since the model also builds a mask for each.
_TOKENS_EMBEDDED_AT_ONCE = 2048
# Tiles share keys, whose gradients other devices would sum in an order that does not repeat.
_SUMS_IN_ORDER = ("cpu",)


class LayerArguments(NamedTuple):
    """What a layer is called with, beside its input."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    def run(self, layer: nn.Module, hidden: Tensor) -> Any:
        """Call the layer on one row of tokens."""
        return layer(hidden[None], *self.positional, **self.named)


class Decoder:
    """A model's layers, and how the model calls them."""

    def __init__(self, module: Any, blocks: Sequence[Block]) -> None:
        for number, block in enumerate(blocks):
            own_parts = list(block.attention.children()) if block.attention else []
            if block.output_projection not in own_parts:
                raise Unsupported(f"layer {number} is not one of plain attention")
        self.blocks, self.norm = blocks, final_norm(module)
        self._decoder = module.get_decoder()
        self._device = module.get_input_embeddings().weight.device
        outputs: list[Any] = []
        with Temporary() as temporary:
            temporary.hook(blocks[0].layer, lambda _, __, output: outputs.append(output))
            # Not one token: on CUDA, torch compiles a kernel for that product, with a C compiler.
            self._run([(0, 0)])
        self._returns_tuple = isinstance(outputs[0], tuple)
        self._require_positions_alone()

    def embed(self, prompts: Sequence[Prompt]) -> Iterator[Tensor]:
        """For each prompt, what enters the first layer."""
        length = max(map(len, prompts))
        for some in split_evenly(prompts, _TOKENS_EMBEDDED_AT_ONCE, size=length):
            run = partial(self._run, [prompt + (0,) * (length - len(prompt)) for prompt in some])
            yield from run_until(self.blocks[0].layer, run, {}, PassShape(len(some), length))

    def arguments(self, prompt: Prompt) -> list[LayerArguments]:
        """Each layer's arguments, from a pass that skips the layers."""
        captured: list[LayerArguments] = []

        def skip(hidden: Tensor, *positional: Any, **named: Any) -> Any:
            captured.append(LayerArguments(positional, named))
            return (hidden,) if self._returns_tuple else hidden

        with Temporary() as temporary:
            for block in self.blocks:
                temporary.set(block.layer, "forward", skip)
            self._run([prompt])
        return captured

    def _run(self, prompts: Sequence[Prompt]) -> None:
        tokens = to_device(torch.tensor(prompts), self._device)
        self._decoder(input_ids=tokens, past_key_values=DynamicCache(), use_cache=True)

    def _require_positions_alone(self) -> None:
        """One prompt's arguments serve all others, so they must not depend on its tokens."""
        one, other = (list(_leaves(self.arguments(prompt))) for prompt in [(1, 2, 3), (3, 1, 2)])
        for first, second in zip(one, other, strict=True):
            if isinstance(first, Tensor):
                is_same = first.equal(second)
            else:
                is_same = isinstance(first, Cache | int | float | str | None)
            if not is_same:
                raise Unsupported("its layers are given more than positions and a key-value cache")


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, LayerArguments):
        yield from _leaves((*nested.positional, *nested.named.values()))
    elif isinstance(nested, tuple | list):
        for part in nested:
            yield from _leaves(part)
    else:
        yield nested


class KeyValueCache:
    """Stands in for a layer's cache: it puts earlier tokens' keys and values before the pack's."""

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        self.keys, self.values = keys, values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys = torch.cat([self.keys, keys], dim=2)
            values = torch.cat([self.values, values], dim=2)
        self.keys, self.values = keys, values
        return keys, values


class Pack:
    """Tokens that go through layers together.

    `tokens` are the cached ones and then the pack's own, which have those `positions`.
    `visible[i, j]` says whether the pack's token i and token j of them all belong to one sequence.
    The model's own mask does the rest.
    """

    def __init__(
        self,
        arguments: list[LayerArguments],
        tokens: Sequence[int],
        positions: NDArray[np.int64],
        visible: NDArray[np.bool_],
    ) -> None:
        self._arguments, self.tokens = arguments, tuple(tokens)
        self._positions, self._visible = torch.from_numpy(positions), torch.from_numpy(visible)
        self.n_cached = len(positions) - len(visible)
        self.tiles = Tiles(visible)
        self._gathered: dict[int, Tensor] = {}

    def arguments(self, layer: int, n_tokens: int, cache: KeyValueCache) -> LayerArguments:
        """A layer's arguments for the pack's first `n_tokens` tokens."""
        positional, named = self._arguments[layer]
        adapt = partial(self._adapt, n_tokens=n_tokens, cache=cache)
        return LayerArguments(
            adapt(positional), {name: adapt(value) for name, value in named.items()}
        )

    def _adapt(self, argument: Any, n_tokens: int, cache: KeyValueCache) -> Any:
        if isinstance(argument, Cache):
            return cache
        if isinstance(argument, tuple):
            return tuple(self._adapt(part, n_tokens, cache) for part in argument)
        if not isinstance(argument, Tensor):
            return argument
        # Layers of one kind share their arguments, so each is gathered once.
        if id(argument) not in self._gathered:
            self._gathered[id(argument)] = self._gather(argument)
        gathered = self._gathered[id(argument)]
        if argument.ndim == 4:
            return gathered[:, :, :n_tokens, : self.n_cached + n_tokens]
        return gathered[:n_tokens] if argument.ndim == 1 else gathered[:, :n_tokens]

    def _gather(self, argument: Tensor) -> Tensor:
        keys = to_device(self._positions, argument.device)
        queries = keys[self.n_cached :]
        if argument.ndim < 4:
            return argument[queries] if argument.ndim == 1 else argument[:1, queries]
        if not argument.is_floating_point():
            raise Unsupported("its attention mask is not additive")
        mask = argument[:1].index_select(2, queries).index_select(3, keys)
        return mask.masked_fill(~to_device(self._visible, mask.device), torch.finfo(mask.dtype).min)


def up_to_heads(
    block: Any, hidden: Tensor, arguments: LayerArguments, hooks: Hooks, pack: Pack
) -> Tensor:
    """The heads' outputs, side by side, given the layer's input for the pack's first tokens."""
    run_layer = partial(arguments.run, block.layer, hidden)
    shape = PassShape(1, len(hidden), pack.n_cached, [pack.tokens[: pack.n_cached + len(hidden)]])
    may_tile = not torch.is_grad_enabled() or hidden.device.type in _SUMS_IN_ORDER
    may_tile &= all(place.stage != Stage.FLOWS for place in hooks)  # which need all the weights
    with Temporary() as temporary:
        if may_tile and eager_function(block.attention) and len(hidden) > pack.tiles.size:
            wrap_attention(temporary, block.attention, pack.tiles.attend)
        return run_until(block.output_projection, run_layer, hooks, shape)[0]


def from_heads(
    block: Any, hidden: Tensor, heads: Tensor, arguments: LayerArguments, hooks: Hooks
) -> Tensor:
    """The layer's output, given its input and its heads' outputs."""

    def project(*_: Any, **__: Any) -> tuple[Tensor, None]:
        return block.output_projection(heads[None]), None

    with Temporary() as temporary, hooking(hooks, PassShape(1, len(hidden))):
        temporary.set(block.attention, "forward", project)
        return first_tensor(arguments.run(block.layer, hidden))[0]
