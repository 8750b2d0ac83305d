"""Where a transformers model keeps its parts. Every look-up by name is in this file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.data.sites import AttnOut, Site
from gps_metrics.models.cpu_products import faster_products, float32_linear
from gps_metrics.models.precision import full_precision


class UnsupportedLayout(Exception):
    """The model is not built the way that the fast engine expects."""


@dataclass(frozen=True)
class Block:
    layer: nn.Module
    attention: nn.Module
    projection: nn.Module

    def source_of(self, kind: type[Site]) -> nn.Module:
        """The module whose output is an `AttnOut` or an `MlpOut`."""
        # Where no norm follows the MLP, the one that is named "post attention" comes before the MLP.
        if hasattr(self.layer, "post_feedforward_layernorm"):
            return _child(self.layer, "post_attention_layernorm" if kind is AttnOut else "post_feedforward_layernorm")
        return self.attention if kind is AttnOut else _child(self.layer, "mlp", "feed_forward", "fc2")


def _child(module: nn.Module, *names: str) -> Any:
    for name in names:
        if isinstance(child := getattr(module, name, None), nn.Module):
            return child
    raise UnsupportedLayout(f"{type(module).__name__} has none of {', '.join(names)}")


def blocks(module: Any) -> list[Block]:
    found = []
    for layer in _child(module.get_decoder(), "layers", "h"):
        attention = _child(layer, "self_attn", "attn", "attention")
        found.append(Block(layer, attention, _child(attention, "o_proj", "c_proj", "dense", "out_proj")))
    return found


def final_norm(module: Any) -> nn.Module:
    return _child(module.get_decoder(), "norm", "ln_f", "final_layer_norm", "final_layernorm")


def logits_of(module: Any, states: Tensor, tokens: list[int] | None = None) -> Tensor:
    """The float32 logits of `tokens`, or of all, from the unembedding's input. bfloat16 ones step by 0.125."""
    unembedding, config = module.get_output_embeddings(), module.config.get_text_config()
    weight, bias = unembedding.weight, unembedding.bias
    if unembedding._forward_hooks or unembedding._forward_pre_hooks or not _is_a_product(unembedding):
        with unembedding_in_float32(module):
            last_tokens = states.to(weight).reshape(-1, 1, states.shape[-1])
            logits = unembedding(last_tokens).float().reshape(*states.shape[:-1], -1)
        logits = logits if tokens is None else logits[..., tokens]
    elif tokens is None:
        logits = float32_linear(states.to(weight.device), weight, bias)
    else:
        rows = weight[tokens].float()
        logits = nn.functional.linear(states.to(rows), rows, None if bias is None else bias[tokens].float())
    logits = logits * (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1))
    cap = getattr(config, "final_logit_softcapping", None)
    return (cap * torch.tanh(logits / cap) if cap else logits).cpu()


def unembedding_in_float32(module: Any) -> AbstractContextManager[Any]:
    """Have the unembedding redo its product in float32, for the last token, before the user's hooks see it."""

    def redo(unembedding: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        last = inputs[0][:, -1:].to(unembedding.weight.device)
        return float32_linear(last, unembedding.weight, unembedding.bias)

    unembedding = module.get_output_embeddings()
    return unembedding.register_forward_hook(redo, prepend=True) if _is_a_product(unembedding) else nullcontext()


def _is_a_product(layer: nn.Module) -> bool:
    """False if the user gave it a forward method of their own. accelerate's only moves the input."""
    is_replaced = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")
    return type(layer).forward is nn.Linear.forward and not is_replaced


@contextmanager
def measuring(module: Any) -> Iterator[None]:
    """Run without gradients or dropout, at full precision and with eager attention; leave the module as it was found.

    Only eager attention has explicit masks and patterns, and it rounds as TransformerLens does.
    """
    config = module.config.get_text_config()
    attention = config._attn_implementation
    training = [part for part in module.modules() if part.training]
    try:
        config._attn_implementation = "eager"
        for part in training:
            part.training = False
        with torch.no_grad(), full_precision(), faster_products(module):
            yield
    finally:
        config._attn_implementation = attention
        for part in training:
            part.training = True
