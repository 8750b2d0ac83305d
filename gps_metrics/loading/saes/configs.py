"""What an SAE's config says of the activations that it was trained on.

A folder's config and an object's are both read here, so that the two give the same features.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import validated

TRANSCODER = "it is a transcoder, which does not reconstruct the site that it reads. Use an SAE."
# Families with RMS norms, whose stream TransformerLens leaves as it is when asked to centre it.
_NEVER_CENTRED = re.compile(r"llama|gemma|mi[sx]tral|qwen|phi-3|\byi-|olmo|mamba", re.IGNORECASE)
_WITHOUT_VALUE_BIASES = re.compile(r"llama|gemma|mi[sx]tral|phi-3|\byi-|olmo", re.IGNORECASE)
# Before this version, SAELens let TransformerLens centre and fold a model, and did not record it.
_RECORDS_PROCESSING = (3, 20)
# By the way that an input is normalised outside the SAE: the method that folds that into it.
_FOLDED_BY = {
    "expected_average_only_in": "fold_activation_norm_scaling_factor",
    "covariance_whitening": "fold_activation_whitening",
}


class Training(NamedTuple):
    """`hook` is the name that its makers give its site, and `head` narrows that to one head."""

    hook: str = ""
    head: int | None = None
    bos: bool | None = None
    centres_stream: bool = False
    # Whether its library takes a module's own output, whatever norm follows it.
    reads_modules: bool = False


class _Metadata(BaseModel):
    """SAELens has these under "metadata" from version 6 on, and before that beside the rest."""

    hook_name: str | None = Field(None, validation_alias=AliasChoices("hook_name", "hook_point"))
    hook_head_index: int | None = Field(
        None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index")
    )
    hook_point: str | None = None  # only the oldest files have this key
    model_name: str | None = None
    model_class_name: str | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None
    prepend_bos: bool | None = None
    sae_lens_training_version: str | None = None

    def was_loaded_with(self, option: str) -> bool:
        """Whether TransformerLens had that option on, which it has unless it is told otherwise."""
        if self.model_class_name == "AutoModelForCausalLM":
            return False
        if version := re.findall(r"\d+", self.sae_lens_training_version or ""):
            by_default = tuple(map(int, version[:2])) < _RECORDS_PROCESSING
        else:
            # Those of GPT-2 that were converted from other code were trained that way too.
            by_default = bool(self.hook_point) or self.model_name == "gpt2-small"
        return bool((self.model_from_pretrained_kwargs or {}).get(option, by_default))


class _ActivationOptions(BaseModel):
    k: PositiveInt | None = None
    signed: bool = False


class SaeLensConfig(_Metadata, extra="allow"):
    metadata: _Metadata | None = None
    prepend_bos: bool | None = True  # as SAELens reads a file from before version 6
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
    def options(self) -> _ActivationOptions:
        """Of its activation function, wherever its version has them."""
        given = self.activation_fn_kwargs or _ActivationOptions()
        return _ActivationOptions(k=self.k or given.k, signed=given.signed)

    def training(self, source: str | Path) -> Training:
        """It raises unless a model's activations, centred or not, are what it was trained on."""
        about = self.metadata or self
        hook, model = about.hook_name or "", about.model_name or ""
        if "transcoder" in self.architecture:
            raise CircuitError(f"{source}: {TRANSCODER}")
        # Before version 6, true stood for the first of these.
        outside = self.normalize_activations
        if method := _FOLDED_BY.get(next(iter(_FOLDED_BY)) if outside is True else str(outside)):
            raise CircuitError(
                f"{source}: normalize_activations is {outside!r}, whose scale is not in its"
                " weights. Pass the object that SAE.from_pretrained gives for one of SAELens's"
                f" releases; for any other, first call its {method}() with the values from its"
                " training."
            )
        has_value_biases = not _WITHOUT_VALUE_BIASES.search(model)
        if "hook_z" in hook and has_value_biases and about.was_loaded_with("fold_value_biases"):
            raise CircuitError(
                f"{source}: it was trained on heads' outputs less their value biases"
                " (fold_value_biases). Add those to its b_dec, and set that option to False in its"
                " model_from_pretrained_kwargs, as docs/saes.md shows."
            )
        refactored = (about.model_from_pretrained_kwargs or {}).get(
            "refactor_factored_attn_matrices"
        )
        if "hook_z" in hook and refactored:
            raise CircuitError(
                f"{source}: it was trained on heads' outputs in another basis"
                " (refactor_factored_attn_matrices). Use an SAE of the model as it is."
            )
        centres = about.was_loaded_with("center_writing_weights")
        centres = centres and not _NEVER_CENTRED.search(model)
        return Training(hook, about.hook_head_index, about.prepend_bos, centres)


class SparsifyConfig(BaseModel, extra="allow"):
    k: PositiveInt
    activation: str = "topk"
    signed: bool = False
    transcode: bool = False
    skip_connection: bool = False

    def training(self, source: str | Path, hook: str = "") -> Training:
        """Its config has no `hook`: only a folder's name does."""
        if self.transcode or self.skip_connection:
            raise CircuitError(f"{source}: {TRANSCODER}")
        return Training(hook, reads_modules=True)


def training_of(inner: Any) -> Training:
    """What an object of SAELens or sparsify says. Any other says nothing."""
    config, name = getattr(inner, "cfg", None), Path(type(inner).__name__)
    settings = config.to_dict() if config and hasattr(config, "to_dict") else {}
    if "metadata" in settings:
        return validated(name, settings, SaeLensConfig).training(name)
    if "expansion_factor" in settings and "k" in settings:
        return validated(name, settings, SparsifyConfig).training(name)
    return Training()
