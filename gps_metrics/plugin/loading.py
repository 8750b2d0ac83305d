"""Loading the model under test, by the project's hook or else by `load_model`.

This imports torch.
"""

import gc
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import pytest
import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import split_revision
from gps_metrics.data.results.intervals import SEED
from gps_metrics.engine.weights.random_weights import randomise
from gps_metrics.loading.fingerprint import digest_of_folder, fingerprint_of
from gps_metrics.loading.hardware import allowed_devices, choose_dtype, gpus_among
from gps_metrics.loading.load import from_checkpoint
from gps_metrics.loading.placement import gpus_hold
from gps_metrics.loading.sharing import share_of_machine
from gps_metrics.model import Model, load_model
from gps_metrics.plugin.options import SETTINGS, Settings
from gps_metrics.verdicts.record import ModelRecord, Origin, Shape
from gps_metrics.verdicts.versions import installed_versions

_HOOK = "pytest_circuit_load_model"


def load(settings: Settings, record: ModelRecord, device: str | None) -> Model:
    """Load the model that `record` names, and fill the record in."""
    dtype, engine = settings.get("dtype"), settings.get("engine")
    model = settings.config.hook.pytest_circuit_load_model(
        config=settings.config, name=record.name, source=record.source, dtype=dtype, device=device
    )
    record.by_hook = model is not None
    if model is None:
        model = load_model(
            record.source, dtype=dtype, device=device, engine=engine or "fast", bos=settings.bos
        )
    else:
        _require_as_asked(model, record.name, dtype, device, settings.bos)
        model = model.with_engine(engine) if engine else model
    if settings.null:
        randomise(model.module, record.name, SEED)
    # A hook may have loaded something else than the source says, and changed it.
    if not record.by_hook or (model.revision and model.source == split_revision(record.source)[0]):
        record.source, record.revision = model.source, model.revision
    for field in ("base", "dtype", "device", "engine", "bos"):
        setattr(record, field, getattr(model, field))
    record.edits = _edits_of(model)
    width = model.module.config.get_text_config().hidden_size
    record.shape = Shape(layers=model.n_layers, heads=model.n_heads, width=width)
    record.fingerprint = fingerprint_of(model.module)
    if settings.updating:
        record.files = digest_of_folder(record.source, record.base)
    record.versions = installed_versions() if settings.worker else {}
    return model


def recorded_version(
    settings: Settings, name: str | None, origin: Origin, dtype: str | None
) -> Model | str:
    """The model that the baseline `name` is of: on the CPU from the hook, or else its source."""
    source = f"{origin.source}@{origin.revision}" if origin.revision else origin.source
    by_hook = settings.config.hook.pytest_circuit_load_model(
        config=settings.config, name=name, source=source, dtype=dtype, device="cpu"
    )
    if settings.stand_in:  # a rerun comes after the run that has checked it
        return by_hook or source
    if origin.edits != (_edits_of(by_hook) if by_hook else []):
        raise CircuitError(
            f"{source}: {_HOOK} no longer edits it as it did for the baseline. Have it do so for"
            f' the name "{name}", or record the baseline anew.'
        )
    # A revision changes only in a hook, and an adapter's merged weights depend on the device.
    if origin.fingerprint and not origin.base and (by_hook or not origin.revision):
        try:
            old = by_hook or from_checkpoint(source, device="cpu", as_stored=True)
        except CircuitError as error:
            raise CircuitError(f"The baseline's model cannot be loaded. {error}") from None
        as_recorded = getattr(torch, origin.dtype or old.dtype)
        if not origin.may_have_weights(fingerprint_of(old.module, as_recorded)):
            raise _overwritten(source, "weights")
    return by_hook or source


def require_files_as_recorded(origin: Origin) -> None:
    """Raise if a baseline's folder has another config or adapter by now."""
    if origin.files and digest_of_folder(origin.source, origin.base) not in (None, origin.files):
        raise _overwritten(origin.source, "files")


def _overwritten(source: str, what: str) -> CircuitError:
    return CircuitError(
        f"{source}: its {what} are no longer those of the baseline. Put those back there, and keep"
        " each version in a folder of its own."
    )


def _edits_of(model: Model) -> list[str]:
    return [*model.backend.weight_signatures, *model.backend.edit_signatures]


def _require_as_asked(
    model: object, name: str, dtype: str | None, device: str | None, bos: bool | None
) -> None:
    if not isinstance(model, Model):
        raise CircuitError(
            f"{name}: {_HOOK} returned a {type(model).__name__}. Return load_model(module,"
            " tokenizer), or None."
        )
    if dtype and choose_dtype(dtype, model.module.device) != model.module.dtype:
        raise CircuitError(
            f"{name}: {_HOOK} loaded it in {model.dtype}, not {dtype}. Have it use its dtype"
            " argument."
        )
    if bos not in (None, model.bos):
        raise CircuitError(
            f"{name}: {_HOOK} loaded it with bos={model.bos}, against --circuit-bos. Change one."
        )
    allowed = {
        str(torch.empty(0, device=d).device if d.index is None else d)
        for d in allowed_devices(device or "cpu")
    }
    if device and not set(model.device.split(",")) <= allowed:
        raise CircuitError(
            f"{name}: {_HOOK} put it on {model.device}, not {device}. Have it use its device"
            " argument."
        )


def gpus_can_hold(config: pytest.Config, n_parameters: float) -> bool:
    """Whether the GPUs that this run may use have room for a model of `n_parameters`.

    It is for `pytest_circuit_default_models`, and follows `--circuit-device` and `--circuit-dtype`
    in pytest's `config`.
    """
    settings = config.stash[SETTINGS]
    try:
        gpus = gpus_among(allowed_devices(settings.get("device")))
        dtype = choose_dtype(settings.get("dtype"), gpus[0]) if gpus else None
    except CircuitError:  # a bad device or dtype is reported when the model loads
        return False
    return dtype is not None and gpus_hold(gpus, n_parameters * dtype.itemsize)


def device_for(settings: Settings) -> AbstractContextManager[str | None]:
    device, worker = settings.get("device"), settings.worker
    return (
        share_of_machine(device, worker.index, worker.workers, len(worker.models))
        if worker
        else nullcontext(device)
    )


def free_previous_model(tests: Iterable[pytest.Item] = ()) -> None:
    # pytest keeps a failed test's traceback here, and with it the weights.
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    for test in tests:  # and so does pytest-rerunfailures, even without --reruns
        getattr(test, "_rerun_condition_excinfos", {}).clear()
    gc.collect()
    torch.cuda.empty_cache()
