"""The configs of the tiny checkpoints in `published.py`, each with every kind of layer of its type."""

from tests.support.models import BOS, CONTEXT_LENGTH, EOS, VOCAB_SIZE

LAYERS = 4
EXPERTS = 4
WINDOW = 24

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_HEADS = _COMMON | {"head_dim": 16}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_DELTA_NET = _HEADS | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
_QWEN_EXPERTS = _ROUTED | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 32}
_GROUPED = _ROUTED | {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1}
_LATENT = _COMMON | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_GEMMA = _HEADS | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB_SIZE, "pad_token_id": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_LLAMA4_TOWER = _TOWER | dict.fromkeys(
    ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16
)


def _image_rope(*sections, **others):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections], **others}
    }


def _multimodal(text, vision=_QWEN_TOWER, **others):
    return {"text_config": text, "vision_config": vision, "initializer_range": 0.2, **others}


_QWEN3_5 = _DELTA_NET | _image_rope(2, 1, 1, partial_rotary_factor=0.5, mrope_interleaved=True)
_QWEN3_VL = _HEADS | _image_rope(4, 2, 2, mrope_interleaved=True)

# By model_type, before any "-".
CONFIGS = {
    "qwen3_5": _multimodal(_QWEN3_5 | {"tie_word_embeddings": True}, tie_word_embeddings=True),
    "qwen3_5_moe": _multimodal(_QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "gemma4": _multimodal(
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "gemma4-moe": _multimodal(
        _GEMMA4 | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0, "moe_intermediate_size": 32}, None
    ),
    "gpt_oss": _HEADS | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "deepseek_v3": _LATENT | _GROUPED | {"first_k_dense_replace": 1},
    "glm4_moe": _HEADS | _GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | _GROUPED,
    "minimax_m2": _HEADS | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "llama4": _multimodal(
        _HEADS | {"intermediate_size_mlp": 96, "num_local_experts": EXPERTS, "attention_chunk_size": WINDOW},
        _LLAMA4_TOWER,
    ),
    "nemotron_h": {key: value for key, value in _HEADS.items() if key != "num_hidden_layers"}
    | _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "n_routed_experts": EXPERTS}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 32},
    "gemma3": _multimodal(_GEMMA, _TOWER),
    "mistral3": _multimodal(
        _HEADS | {"model_type": "mistral"}, _TOWER | {"head_dim": 8}, tie_word_embeddings=False
    ),
    "qwen2_5_vl": _multimodal(_COMMON | _image_rope(4, 2, 2)),
    "qwen3_vl": _multimodal(_QWEN3_VL),
    "qwen3_vl_moe": _multimodal(_QWEN3_VL | _ROUTED | {"num_experts": EXPERTS}),
    "glm4v": _multimodal(_COMMON | _image_rope(2, 1, 1, partial_rotary_factor=0.5)),
    "glm4v_moe": _multimodal(_HEADS | _GROUPED | _image_rope(2, 1, 1, partial_rotary_factor=0.5)),
    "gpt2": {"vocab_size": VOCAB_SIZE, "n_embd": 64, "n_layer": LAYERS, "n_head": 4, "eos_token_id": EOS},
    "deepseek_v4": _HEADS
    | _ROUTED
    | {"n_routed_experts": EXPERTS, "num_key_value_heads": 1, "head_dim": 64}
    | {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 32},
    # Its files have Q, K and V in one tensor.
    "hrm_text": _HEADS | {"num_key_value_heads": 4, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1},
    "granitemoe": _COMMON | {"num_local_experts": EXPERTS},
    "olmo_hybrid": _COMMON | {key: value for key, value in _DELTA_NET.items() if key.startswith("linear")},
}
