"""Weights that bfloat16 cannot hold."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitWarning


def stored_dtype(config: Any) -> torch.dtype:
    """What a checkpoint's weights are stored in.

    Configs from before that was written down are float32.
    """
    return config.dtype or config.get_text_config().dtype or torch.float32


def warn_of_rounding(name: str, what: str) -> None:
    warnings.warn(
        f"{name}: {what}, and bfloat16 can change its results. Leave the dtype out, or ask for"
        " float32.",
        CircuitWarning,
        stacklevel=2,
    )


def rounded_without_bias(weight: Tensor, generator: torch.Generator) -> Tensor:
    """float32 to bfloat16, up or down at random in proportion.

    Rounding to the nearest would undo small changes.
    """
    dropped_bits = 2**16
    noise = torch.randint(dropped_bits, weight.shape, generator=generator, dtype=torch.int32)
    bits = (weight.contiguous().view(torch.int32) + noise.to(weight.device)) & -dropped_bits
    return bits.view(torch.float32).bfloat16()
