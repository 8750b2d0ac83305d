"""Points in a forward pass, and how to step in at each to read or replace its activation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from gps_metrics.engine.anatomy.attention_function import Attend, eager_function, wrap_attention
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.request import Prompt, Unsupported

# Is given an activation as [prompt, token, feature], and returns the one to go on with.
Hook = Callable[[Tensor], Tensor]


class PassShape(NamedTuple):
    """How many prompts and tokens a pass computes, after how many tokens of a key-value cache.

    For flows, `seen` has each row's tokens: the cached ones, and then those that are computed.
    """

    prompts: int
    tokens: int
    cached: int = 0
    seen: Sequence[Prompt] = ()


class Point(ABC):
    """A place that a forward pass goes through once."""

    # Only eager attention shows its queries, keys, values and weights.
    needs_eager_attention = False

    @abstractmethod
    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        """Have `hook` see this point in a pass of that shape, until `temporary` ends."""


def first_tensor(output: Any) -> Any:
    """A module's main output. Some return it alone, and some before other things."""
    return output[0] if isinstance(output, tuple | list) else output


def _by_token(hook: Hook, activation: Tensor, shape: PassShape, batch_axis: int) -> Tensor:
    """Show `hook` all that a token has as one row, also where there are several streams."""
    axes = (batch_axis, batch_axis + 1)
    batch_first = activation.movedim(axes, (0, 1))
    is_flattened = activation.ndim == 2 and len(activation) == shape.prompts * shape.tokens
    if not is_flattened and batch_first.shape[:2] != (shape.prompts, shape.tokens):
        raise Unsupported("its activations do not have one row for each token of a prompt")
    hooked = hook(batch_first.reshape(shape.prompts, shape.tokens, -1))
    return hooked.reshape(batch_first.shape).movedim((0, 1), axes)


@dataclass(frozen=True)
class Input(Point):
    """A module's input, before the user's own hooks see it."""

    module: nn.Module
    batch_axis: int = 0

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        def torch_hook(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            if not inputs:
                raise Unsupported(f"its {type(self.module).__name__} takes its input by name")
            return _by_token(hook, inputs[0], shape, self.batch_axis), *inputs[1:]

        temporary.pre_hook(self.module, torch_hook, first=True)


@dataclass(frozen=True)
class Output(Point):
    """A module's output, after the user's own hooks."""

    module: nn.Module
    batch_axis: int = 0

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        def torch_hook(_: nn.Module, __: Any, output: Any) -> Any:
            if hasattr(output, "_fields"):
                raise Unsupported("its layers hand on several streams as separate tensors")
            hooked = _by_token(hook, first_tensor(output), shape, self.batch_axis)
            return hooked if isinstance(output, Tensor) else type(output)([hooked, *output[1:]])

        temporary.hook(self.module, torch_hook)


@dataclass(frozen=True)
class AttentionWeights(Point):
    """What an attention module returns beside its output: for each query, head after head."""

    attention: nn.Module
    n_heads: int
    needs_eager_attention = True

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        expected = (shape.prompts, self.n_heads, shape.tokens, shape.cached + shape.tokens)

        def torch_hook(_: nn.Module, __: Any, output: Any) -> None:
            weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
            if getattr(weights, "shape", None) != expected or weights is None:
                raise Unsupported("its attention does not return a weight for each query and key")
            hook(weights.transpose(1, 2).flatten(2))

        temporary.hook(self.attention, torch_hook)


@dataclass(frozen=True)
class AttentionArgument(Point):
    """The queries (0), keys (1) or values (2) that a layer hands to its attention function.

    Heads that share keys and values each get a copy, so that an edit is one head's alone.
    """

    attention: nn.Module
    argument: int
    needs_eager_attention = True

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        if eager_function(self.attention) is None:
            raise Unsupported("its attention does not hand on its queries, keys and values")

        def attend_hooked(attend: Attend, caller: nn.Module, *args: Any, **options: Any) -> Any:
            n_heads = args[0].shape[1]
            # Each is [prompt, head, token, feature].
            by_head = [each.repeat_interleave(n_heads // each.shape[1], dim=1) for each in args[:3]]
            by_head[self.argument] = self._hooked(hook, by_head[self.argument], shape)
            with Temporary() as ungrouped:
                ungrouped.set(caller, "num_key_value_groups", 1)
                return attend(caller, *by_head, *args[3:], **options)

        wrap_attention(temporary, self.attention, attend_hooked)

    def _hooked(self, hook: Hook, by_head: Tensor, shape: PassShape) -> Tensor:
        # A sliding layer's cache has dropped the keys that are out of its window.
        n_cached = min(shape.cached, by_head.shape[2] - shape.tokens)
        by_token = by_head.transpose(1, 2).contiguous()
        by_token[:, n_cached:] = _by_token(hook, by_token[:, n_cached:], shape, 0).clone()
        return by_token.transpose(1, 2)
