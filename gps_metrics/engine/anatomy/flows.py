"""What heads carry from some of a prompt's tokens: those that are marked as being of a `source`.

A head's output at the token t is Σ over keys s of weight(t, s) * value(s). A flow is the part of
that sum whose keys are the source's, so a head's flows add up to it. Its pattern is the
weights in that sum.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.data.sites import Position
from gps_metrics.engine.anatomy.attention_function import Attend, eager_function, wrap_attention
from gps_metrics.engine.anatomy.points import Hook, PassShape, Point
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Unsupported, sources_of

ALL_BLOCKED = "every token that a head can see would be blocked"


def _require_weights(weights: Tensor | None, values: Tensor) -> None:
    if weights is None or weights.shape[3] != values.shape[2]:
        raise Unsupported("its attention does not return a weight for each query and key")


def _weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """[prompt, token, head * feature], of `values` of [prompt, head or group, key, feature]."""
    by_group = weights.unflatten(1, (values.shape[1], -1))
    return (by_group @ values[:, :, None]).flatten(1, 2).transpose(1, 2).flatten(2)


def with_n_keys(patterns: Tensor, n_heads: int, n_keys: int) -> Tensor:
    """[..., head * key], with each head's weights cut, or filled up with zeros, to so many."""
    by_head = patterns.unflatten(-1, (n_heads, -1))
    return nn.functional.pad(by_head, (0, n_keys - by_head.shape[-1])).flatten(-2)


@dataclass(frozen=True)
class _InFunction(Point):
    attention: nn.Module
    needs_eager_attention = True

    def _require_function(self) -> None:
        if eager_function(self.attention) is None:
            raise Unsupported("its attention does not hand on its queries, keys and values")


class Weighted(_InFunction):
    """For each query, the weights of head after head. A change to them changes those heads."""

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        def attend_hooked(attend: Attend, caller: nn.Module, *args: Any, **options: Any) -> Any:
            output, weights = attend(caller, *args, **options)
            _require_weights(weights, values := args[2])
            if weights.shape[2:] != (shape.tokens, shape.tokens):
                raise Unsupported("its attention has other keys than one for each token")
            hooked = hook(weights.transpose(1, 2).flatten(2).clone())
            edited = hooked.unflatten(2, (-1, shape.tokens)).transpose(1, 2)
            return output + _weighted_sums(edited - weights, values).view(output.shape), edited

        self._require_function()
        wrap_attention(temporary, self.attention, attend_hooked)


@dataclass(frozen=True)
class _OfSource(_InFunction):
    source: Position

    def _is_source(self, shape: PassShape, keys: Tensor) -> Tensor:
        """[prompt, 1, 1, key], for `keys` of [prompt, head, key, feature]."""
        n_keys = keys.shape[2]
        if not shape.seen or n_keys > len(shape.seen[0]):
            raise Unsupported("its attention has other keys than one for each token")
        # A sliding layer's cache has dropped the first keys.
        marks = [[self.source in sources_of(each) for each in row[-n_keys:]] for row in shape.seen]
        return to_device(torch.tensor(marks), keys.device)[:, None, None]


class Carried(_OfSource):
    """Each head's flow from the source, side by side. A change to it is added to that head."""

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        def attend_hooked(attend: Attend, caller: nn.Module, *args: Any, **options: Any) -> Any:
            # They are [prompt, token, head, feature] and [prompt, head, token, key].
            output, weights = attend(caller, *args, **options)
            _require_weights(weights, values := args[2])
            flows = _weighted_sums(weights * self._is_source(shape, values), values)
            change = hook(flows.clone()) - flows
            return output + change.view(output.shape), weights

        self._require_function()
        wrap_attention(temporary, self.attention, attend_hooked)


class Masked(_OfSource):
    """A number for each head, which is 0. At 1, the source's keys are masked before the softmax."""

    def attach(self, temporary: Temporary, hook: Hook, shape: PassShape) -> None:
        def attend_hooked(attend: Attend, caller: nn.Module, *args: Any, **options: Any) -> Any:
            if len(args) != 4 or args[3] is None or not args[3].is_floating_point():
                raise Unsupported("its attention takes no mask that is added to the scores")
            queries, keys, values, mask = args
            switches = hook(queries.new_zeros(shape.prompts, shape.tokens, queries.shape[1]))
            is_blocked = (switches != 0).transpose(1, 2)[..., None] & self._is_source(shape, keys)
            masked = torch.finfo(mask.dtype).min
            mask = torch.where(is_blocked, masked, mask[..., : keys.shape[2]])
            # The softmax would then be spread over every key, those of later tokens too.
            if (is_blocked.any(dim=3) & (mask.amax(dim=3) <= masked)).any():
                raise Unsupported(ALL_BLOCKED)
            return attend(caller, queries, keys, values, mask, **options)

        self._require_function()
        wrap_attention(temporary, self.attention, attend_hooked)
