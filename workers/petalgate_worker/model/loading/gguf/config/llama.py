"""Llama and the models that differ little from it."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile

# The file holds none of these. They are those of both Llama 4 models, and llama.cpp's constants.
_LLAMA4_CHUNK = 8192
_LLAMA4_ROPE_PERIOD = 4
_MAVERICK_EXPERTS = 128


def llama(file: ModelFile) -> Config:
    """GGUF calls Mistral and Mixtral llama too."""
    keys = file.keys
    config = shared.decoder(file, "llama") | shared.dense_width(keys)
    window = keys.size("attention.sliding_window", 0, least=0) or None
    if keys.size("expert_count", 0, least=0):
        config |= {"model_type": "mixtral", "sliding_window": window, **shared.experts(keys)}
    elif window:
        config |= {"model_type": "mistral", "sliding_window": window}
    else:
        config |= {"mlp_bias": "blk.0.ffn_down.bias" in file.tensors, **shared.attention_bias(file)}
    return config | _rope_divisors(file, config)


def llama4(file: ModelFile) -> Config:
    keys = file.keys
    config = shared.decoder(file, "llama4_text") | shared.experts(keys) | shared.attention_bias(file)
    # The converter gives a window only to say that there are no chunks.
    chunked = "attention.sliding_window" not in keys
    period = _LLAMA4_ROPE_PERIOD if chunked else 0
    with_rope = shared.layer_flags(keys, "attention.rope_pattern", config["num_hidden_layers"], period)
    return config | {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "intermediate_size_mlp": keys.size("feed_forward_length"),
        "interleave_moe_layer_step": keys.size("interleave_moe_layer_step"),
        # Despite its name, this flags the layers that have rope.
        "no_rope_layers": [int(flag) for flag in with_rope],
        "layer_types": ["chunked_attention" if chunked and flag else "full_attention" for flag in with_rope],
        "attention_chunk_size": _LLAMA4_CHUNK if chunked else None,
        "attn_temperature_tuning": chunked,
        "use_qk_norm": config["num_local_experts"] != _MAVERICK_EXPERTS,
        **_rope_divisors(file, config),
    }


def olmo2(file: ModelFile) -> Config:
    return shared.decoder(file, "olmo2") | shared.dense_width(file.keys)


def phi3(file: ModelFile) -> Config:
    return shared.decoder(file, "phi3", partial_rope=True) | {
        **shared.dense_width(file.keys),
        "sliding_window": file.keys.size("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": shared.original_length(file.keys),
    }


def _rope_divisors(file: ModelFile, config: Config) -> Config:
    """Llama 3's scaling is stored as its result: a divisor for each frequency."""
    if "rope_freqs.weight" not in file.tensors or config["rope_parameters"]["rope_type"] == "longrope":
        return {}
    return {"rope_frequency_divisors": file.read_vector("rope_freqs.weight", config["head_dim"] // 2)}
