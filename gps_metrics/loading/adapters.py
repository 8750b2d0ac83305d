"""LoRA adapter folders, as peft saves them. peft is needed only to load one."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json
from gps_metrics.data.model_names import is_path
from gps_metrics.data.results.intervals import SEED
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.engine.numerics.settings import measuring
from gps_metrics.loading.precision import rounded_without_bias, warn_of_rounding

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# transformers adds any adapter that it finds beside a model's weights, and has no switch for that.
# With these `adapter_kwargs` it looks where there is none.
NO_ADAPTER = {"subfolder": "no-adapter"}
# What a merge's rounding may do to the logits, as a share of their spread. On three real models
# it did 0.00002 in float32, and 0.05 in bfloat16.
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_SAMPLE_TOKENS = 16
# Weights show whether they have an update if nine in ten of its matrices agree to within this.
_AGREEMENT, _FEWEST_MATRICES = 0.25, 4


class _AdapterConfig(BaseModel):
    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    use_rslora: bool = False
    init_lora_weights: bool | str | None = True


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


def unmerged_beside(module: Any, location: str, commit: str | None, name: str) -> str | None:
    """The folder of an adapter that lies beside `module`'s weights, and is still to be applied."""
    if not (found := find_adapter_config_file(location, revision=commit)):
        return None
    path = Path(found)
    optional: Any = {"revision": commit, "_raise_exceptions_for_missing_entries": False}
    # A download lands beside the adapter's config.
    files = (cached_file(location, file, **optional) for file in _ADAPTER_FILES)
    if not (file := next(filter(None, files), None)):
        return None  # a config that was left behind, with nothing to apply
    config = read_json(path, _AdapterConfig)
    if _has_merged(module, config, load_state_dict(file), location, name):
        return None
    _require_lora(config, path)
    return str(path.parent)


def require_applied_once(module: Any, name: str) -> None:
    """transformers, unasked, adds the adapter that lies beside the weights which it loads."""
    is_adapted = getattr(module, "_hf_peft_config_loaded", False) and any(
        getattr(part, "disable_adapters", None) is False for part in module.modules()
    )
    if is_adapted and _has_both(Path(name)) and not unmerged_beside(module, name, None, name):
        raise CircuitError(
            f"{name}: transformers has added the adapter in that folder to weights that have it"
            " merged in, so it counts twice. Pass the folder itself to load_model."
        )


def _has_merged(
    module: Any, config: _AdapterConfig, saved: dict[str, Tensor], location: str, name: str
) -> bool:
    """Whether `module` has the adapter in its weights. Names and dates would not show that."""
    shares = dict(_shares_of_updates(module, config, saved))
    # PiSSA and its like take their update out of the weights, which so have it from the start.
    is_telling = config.init_lora_weights in (True, False, "gaussian")
    has_all, has_none = (is_telling and _agree_on(share, shares.values()) for share in (1, 0))
    if has_all:
        return True
    is_copy = _is_copy_of_base(module, config, location, list(shares))
    if is_copy or (is_copy is None and has_none):
        return False
    if is_copy is False and not has_none:
        return True
    fact = (
        "which are neither its base model's nor merged with it"
        if has_none
        else "and with no base model to compare, they do not show whether they have it merged in"
    )
    first = "" if Path(location).is_dir() else "Download the repository to a folder. "
    raise CircuitError(
        f"{name}: it has an adapter beside a model's weights, {fact}. {first}For the weights alone,"
        " move the adapter_* files out of the folder. To apply the adapter, load the folder that"
        f" you moved them to, with base_model_name_or_path in {_CONFIG} set to the weights' folder."
    )


@torch.no_grad()
def _shares_of_updates(
    module: Any, config: _AdapterConfig, saved: dict[str, Tensor]
) -> Iterator[tuple[str, float]]:
    """By layer, its weight's projection on the adapter's update. A merge raises that by 1."""
    for path, part in module.named_modules():
        down, up = (saved.get(f"base_model.model.{path}.lora_{each}.weight") for each in "AB")
        if down is None or up is None or down.ndim != 2:
            continue
        layer, rank = getattr(part, "base_layer", part), len(down)
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        scale = config.lora_alpha / (rank**0.5 if config.use_rslora else rank)
        update = scale * up.to(weight.device).float() @ down.to(weight.device).float()
        if weight.shape == update.shape and type(layer) in (nn.Linear, Conv1D):
            yield path, float((weight.float() * update).sum() / update.square().sum())


def _agree_on(expected: float, shares: Iterable[float]) -> bool:
    """A base's own share is near 0 if the update is large, and else scatters widely."""
    are_near = [abs(share - expected) < _AGREEMENT for share in shares]
    return len(are_near) >= _FEWEST_MATRICES and sum(are_near) >= 0.9 * len(are_near)


def _is_copy_of_base(
    module: Any, config: _AdapterConfig, location: str, adapted: list[str]
) -> bool | None:
    """Whether those layers, or else all, are as in the adapter's base. None without that base."""
    source = config.base_model_name_or_path or location
    if Path(source).resolve() == Path(location).resolve() or source.lower() == location.lower():
        return None  # a merged model may have been saved over it
    try:
        base = AutoModelForCausalLM.from_pretrained(
            source, revision=config.revision, dtype="auto", adapter_kwargs=NO_ADAPTER
        )
    except (OSError, ImportError, ValueError):
        return None
    if first_quantised_part(base) or first_quantised_part(module):
        return None
    ours = {key.replace(".base_layer", ""): each for key, each in module.state_dict().items()}
    theirs = base.state_dict()
    keys = [f"{path}.weight" for path in adapted] or list(theirs)

    def is_copied(key: str) -> bool:
        weight, dtypes = ours[key].cpu(), (torch.float32, torch.float16, torch.bfloat16)
        return any(weight.equal(theirs[key].to(stored).to(weight.dtype)) for stored in dtypes)

    return all(key in ours and key in theirs and is_copied(key) for key in keys)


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

    Quantised weights would round the adapter away, so there it stays beside them. Either way it
    must give the logits of peft's own pass, in which nothing is merged.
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
        config = peft.PeftConfig.from_pretrained(folder)
        wrapper = peft.PeftModelForCausalLM if config.task_type == "CAUSAL_LM" else peft.PeftModel
        adapted = wrapper(module, config)
        loaded = adapted.load_adapter(
            folder, "default", torch_device="cpu", strict_adapter_check="ignore"
        )
        _require_applied_in_full(loaded.missing_keys, loaded.unexpected_keys, name)
        tokens = _sample_for(adapted.eval())
        expected = _logits(adapted, tokens)
        try:
            plain = module if is_quantised else _merged_into_weights(adapted, peft, is_narrow)
        except NotImplementedError as error:
            raise _unmergeable(name, str(error).rstrip(".")) from error
    # Each token's spread, since a shift of all its logits changes nothing.
    error_share = float(((_logits(plain, tokens) - expected).std(1) / expected.std(1)).mean())
    if not error_share <= _ROUNDING[plain.dtype]:
        raise _unmergeable(name, f"the logits would be off by {error_share:.1%} of their spread")
    return plain.eval()


def _sample_for(adapted: Any) -> Tensor:
    """[1, token]. It starts with any tokens that switch the adapter on."""
    switching_on = getattr(adapted.active_peft_config, "alora_invocation_tokens", None) or []
    embedding, generator = (
        adapted.get_input_embeddings().weight,
        torch.Generator().manual_seed(SEED),
    )
    # A vocabulary's last tokens are often untrained, or stand for images.
    drawn = torch.randint(len(embedding) // 2, [_SAMPLE_TOKENS], generator=generator).tolist()
    return torch.tensor([[*switching_on, *drawn]], device=embedding.device)


def _logits(module: Any, tokens: Tensor) -> Tensor:
    with measuring(module):
        return module(input_ids=tokens, use_cache=False).logits[0].float()


def _merged_into_weights(adapted: Any, peft: Any, is_narrow: bool) -> Any:
    layers = [each for each in adapted.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    # Tied embeddings and repeated layers share a weight, and would each get the other's change.
    n_uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for base in (layer.get_base_layer() for layer in layers):
        for key, weight in list(base.named_parameters(recurse=False)):
            if n_uses[id(weight)] > 1:
                setattr(base, key, nn.Parameter(weight.detach().clone()))
    if is_narrow:
        _merge_into_bfloat16(layers)
    return adapted.merge_and_unload(safe_merge=True)


def _unmergeable(name: str, cause: str) -> CircuitError:
    return CircuitError(
        f"{name}: its adapter cannot be made part of the model ({cause}). Use one that only adds to"
        " the weights, such as a plain LoRA or a DoRA."
    )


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
