"""Forward passes of the model itself, with hooks at some places.

A hook is given the activation at its place, [prompt, token, feature], and returns the one to go on
with.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache

from gps_metrics.engine.anatomy.architecture import cache_argument
from gps_metrics.engine.anatomy.layout import Place, Stage
from gps_metrics.engine.anatomy.points import Hook, PassShape
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.numerics.unembedding import product_in_float32
from gps_metrics.engine.request import Prompt, Unsupported

Hooks = Mapping[Place, Hook]


class FarEnough(Exception):
    """A hook raises this to end a pass that has given what was wanted."""


@contextmanager
def hooking(hooks: Hooks, shape: PassShape) -> Iterator[None]:
    """Make the hooks in the one pass that runs within this block."""
    counts: Counter[Place] = Counter()

    def counted(place: Place, activation: Tensor) -> Tensor:
        counts[place] += 1
        return hooks[place](activation)

    with Temporary() as temporary:
        # Of the wrappers around an attention function, the last to be attached is called first.
        # Patterns are of its result, and flows of those, so they are the innermost.
        for place in sorted(hooks, key=lambda at: (at.stage != Stage.PATTERNS, -at.stage)):
            place.point.attach(temporary, partial(counted, place), shape)
        yield
    # A hook that does not land would measure "no effect".
    for place in hooks:
        if counts[place] != 1:
            raise Unsupported(
                f"a forward pass shows {place.description} {counts[place]} times, and not once"
            )


def run_until(part: nn.Module, run: Callable[[], object], hooks: Hooks, shape: PassShape) -> Tensor:
    """Start a pass with `run`, end it as it comes to `part`, and give that part's input."""
    arrived: list[Tensor] = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> NoReturn:
        arrived.extend(inputs[:1])
        raise FarEnough

    with Temporary() as temporary:
        # A hook to that very input is attached later, and so comes before this.
        temporary.pre_hook(part, stop, first=True)
        with hooking(hooks, shape), suppress(FarEnough):
            run()
    if not arrived:
        raise Unsupported(f"a forward pass bypasses one of its {type(part).__name__} modules")
    return arrived[0]


def run_pass(
    module: Any,
    rows: Sequence[Prompt],
    hooks: Hooks,
    cache: Cache | None = None,
    n_cached: int = 0,
    use_cache: bool = False,
    seen: Sequence[Prompt] = (),
) -> Tensor:
    """One pass of equally long rows of tokens. It gives their final states.

    It continues a `cache` of `n_cached` tokens, if given one. With `use_cache` it starts its own.
    `seen` is as in `PassShape`.
    """
    tokens = to_device(torch.tensor(rows), module.get_input_embeddings().weight.device)
    forward = partial(module.forward, input_ids=tokens, use_cache=use_cache)
    if cache is not None:
        forward = partial(forward, use_cache=True, **{cache_argument(module): cache})
    shape = PassShape(len(rows), len(rows[0]), n_cached, seen)
    return run_until(module.get_output_embeddings(), forward, hooks, shape)


def plain_logits(
    module: Any, prompt: Prompt, n_last: int = 1, hooks: Hooks | None = None
) -> Tensor:
    """[token, vocabulary], for the last tokens. The unembedding's product is in float32."""
    tokens = torch.tensor([prompt], device=module.get_input_embeddings().weight.device)
    hooked = hooking(hooks or {}, PassShape(*tokens.shape))
    with product_in_float32(module.get_output_embeddings()), hooked:
        logits = module(input_ids=tokens, use_cache=False, logits_to_keep=n_last).logits
    return logits[0, -n_last:].float().cpu()
