"""Choosing a device and a dtype. One that the user names is never replaced by another."""

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.models.cpu_products import HAS_BFLOAT16


def choose_device(named: str | torch.device | None) -> torch.device:
    if named is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(named)
        torch.ones(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise CircuitError(
            f'The device "{named}" is not usable: {str(error).splitlines()[0].rstrip(".")}. '
            "Check its name and driver, or choose another with --circuit-device."
        ) from None
    return device


def choose_dtype(named: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if named is None:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native or (device.type == "cpu" and HAS_BFLOAT16) else torch.float32
    name = str(named).removeprefix("torch.")
    if name not in ("float32", "bfloat16"):
        why = ": it overflows to NaN in models such as Gemma-3" if name == "float16" else ""
        raise CircuitError(f'The dtype "{name}" is not supported{why}. Use bfloat16 or float32.')
    return getattr(torch, name)


def largest_gpu_bytes() -> int:
    sizes = [torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count())]
    return max(sizes, default=0)
