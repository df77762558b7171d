"""The keys that most architectures share: sizes, rope, windows and experts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from petalgate_worker.model.loading.gguf.header import TensorInfo
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError

Config = dict[str, Any]
# Gives the values of the named vector, which must have that length.
ReadVector = Callable[[str, int], list[float]]

_MAX_BLOCKS = _MAX_EXPERTS = 1024
# A value of `expert_gating_func`. 0 stands for the architecture's own.
_SIGMOID = 2


class ModelFile(NamedTuple):
    # Those under the architecture's name.
    keys: Metadata
    tensors: Mapping[str, TensorInfo]
    read_vector: ReadVector
    pre_tokenizer: str


def sizes(file: ModelFile, model_type: str) -> Config:
    keys = file.keys
    if "token_embd.weight" not in file.tensors:
        raise UnsupportedError("it lacks the tensor token_embd.weight")
    blocks = keys.size("block_count")
    if blocks > _MAX_BLOCKS:
        raise keys.invalid("block_count", f"{_MAX_BLOCKS} at most")
    # The last blocks may predict further tokens, for drafts. They change no logit.
    predicting = keys.get("nextn_predict_layers", int, 0)
    if not 0 <= predicting < blocks:
        raise keys.invalid("nextn_predict_layers", f"below its {blocks} blocks")
    return {
        "model_type": model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": blocks - predicting,
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The tokenizer has them. transformers' defaults may lie outside the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def kv_heads(keys: Metadata, counts: set[int]) -> int:
    """The one count of KV heads that some layers have."""
    heads = keys.size("attention.head_count")
    if len(counts) != 1 or not min(counts) or heads % min(counts):
        raise keys.invalid("attention.head_count_kv", f"one divisor of its {heads} heads")
    return min(counts)


def kv_head_counts(keys: Metadata) -> list[int]:
    return keys.sizes("attention.head_count_kv", keys.size("block_count"), keys.size("attention.head_count"))


def head_size(keys: Metadata, suffix: str = "") -> int:
    default = keys.size("embedding_length") // keys.size("attention.head_count")
    size = keys.size(f"attention.key_length{suffix}", default)
    if keys.size(f"attention.value_length{suffix}", size) != size:
        raise keys.unsupported(f"attention.value_length{suffix}")
    if size % 2:
        raise UnsupportedError(f"its heads have the odd size {size}")
    return size


def decoder(file: ModelFile, model_type: str, *, partial_rope: bool = False) -> Config:
    """A model whose attention layers are all alike."""
    keys, config = file.keys, sizes(file, model_type)
    head_dim = head_size(keys)
    rotated = keys.size("rope.dimension_count", head_dim)
    share = rotated / head_dim
    if share > 1 or rotated % 2 or int(head_dim * share) != rotated or (share < 1 and not partial_rope):
        raise keys.unsupported("rope.dimension_count")
    partial = {"partial_rotary_factor": share} if partial_rope else {}
    return config | {
        "num_key_value_heads": kv_heads(keys, set(kv_head_counts(keys))),
        "head_dim": head_dim,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope(file, rotated, longrope=model_type in ("llama", "phi3")) | partial,
        **partial,
    }


def original_length(keys: Metadata) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def rope(file: ModelFile, rotated: int, *, longrope: bool = False) -> Config:
    keys = file.keys
    found: Config = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    if factor < 0:
        raise UnsupportedError(f"its rope scaling factor is {factor}")
    if kind == "longrope" or "rope_factors_long.weight" in file.tensors:
        if factor != 1 or not longrope:
            raise UnsupportedError("it has longrope factors beside another form of rope")
        return found | {
            "rope_type": "longrope",
            "factor": keys.size("context_length") / original_length(keys),
            "original_max_position_embeddings": original_length(keys),
            "attention_factor": keys.positive("rope.scaling.attn_factor", 1.0),
            "short_factor": file.read_vector("rope_factors_short.weight", rotated // 2),
            "long_factor": file.read_vector("rope_factors_long.weight", rotated // 2),
        }
    if kind == "yarn":
        found |= {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length(keys),
            "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
        if "rope.scaling.yarn_attn_factor" in keys:
            found["attention_factor"] = keys.positive("rope.scaling.yarn_attn_factor")
    elif kind == "linear" and factor != 1:
        found |= {"rope_type": "linear", "factor": factor}
    return found


def rope_sections(keys: Metadata) -> list[int]:
    """Multimodal rope's frequencies for time, height and width. In text, the three positions are equal."""
    key = "rope.dimension_sections"
    sections: list[int] = keys.array(key, (int,), 4) if key in keys else []
    if any(sections[3:]) or min(sections, default=0) < 0:
        raise keys.unsupported(key)
    return sections[:3]


def layer_flags(keys: Metadata, key: str, layers: int, period: int) -> list[bool]:
    """The key has a flag for each block, or a period in which the last block alone is unflagged."""
    if isinstance(keys.raw(key, period), list):
        return [bool(flag) for flag in keys.array(key, (bool, int), keys.size("block_count"))[:layers]]
    period = keys.size(key, period, least=0)
    return [not period or (index + 1) % period != 0 for index in range(layers)]


def window_layer_types(keys: Metadata, layers: int, period: int) -> list[str]:
    window = keys.size("attention.sliding_window", 0, least=0)
    flags = layer_flags(keys, "attention.sliding_window_pattern", layers, period)
    return ["sliding_attention" if window and flag else "full_attention" for flag in flags]


def experts(
    keys: Metadata, count_name: str = "num_local_experts", used_name: str = "num_experts_per_tok"
) -> Config:
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if count > _MAX_EXPERTS:
        raise keys.invalid("expert_count", f"{_MAX_EXPERTS} at most")
    if used > count:
        raise keys.invalid("expert_used_count", f"{count} at most")
    return {count_name: count, used_name: used}


def require_sigmoid(keys: Metadata) -> None:
    if keys.size("expert_gating_func", 0, least=0) not in (0, _SIGMOID):
        raise keys.unsupported("expert_gating_func")


def grouped_experts(keys: Metadata) -> Config:
    """DeepSeek-V3's router: sigmoid scores, a bias for the choice, and a first choice among groups."""
    require_sigmoid(keys)
    found = experts(keys, "n_routed_experts")
    groups = keys.size("expert_group_count", 1, least=0) or 1
    chosen = keys.size("expert_group_used_count", groups, least=0) or groups
    size, rest = divmod(found["n_routed_experts"], groups)
    if rest or size < 2:
        raise UnsupportedError(f"its {found['n_routed_experts']} experts do not make {groups} equal groups")
    if chosen > groups or chosen * size < found["num_experts_per_tok"]:
        raise keys.invalid("expert_group_used_count", f"{groups} at most, and enough for a token's experts")
    return found | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.size("expert_shared_count", 1),
        "n_group": groups,
        "topk_group": chosen,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1.0,
    }


def dense_width(keys: Metadata) -> Config:
    return {"intermediate_size": keys.size("feed_forward_length")}


def attention_bias(file: ModelFile) -> Config:
    return {"attention_bias": any(name.endswith(".attn_output.bias") for name in file.tensors)}
