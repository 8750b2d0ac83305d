"""Loading a model, and refusing one whose measurements would mean nothing."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, modeling_utils
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.utils import cached_file

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import is_path, split_revision
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.text.tokens import require_vocabulary
from gps_metrics.loading import adapters
from gps_metrics.loading.checkpoint_checks import (
    quantisation_of,
    require_as_saved,
    require_quantisation_applied,
    warn_if_dequantised,
)
from gps_metrics.loading.device_check import require_like_the_cpu
from gps_metrics.loading.hardware import allowed_devices, choose_device, choose_dtype
from gps_metrics.loading.load_errors import one_message
from gps_metrics.loading.placement import is_rearranged_on_loading, place, skeleton_of, weight_bytes
from gps_metrics.loading.precision import finish_cast, stored_dtype, warn_of_rounding

# An adapter's changes are often smaller than bfloat16's steps.
_FOR_ADAPTERS = torch.float32


@torch.inference_mode(False)  # weights that are made under it bear no gradients
def from_module(
    module: Any,
    tokenizer: Any,
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    engine: str,
    bos: bool | None,
) -> Backend:
    """`load_model`, of a model that the user has loaded."""
    name = _check_loaded(module, tokenizer, dtype, device)
    require_like_the_cpu((each.device for each in module.parameters()), module.dtype)
    return Backend(module, tokenizer, source=name, revision=None, bos=bos, engine=engine)


@torch.inference_mode(False)
def from_checkpoint(
    source: str,
    tokenizer: Any = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    engine: str = "fast",
    bos: bool | None = None,
    *,
    as_stored: bool = False,
) -> Backend:
    """`load_model`, of an id or a folder.

    With `as_stored`, weights keep their dtype if they can. Their files are then only mapped, so
    they need not fit in memory.
    """
    name, revision = split_revision(source)
    location = _location(name)
    choose_dtype(dtype, choose_device(device))  # a bad one is refused before anything is fetched
    adapter, base = location, adapters.base_of(location)
    if base is None:
        module, tokenizer, revision = _load(name, revision, tokenizer, dtype, device, as_stored)
        with one_message(name):
            beside = adapters.unmerged_beside(module, location, revision, name)
        if beside is None:
            return Backend(
                module, tokenizer, source=name, revision=revision, bos=bos, engine=engine
            )
        del module  # it is loaded again as a base model, which may take another dtype
        adapter, base = beside, (name, revision)
    else:
        revision = None

    adapters.require_peft(name)  # before the base model is downloaded
    if tokenizer is None and Path(location, "tokenizer_config.json").is_file():
        with one_message(name):
            tokenizer = AutoTokenizer.from_pretrained(location)
    try:
        module, tokenizer, of_base = _load(*base, tokenizer, dtype, device, is_base=True)
    except CircuitError as error:
        raise CircuitError(f"{name}: its base model cannot be loaded. {error}") from error
    with one_message(name):
        module = adapters.merged(module, adapter, name)
    backend = Backend(module, tokenizer, source=name, revision=revision, bos=bos, engine=engine)
    backend.base = f"{base[0]}@{of_base}" if of_base else base[0]
    return backend


def _load(
    name: str,
    revision: str | None,
    tokenizer: Any,
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    as_stored: bool = False,
    is_base: bool = False,
) -> tuple[Any, Any, str | None]:
    """The module without any adapter that lies beside it, its tokenizer, and their commit."""
    location = _location(name)
    with one_message(name), Temporary() as reading:
        config = _causal_config(name, revision)
        revision = _commit(location, revision)
        stored = stored_dtype(config)
        if as_stored:
            dtype = stored if stored == torch.bfloat16 else torch.float32
        precision = _precision(config, dtype, choose_device(device), is_base)
        if precision == torch.bfloat16 and stored != torch.bfloat16:
            warn_of_rounding(name, f"it is stored in {str(stored).removeprefix('torch.')}")
        skeleton, devices = skeleton_of(config, precision), allowed_devices(device)
        is_mapped = as_stored and precision == stored and not is_rearranged_on_loading(skeleton)
        device_map = devices[0] if is_mapped else place(name, skeleton, devices)
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        require_like_the_cpu(places, precision)
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(location, revision=revision)
        require_vocabulary(tokenizer, name)
        if precision != stored:
            _stop_mapping_files(reading)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            location,
            revision=revision,
            dtype=precision,
            device_map=device_map,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            adapter_kwargs=adapters.NO_ADAPTER,
        )
    module, loading_info = loaded
    require_as_saved(module, loading_info, name)
    if quantisation_of(config):
        finish_cast(module, precision, name)
        warn_if_dequantised(module, name)
    return module, tokenizer, revision


def hub_commit_of(source: str) -> str | None:
    """`ID@COMMIT` of the weights that the Hub would give now for that model, or for that adapter's
    base. None if they are in a folder. It fetches a config, and no weights.
    """
    name, revision = split_revision(source)
    name, revision = adapters.base_of(_location(name)) or (name, revision)
    with one_message(name):
        return None if is_path(name) else f"{name}@{_commit(name, revision)}"


def _commit(location: str, revision: str | None) -> str | None:
    """The cache files a download under its commit. Pinning it keeps config and weights together."""
    if Path(location).is_dir():
        return revision
    return Path(str(cached_file(location, "config.json", revision=revision))).parent.name


def _precision(
    config: Any, dtype: str | torch.dtype | None, device: torch.device, is_adapted: bool
) -> torch.dtype:
    stored = stored_dtype(config)
    if dtype is None and quantisation_of(config):
        # Its scales are for that dtype, whatever this device is fastest in.
        return torch.bfloat16 if stored == torch.bfloat16 else torch.float32
    return choose_dtype(dtype or (_FOR_ADAPTERS if is_adapted else None), device, stored)


def size_of(
    source: str, dtype: str | torch.dtype | None, device: torch.device | None = None
) -> int:
    """The bytes that a model's weights take once loaded; 0 if its config does not tell."""
    return weight_bytes(load_estimate(source, dtype, device or torch.device("cpu")).skeleton)


class LoadEstimate(NamedTuple):
    """What loading a model would take. For an adapter, `weights_from` is its base model."""

    weights_from: str
    stored: torch.dtype
    skeleton: Any


def load_estimate(
    source: str, dtype: str | torch.dtype | None, device: torch.device
) -> LoadEstimate:
    """Fetches the config, and no weights."""
    name, revision = split_revision(source)
    if base := adapters.base_of(_location(name)):
        name, revision = base
    with one_message(name):
        config = _causal_config(name, revision)
        precision = _precision(config, dtype, device, is_adapted=bool(base))
        return LoadEstimate(name, stored_dtype(config), skeleton_of(config, precision))


def _causal_config(name: str, revision: str | None) -> Any:
    config = AutoConfig.from_pretrained(_location(name), revision=revision)
    _require_causal(config, name)
    return config


def _stop_mapping_files(temporary: Temporary) -> None:
    """Have transformers read weights one at a time, for which it has no argument.

    A mapped file stays in memory until it is closed, beside the weights converted from it.
    """

    def open_unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    temporary.set(modeling_utils, "safe_open", open_unmapped)


def _location(name: str) -> str:
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    if is_path(name) and not Path(location).is_dir():
        raise CircuitError(f"{name}: there is no such folder. Check the path.")
    return location


def _check_loaded(module: Any, tokenizer: Any, dtype: Any, device: Any) -> str:
    name = getattr(module, "name_or_path", "") or type(module).__name__
    if not hasattr(module, "get_output_embeddings") or module.get_output_embeddings() is None:
        raise CircuitError(
            f"{name}: it has no language-model head. Load it with AutoModelForCausalLM."
        )
    if hasattr(module.get_output_embeddings(), "base_layer"):
        # Logits are taken from that layer's weight, which the adapter is no part of.
        raise CircuitError(
            f"{name}: it has an adapter on its unembedding. Save it with save_pretrained, and pass"
            " that folder: peft's own merge would also change an embedding that is tied to it."
        )
    _require_causal(module.config, name, type(module).__name__)
    require_quantisation_applied(module, name)
    with one_message(name):
        adapters.require_applied_once(module, name)
    if tokenizer is None:
        raise CircuitError(
            f"{name}: a loaded model needs its tokenizer. Call load_model(model, tokenizer)."
        )
    other_dtype = choose_dtype(dtype or module.dtype, module.device) != module.dtype
    other_device = device and torch.empty(0, device=choose_device(device)).device != module.device
    if other_dtype or other_device:
        # A later cast to bfloat16 would also round the rope frequencies.
        raise CircuitError(
            f"{name}: it is {module.dtype} on {module.device}. Load it as you want it run."
        )
    return name


def _require_causal(config: Any, name: str, architecture: str = "") -> None:
    kind, causal = config.model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # The text part of a multimodal model can have a type that is not registered on its own.
    is_registered = kind in causal or architecture in causal.values()
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if encoder or config.is_encoder_decoder or not is_registered:
        is_encoder_only = encoder and not config.is_encoder_decoder
        what = "an encoder-only model" if is_encoder_only else "another kind"
        raise CircuitError(
            f"{name}: a causal language model is needed, and this is {what} ({kind}). "
            "Choose a decoder-only model, such as openai-community/gpt2."
        )
