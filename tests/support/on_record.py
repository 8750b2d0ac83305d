"""Writing and reading a baseline of the model "m", without a run of pytest."""

from gps_metrics.verdicts.baselines.snapshot_files import snapshot_text
from gps_metrics.verdicts.baselines.stored import read_baseline
from gps_metrics.verdicts.baselines.update import update_baseline
from gps_metrics.verdicts.record import Bound, ClaimRecord, ModelRecord, StimulusSet


def claim_of(name, **fields):
    """One that holds, unless the fields say otherwise."""
    holding = {"verdict": "holds", "value": 0.5, "bound": Bound(op=">", value=0)}
    about = {"id": name, "title": "", "test": "test_claims.py", "model": "m", "kind": "finding"}
    return ClaimRecord(**about | holding | fields)


def record(folder, claims, curves=None, **of_model):
    """An update with claims of those names, which hold, and `curves` as {name: value}."""
    model = ModelRecord(**{"name": "m", "source": "m", "dtype": "float32"} | of_model)
    curves = curves or {}
    claims = [claim_of(name) for name in [*claims, *curves]]
    snapshots = {name: snapshot_text({"a": [value]}) for name, value in curves.items()}
    update_baseline(folder, StimulusSet(), model, claims, snapshots)


def stored(folder, claims=(), updating=False):
    return read_baseline(folder, StimulusSet(), "m", claims, updating=updating)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_text() for file in files}
