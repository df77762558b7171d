"""From a GGUF file's metadata to transformers' config. Absent keys have llama.cpp's defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from petalgate_worker.model.loading.gguf.header import TensorInfo
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError

Config = dict[str, Any]
# Gives the values of the named vector, which must have that length.
ReadVector = Callable[[str, int], list[float]]

_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "llama": "llama",
    "olmo2": "olmo2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
_OTHER_CONTENTS = {
    "adapter": "it is a LoRA adapter, not a model",
    "imatrix": "it is an importance matrix, not a model",
    "mmproj": "it is the vision or audio part of a model; give the file of the text model",
}
# These change no logit, or only describe tensors that are checked by themselves.
_HARMLESS_KEYS = (
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",
)
# Where an architecture does not read one of these keys, the values with which it has no effect.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
# llama.cpp reads these for any architecture. It ignores the other prefixes, which publishers use for notes.
_UNSUPPORTED_PREFIXES = ("adapter.", "prism.")
_MAX_BLOCKS = _MAX_EXPERTS = 1024
_GEMMA3_27B_BLOCKS = 62


def read_config(
    values: Mapping[str, Any], tensors: Mapping[str, TensorInfo], read_vector: ReadVector
) -> Config:
    architecture = _architecture(Metadata(values))
    keys = Metadata(values, f"{architecture}.")
    config = {"model_type": _MODEL_TYPES[architecture], **_sizes(keys, tensors)}
    rope = _rope(keys, config, tensors, read_vector)
    if architecture == "gemma3":
        config |= _gemma3(keys, config, rope)
    else:
        config["rope_parameters"] = rope
    if architecture == "llama":
        config |= _llama(keys, config, tensors, read_vector)
    elif architecture == "phi3":
        config["sliding_window"] = keys.size("attention.sliding_window", 0, least=0) or None
        config["original_max_position_embeddings"] = _original_length(keys)
    elif architecture == "qwen3moe":
        config |= _qwen3_moe(keys, config)
    if config["model_type"] in ("llama", "qwen3", "qwen3_moe"):
        config["attention_bias"] = "blk.0.attn_output.bias" in tensors
    for key in keys.unread_keys():
        if key not in _HARMLESS_KEYS and keys.raw(key) not in _NEUTRAL_VALUES.get(key, ()):
            raise keys.unsupported(key)
    return config


def _architecture(keys: Metadata) -> str:
    if other := _OTHER_CONTENTS.get(keys.get("general.type", str, "model")):
        raise UnsupportedError(other)
    architecture = keys.get("general.architecture", str)
    if architecture not in _MODEL_TYPES:
        raise UnsupportedError(
            f"its architecture is {architecture!r:.60}; choose a model of one of these: {', '.join(_MODEL_TYPES)}"
        )
    for key in keys.unread_keys():
        if key.startswith(_UNSUPPORTED_PREFIXES):
            raise keys.unsupported(key)
    return architecture


def _sizes(keys: Metadata, tensors: Mapping[str, TensorInfo]) -> Config:
    if "token_embd.weight" not in tensors:
        raise UnsupportedError("it lacks the tensor token_embd.weight")
    hidden_size, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    kv_heads = keys.size("attention.head_count_kv", heads)
    head_dim = keys.size("attention.key_length", hidden_size // heads)
    if keys.size("block_count") > _MAX_BLOCKS:
        raise keys.invalid("block_count", f"{_MAX_BLOCKS} at most")
    if heads % kv_heads:
        raise keys.invalid("attention.head_count_kv", f"a divisor of its {heads} heads")
    if keys.size("attention.value_length", head_dim) != head_dim:
        raise keys.unsupported("attention.value_length")
    if head_dim % 2:
        raise UnsupportedError(f"its heads have the odd size {head_dim}")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        # The tokenizer has them. transformers' defaults may lie outside the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _original_length(keys: Metadata) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def _rope(keys: Metadata, config: Config, tensors: Mapping[str, TensorInfo], read: ReadVector) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    head_dim = config["head_dim"]
    if (rotated := keys.size("rope.dimension_count", head_dim)) != head_dim:
        share = rope["partial_rotary_factor"] = rotated / head_dim
        if config["model_type"] != "phi3" or share > 1 or rotated % 2 or int(head_dim * share) != rotated:
            raise keys.unsupported("rope.dimension_count")
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    if factor < 0:
        raise UnsupportedError(f"its rope scaling factor is {factor}")
    if kind == "longrope" or "rope_factors_long.weight" in tensors:
        if factor != 1 or config["model_type"] not in ("llama", "phi3"):
            raise UnsupportedError("it has longrope factors beside another form of rope")
        return rope | {
            "rope_type": "longrope",
            "factor": keys.size("context_length") / _original_length(keys),
            "original_max_position_embeddings": _original_length(keys),
            "attention_factor": keys.positive("rope.scaling.attn_factor", 1.0),
            "short_factor": read("rope_factors_short.weight", rotated // 2),
            "long_factor": read("rope_factors_long.weight", rotated // 2),
        }
    if kind == "yarn":
        rope |= {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": _original_length(keys),
            "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
        if "rope.scaling.yarn_attn_factor" in keys:
            rope["attention_factor"] = keys.positive("rope.scaling.yarn_attn_factor")
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    return rope


def _llama(keys: Metadata, config: Config, tensors: Mapping[str, TensorInfo], read: ReadVector) -> Config:
    """GGUF calls Mistral and Mixtral llama too."""
    window = keys.size("attention.sliding_window", 0, least=0) or None
    found: Config
    if keys.size("expert_count", 0, least=0):
        found = {"model_type": "mixtral", "sliding_window": window, **_experts(keys)}
    elif window:
        found = {"model_type": "mistral", "sliding_window": window}
    else:
        found = {"mlp_bias": "blk.0.ffn_down.bias" in tensors}
    # Llama 3's scaling is stored as its result: a divisor for each frequency.
    if "rope_freqs.weight" in tensors and config["rope_parameters"]["rope_type"] != "longrope":
        found["rope_frequency_divisors"] = read("rope_freqs.weight", config["head_dim"] // 2)
    return found


def _experts(keys: Metadata) -> Config:
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if count > _MAX_EXPERTS:
        raise keys.invalid("expert_count", f"{_MAX_EXPERTS} at most")
    if used > count:
        raise keys.invalid("expert_used_count", f"{count} at most")
    return {"num_local_experts": count, "num_experts_per_tok": used}


def _qwen3_moe(keys: Metadata, config: Config) -> Config:
    found = _experts(keys)
    width = config["intermediate_size"] // found["num_experts_per_tok"]
    return found | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length", width),
        "norm_topk_prob": True,
    }


def _gemma3(keys: Metadata, config: Config, rope: Config) -> Config:
    blocks = config["num_hidden_layers"]
    window = keys.size("attention.sliding_window", 0, least=0)
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.raw(pattern, 6), list):
        sliding = keys.array(pattern, (bool, int), blocks)
    else:
        period = keys.size(pattern, 6, least=0)
        sliding = [not period or (index + 1) % period for index in range(blocks)]
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    # The file does not hold the attention's scale. llama.cpp knows the one exception by its depth.
    narrow = config["hidden_size"] // config["num_attention_heads"]
    return {
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in sliding],
        "sliding_window": window or config["max_position_embeddings"],
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "query_pre_attn_scalar": narrow if blocks == _GEMMA3_27B_BLOCKS else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }
