"""The files of SAELens, sparsify and Gemma Scope 2. What they do not determine is refused."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import parse_json, read_text, validated
from gps_metrics.engine.saes import activation_functions as functions
from gps_metrics.engine.saes.autoencoders import Activation, Encoding

_PASS_THE_OBJECT = "Load it with its own library, and pass that object to load_sae."
_TRANSCODER = "it is a transcoder, which does not reconstruct the site that it reads. Use an SAE."


class Contents(NamedTuple):
    """`hook` is the name that its makers give its site, and `head` narrows that to one head."""

    weights: dict[str, Tensor]
    encoding: Encoding
    hook: str
    head: int | None = None


class _TrainedOn(BaseModel):
    """SAELens has these under "metadata" from version 6 on, and before that beside the rest."""

    hook_name: str | None = Field(None, validation_alias=AliasChoices("hook_name", "hook_point"))
    hook_head_index: int | None = Field(
        None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index")
    )
    model_name: str | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None


class _ActivationOptions(BaseModel):
    k: PositiveInt | None = None
    signed: bool = False


class _SaeLensConfig(_TrainedOn):
    d_in: PositiveInt
    metadata: _TrainedOn | None = None
    hook_point: str | None = None
    architecture: str = "standard"
    apply_b_dec_to_input: bool = True
    normalize_activations: str | bool | None = None
    rescale_acts_by_decoder_norm: bool = False
    k: PositiveInt | None = None
    activation_fn: str = Field(
        "relu", validation_alias=AliasChoices("activation_fn_str", "activation_fn")
    )
    activation_fn_kwargs: _ActivationOptions | None = None

    @property
    def n_active(self) -> int | None:
        """For a top-k SAE."""
        return self.k or (self.activation_fn_kwargs or _ActivationOptions()).k


class _SparsifyConfig(BaseModel):
    k: PositiveInt
    activation: str = "topk"
    signed: bool = False
    transcode: bool = False
    skip_connection: bool = False


class _GemmaScopeConfig(BaseModel):
    architecture: str
    hf_hook_point_in: str
    hf_hook_point_out: str | None = None


def _from_sae_lens(config_file: Path, weights_file: Path) -> Contents:
    config = validated(config_file, _json_in(config_file), _SaeLensConfig)
    trained_on = config.metadata or config
    activation, of_activation = _sae_lens_activation(config, config_file)
    normalisation: Any = config.normalize_activations or "none"
    if normalisation not in ("none", "constant_norm_rescale", "layer_norm"):
        raise CircuitError(
            f"{config_file}: normalize_activations is {normalisation!r}, whose scale is not in the"
            f" file. {_PASS_THE_OBJECT}"
        )
    tensors = _tensors_in(weights_file)
    if "scaling_factor" in tensors and (tensors["scaling_factor"] == 1).all():
        del tensors["scaling_factor"]
    weights = _checked(weights_file, tensors, of_activation, config.n_active)
    if config.rescale_acts_by_decoder_norm:
        lengths = weights["w_dec"].norm(dim=1)
        weights["w_enc"], weights["b_enc"] = weights["w_enc"] * lengths, weights["b_enc"] * lengths
        weights["w_dec"] = weights["w_dec"] / lengths[:, None]

    # TransformerLens centred GPT-2's stream by default, and the oldest files do not record that.
    is_of_old_gpt2 = bool(config.hook_point) and (trained_on.model_name or "").startswith("gpt2")
    loaded_with = trained_on.model_from_pretrained_kwargs or {}
    hook = trained_on.hook_name or ""
    is_in_stream = "hook_resid" in hook or hook.endswith("_out")
    centred = is_in_stream and bool(loaded_with.get("center_writing_weights", is_of_old_gpt2))
    encoding = Encoding(activation, centred, normalisation, config.apply_b_dec_to_input)
    return Contents(weights, encoding, hook, trained_on.hook_head_index)


def _sae_lens_activation(config: _SaeLensConfig, file: Path) -> tuple[Activation, list[str]]:
    """Its function, and the tensors that that takes."""
    kind, options = config.architecture, config.activation_fn_kwargs or _ActivationOptions()
    if "transcoder" in kind:
        raise CircuitError(f"{file}: {_TRANSCODER}")
    if config.activation_fn != "relu":  # as it was said before version 6
        kind = config.activation_fn
    if kind == "topk" and config.n_active and not options.signed:
        return partial(functions.top_k, config.n_active), ["b_enc"]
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


def _from_sparsify(config_file: Path, weights_file: Path) -> Contents:
    config = validated(config_file, _json_in(config_file), _SparsifyConfig)
    if config.transcode or config.skip_connection:
        raise CircuitError(f"{config_file}: {_TRANSCODER}")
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
    return Contents(weights, Encoding(partial(function, config.k)), weights_file.parent.name)


def _from_gemma_scope(config_file: Path, weights_file: Path) -> Contents:
    config = validated(config_file, _json_in(config_file), _GemmaScopeConfig)
    if config.hf_hook_point_out not in (None, config.hf_hook_point_in):
        raise CircuitError(f"{config_file}: {_TRANSCODER}")
    if config.architecture != "jump_relu":
        raise CircuitError(f'{config_file}: it is no "jump_relu" SAE. {_PASS_THE_OBJECT}')
    weights = _checked(weights_file, _tensors_in(weights_file), ["b_enc", "threshold"])
    encoding = Encoding(functions.jump_relu, subtracts_decoder_bias=False)
    return Contents(weights, encoding, config.hf_hook_point_in)


# By the name of its weights' file: that of its config, and what reads the two.
FORMATS: dict[str, tuple[str, Callable[[Path, Path], Contents]]] = {
    "sae_weights.safetensors": ("cfg.json", _from_sae_lens),
    "sae.safetensors": ("cfg.json", _from_sparsify),
    "params.safetensors": ("config.json", _from_gemma_scope),
}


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
