"""DeepSeek-V3, and the models that took over its router: GLM-4.5, GLM-4.7-Flash and MiniMax-M2."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError


def deepseek2(file: ModelFile) -> Config:
    """GGUF has one name for the models with latent attention. Only its tokenizer shows GLM-4.7-Flash."""
    keys, is_glm = file.keys, file.pre_tokenizer == "glm4"
    config = shared.sizes(file, "glm4_moe_lite" if is_glm else "deepseek_v3")
    # Not every file names its scores, but only the sigmoid has a bias.
    if not any(name.endswith(".exp_probs_b.bias") for name in file.tensors):
        raise UnsupportedError(
            "it lacks the tensors exp_probs_b, as DeepSeek-V2 does, which is not supported"
        )
    config |= _latent_attention(keys) | _layers(keys) | shared.attention_bias(file)
    rope = shared.rope(file, config["qk_rope_head_dim"])
    # The converter stores a tenth of `mscale_all_dim`, and not `mscale`. Published models have them equal.
    scale = round(10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6)
    if scale and rope["rope_type"] != "default":
        rope |= {"mscale": scale, "mscale_all_dim": scale}
    if is_glm:
        dense = config.pop("first_k_dense_replace")
        config["mlp_layer_types"] = [
            "dense" if index < dense else "sparse" for index in range(config["num_hidden_layers"])
        ]
    return config | {
        "rope_parameters": rope,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
    }


def glm4_moe(file: ModelFile) -> Config:
    shared.rope_sections(file.keys)
    return shared.decoder(file, "glm4_moe", partial_rope=True) | {
        **_layers(file.keys),
        "attention_bias": bool({"blk.0.attn_q.bias", "blk.0.attn_qkv.bias"} & file.tensors.keys()),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
    }


def minimax_m2(file: ModelFile) -> Config:
    keys = file.keys
    shared.require_sigmoid(keys)
    keys.ignore("feed_forward_length")
    config = shared.decoder(file, "minimax_m2", partial_rope=True) | shared.experts(keys)
    return config | {"intermediate_size": keys.size("expert_feed_forward_length")}


def _layers(keys: Metadata) -> Config:
    dense = keys.size("leading_dense_block_count", 0, least=0)
    return shared.dense_width(keys) | shared.grouped_experts(keys) | {"first_k_dense_replace": dense}


def _latent_attention(keys: Metadata) -> Config:
    # Newer files describe the latent as the one KV head, and have the heads' sizes in keys of their own.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    key_size, rotated = keys.size(f"attention.key_length{suffix}"), keys.size("rope.dimension_count")
    if rotated >= key_size or rotated % 2:
        raise keys.invalid("rope.dimension_count", f"even, and below its heads' size of {key_size}")
    return {
        "num_key_value_heads": keys.size("attention.head_count"),
        "q_lora_rank": keys.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
    }
