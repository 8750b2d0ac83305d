"""Where a transformers model keeps its parts. Every look-up by name is in this file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.models.cpu_products import CpuProducts


class UnsupportedLayout(Exception):
    """The model is not built the way that the fast engine expects."""


@dataclass(frozen=True)
class Block:
    layer: nn.Module
    attention: nn.Module
    projection: nn.Module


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


def logits_of(module: Any, states: Tensor, tokens: list[int]) -> Tensor:
    """The float32 logits of `tokens` alone, from the unembedding's input. bfloat16 ones step by 0.125."""
    unembedding, config = module.get_output_embeddings(), module.config.get_text_config()
    rows = unembedding.weight[tokens].float()
    bias = None if unembedding.bias is None else unembedding.bias[tokens].float()
    logits = nn.functional.linear(states.to(rows), rows, bias)
    logits = logits * (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1))
    cap = getattr(config, "final_logit_softcapping", None)
    return (cap * torch.tanh(logits / cap) if cap else logits).cpu()


@contextmanager
def measuring(module: Any) -> Iterator[None]:
    """Run without gradients or dropout, and with eager attention; leave the module as it was found.

    Only eager attention has explicit masks and patterns, and it rounds as TransformerLens does.
    """
    config = module.config.get_text_config()
    attention = config._attn_implementation
    training = [part for part in module.modules() if part.training]
    try:
        config._attn_implementation = "eager"
        for part in training:
            part.training = False
        with torch.no_grad(), CpuProducts():
            yield
    finally:
        config._attn_implementation = attention
        for part in training:
            part.training = True
