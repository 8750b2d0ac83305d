"""What transformers models call their parts. Every look-up by name is in this file."""

import inspect
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from gps_metrics.engine.request import Unsupported

_LAYER_LISTS = ("layers", "h", "blocks", "layer")
_ATTENTIONS = (
    *("self_attn", "attn", "attention", "self_attention", "multi_head_attention"),
    *("norm_attn_norm.attn", "mixer", "temporal_block"),
    *("shared_transf.self_attn", "shared_transformer.self_attn"),
)
_OUTPUT_PROJECTIONS = (
    *("o_proj", "c_proj", "dense", "out_proj", "Wo", "o_a_proj"),
    *("attention.out_proj", "output.dense"),
)
_MLPS = ("mlp", "feed_forward", "ffn", "mlp_block", "block_sparse_moe", "fc2", "output")
_SECOND_MLPS = ("shared_mlp", "experts", "mlps")
_DOWN_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "w2", "Wo", "dense")
_NORMS_AFTER_MLP = (
    *("post_feedforward_layernorm", "post_mlp_layernorm", "post_ffn_norm", "post_norm2"),
)
_NORMS_AFTER_ATTENTION = (
    *("post_self_attn_layernorm", "post_operator_norm", "post_norm1", "post_attention_layernorm"),
)
_NORMS_BEFORE_ATTENTION = ("input_layernorm", "ln_1", "attention_norm")
_NORMS_BEFORE_MLP = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "post_attention_layernorm"),
    *("ln_2", "ffn_norm"),
)
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_RESIDUAL_ARGUMENTS = {"residual", "input_tensor"}
# Among a config's layer types, those that are only an MLP, and those that have no softmax heads.
_MLP_LAYERS = ("mlp", "moe")
_HEADLESS_LAYERS = ("linear_attention", "conv", *_MLP_LAYERS)


@dataclass(frozen=True)
class Block:
    """One layer's parts. Those that it lacks, or that go by an unknown name, are None."""

    layer: nn.Module
    n_heads: int
    attention: nn.Module | None
    # Its input is the heads' outputs, side by side.
    output_projection: nn.Module | None
    # Its input is the MLP's neurons.
    down_projection: nn.Module | None
    # Their outputs are what attention and the MLP add to the residual stream.
    attention_end: nn.Module | None
    mlp_end: nn.Module | None
    # Its input is what the MLP reads.
    mlp: nn.Module | None
    # Between the residual stream and those two. Only edges use them, and check them first.
    norm_before_attention: nn.Module | None
    norm_before_mlp: nn.Module | None


def blocks_of(module: Any) -> list[Block]:
    """The layers of a causal language model, from first to last."""
    config = module.config.get_text_config(decoder=True)
    layer_types = dict(enumerate(getattr(config, "layer_types", None) or ()))
    decoder = module.get_decoder()
    # Some families call their unembedding the decoder.
    layers = _layer_list(module if decoder is module.get_output_embeddings() else decoder)
    return [_block(layer, layer_types.get(n), config) for n, layer in enumerate(layers)]


def final_norm(module: Any) -> nn.Module:
    """The norm between the last layer and the unembedding."""
    if (norm := _child(module.get_decoder(), _FINAL_NORMS)) is None:
        raise Unsupported("its final norm has no name that is known")
    return norm


def early_norm_of_mlp(block: Block) -> nn.Module | None:
    """A norm that is the MLP's alone, though it runs before attention does, as in Falcon."""
    return _child(block.layer, ("ln_mlp",))


def is_norm(part: nn.Module) -> bool:
    """Whether it is a norm, by the name of its class."""
    return "Norm" in type(part).__name__ and next(part.children(), None) is None


def cache_argument(module: Any) -> str:
    """The name under which its `forward` takes a cache. Recurrent models have their own."""
    takes = inspect.signature(type(module).forward).parameters
    return "cache_params" if "cache_params" in takes else "past_key_values"


def stable_length(module: Any) -> float:
    """The most tokens that a pass can have before its length changes how positions are encoded.

    Past that, "longrope" turns even the first tokens by other angles.
    """
    rope = getattr(module.config.get_text_config(), "rope_parameters", None) or {}
    settings = [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]
    switching = [each for each in settings if each.get("rope_type") == "longrope"]
    return min((each["original_max_position_embeddings"] for each in switching), default=math.inf)


def dense_length(module: Any) -> float:
    """The most tokens that a pass can have before its attention chooses among the keys."""
    return getattr(module.config.get_text_config(), "index_topk", None) or math.inf


def require_stable_length(module: Any, n_tokens: int) -> None:
    """For executors that run a prompt's tokens apart from the rest of it."""
    if n_tokens > (limit := stable_length(module)):
        raise Unsupported(f"past {limit} tokens, a prompt's length changes all its positions")


def _layer_list(decoder: nn.Module) -> nn.ModuleList:
    """The outermost list of layers. Deeper ones belong to a layer, or to a vision tower."""
    level = [decoder]
    while level:
        named = [getattr(part, name, None) for part in level for name in _LAYER_LISTS]
        lists = [each for each in named if isinstance(each, nn.ModuleList)]
        if len(lists) > 1:
            raise Unsupported("it has several stacks of layers, and a site names a layer of one")
        if lists:
            return lists[0]
        level = [child for part in level for child in part.children()]
    raise Unsupported("it keeps no list of whole layers")


def _block(layer: nn.Module, layer_type: str | None, config: Any) -> Block:
    attention = None if layer_type in _HEADLESS_LAYERS else _child(layer, _ATTENTIONS)
    output_projection = _child(attention, _OUTPUT_PROJECTIONS)
    n_heads = _count_heads(attention, config) if output_projection else 0
    if not n_heads:
        attention = output_projection = None

    mlp = _child(layer, ("mixer",) if layer_type in _MLP_LAYERS else _MLPS)
    down_projection = mlp if isinstance(mlp, nn.Linear) else _child(mlp, _DOWN_PROJECTIONS)
    is_only_mlp = _child(layer, _SECOND_MLPS) is None

    attention_end = output_projection if _adds_residual(attention) else attention
    mlp_end = down_projection if _adds_residual(mlp) else mlp if is_only_mlp else None
    norm_before_mlp = _child(layer, _NORMS_BEFORE_MLP)
    # Where no norm follows the MLP, the one that is named "post attention" comes before the MLP.
    if norm_after_mlp := _child(layer, _NORMS_AFTER_MLP):
        attention_end = attention and _child(layer, _NORMS_AFTER_ATTENTION)
        mlp_end = norm_after_mlp
    is_whole_mlp = is_only_mlp and mlp is not down_projection and not _adds_residual(mlp)
    return Block(
        layer,
        n_heads,
        attention,
        output_projection,
        down_projection,
        attention_end,
        mlp_end,
        mlp=mlp if is_whole_mlp else None,
        norm_before_attention=_child(layer, _NORMS_BEFORE_ATTENTION),
        norm_before_mlp=None if norm_before_mlp is attention_end else norm_before_mlp,
    )


def _child(parent: nn.Module | None, paths: tuple[str, ...]) -> nn.Module | None:
    """The first of the dotted paths that leads to a module."""
    for path in paths:
        part: Any = parent
        for name in path.split("."):
            part = getattr(part, name, None)
        if isinstance(part, nn.Module):
            return part
    return None


def _count_heads(attention: nn.Module | None, config: Any) -> int:
    """The attention's own count comes first, since in some models it differs by layer."""
    counts = [getattr(attention, name, None) for name in _HEAD_COUNTS]
    return next(filter(None, counts), None) or getattr(config, "num_attention_heads", 0)


def _adds_residual(part: nn.Module | None) -> bool:
    """Whether it is handed the residual stream, which its output then includes."""
    forwards = [type(each).forward for each in part.modules()] if part else []
    return any(map(_takes_residual, forwards))


@cache
def _takes_residual(forward: Any) -> bool:
    return not _RESIDUAL_ARGUMENTS.isdisjoint(inspect.signature(forward).parameters)
