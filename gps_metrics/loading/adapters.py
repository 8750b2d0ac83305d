"""LoRA adapter folders, as peft saves them. peft is needed only to load one."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers.utils import cached_file, find_adapter_config_file

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.files import read_json
from gps_metrics.data.model_names import is_path
from gps_metrics.data.results.intervals import SEED
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.loading.precision import rounded_without_bias, warn_of_rounding

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# transformers adds any adapter that it finds beside a model's weights, and has no switch for that.
# With these `adapter_kwargs` it looks where there is none.
NO_ADAPTER = {"subfolder": "no-adapter"}


class _AdapterConfig(BaseModel):
    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None


def base_of(folder: str) -> tuple[str, str | None] | None:
    """The id or folder, and the revision, of the model under an adapter.

    None if `folder` is no adapter, or has a model's weights too.
    """
    path = Path(folder, _CONFIG)
    if not path.is_file() or _has_both(path.parent):
        return None
    config = read_json(path, _AdapterConfig)
    base = config.base_model_name_or_path
    _require_lora(config, path)
    if not base or (is_path(base) and not Path(base).is_dir()):
        fact = (
            f'its base model "{base}" is not on this machine' if base else "it names no base model"
        )
        raise CircuitError(
            f"{path}: {fact}. Set base_model_name_or_path there to that model's id or folder."
        )
    return base, config.revision


class Beside(NamedTuple):
    """An adapter that was saved beside a model's weights."""

    folder: str
    # Whether it names those very weights as its base. If not, they have it merged in already.
    is_for_these_weights: bool


def beside_weights(location: str, commit: str | None) -> Beside | None:
    """The adapter in a model's folder or repository, if there is one."""
    if not (found := find_adapter_config_file(location, revision=commit)):
        return None
    path = Path(found)
    config = read_json(path, _AdapterConfig)
    base = config.base_model_name_or_path or ""
    if Path(location).is_dir():
        readings = Path(base).expanduser(), Path(location, base)
        is_own = bool(base) and any(each.is_dir() and each.samefile(location) for each in readings)
    else:
        is_own = base.lower() == location.lower() and config.revision in (None, "main", commit)
    if is_own:
        _require_lora(config, path)
    return Beside(str(path.parent), is_own)


def with_adapter_beside(
    module: Any, adapter: Beside, location: str, commit: str | None, name: str
) -> Any:
    """`module`, which was loaded from `location`, with the adapter there applied exactly once."""
    if not adapter.is_for_these_weights:
        warnings.warn(
            f"{name}: it has both a model's weights and an adapter for another model. The weights"
            " are taken to have the adapter merged in, and are loaded alone. If they do not, move"
            " the adapter's files to a folder of their own, and load that.",
            CircuitWarning,
            stacklevel=2,
        )
        return module
    warnings.warn(
        f"{name}: its adapter names the weights beside it as its base, and is applied to them. If"
        " they have it merged in already, remove the adapter's files; if not, move them to a folder"
        " of their own, and load that.",
        CircuitWarning,
        stacklevel=2,
    )
    for file in _ADAPTER_FILES:  # a download lands beside the adapter's config
        if cached_file(
            location, file, revision=commit, _raise_exceptions_for_missing_entries=False
        ):
            break
    return merged(module, adapter.folder, name)


def warn_if_applied_twice(module: Any, name: str) -> None:
    """transformers, unasked, adds the adapter that lies beside the weights which it loads."""
    folder = Path(name)
    if getattr(module, "_hf_peft_config_loaded", False) and _has_both(folder):
        warnings.warn(
            f"{name}: transformers has added the adapter in that folder to the weights beside it."
            " If they have it merged in, it now counts twice. Pass the folder itself to load_model,"
            " or remove the adapter's files.",
            CircuitWarning,
            stacklevel=2,
        )


def _has_both(folder: Path) -> bool:
    """Whether it has an adapter, and a model's weights too."""
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    return has_weights and (folder / _CONFIG).is_file()


def _require_lora(config: _AdapterConfig, path: Path) -> None:
    if config.peft_type != "LORA":
        raise CircuitError(
            f"{path}: the adapter is {config.peft_type}, and only LoRA is read. Merge it into its"
            " base model, or load it in a pytest_circuit_load_model hook."
        )


def require_peft(name: str) -> Any:
    try:
        import peft
    except ImportError:
        raise CircuitError(
            f"{name}: it is a LoRA adapter, which needs peft. Run: pip install 'peft>=0.22'"
        ) from None
    return peft


def merged(module: Any, folder: str, name: str) -> Any:
    """`module` with the adapter added to its weights, so that both engines see a plain model.

    Quantised weights would round the adapter away, so there it stays beside them.
    """
    peft = require_peft(name)
    # Or else peft would look for them on the Hub, under the folder's name.
    if not any(Path(folder).glob("adapter_model.*")):
        raise CircuitError(f"{name}: it has no adapter_model.safetensors. Save the adapter again.")
    is_quantised = first_quantised_part(module) is not None
    if is_quantised:
        with torch.no_grad():  # peft needs the weights that some quantisers unpack in a first pass
            module(torch.zeros(1, 2, dtype=torch.long, device=module.device))
    _make_room_for_added_tokens(module, peft.load_peft_weights(folder, device="cpu"), name)
    is_narrow = module.dtype == torch.bfloat16 and not is_quantised
    if is_narrow:
        warn_of_rounding(name, "its LoRA weights are merged into the base model's")
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", message="(?s).*(tie_word_embeddings|no longer tied|already merged)"
        )
        adapted = peft.PeftModel(module, peft.PeftConfig.from_pretrained(folder))
        loaded = adapted.load_adapter(
            folder, "default", torch_device="cpu", strict_adapter_check="ignore"
        )
        _require_applied_in_full(loaded.missing_keys, loaded.unexpected_keys, name)
        if is_quantised:
            return module.eval()
        ends = module.get_input_embeddings(), module.get_output_embeddings()
        for layer in (end.base_layer for end in ends if hasattr(end, "base_layer")):
            # A tied weight would pass one end's change on to the other.
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        if is_narrow:
            _merge_into_bfloat16(
                each for each in adapted.modules() if isinstance(each, peft.tuners.lora.LoraLayer)
            )
        return adapted.merge_and_unload(safe_merge=True).eval()


def _require_applied_in_full(missing: list[str], unexpected: list[str], name: str) -> None:
    # peft saves what it keeps of a resized or tied embedding twice, and reads it once.
    unused = [
        key for key in unexpected if not re.search(r"\.(modules_to_save|token_adapter)\.", key)
    ]
    for kind, keys in {"missing": missing, "unexpected": unused}.items():
        if keys:
            raise CircuitError(
                f"{name}: it has {len(keys)} {kind} adapter keys, such as {keys[0]}. Check that "
                "adapter_config.json names the model that it was trained on, or save it again."
            )


def _make_room_for_added_tokens(module: Any, saved: dict[str, Tensor], name: str) -> None:
    """An adapter that has more tokens than its base brings both embeddings whole."""
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    paths = {part: path for path, part in module.named_modules()}
    # peft's wrappers put their names between the embedding's and "weight".
    keys = {
        re.sub(r"\.(token_adapter|base_layer)", "", key): len(weight)
        for key, weight in saved.items()
    }
    rows = [
        {count for key, count in keys.items() if key.endswith(f"{paths[end]}.weight")}
        for end in ends
    ]
    sizes = set.union(*rows) - {len(ends[0].weight)}
    if sizes and not (all(rows) or ends[0].weight is ends[1].weight):
        raise CircuitError(
            f"{name}: it has added tokens, but only one of the two embeddings, so the other's new"
            " rows would be random. Save it again with save_embedding_layers=True."
        )
    if sizes:
        module.resize_token_embeddings(max(sizes), mean_resizing=False)


def _merge_into_bfloat16(layers: Iterable[Any]) -> None:
    """Layer by layer, so that the model never needs float32's memory."""
    generator = torch.Generator().manual_seed(SEED)
    for layer in layers:
        base = layer.get_base_layer().float()
        layer.merge(safe_merge=True)
        for weight in base.parameters():
            weight.data = rounded_without_bias(weight.data, generator)
