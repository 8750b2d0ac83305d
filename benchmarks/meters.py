"""Time, memory and matrix products."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.numerics.cpu_products import CpuProducts

T = TypeVar("T")
ROUNDING = {"float32": 1e-3, "bfloat16": 0.3}  # in logits; the bound of I4


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_resident() -> int:
    """This process's largest size so far, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@dataclass
class Products:
    operations: int = 0
    seconds: float = 0


def _linear_layers(module: Any) -> list[nn.Module]:
    parts = [part for block in blocks_of(module) for part in block.layer.modules()]
    return [part for part in parts if type(part).__name__ in ("Linear", "Conv1D")]


@contextmanager
def counting(module: Any) -> Iterator[Products]:
    """The products that the blocks' linear layers really do. Attention's are not counted."""
    products, layers = Products(), set(_linear_layers(module))

    def counted(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(layer: Any, inputs: Tensor) -> Tensor:
            seconds, output = timed(partial(forward, layer, inputs))
            if layer in layers:
                products.seconds += seconds
                products.operations += 2 * layer.weight.numel() * output[..., 0].numel()
            return output

        return run

    # On their classes, since a model with hooks is not packed.
    with ExitStack() as undo:
        for kind in {type(layer) for layer in layers}:
            undo.enter_context(mock.patch.object(kind, "forward", counted(kind.forward)))
        yield products


def product_rate(module: Any) -> float:
    """Operations a second, through all the linear layers and nothing else, at the best size and by
    the best route.
    """
    layers: list[Any] = _linear_layers(module)
    widths = [getattr(layer, "in_features", None) or layer.nx for layer in layers]
    rates = []
    for tokens in (256, 512):
        inputs = {width: torch.randn(1, tokens, width).to(module.dtype) for width in widths}
        for route in (nullcontext(), CpuProducts()):
            with route, counting(module) as products:
                for layer, width in zip(layers, widths, strict=True):
                    layer(inputs[width])
            rates.append(products.operations / products.seconds)
    return max(rates)
