"""A cheap digest of a model's weights, to tell new ones in an old folder from those on record."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.results.sample import digest
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part

# A sum copies its block to 64 bits. On a CPU it is ten times faster if that stays in the cache.
_WEIGHTS_AT_ONCE, _WEIGHTS_IN_A_CACHE = 2**24, 2**18


def fingerprint_of(module: Any, dtype: torch.dtype | None = None) -> str:
    """A hash of each row's sum of bits, and one of each column's, which tells exchanged columns.

    Integer sums are exact, and so the same on every device. With another `dtype` than its own, it
    is the one that the module would have if loaded in that.
    """
    of_rows, of_columns = hashlib.sha256(), hashlib.sha256()
    # A quantiser's scales are saved, but need not be parameters.
    weights = module.state_dict().values() if first_quantised_part(module) else module.parameters()
    for weight in _plain_tensors(weights):
        rows = torch.atleast_2d(weight.detach()).flatten(1)
        if dtype not in (None, module.dtype) and rows.is_floating_point():
            rows = rows.to(dtype)
        integer = {1: torch.int8, 2: torch.int16}.get(rows.element_size(), torch.int32)
        at_once = _WEIGHTS_IN_A_CACHE if rows.is_cpu else _WEIGHTS_AT_ONCE
        bits = rows.contiguous().view(integer)
        blocks = bits.split(max(1, at_once // max(1, rows.shape[1])))
        by_row = torch.cat([block.sum(dim=1) for block in blocks])
        # In the bits' own type, whose sums wrap around: that is as exact, and needs no copy.
        by_column = bits.sum(dim=0, dtype=integer)
        of_rows.update(by_row.cpu().numpy().tobytes())
        of_columns.update(by_column.cpu().numpy().tobytes())
    return f"{of_rows.hexdigest()[:16]}-{of_columns.hexdigest()[:8]}"


def digest_of_folder(source: str, base: str | None) -> str | None:
    """Of what a fingerprint does not tell on every device: a folder's config, or an adapter's files
    and those of a `base` that is a folder. None unless `source` is a folder.
    """
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return None
    files = [*folder.glob("config.json"), *folder.glob("adapter_*.*")]
    if base and Path(base).is_dir():
        patterns = "config.json", "*.safetensors", "pytorch_model*.bin"
        files += [file for pattern in patterns for file in Path(base).glob(pattern)]
    digests = []
    for file in sorted(files, key=lambda file: (file.parent != folder, file.name)):
        with file.open("rb") as content:
            digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digest(digests)


def _plain_tensors(entries: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among `entries`, with a quantised one as the integers and scales inside it."""
    for entry in entries:
        if hasattr(entry, "__tensor_flatten__"):
            yield from _plain_tensors(getattr(entry, n) for n in entry.__tensor_flatten__()[0])
        elif isinstance(entry, tuple):
            yield from _plain_tensors(entry)
        elif isinstance(entry, Tensor):
            yield entry.dequantize() if entry.is_quantized else entry
