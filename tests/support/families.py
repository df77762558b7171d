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

# The arguments of `Zoo.get`.
FAMILIES = {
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


def family_model(zoo, name):
    return zoo.get(f"family-{name}", **FAMILIES[name])
