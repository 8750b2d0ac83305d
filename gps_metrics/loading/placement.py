"""Where a model's weights go.

It is worked out from the config, before any weights are downloaded.
"""

from typing import Any

import psutil
import torch
from accelerate import infer_auto_device_map
from accelerate.utils import get_balanced_memory
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.memory import free_bytes
from gps_metrics.loading.checkpoint_checks import quantisation_of
from gps_metrics.loading.hardware import gpu_bytes

# How much of a GPU the weights should fill at most. Sweeps shrink to fit in the rest.
WEIGHTS_SHARE = 0.85
# What stays free even in a tight fit, for one prompt's pass and for the workspace that cuBLAS takes
# on first use.
_HEADROOM_BYTES, _HEADROOM_SHARE = 1e9, 0.03


def skeleton_of(config: Any, dtype: torch.dtype) -> Any:
    """The model without its weights; None if it is quantised, as its size is then unknown."""
    if quantisation_of(config):
        return None
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            type(config).from_dict(config.to_dict()), dtype=dtype
        )


def weight_bytes(skeleton: Any) -> int:
    """The size of a model's weights; 0 for None."""
    return sum(weight.nbytes for weight in skeleton.parameters()) if skeleton else 0


def is_rearranged_on_loading(skeleton: Any) -> bool:
    """Whether transformers copies stored weights into another shape, as it stacks experts."""
    steps = get_model_conversion_mapping(skeleton) if skeleton else []
    return any(isinstance(step, WeightConverter) for step in steps)


def gpus_hold(gpus: list[torch.device], size: float) -> bool:
    """Whether weights of that many bytes fit these GPUs when they are empty."""
    return size <= WEIGHTS_SHARE * sum(map(gpu_bytes, gpus))


def place(name: str, skeleton: Any, devices: list[torch.device]) -> torch.device | dict[str, Any]:
    """A `device_map`: the first device with room, or else all of them together."""
    size, first = weight_bytes(skeleton), devices[0]
    with_swap = psutil.virtual_memory().total + psutil.swap_memory().total
    if first.type == "cpu" and size > with_swap:
        room = f"this machine has {gigabytes(with_swap)}"
        raise _too_large(name, skeleton, room, "Run it on a GPU or a larger machine")
    if first.type != "cuda":
        return first
    free = {}
    for gpu in devices:
        free[gpu] = free_bytes(gpu)
        if size < WEIGHTS_SHARE * free[gpu]:
            return gpu
    comfortable = {gpu: WEIGHTS_SHARE * memory for gpu, memory in free.items()}
    if len(devices) > 1 and (spread := _spread(skeleton, comfortable)):
        return spread
    at_most = {gpu: _less_headroom(memory) for gpu, memory in free.items()}
    if size < at_most[roomiest := max(free, key=free.__getitem__)]:
        return roomiest
    if len(devices) > 1 and (spread := _spread(skeleton, at_most)):
        return spread
    room = ", ".join(f"{gpu} has {gigabytes(memory)} free" for gpu, memory in free.items())
    raise _too_large(
        name,
        skeleton,
        f"{room}, part of which is needed to work in",
        "Stop what else uses the GPU, or give it larger or more GPUs",
    )


def _less_headroom(free: int) -> float:
    return max(free - max(_HEADROOM_BYTES, _HEADROOM_SHARE * free), WEIGHTS_SHARE * free)


def _spread(skeleton: Any, bytes_for_weights: dict[torch.device, float]) -> dict[str, Any] | None:
    """Whole layers on each GPU: in equal parts, or else filling one after another."""
    layers = list(skeleton._no_split_modules or ()) if skeleton else []
    room: Any = {gpu.index: int(memory) for gpu, memory in bytes_for_weights.items() if memory}
    if not layers or weight_bytes(skeleton) > sum(room.values()):
        return None
    for limits in (get_balanced_memory(skeleton, dict(room), no_split_module_classes=layers), room):
        device_map = infer_auto_device_map(skeleton, dict(limits), no_split_module_classes=layers)
        if set(device_map.values()) <= set(room):
            return dict(device_map)
    return None


def _too_large(name: str, skeleton: Any, room: str, remedy: str) -> CircuitError:
    if skeleton is None:
        return CircuitError(f"{name}: there is no room for it; {room}. {remedy}.")
    size, dtype = weight_bytes(skeleton), str(skeleton.dtype).removeprefix("torch.")
    halve = (
        f", or use --circuit-dtype=bfloat16 ({gigabytes(size / 2)})" if dtype == "float32" else ""
    )
    return CircuitError(
        f"{name}: its weights take {gigabytes(size)} in {dtype}, and {room}. {remedy}{halve}."
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
