"""Changes to a model that last for a block, and are undone even if Ctrl-C comes at a bad moment.

An interrupt can come between a change and the note of how to undo it, or in the middle of undoing.
So here the note is made first, undoing twice does no harm, and a block that ends also ends any
inner one that was cut short. An outer block that changes nothing itself makes the rest safe.
"""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Self, TypeVar

from torch import nn


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Temporary] = []


_OPEN = _OpenBlocks()
# Hooks are put on a module that several models may share, and torch's switches are the process's.
# So whatever runs a module, or looks at its hooks, holds this. It is not taken by each block, since
# on a GPU a backward pass opens blocks in a thread of torch's while its caller waits.
ONE_THREAD = threading.RLock()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_one_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator: the function runs under that lock."""

    @wraps(function)
    def locked(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with ONE_THREAD:
            return function(*args, **options)

    return locked


class Temporary:
    """A `with` block's changes."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        _OPEN.blocks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        blocks = _OPEN.blocks
        while self in blocks:
            undos = blocks[-1]._undos
            while undos:
                undos[-1]()
                undos.pop()
            blocks.pop()

    def on_exit(self, undo: Callable[..., object], *args: object) -> None:
        """Note how to undo a change, before it is made. `undo(*args)` may be called twice."""
        self._undos.append(partial(undo, *args))

    def set(self, owner: object, name: str, value: object) -> None:
        """Give one object an attribute, in place of any that it or its class has."""
        attributes = vars(owner)
        if name in attributes:
            self.on_exit(attributes.__setitem__, name, attributes[name])
        else:
            self.on_exit(attributes.pop, name, None)
        attributes[name] = value

    def pre_hook(self, module: nn.Module, hook: Callable[..., Any], first: bool = False) -> None:
        """`register_forward_pre_hook`. With `first`, it comes before the hooks that are there."""
        self.on_exit(_remove, module._forward_pre_hooks, hook)
        module.register_forward_pre_hook(hook, prepend=first)

    def hook(self, module: nn.Module, hook: Callable[..., Any], first: bool = False) -> None:
        """`register_forward_hook`. With `first`, it comes before the hooks that are there."""
        self.on_exit(_remove, module._forward_hooks, hook)
        module.register_forward_hook(hook, prepend=first)


def _remove(hooks: dict[int, Any], hook: object) -> None:
    """Not by its handle, which there is none of until the hook is in place."""
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]
