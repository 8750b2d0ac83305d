"""Patches done by hand on plain forward passes, one prompt at a time.

It shares nothing with the library, and knows no names: it finds a model's layers by their weights,
and its heads by following the attention weights to the next matrix.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gps_metrics import Head, ResidPost

# No other axis of the tiny models has this size.
_TOKENS = 11


class HookedModel:
    """`heads` maps each layer that has some to their number, and the matrix that they feed."""

    def __init__(self, module: Any) -> None:
        self._module = module.requires_grad_(False)
        self.layers = self._find_layers()
        self.heads: dict[int, tuple[int, nn.Module]] = {}
        self._find_heads()

    def logits(self, tokens: list[int]) -> Tensor:
        """All logits after the last token."""
        return self._module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]

    def patched(
        self,
        site: Head | ResidPost,
        index: int | slice,
        source: list[int],
        target: list[int],
        share: float = 1,
        taken_at: ResidPost | None = None,
    ) -> Tensor:
        """The target's logits, with the site at that token moved that share toward the source.

        The source's values are those of the same site, unless they are `taken_at` another.
        """
        taken: list[Tensor] = []
        self.visited(
            taken_at or site, source, index, lambda activation: taken.append(activation.clone())
        )
        return self.visited(site, target, index, lambda old: old.lerp_(taken[0], share))

    def visited(
        self,
        site: Head | ResidPost,
        tokens: list[int],
        index: int | slice,
        visit: Callable[[Tensor], Any],
    ) -> Tensor:
        """The last logits, once `visit` has seen the site at those tokens, or changed it there."""

        def before_projection(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            assert isinstance(site, Head)
            heads = inputs[0].contiguous().clone()
            visit(heads.view(len(tokens), self.heads[site.layer][0], -1)[index, site.head])
            return heads

        def after_layer(_: nn.Module, __: Any, output: Any) -> None:
            stream = output if isinstance(output, Tensor) else output[0]
            visit(stream.movedim(stream.shape.index(len(tokens)), 0)[index])

        if isinstance(site, Head):
            hook = self.heads[site.layer][1].register_forward_pre_hook(before_projection)
        else:
            hook = self.layers[site.layer].register_forward_hook(after_layer)
        with hook:
            return self.logits(tokens)

    def _find_layers(self) -> dict[int, nn.Module]:
        """Those that run, of the list of modules in which most weights run."""
        called: set[nn.Module] = set()
        with nn.modules.module.register_module_forward_hook(lambda part, *_: called.add(part)):
            self.logits(list(range(3, 3 + _TOKENS)))

        def weights_run(parts: nn.ModuleList) -> int:
            return sum(w.numel() for part in parts if part in called for w in part.parameters())

        lists = [part for part in self._module.modules() if isinstance(part, nn.ModuleList)]
        return {n: layer for n, layer in enumerate(max(lists, key=weights_run)) if layer in called}

    def _find_heads(self) -> None:
        watch, current = _AttentionWatch(), [0]

        def enter(number: int) -> None:
            current[0], watch.n_heads = number, 0

        def see(part: nn.Module, inputs: tuple[Any, ...]) -> None:
            if watch.n_heads and inputs and watch.reaches(inputs[0]):
                self.heads.setdefault(current[0], (watch.n_heads, part))

        with ExitStack() as hooks, watch:
            for number, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, n=number: enter(n)))
                for part in layer.modules():
                    if getattr(getattr(part, "weight", None), "ndim", 0) == 2:
                        hooks.enter_context(part.register_forward_pre_hook(see))
            self.logits(list(range(3, 3 + _TOKENS)))


class _AttentionWatch(TorchFunctionMode):
    """Marks the latest softmax that has a row for each head and query, to see where it goes."""

    n_heads = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_softmax = getattr(func, "__name__", "") == "softmax"
        if is_softmax and result.ndim > 2 and result.shape[-2] == _TOKENS <= result.shape[-1]:
            self.n_heads, self._weights = result.shape[-3], result.detach().requires_grad_()
            return self._weights.clone()
        return result

    def reaches(self, activation: Tensor) -> bool:
        if not activation.requires_grad:
            return False
        (gradient,) = torch.autograd.grad(
            activation.sum(), self._weights, retain_graph=True, allow_unused=True
        )
        return gradient is not None
