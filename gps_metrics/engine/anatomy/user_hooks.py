"""What the user has attached to a model: hooks, and `forward` methods of their own."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import nn

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def _hook_ids(part: nn.Module) -> list[int]:
    """Without those that transformers leaves behind once it has been asked for hidden states."""
    hooks = [*part._forward_pre_hooks.items(), *part._forward_hooks.items()]
    return [number for number, hook in hooks if not _is_transformers_own(hook)]


def _is_transformers_own(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def has_hooks(part: nn.Module) -> bool:
    """Whether the user has a forward hook or pre-hook on this very module."""
    return bool(_hook_ids(part))


def has_own_forward(part: nn.Module) -> bool:
    """Whether the user has replaced its `forward`. accelerate's replacement only moves inputs."""
    return "forward" in vars(part) and not hasattr(part, "_hf_hook")


def hooks_in(module: nn.Module) -> dict[str, list[object]]:
    """The parts that have something of the user's, by name, with what tells it from another."""
    found: dict[str, list[object]] = {}
    for name, part in module.named_modules():
        own_forward = [part.forward] if has_own_forward(part) else []
        if attached := [*_hook_ids(part), *own_forward]:
            found[name] = attached
    return found


def first_hooked_part(module: Any) -> str | None:
    """The name of a hooked part that runs before the unembedding, if there is one."""
    for_all = nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks
    if for_all:
        return "every module"
    outside = module, module.get_output_embeddings()
    inside = (name for name in hooks_in(module) if module.get_submodule(name) not in outside)
    return next(inside, None)


@contextmanager
def hooks_set_aside(module: nn.Module) -> Iterator[None]:
    """Run without the user's hooks, which may suit only their prompts, or keep what they see."""
    with ExitStack() as undo:
        for part in filter(has_hooks, module.modules()):
            for table in _HOOK_TABLES:
                undo.enter_context(mock.patch.object(part, table, OrderedDict()))
        yield
