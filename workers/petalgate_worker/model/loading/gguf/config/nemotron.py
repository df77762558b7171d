"""Nemotron-H, in which a layer is one of Mamba 2, attention, an MLP and experts."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError

# The tensors tell the types apart. The keys do not: the converter may give an MLP layer the width 0.
_LAYER_TYPES = {
    "ssm_in": "linear_attention",
    "attn_output": "full_attention",
    "ffn_gate_inp": "moe",
    "ffn_up": "mlp",
}


def nemotron_h(file: ModelFile) -> Config:
    keys, config = file.keys, shared.sizes(file, "nemotron_h")
    kinds = [_layer_type(file, index) for index in range(config["num_hidden_layers"])]
    # It has no rope.
    keys.ignore("feed_forward_length", "rope.dimension_count", "rope.freq_base")
    # The key for RMS norms is the better one, and some files have only the other.
    keys.ignore("attention.layer_norm_epsilon")
    norm = "layer_norm_rms" if "attention.layer_norm_rms_epsilon" in keys else "layer_norm"
    config |= {
        "layers_block_type": kinds,
        "layer_norm_epsilon": keys.positive(f"attention.{norm}_epsilon"),
        "head_dim": shared.head_size(keys),
        "num_key_value_heads": shared.kv_heads(keys, set(shared.kv_head_counts(keys)) - {0} or {1}),
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in file.tensors),
        **_mamba(keys),
    }
    if "mlp" in kinds:
        config["intermediate_size"] = file.tensors[f"blk.{kinds.index('mlp')}.ffn_up.weight"].shape[0]
    if "moe" not in kinds:
        keys.ignore(*(key for key in keys.unread_keys() if key.startswith("expert_")))
        return config
    return config | {
        **shared.grouped_experts(keys),
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.size("moe_latent_size", 0, least=0) or None,
    }


def _layer_type(file: ModelFile, index: int) -> str:
    for tensor, kind in _LAYER_TYPES.items():
        if f"blk.{index}.{tensor}.weight" in file.tensors:
            return kind
    raise UnsupportedError(f"its block {index} has none of the tensors {', '.join(_LAYER_TYPES)}")


def _mamba(keys: Metadata) -> Config:
    width, heads, groups = (
        keys.size(f"ssm.{key}") for key in ("inner_size", "time_step_rank", "group_count")
    )
    if width % heads:
        raise keys.invalid("ssm.inner_size", f"a multiple of its {heads} Mamba heads")
    if heads % groups:
        raise keys.invalid("ssm.group_count", f"a divisor of its {heads} Mamba heads")
    return {
        "mamba_num_heads": heads,
        "mamba_head_dim": width // heads,
        "n_groups": groups,
        "ssm_state_size": keys.size("ssm.state_size"),
        "conv_kernel": keys.size("ssm.conv_kernel"),
    }
