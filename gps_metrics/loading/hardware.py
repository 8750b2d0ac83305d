"""Choosing devices and a dtype. One that the user names is never replaced by another."""

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.numerics.cpu_products import HAS_BFLOAT16

_DRIVER_ERRORS = (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError)


def allowed_devices(named: str | torch.device | None) -> list[torch.device]:
    """Where a model may go, the preferred device first.

    "cuda" is every GPU, and "cuda:0,cuda:1" those two.

    Nothing is allocated, so this costs a GPU no memory.
    """
    try:
        if named is None:
            named = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        parts = [part.strip() for part in named.split(",")] if isinstance(named, str) else [named]
        devices = list(dict.fromkeys(map(torch.device, parts)))
        if devices == [torch.device("cuda")] and torch.cuda.is_available():
            indices = dict.fromkeys(
                [torch.cuda.current_device(), *range(torch.cuda.device_count())]
            )
            return [torch.device("cuda", index) for index in indices]
    except _DRIVER_ERRORS as error:
        raise _unusable(named or "cuda", error) from None
    count = torch.cuda.device_count()
    if len(devices) > 1 and not all(d.type == "cuda" and d.index in range(count) for d in devices):
        raise _unusable(
            named, f"a list must name GPUs, like cuda:0,cuda:1, and this machine has {count}"
        )
    return devices


def choose_device(named: str | torch.device | None) -> torch.device:
    """The first allowed device that is seen to compute."""
    devices, errors = allowed_devices(named), []
    for device in devices:
        try:
            torch.ones(1, device=device).item()
            return device
        except (*_DRIVER_ERRORS, ImportError) as error:
            errors.append(str(error))
    raise _unusable(named or devices[0], errors[0])


def _unusable(named: object, cause: object) -> CircuitError:
    return CircuitError(
        f'The device "{named}" is not usable: {str(cause).splitlines()[0].rstrip(".")}. '
        "Check its name and driver, or choose another with --circuit-device."
    )


def choose_dtype(
    named: str | torch.dtype | None, device: torch.device, stored: torch.dtype = torch.bfloat16
) -> torch.dtype:
    """The named dtype, or else bfloat16 if weights are `stored` in it and the device has it."""
    if named is None:
        suits_bfloat16 = stored == torch.bfloat16 and _has_bfloat16(device)
        return torch.bfloat16 if suits_bfloat16 else torch.float32
    name = str(named).removeprefix("torch.")
    if name not in ("float32", "bfloat16"):
        why = ": it overflows to NaN in models such as Gemma-3" if name == "float16" else ""
        raise CircuitError(f'The dtype "{name}" is not supported{why}. Use bfloat16 or float32.')
    return getattr(torch, name)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu" and HAS_BFLOAT16
    try:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    except _DRIVER_ERRORS as error:
        raise _unusable(device, error) from None


def gpu_bytes(gpu: torch.device | int) -> int:
    """A GPU's memory in all; 0 if its driver does not answer."""
    try:
        return torch.cuda.get_device_properties(gpu).total_memory
    except _DRIVER_ERRORS:
        return 0


def gpus_among(devices: list[torch.device]) -> list[torch.device]:
    """Those that are CUDA GPUs of this machine, by index."""
    count = torch.cuda.device_count()
    gpus = [device for device in devices if device.type == "cuda" and device.index in range(count)]
    return sorted(gpus, key=lambda gpu: gpu.index)


def largest_gpu_bytes() -> int:
    """For a suite's `pytest_circuit_default_models`, where a model must fit one card."""
    return max(map(gpu_bytes, range(torch.cuda.device_count())), default=0)
