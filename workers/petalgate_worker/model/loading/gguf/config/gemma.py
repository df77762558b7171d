"""The text models of Gemma 3 and Gemma 4."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError

_GEMMA3_27B_BLOCKS = 62
_WINDOW_PERIOD = 6
# The converter stops a frequency by dividing it by 1e30.
_STOPPING_DIVISOR = 1e29


def gemma3(file: ModelFile) -> Config:
    config = shared.decoder(file, "gemma3_text") | shared.dense_width(file.keys)
    # The file does not hold the attention's scale. llama.cpp knows the one exception by its depth.
    narrow = config["hidden_size"] // config["num_attention_heads"]
    scalar = narrow if config["num_hidden_layers"] == _GEMMA3_27B_BLOCKS else config["head_dim"]
    return config | _windows(file.keys, config, config["rope_parameters"]) | {"query_pre_attn_scalar": scalar}


def gemma4(file: ModelFile) -> Config:
    keys, config = file.keys, shared.sizes(file, "gemma4_text")
    full_size, window_size = shared.head_size(keys), shared.head_size(keys, "_swa")
    for key, size in (("rope.dimension_count", full_size), ("rope.dimension_count_swa", window_size)):
        if keys.size(key, size) != size:
            raise keys.unsupported(key)
    config |= _windows(keys, config, _proportional_rope(file, full_size))
    kinds = config["layer_types"]
    # transformers would change the last layer's type, and say so only in its log.
    if kinds[-1] != "full_attention" or "sliding_attention" not in kinds:
        raise UnsupportedError("its last layer must attend to everything, and another to a window")
    sharing = keys.size("attention.shared_kv_layers", 0, least=0)
    if set(kinds[: max(0, len(kinds) - sharing)]) != set(kinds):
        raise keys.invalid("attention.shared_kv_layers", "so few that each type of layer has KV of its own")
    counts = list(zip(kinds, shared.kv_head_counts(keys), strict=False))
    full_heads, window_heads = (
        shared.kv_heads(keys, {count for kind, count in counts if kind == wanted})
        for wanted in ("full_attention", "sliding_attention")
    )
    first_full = f"blk.{kinds.index('full_attention')}"
    # Each layer's width is checked with its tensors.
    widths = keys.sizes("feed_forward_length", keys.size("block_count"))
    return config | {
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "head_dim": window_size,
        "global_head_dim": full_size,
        "num_key_value_heads": window_heads,
        "num_global_key_value_heads": full_heads,
        "attention_k_eq_v": not {f"{first_full}.attn_{part}.weight" for part in ("v", "qkv")}
        & file.tensors.keys(),
        "num_kv_shared_layers": sharing,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        **_gemma4_experts(file),
    }


def _gemma4_experts(file: ModelFile) -> Config:
    if "blk.0.ffn_gate_inp.weight" not in file.tensors:
        file.keys.ignore("expert_count", "expert_used_count")
        return {}
    return shared.experts(file.keys, "num_experts", "top_k_experts") | {
        "enable_moe_block": True,
        "moe_intermediate_size": file.keys.size("expert_feed_forward_length"),
    }


def _proportional_rope(file: ModelFile, head_dim: int) -> Config:
    """Only the first frequencies turn."""
    rope = shared.rope(file, head_dim)
    if rope["rope_type"] != "default":
        raise UnsupportedError("it scales its proportional rope, which is not supported")
    divisors = file.read_vector("rope_freqs.weight", head_dim // 2)
    turning = divisors.count(1.0)
    share = turning / len(divisors)
    stopped = all(divisor > _STOPPING_DIVISOR for divisor in divisors[turning:])
    if not stopped or int(share * head_dim // 2) != turning:
        raise UnsupportedError("its tensor rope_freqs.weight does not describe proportional rope")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": share}


def _windows(keys: Metadata, config: Config, rope: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": shared.window_layer_types(keys, config["num_hidden_layers"], _WINDOW_PERIOD),
        "sliding_window": keys.size("attention.sliding_window", 0, least=0)
        or config["max_position_embeddings"],
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }
