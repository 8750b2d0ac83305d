"""The files of SAELens, sparsify and Gemma Scope 2. What they do not determine is refused."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import parse_json, read_text, validated
from gps_metrics.engine.saes import activation_functions as functions
from gps_metrics.engine.saes.autoencoders import Activation, Encoding
from gps_metrics.loading.saes.configs import TRANSCODER, SaeLensConfig, SparsifyConfig, Training

# sparsify's settings for a whole run, beside the folders of its SAEs.
RUN_CONFIG = "config.json"
_PASS_THE_OBJECT = "Load it with its own library, and pass that object to load_sae."
# Settings that change no feature: of sizes, which the tensors show; of storage; and of training.
_IDLE_SETTINGS = re.compile(
    r"d_in|d_sae|num_latents|expansion_factor|dtype|device|reshape_activations"
    r"|use_sparse_activations|normalize_decoder|multi_topk|decoder_init_norm|lp_norm|target_l0"
    r"|\w+_(coefficient|warm_up_steps)|sae_lens_version"
    r"|jumprelu_(init_threshold|bandwidth|sparsity_loss_mode|tanh_scale|ste_to_input)"
)
# What SAELens's list of releases corrects in the configs of a repository.
_CORRECTIONS = {
    "Mistral-7B-Residual-Stream-SAEs": {"normalize_activations": "constant_norm_rescale"}
}


class SaeFile(NamedTuple):
    weights: dict[str, Tensor]
    encoding: Encoding
    training: Training


class _SparsifyRun(BaseModel):
    transcode: bool = False


class _GemmaScopeConfig(BaseModel):
    architecture: str
    hf_hook_point_in: str
    hf_hook_point_out: str | None = None


def _from_sae_lens(config_file: Path, weights_file: Path) -> SaeFile:
    config = validated(config_file, _json_in(config_file), SaeLensConfig)
    for repository, corrected in _CORRECTIONS.items():
        if repository in str(config_file):
            config = config.model_copy(update=corrected)
    training = config.training(config_file)
    activation, of_activation = _sae_lens_activation(config, config_file)
    if config.metadata:  # older files have all of their run's settings, and can gain no new ones
        _require_known(config, config_file)
    normalisation: Any = config.normalize_activations or "none"
    if normalisation not in ("none", "constant_norm_rescale", "layer_norm"):
        raise CircuitError(
            f"{config_file}: normalize_activations is {normalisation!r}, which is not known here."
            f" {_PASS_THE_OBJECT}"
        )
    tensors = _tensors_in(weights_file)
    if "scaling_factor" in tensors and (tensors["scaling_factor"] == 1).all():
        del tensors["scaling_factor"]
    weights = _checked(weights_file, tensors, of_activation, config.options.k)
    if config.rescale_acts_by_decoder_norm:
        lengths = weights["w_dec"].norm(dim=1)
        weights["w_enc"], weights["b_enc"] = weights["w_enc"] * lengths, weights["b_enc"] * lengths
        weights["w_dec"] = weights["w_dec"] / lengths[:, None]
    encoding = Encoding(activation, normalisation, config.apply_b_dec_to_input)
    return SaeFile(weights, encoding, training)


def _sae_lens_activation(config: SaeLensConfig, file: Path) -> tuple[Activation, list[str]]:
    """Its function, and the tensors that that takes."""
    kind, options = config.architecture, config.options
    if config.activation_fn != "relu":  # as it was said before version 6
        kind = config.activation_fn
    if kind == "topk" and options.k and not options.signed:
        return partial(functions.top_k, options.k), ["b_enc"]
    others: dict[str, tuple[Activation, list[str]]] = {
        "standard": (functions.relu, ["b_enc"]),
        "jumprelu": (functions.jump_relu, ["b_enc", "threshold"]),
        "gated": (functions.gated, ["b_gate", "b_mag", "r_mag"]),
    }
    if kind not in others:
        raise CircuitError(
            f"{file}: it is a {kind!r} SAE, and only {', '.join(others)} and unsigned topk ones"
            f" with a k are read. {_PASS_THE_OBJECT}"
        )
    return others[kind]


def _from_sparsify(config_file: Path, weights_file: Path) -> SaeFile:
    config = validated(config_file, _json_in(config_file), SparsifyConfig)
    run_file = config_file.parent.parent / RUN_CONFIG
    # Until February 2025, only the run's config said that it trained transcoders.
    if "transcode" not in config.model_fields_set and run_file.is_file():
        config.transcode = validated(run_file, _json_in(run_file), _SparsifyRun).transcode
    training = config.training(config_file, hook=config_file.parent.name)
    _require_known(config, config_file)
    function = {"topk": functions.top_k, "groupmax": functions.group_max}.get(config.activation)
    if function is None or config.signed:
        raise CircuitError(
            f"{config_file}: its activation is not plain topk or groupmax. {_PASS_THE_OBJECT}"
        )
    tensors = _tensors_in(weights_file)
    if {"encoder.weight", "encoder.bias"} <= tensors.keys():
        tensors["w_enc"] = tensors.pop("encoder.weight").t()
        tensors["b_enc"] = tensors.pop("encoder.bias")
    weights = _checked(weights_file, tensors, ["b_enc"], config.k)
    return SaeFile(weights, Encoding(partial(function, config.k)), training)


def _from_gemma_scope(config_file: Path, weights_file: Path) -> SaeFile:
    config = validated(config_file, _json_in(config_file), _GemmaScopeConfig)
    if config.hf_hook_point_out not in (None, config.hf_hook_point_in):
        raise CircuitError(f"{config_file}: {TRANSCODER}")
    if config.architecture != "jump_relu":
        raise CircuitError(f'{config_file}: it is no "jump_relu" SAE. {_PASS_THE_OBJECT}')
    weights = _checked(weights_file, _tensors_in(weights_file), ["b_enc", "threshold"])
    encoding = Encoding(functions.jump_relu, subtracts_decoder_bias=False)
    return SaeFile(weights, encoding, Training(config.hf_hook_point_in, bos=True))


# By the name of its weights' file: that of its config, and what reads the two.
FORMATS: dict[str, tuple[str, Callable[[Path, Path], SaeFile]]] = {
    "sae_weights.safetensors": ("cfg.json", _from_sae_lens),
    "sae.safetensors": ("cfg.json", _from_sparsify),
    "params.safetensors": ("config.json", _from_gemma_scope),
}


def _require_known(config: BaseModel, file: Path) -> None:
    """A setting of a newer version or a fork may change the features, unless it is switched off."""
    for name, value in (config.model_extra or {}).items():
        if value and value != "none" and not _IDLE_SETTINGS.fullmatch(name):
            raise CircuitError(
                f"{file}: its setting {name} is not known here, and may change its features."
                f" {_PASS_THE_OBJECT}"
            )


def _json_in(file: Path) -> Any:
    return parse_json(file, read_text(file))


def _tensors_in(file: Path) -> dict[str, Tensor]:
    """In float32, and with names in lower case."""
    try:
        return {name.lower(): each.float() for name, each in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise CircuitError(f"{file}: it cannot be read ({error}). Download it again.") from None


def _checked(
    file: Path,
    tensors: dict[str, Tensor],
    of_activation: Collection[str],
    n_active: int | None = None,
) -> dict[str, Tensor]:
    """The tensors, if they are exactly an SAE's. One that went unused would change its features."""
    expected = {"w_enc", "w_dec", "b_dec", *of_activation}
    if tensors.keys() != expected:
        raise CircuitError(
            f"{file}: it has {', '.join(sorted(tensors))}, and its config calls for"
            f" {', '.join(sorted(expected))}. {_PASS_THE_OBJECT}"
        )
    width, n_features = tensors["b_dec"].numel(), tensors[min(of_activation)].numel()
    if n_active and n_active > n_features:
        raise CircuitError(
            f"{file}: it has only {n_features} features, and its config has k={n_active}. Use the"
            " config that was saved with it."
        )
    shapes = {"w_enc": (width, n_features), "w_dec": (n_features, width), "b_dec": (width,)}
    for name, tensor in tensors.items():
        shape = shapes.get(name, (n_features,))
        if tensor.shape != shape or tensor.isnan().any():
            raise CircuitError(
                f"{file}: {name} has a NaN, or is not {list(shape)}. Download or save it again."
            )
    return tensors
