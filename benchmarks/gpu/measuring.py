"""One workload's time, memory, use of the card and agreement with plain hooks.

python -m benchmarks.gpu.measuring NAME DEVICE SHAPE FILE
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from benchmarks.gpu.workloads import WORKLOADS, Agreement, model_for
from benchmarks.meters import peak_resident, timed
from benchmarks.study_sweeps import STIMULI
from gps_metrics import CircuitError, Model
from gps_metrics.garden_path.stimuli import Stimuli, load_stimuli

# The driver averages over as much as a second, so on a card short work is repeated for this long.
_LEAST_SECONDS = 5


def measure(name: str, model: Model, stimuli: Stimuli) -> dict[str, Any]:
    """The first run has the checks of a model's first use, and is timed apart if there are more."""
    workload, on_gpu = WORKLOADS[name](model, stimuli), model.device.startswith("cuda")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(model.device)
    # Every experiment ends by reading its results, and so waits for the card by itself.
    first_seconds = None if workload.is_long else timed(workload.run)[0]
    times: list[float] = []
    is_repeated = on_gpu and not workload.is_long
    with _utilisation(model.device) as samples:
        while not times or (is_repeated and sum(times) < _LEAST_SECONDS):
            seconds, result = timed(workload.run)
            times.append(seconds)
    peak = torch.cuda.max_memory_allocated(model.device) if on_gpu else peak_resident()
    agreement = workload.check(result, median(times))
    figures = {
        "dtype": model.dtype,
        "first_seconds": first_seconds,
        "seconds": median(times),
        "peak_gb": peak / 1e9,
        "busy_share": mean(samples) if samples else None,
        "executors": dict(model.executors),
        "largest_error": agreement.error,
        "bound": agreement.bound,
        "largest_value": agreement.size,
    }
    summary = _summary(figures, agreement)
    return {"passed": agreement.holds, "summary": summary} | figures | agreement.facts


@contextmanager
def _utilisation(device: str) -> Iterator[list[float]]:
    """Once the block ends, it has the driver's samples of the share of time with a kernel running.

    A profiler would be finer, but would slow the host, and so change that very share.
    """
    samples: list[float] = []
    if not (device.startswith("cuda") and shutil.which("nvidia-smi")):
        yield samples
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"
    with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as smi:
        try:
            yield samples
        finally:
            smi.terminate()
        lines = map(str.strip, smi.communicate()[0].splitlines())
    samples += [int(line) / 100 for line in lines if line.isdigit()]


def _summary(figures: dict[str, Any], agreement: Agreement) -> str:
    busy = "not measured" if figures["busy_share"] is None else f"{figures['busy_share']:.0%}"
    unmet = "".join(f"; not so: {each}" for each in agreement.unmet)
    return (
        f"{figures['seconds']:.3g} s, {figures['peak_gb']:.1f} GB, busy {busy}; off by"
        f" {agreement.error:.2g} (bound {agreement.bound:.2g}) in values of up to"
        f" {agreement.size:.2g}{unmet}"
    )


def main(name: str, device: str, shape: str, file: str) -> None:
    stimuli = load_stimuli(STIMULI)
    try:
        model = model_for(name, shape, stimuli, device)
    except CircuitError as error:
        sys.exit(str(error).replace("--circuit-", "--"))
    Path(file).write_text(json.dumps(measure(name, model, stimuli)), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
