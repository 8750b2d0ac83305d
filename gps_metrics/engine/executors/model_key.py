"""Has the model changed? The user may alter a module at any time, and torch does not say so."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.stored_weights import quantised_parts
from gps_metrics.engine.anatomy.user_hooks import users_modules
from gps_metrics.engine.numerics.transfers import to_host

# Words are summed in this many columns. As a prime, it also shows heads or rows changing places.
_COLUMNS = 251


@dataclass(eq=False)
class ModelKey:
    """What a model was when it was last looked at.

    Checks and trials hold while its `build` stays the same, and unpatched passes while its
    `weights` do too. Those are None where no later experiment may use the passes.
    """

    build: list[object]
    weights: int | None = None


def build_of(module: Any) -> list[object]:
    """Its modules, which tensors its weights are, its config, and which layers are quantised.

    The user's own modules count with all their numbers, since one may do nothing at first, and then
    depend on a token's place in the pass.
    """
    config = vars(module.config.get_text_config())
    # The private settings have the attention kernel, which the trials tell apart themselves.
    settings = {name: repr(value) for name, value in config.items() if not name.startswith("_")}
    quantised = [name for name, _ in quantised_parts(module)]
    of_the_users = [] if quantised else map(checksum, users_modules(module))
    return [*module.modules(), *map(id, module.parameters()), settings, quantised, *of_the_users]


def checksum(module: Any) -> int:
    """Of every bit of the weights and other tensors, and of settings such as attention's scale.

    It takes as long as reading the weights once. torch's own count misses changes made via `.data`.
    """
    attributes = [each for part in module.modules() for each in vars(part).items()]
    unregistered = (x for _, x in attributes if isinstance(x, Tensor) and x.layout == torch.strided)
    tensors = chain(module.parameters(), module.buffers(), unregistered)
    sums = [part for tensor in tensors if not tensor.is_meta for part in _column_sums(tensor)]
    settings = [
        (name, x) for name, x in attributes if isinstance(x, int | float) and name != "training"
    ]
    return hash((repr(settings), *(part.numpy().tobytes() for part in to_host(sums))))


def _column_sums(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of its 8-byte words, and the bytes that fill no row."""
    raw = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    n_in_rows = len(raw) - len(raw) % (8 * _COLUMNS)
    return raw[:n_in_rows].view(torch.int64).view(-1, _COLUMNS).sum(dim=0), raw[n_in_rows:]
