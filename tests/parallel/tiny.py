"""A tiny random version of any causal architecture in transformers, with its own code."""

import copy
import dataclasses
import re

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, WIDTH, HEAD_SIZE = 61, 32, 8

# A config's field gets the value of the first pattern that matches all of its name.
_SIZES = {
    r"(unpadded_|output_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base": VOCABULARY,
    r"hidden_size|n_embd|mamba_d_ssm": WIDTH,
    r"num_hidden_layers|n_layer|num_layers(_per_stack)?": 2,
    r"(swa_)?num_attention_heads|n_head|mamba_n(um)?_heads|linear_num_(value_)?heads": 4,
    r"(swa_)?num_key_value_heads|linear_num_key_heads|index(er)?_n(um)?_heads|o_groups": 2,
    r"qk_rope_head_dim|rotary_dim|qk_nope_head_dim": HEAD_SIZE // 2,
    r".*head_dim|mamba_d_state|ssm_state_size|(mamba_)?chunk_size|.*_(low)?rank": HEAD_SIZE,
    r"(hidden_size_per_layer_input|router_hidden_size|rel_extent|indexer_budget)": HEAD_SIZE,
    r"(moe|expert)_(intermediate|ffn_hidden)_size": 24,
    r".*intermediate_size(_mlp)?|ffn_hidden_size|n_inner": 40,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts|indexer_compress_ratio": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|indexer_kv_heads": 1,
    r"n_(input|output)_layers|block_multiple_of|mamba_expand|expand|attn_layer_offset": 1,
    r"attn_layer_period|layer_group_size|global_att.*_every_n_layers|split_ngram_parts": 2,
    r"(original_)?max_position_embeddings|n_positions|n_ctx|index_topk": 64,
    r"sliding_window(_size)?": 6,
    r"num_kv_shared_layers|pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
    r".*(dropout|pdrop|jitter_noise)": 0.0,
    r"use_cache": False,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": _HYBRID,
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 32},
    "lfm2_moe": _CONVOLUTION,
    "lfm3": _CONVOLUTION,
    "longcat_flash": {"head_dim": HEAD_SIZE // 2, "qk_head_dim": HEAD_SIZE},
    "phi4_multimodal": {
        "vision_config": _TOWER | {"num_hidden_layers": 1, "image_size": 28, "crop_size": 28},
        "audio_config": _TOWER
        | {"num_blocks": 1, "nemo_conv_channels": 8, "bias_max_distance": 4}
        | {"ext_pw_out_channel": 8, "depthwise_separable_out_channel": 8},
    },
    "zaya": {"num_experts_per_tok": 1},
}


def causal_architectures(plan="tp"):
    """The `model_type` of every causal text model that has a `tp_plan`, or `ep` or `pp`."""
    return [
        name
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if getattr(hf.CONFIG_MAPPING[name], f"base_model_{plan}_plan", None)
        and "text_config" not in hf.CONFIG_MAPPING[name].sub_configs
    ]


def tiny_config(architecture, **settings):
    """Two layers of width 32, with four query heads. `settings` are the config's own keys."""
    config_class, sizes = hf.CONFIG_MAPPING[architecture], {}
    names = [field.name for field in dataclasses.fields(config_class)]
    for name in names:
        matches = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]
        if matches:
            sizes[name] = matches[0]
    if "kv_lora_rank" in names:  # latent attention has a key for each query
        sizes |= {name: 4 for name in names if name.endswith("num_key_value_heads")}
        sizes.pop("head_dim", None)
    if any(name.startswith("linear_") for name in names) and "layer_types" in names:
        sizes |= _HYBRID
    return config_class(**copy.deepcopy(sizes | _SPECIAL.get(architecture, {}) | settings))


def tiny_model(architecture="llama", **settings):
    """It draws from torch's generator. No weight is constant, since that would hide a wrong cut."""
    model = hf.AutoModelForCausalLM.from_config(tiny_config(architecture, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.train()
