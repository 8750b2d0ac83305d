"""What the user has attached to a model: hooks, and functions and modules of their own."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gps_metrics.engine.anatomy.temporary import Temporary

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
# Their hooks are part of the model: those that transformers leaves behind once it has been asked
# for hidden states, and those with which a quantiser unpacks weights or rounds activations.
_LIBRARIES = ("transformers.utils.output_capturing", "compressed_tensors.", "optimum.quanto.")


def _hook_ids(part: nn.Module) -> list[int]:
    hooks = [*part._forward_pre_hooks.items(), *part._forward_hooks.items()]
    return [number for number, hook in hooks if _is_users(hook)]


def _is_users(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", None)).startswith(_LIBRARIES)


def has_hooks(part: nn.Module) -> bool:
    """Whether the user has a forward hook or pre-hook on this very module."""
    return bool(_hook_ids(part))


def has_own_forward(part: nn.Module) -> bool:
    """Whether the user has replaced its `forward`, before or after accelerate spread the model."""
    return _own_forward(part) is not None


def _own_forward(part: nn.Module) -> Any:
    forward = vars(part).get("forward")
    # accelerate wraps the one that it finds, in order to move its inputs.
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        forward = part._old_forward
    is_its_classes = forward == MethodType(type(part).forward, part)
    return None if is_its_classes else forward


def hooks_in(module: nn.Module) -> dict[str, list[object]]:
    """The parts that have something of the user's, by name, with what tells it from another."""
    by_part: dict[str, list[object]] = {}
    for name, part in module.named_modules():
        own_forward = [_own_forward(part)] if has_own_forward(part) else []
        if attached := [*_hook_ids(part), *own_forward]:
            by_part[name] = attached
    return by_part


def users_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Its outermost parts whose classes are from neither torch nor transformers."""
    for part in module.children():
        is_known = type(part).__module__.startswith(("torch.", "transformers"))
        yield from users_modules(part) if is_known else [part]


def has_own_attention(module: Any) -> bool:
    """Whether it runs an attention function from outside transformers, under any name."""
    kernel = module.config.get_text_config()._attn_implementation
    family = sys.modules.get(type(module.get_decoder()).__module__)
    function = ALL_ATTENTION_FUNCTIONS.get(kernel, getattr(family, "eager_attention_forward", None))
    if function is None:
        return False
    function = function.func if isinstance(function, partial) else function
    # `functools.wraps` copies a function's module, but not the globals of the file that it is in.
    home, file = getattr(function, "__module__", ""), getattr(function, "__globals__", {})
    is_in_a_library = str(file.get("__name__")).startswith(("transformers", "torch."))
    return not (str(home).startswith("transformers") and is_in_a_library)


def first_hooked_part(module: Any) -> str | None:
    """The name of a hooked part that runs before the unembedding, if there is one."""
    for_all = nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks
    if for_all:
        return "every module"
    if has_own_attention(module):
        return "its attention"
    outside = module, module.get_output_embeddings()
    inside = (name for name in hooks_in(module) if module.get_submodule(name) not in outside)
    return next(inside, None)


def first_users_part(module: Any) -> str | None:
    """`first_hooked_part`, or else a module of the user's among its layers.

    Either may treat a token by its place in the pass, in ways that no short trial is sure to meet.
    """
    if hooked := first_hooked_part(module):
        return hooked
    kinds = map(type, users_modules(module.get_decoder()))
    own = (kind for kind in kinds if not kind.__module__.startswith("peft."))  # it goes by token
    return next((f"its {kind.__name__}" for kind in own), None)


@contextmanager
def hooks_set_aside(module: nn.Module) -> Iterator[None]:
    """Run without the user's hooks, which may suit only their prompts, or keep what they see."""
    with Temporary() as temporary:
        for part in filter(has_hooks, module.modules()):
            for table in _HOOK_TABLES:
                kept = {n: hook for n, hook in vars(part)[table].items() if not _is_users(hook)}
                temporary.set(part, table, OrderedDict(kept))
        yield
