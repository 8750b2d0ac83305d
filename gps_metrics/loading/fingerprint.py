"""A cheap digest of a model's weights, to tell new ones in an old folder from those on record."""

import hashlib
from typing import Any

import torch

_WEIGHTS_AT_ONCE = 2**24


def fingerprint_of(module: Any) -> str:
    """A hash of each row's sum of bits. Integer sums are exact, and so the same on every device."""
    digest = hashlib.sha256()
    for weight in module.parameters():
        rows = torch.atleast_2d(weight.detach()).flatten(1)
        integer = {1: torch.int8, 2: torch.int16}.get(rows.element_size(), torch.int32)
        for some in rows.split(max(1, _WEIGHTS_AT_ONCE // max(1, rows.shape[1]))):
            digest.update(some.contiguous().view(integer).sum(dim=1).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
