"""Opening another version of a model for its weights alone."""

from pathlib import Path

from gps_metrics.engine.model import Model
from gps_metrics.loading.load import load_checkpoint


def from_disk(source: str | Path) -> Model:
    """On the CPU, and in the dtype that it is stored in where that is bfloat16 or float32.

    transformers then maps the files, and a weight is read only when it is used.
    """
    return load_checkpoint(str(source), device="cpu", as_stored=True)
