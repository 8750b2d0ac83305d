"""A tiny random model of any causal family that transformers registers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, LAYERS, HEADS, WIDTH = 64, 4, 4, 32
WORDS = [f"w{n}" for n in range(40)]
_MOST_PARAMETERS = 30e6
_NOISE = 0.15

# Each size, under the names that it goes by. Windows are shorter than the survey's long prompt.
_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
        audio_vocab_size pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers
        encoder_layers num_decoder_layers num_encoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        qk_rope_head_dim qk_nope_head_dim laurel_rank mamba_dt_rank time_step_rank adapter_rank""",
    WIDTH: """hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size lru_width hidden_size_global
        pronunciation_embed_dim shape_embed_dim""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff feed_forward_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        q_lora_rank kv_lora_rank o_lora_rank router_hidden_size hc_lowrank gated_norm_rank
        chunk_size mamba_chunk_size block_multiple_of""",
    8: """head_dim d_head dim_head kv_channels attention_head_size global_head_dim swa_head_dim
        v_head_dim index_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input state_size ssm_state_size mamba_d_state
        mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_headdim
        query_pre_attn_scalar""",
    24: """sliding_window sliding_window_size window_size attention_window_size local_attention
        attention_chunk_size original_max_position_embeddings index_topk keep_window_size""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads kv_n_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num
        o_groups num_layers_per_stack full_attention_interval sliding_window_pattern
        attn_layer_period layer_group_size pad_token_id""",
    1: """n_group n_groups topk_group num_expert_group attn_layer_offset first_k_dense_replace
        eos_token_id""",
    0: "bos_token_id num_kv_shared_layers",
    128: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# Vision and audio towers, which no prompt of text reaches.
_TOWER_SIZES = {"depth": 1, "image_size": 32, "patch_size": 16}

_WINDOWS = ["sliding_attention", "full_attention"] * 2
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": _WINDOWS}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_RECURRENT = ["linear_attention", "full_attention"] * 2
_CONVOLUTIONS = ["conv", "full_attention"] * 2
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 8, "compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}

# What a family needs in order to build, or to have the feature that sets its checkpoints apart.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": {"per_layer_config": {}},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["full_attention"] * LAYERS},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _RECURRENT},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": _CONVOLUTIONS},
    "lfm2_moe": {"layer_types": _CONVOLUTIONS},
    "longcat_flash": {"head_dim": 4, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "phi3": {"rope_parameters": _LONG_ROPE},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def families() -> list[str]:
    """The model types that `AutoModelForCausalLM` loads."""
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _settings(kind: Any, default: Any, is_tower: bool = False) -> dict[str, Any]:
    """The arguments that make a config of that class tiny."""
    names = {field.name for field in dataclasses.fields(kind)}
    sizes = _SIZES | (_TOWER_SIZES if is_tower else {})
    settings: dict[str, Any] = {name: sizes[name] for name in names & sizes.keys()}
    if "kv_lora_rank" in names:  # latent attention has as many keys as queries
        settings["num_key_value_heads"] = HEADS
        settings.pop("head_dim", None)
    if "is_decoder" in names:
        settings["is_decoder"] = True
    for name in kind.sub_configs:
        if part := getattr(default, name, None):
            is_other_modality = any(word in name for word in ("vision", "audio", "vq"))
            own = _settings(type(part), part, is_other_modality)
            settings[name] = own | _OWN_SETTINGS.get(part.model_type, {})
    return settings


def tiny_module(family: str, **settings: Any) -> Any:
    """A model of that family in float32, with eager attention as `load_model` would give it."""
    kind = CONFIG_MAPPING[family]
    config = kind(**_settings(kind, kind()) | _OWN_SETTINGS.get(family, {}) | settings)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:.2g} parameters")
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    # Initial weights are small, and some are 0 or all alike, which would hide a wrong patch.
    for weight in module.parameters():
        if weight.is_floating_point():
            weight.data += _NOISE * torch.randn_like(weight)
    return module.eval()


def word_tokenizer(bos: bool = True, more_tokens: Sequence[str] = ()) -> Any:
    """It reads `WORDS`, and pads on the left. With `bos`, it starts each text with one."""
    tokens = ["<s>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), *more_tokens]
    core = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", unk_token="<unk>", padding_side="left"
    )
