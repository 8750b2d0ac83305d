"""The state that torch and the model are in while measuring. Both are left as they were found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from transformers.utils import logging

from gps_metrics.engine.numerics.cpu_products import faster_products


@contextmanager
def measuring(module: Any, gradients: bool = False) -> Iterator[None]:
    """Run without dropout and at full precision. `gradients` reach activations, never weights."""
    with ExitStack() as undo:
        for part in module.modules():
            if part.training:
                undo.callback(setattr, part, "training", True)
                part.training = False
        for weight in module.parameters() if gradients else ():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        with torch.set_grad_enabled(gradients), full_precision(), faster_products(module):
            yield


@contextmanager
def eager_attention(module: Any) -> Iterator[None]:
    """Use the one kernel that has explicit masks and patterns.

    TransformerLens rounds as it does.
    """
    config = module.config.get_text_config()
    own_kernel = config._attn_implementation
    try:
        config._attn_implementation = "eager"
        yield
    finally:
        config._attn_implementation = own_kernel


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep transformers' log to errors, and restore its level even if an import has changed it."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, shortened bfloat16 sums and autocast, which other code may have turned on."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for products in (backends.cuda.matmul, backends.mkldnn.matmul):
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
        # torch has two switches for TF32. While they disagree, it refuses to read the older one.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        cuda, short_sums = backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
        undo.callback(setattr, cuda, short_sums, getattr(cuda, short_sums))
        setattr(cuda, short_sums, False)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device, enabled=False))
        yield
