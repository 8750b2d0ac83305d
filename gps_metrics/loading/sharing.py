"""How several processes, each with a model of its own, share one machine's GPUs or cores."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.loading.hardware import allowed_devices, gpus_among
from gps_metrics.loading.load import size_of
from gps_metrics.loading.placement import gpus_hold


def most_workers(
    wanted: int, sources: list[str], device: str | None, dtype: str | None
) -> tuple[int, str]:
    """How many workers to start for these models, and why if that is fewer than `wanted`."""
    devices, cores = allowed_devices(device), torch.get_num_threads()
    if devices[0].type == "cpu":
        return (cores if min(wanted, len(sources)) > cores else wanted), "one for each core"
    gpus = gpus_among(devices)
    # No idle workers: the GPUs that they held would be missing from the others' shares.
    most = min(wanted, len(gpus) or 1, len(sources))
    why = "one for each model" if most == len(sources) else "one for each GPU"
    largest = 0
    for source in sources if most > 1 else ():
        with suppress(CircuitError):  # the worker that loads it will say so
            largest = max(largest, size_of(source, dtype, gpus[0]))
    while most > 1 and not all(gpus_hold(gpus[index::most], largest) for index in range(most)):
        most, why = most - 1, "so that each has the GPUs to hold the largest model"
    return most, why


@contextmanager
def share_of_machine(
    device: str | None, index: int, workers: int, models: int
) -> Iterator[str | None]:
    """Keep to the share of one of this machine's workers. Gives the `device` to load a model on."""
    devices, threads = allowed_devices(device), torch.get_num_threads()
    gpus = gpus_among(devices)
    if gpus and workers > len(gpus):
        raise CircuitError(
            f"{workers} workers share a machine with {len(gpus)} GPU{'s' if gpus[1:] else ''} to"
            " use, and each needs its own. Start fewer there, or use --circuit-device=cpu."
        )
    share = gpus[index::workers]
    torch.set_num_threads(max(1, threads // min(workers, models)))
    try:
        # So that a suite's own .cuda() stays on this worker's GPU too.
        with torch.cuda.device(share[0] if share else -1):
            yield ",".join(map(str, share)) or device
    finally:
        torch.set_num_threads(threads)
