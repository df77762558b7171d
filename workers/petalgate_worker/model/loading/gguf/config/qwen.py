"""The Qwen models. Qwen3-Next and Qwen3.5 mix attention with gated delta nets."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile
from petalgate_worker.model.loading.gguf.metadata import Metadata


def qwen2(file: ModelFile) -> Config:
    return shared.decoder(file, "qwen2") | shared.dense_width(file.keys)


def qwen3(file: ModelFile) -> Config:
    return shared.decoder(file, "qwen3") | shared.dense_width(file.keys) | shared.attention_bias(file)


def qwen3_moe(file: ModelFile) -> Config:
    config = qwen3(file) | shared.experts(file.keys)
    width = config["intermediate_size"] // config["num_experts_per_tok"]
    return config | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": file.keys.size("expert_feed_forward_length", width),
        "norm_topk_prob": True,
    }


def qwen3_next(file: ModelFile) -> Config:
    config = _hybrid(file, "qwen3_next") | shared.dense_width(file.keys) | _experts(file.keys)
    return config | {"norm_topk_prob": True}


def qwen3_5(file: ModelFile) -> Config:
    return _hybrid(file, "qwen3_5_text") | shared.dense_width(file.keys)


def qwen3_5_moe(file: ModelFile) -> Config:
    # It has no dense layer, whatever width its config named for one.
    file.keys.ignore("feed_forward_length")
    return _hybrid(file, "qwen3_5_moe_text") | _experts(file.keys)


def _hybrid(file: ModelFile, model_type: str) -> Config:
    keys, config = file.keys, shared.decoder(file, model_type, partial_rope=True)
    if sections := shared.rope_sections(keys):
        config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    period = keys.size("full_attention_interval", 4)
    recurrent = shared.layer_flags(keys, "attention.recurrent_layers", config["num_hidden_layers"], period)
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise keys.invalid("ssm.group_count", f"a divisor of its {value_heads} value heads")
    if keys.size("ssm.inner_size") % value_heads:
        raise keys.invalid("ssm.inner_size", f"a multiple of its {value_heads} value heads")
    return config | {
        **shared.attention_bias(file),
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def _experts(keys: Metadata) -> Config:
    return shared.experts(keys, "num_experts") | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }
