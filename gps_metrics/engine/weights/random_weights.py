"""Taking from a model all that it has learned."""

import math
from typing import Any

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.engine.anatomy.user_hooks import first_hooked_part
from gps_metrics.engine.memory import is_out_of_memory
from gps_metrics.engine.weights.hybrids import sharing_weights
from gps_metrics.engine.weights.seeded_draws import SeededDraws

_USUAL_SPREAD = 0.02


@torch.inference_mode(False)
@torch.no_grad()
def randomise(module: Any, name: str, seed: int) -> None:
    """Give a transformers model, in place, the seeded weights with which its training would start.

    It stays on its devices and in its dtype, and no file is touched.
    """
    weights = module.named_parameters()
    not_drawable = (path for path, each in weights if not each.is_floating_point() or each.is_meta)
    if part_name := next(not_drawable, None) or first_quantised_part(module):
        raise CircuitError(
            f"{name}: {part_name} is quantised or offloaded, and cannot be made random. Use"
            " a plain checkpoint of that architecture."
        )
    for weight in module.parameters():
        # New memory, since the old may map the checkpoint. NaN shows what is not drawn below.
        weight.data = torch.full_like(weight, math.nan)
    for part in [*module.modules(), *module.parameters(), *module.buffers()]:
        # transformers passes over what it has marked as loaded.
        vars(part).pop("_is_hf_initialized", None)

    spread = getattr(module.config.get_text_config(), "initializer_range", _USUAL_SPREAD)
    with SeededDraws(seed):
        module.initialize_weights()
        for weight in module.parameters():
            if weight.isnan().any():
                weight.normal_(std=spread)


@torch.inference_mode(False)
def random_copy(module: Any, name: str, seed: int) -> Any:
    """A copy of the module that has been through `randomise`."""
    if hooked := first_hooked_part(module):
        raise CircuitError(
            f"{name}: {hooked} has a hook or a forward method of yours, which may hold on to its"
            " trained weights. Remove that, or use with_edits."
        )
    copied = sharing_weights(module)
    for part in copied.modules():
        part._parameters = dict(part._parameters.items())  # without any that a hybrid borrows
        for buffer_name, buffer in part.named_buffers(recurse=False):
            part._buffers[buffer_name] = buffer.clone()
    try:
        randomise(copied, name, seed)
        return copied
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    del copied  # or else the error's traceback would hold on to it
    raise CircuitError(
        f"{name}: its GPU has no room for random weights beside its own. Use --circuit-null, which"
        " puts them in place of its own, or give it more GPUs."
    )
