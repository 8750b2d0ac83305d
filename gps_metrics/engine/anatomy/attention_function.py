"""Stepping in between one attention module and its attention function.

A module looks that function up in transformers' registry, by a name in its config. So it is lent a
config that names ours, and no other layer or model notices.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from transformers import AttentionInterface

from gps_metrics.engine.anatomy.temporary import Temporary

# Takes the calling module, queries, keys, values and a mask. Gives the output and the weights.
Attend = Callable[..., Any]


class _OurName(str):
    """Some layers also ask whether their kernel is "eager", and build their masks by the answer."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("eager", str(self))

    def __ne__(self, other: object) -> bool:
        return not self == other


class _LentConfig:
    _attn_implementation = _OurName("gps_metrics")

    def __init__(self, config: Any, attend: Attend) -> None:
        self._config, self.attend = config, attend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _attend_as_lent(caller: Any, *args: Any, **options: Any) -> Any:
    return caller.config.attend(caller, *args, **options)


AttentionInterface.register(str(_LentConfig._attn_implementation), _attend_as_lent)


def eager_function(attention: nn.Module) -> Attend | None:
    """The attention function of its family, if that has one."""
    return getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)


def wrap_attention(temporary: Temporary, attention: nn.Module, wrapper: Attend) -> None:
    """Have the module call `wrapper(attend, caller, ...)` in place of `attend(caller, ...)`."""
    for part in attention.modules():
        if (config := vars(part).get("config")) is not None:
            is_lent = isinstance(config, _LentConfig)
            attend = config.attend if is_lent else eager_function(attention)
            temporary.set(part, "config", _LentConfig(config, partial(wrapper, attend)))
