"""Moving tensors between the host and a GPU with few waits.

The host queues a GPU's work ahead of time. A plain copy in either direction waits until that queue
is empty, and so does indexing a GPU's tensor with a list or with a tensor of the host's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gps_metrics.engine.batching import grouped

# Token indices, or rows of a pack.
Rows = Sequence[int] | Tensor


def is_cuda(device: torch.device) -> bool:
    """Only there do we rely on float64, and on a copy that has read its source when it returns."""
    return device.type == "cuda"


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """The values on that device. From the host to CUDA, the copy joins the queue."""
    return values.to(device, non_blocking=values.is_cpu and is_cuda(device))


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, with one wait for each device and dtype among them."""
    on_host = list(tensors)
    elsewhere = [number for number, tensor in enumerate(tensors) if not tensor.is_cpu]
    for alike in grouped(elsewhere, key=lambda n: (tensors[n].device, tensors[n].dtype)):
        joined = torch.cat([tensors[number].reshape(-1) for number in alike]).cpu()
        parts = joined.split([tensors[number].numel() for number in alike])
        for number, part in zip(alike, parts, strict=True):
            on_host[number] = part.view(tensors[number].shape)
    return on_host


def index_for(values: Tensor, rows: Rows) -> Tensor:
    """Those rows as an index into `values`, on its device."""
    return to_device(as_index(rows), values.device)


def as_index(rows: Rows) -> Tensor:
    """Those rows as a tensor. numpy reads a list several times faster than torch does."""
    return rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, dtype=np.int64))


def take(values: Tensor, rows: Rows) -> Tensor:
    """`values[rows]`, which is a copy."""
    return values[index_for(values, rows)]


def slice_or_index(values: Tensor, rows: Rows) -> slice | Tensor:
    """`index_for`, or a slice if the rows are consecutive: that sends nothing to the device."""
    listed = rows.tolist() if isinstance(rows, Tensor) and rows.is_cpu else rows
    if not isinstance(listed, Tensor) and listed:
        start, stop = listed[0], listed[0] + len(listed)
        # A slice would pass over rows that are out of range.
        if start >= 0 and stop <= values.shape[0] and list(listed) == list(range(start, stop)):
            return slice(start, stop)
    return index_for(values, rows)
