"""Keeping rounding out of results: torch's process-wide shortcuts, and weights that bfloat16 cannot hold."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitWarning


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, shortened bfloat16 sums and autocast, which other code in the process may have turned on."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for products in (backends.cuda.matmul, backends.mkldnn.matmul):
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
        # torch has two switches for TF32, and refuses to compute or to read the older one while they disagree.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        short_sums = "allow_bf16_reduced_precision_reduction"
        undo.callback(setattr, backends.cuda.matmul, short_sums, getattr(backends.cuda.matmul, short_sums))
        setattr(backends.cuda.matmul, short_sums, False)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device, enabled=False))
        yield


def stored_dtype(config: Any) -> torch.dtype:
    """What a checkpoint's weights are stored in. Configs from before that was written down are float32."""
    return config.dtype or config.get_text_config().dtype or torch.float32


def warn_of_rounding(name: str, what: str) -> None:
    warnings.warn(
        f"{name}: {what}, and bfloat16 can change its results. Leave the dtype out, or ask for float32.",
        CircuitWarning,
        stacklevel=2,
    )


def rounded_without_bias(weight: Tensor, generator: torch.Generator) -> Tensor:
    """float32 to bfloat16, up or down at random in proportion. Rounding to the nearest would undo small changes."""
    dropped_bits = 2**16
    noise = torch.randint(dropped_bits, weight.shape, generator=generator, dtype=torch.int32)
    bits = (weight.contiguous().view(torch.int32) + noise.to(weight.device)) & -dropped_bits
    return bits.view(torch.float32).bfloat16()
