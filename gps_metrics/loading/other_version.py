"""Opening another version of a model for its weights alone."""

from pathlib import Path

import torch

from gps_metrics.engine.model import Model
from gps_metrics.loading.load import load_model, plan


def from_disk(source: str | Path) -> Model:
    """On the CPU, and in the dtype that it is stored in where that is bfloat16 or float32.

    transformers then maps the files, and a weight is read only when it is used.
    """
    planned = plan(str(source), None, torch.device("cpu"))
    in_bfloat16 = planned.stored == torch.bfloat16 and not planned.is_adapted
    return load_model(source, device="cpu", dtype="bfloat16" if in_bfloat16 else "float32")
