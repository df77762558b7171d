"""A small random model of each family. Between them they use every feature that changes the arithmetic."""

SLIDING_WINDOW = 24
# Phi-3's original length, beyond which longrope takes its second table.
SWITCH = 64

_SLIDING = {"sliding_window": SLIDING_WINDOW}
_SENTENCEPIECE = {"tokenizer": {"kind": "sentencepiece"}}
_GEMMA = {
    **_SLIDING,
    "layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "query_pre_attn_scalar": 24,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = {**_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 32}
_GROUPED = {**_ROUTED, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
}
_GEMMA4 = {"family": "gemma4_text", **_SLIDING, "global_head_dim": 32, "pad_token_id": 0}

# The arguments of `Zoo.get`, first for the types that the release ran too.
RELEASED_FAMILIES = {
    "llama2": {"family": "llama", "num_key_value_heads": 4, **_SENTENCEPIECE},
    "llama3": {
        "family": "llama",
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "mistral": {"family": "mistral", **_SLIDING},
    "mixtral": {"family": "mixtral", "num_local_experts": 4, "shard_size": "200KB", **_SLIDING},
    "olmo2": {"family": "olmo2"},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "max_window_layers": 2, **_SLIDING},
    "qwen3": {
        "family": "qwen3",
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    },
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [2],
    },
    "phi3": {"family": "phi3", **_SLIDING},
    "phi3-longrope": {
        "family": "phi3",
        "original_max_position_embeddings": SWITCH,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.5],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    },
    "gemma3_text": {"family": "gemma3_text", "final_logit_softcapping": 5.0, **_GEMMA, **_SENTENCEPIECE},
    "gemma3": {"family": "gemma3", "shard_size": "200KB", **_GEMMA},
}
FAMILIES = RELEASED_FAMILIES | {
    "qwen3_5": {"family": "qwen3_5_text", **_HYBRID},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text", **_HYBRID, **_QWEN_EXPERTS},
    "qwen3_next": {"family": "qwen3_next", **_HYBRID, **_QWEN_EXPERTS},
    # Its last two layers read the KV of the two before, so those four are one block, and it has four blocks.
    "gemma4": {
        **_GEMMA4,
        "num_hidden_layers": 7,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 3],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 320,
        "final_logit_softcapping": 5.0,
    },
    "gemma4-moe": {
        **_GEMMA4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, **_SLIDING},
    "gpt_oss": {"family": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING},
    "deepseek_v3": {"family": "deepseek_v3", "first_k_dense_replace": 1, **_LATENT, **_GROUPED},
    "glm4_moe": {"family": "glm4_moe", "use_qk_norm": True, "attention_bias": True, **_GROUPED},
    "glm4_moe_lite": {"family": "glm4_moe_lite", **_LATENT, **_GROUPED},
    "minimax_m2": {"family": "minimax_m2", "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4": {
        "family": "llama4_text",
        "intermediate_size_mlp": 96,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": SLIDING_WINDOW,
        "floor_scale": 16,
        "attn_scale": 0.5,
    },
    "nemotron_h": {
        "family": "nemotron_h",
        "layers_block_type": ["mamba", "moe", "attention", "mamba"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
        **_ROUTED,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
    },
    "lfm2": {
        "family": "lfm2",
        "layer_types": ["conv", "full_attention", "conv", "conv"],
        "tie_word_embeddings": False,
    },
    "gpt2": {"family": "gpt2", "tie_word_embeddings": False},
}


def family_model(zoo, name):
    return zoo.get(f"family-{name}", **FAMILIES[name])
