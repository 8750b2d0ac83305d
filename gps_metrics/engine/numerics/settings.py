"""The state that torch and the model are in while measuring. Both are left as they were found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from transformers.utils import logging

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.anatomy.user_hooks import has_own_attention
from gps_metrics.engine.numerics.cpu_products import faster_products


@contextmanager
def measuring(module: Any, gradients: bool = False) -> Iterator[None]:
    """Run without dropout and at full precision, whatever the caller's modes.

    `gradients` reach activations, and never weights.
    """
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device, enabled=False))
        with Temporary() as temporary:
            for part in module.modules():
                if part.training:
                    temporary.set(part, "training", False)
            if gradients:
                _freeze_weights(temporary, module)
            temporary.on_exit(torch.set_grad_enabled, torch.is_grad_enabled())
            torch.set_grad_enabled(gradients)
            _use_full_precision(temporary)
            with faster_products(module):
                yield


@contextmanager
def eager_attention(module: Any) -> Iterator[None]:
    """Use the one kernel that has explicit masks and patterns. TransformerLens rounds alike.

    A function of the user's own is no kernel, and stays.
    """
    config = module.config.get_text_config()
    with Temporary() as temporary:
        if not has_own_attention(module):
            temporary.on_exit(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "eager"
        yield


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep transformers' log to errors, and restore its level even if an import has changed it."""
    with Temporary() as temporary:
        temporary.on_exit(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        yield


def _freeze_weights(temporary: Temporary, module: Any) -> None:
    for weight in module.parameters():
        if weight.is_inference():
            raise CircuitError(
                f"{type(module).__name__}: its weights were made under inference_mode, and so bear "
                "no gradients. Build or load it outside that, or let load_model load it."
            )
        temporary.on_exit(weight.requires_grad_, weight.requires_grad)
        weight.requires_grad_(False)


def _use_full_precision(temporary: Temporary) -> None:
    """Turn off TF32 and shortened bfloat16 sums, which other code may have turned on."""
    backends: Any = torch.backends
    for products in (backends.cuda.matmul, backends.mkldnn.matmul):
        temporary.on_exit(setattr, products, "fp32_precision", products.fp32_precision)
    # torch has two switches for TF32. While they disagree, it refuses to read the older one.
    with suppress(RuntimeError):
        temporary.on_exit(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    cuda, short_sums = backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    temporary.on_exit(setattr, cuda, short_sums, getattr(cuda, short_sums))
    setattr(cuda, short_sums, False)
