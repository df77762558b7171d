"""A tiny random model of each type, saved as its publisher's checkpoints are, and what the converter is told."""

import copy
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.converter.vocabularies import VOCAB_SIZE, make_vocabulary
from tests.support.models import BOS, EOS

WINDOW = 24
_LAYERS = 4


class Case(NamedTuple):
    model_type: str
    pre_tokenizer: str
    config: dict
    options: tuple = ()
    # Changes the config and the tensors that `save_pretrained` wrote.
    publish: Callable | None = None


def _qwen_prediction_layer(config, tensors):
    last = f"model.layers.{_LAYERS - 1}."
    tensors |= {k.replace(last, "mtp.layers.0."): v.clone() for k, v in tensors.items() if last in k}
    tensors["mtp.fc.weight"] = torch.ones(64, 128)


def _glm_prediction_layer(config, tensors):
    last, extra = (f"model.layers.{index}." for index in (_LAYERS - 1, _LAYERS))
    tensors |= {k.replace(last, extra): v.clone() for k, v in tensors.items() if last in k}
    tensors[f"{extra}eh_proj.weight"] = torch.ones(64, 128)
    config["num_nextn_predict_layers"] = 1


def _unused_kv(config, tensors):
    """Gemma 4's checkpoints have K and V also for the layers that read another layer's."""
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{name}.weight"] = (
            tensors[f"model.layers.1.self_attn.{name}.weight"] + 1
        )


def _nvidia_config(config, tensors):
    """A dense model's config as NVIDIA's own class has it. The converter reads it without transformers."""
    for key in [key for key in config if re.search("expert|moe|block_type|group$|topk|routed|nextn", key)]:
        del config[key]
    config |= {"hybrid_override_pattern": "M-*M", "num_hidden_layers": _LAYERS, "model_type": "nvidia"}


_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_HEADS = {"head_dim": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
_DELTA_NET = {
    **_HEADS,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {
    **_DELTA_NET,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    **_GROUPED_EXPERTS,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 5.0,
}
_MAMBA = {**_HEADS, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16}

CASES = {
    "qwen3_5": Case("qwen3_5_text", "qwen35", _DELTA_NET, publish=_qwen_prediction_layer),
    "qwen3_5-fused": Case(
        "qwen3_5_text",
        "qwen35",
        {**_DELTA_NET, "linear_num_value_heads": 2, "tie_word_embeddings": True, "rope_parameters": _YARN},
        ("--no-nextn", "--fuse-qkv"),
    ),
    "qwen3_5_moe": Case("qwen3_5_moe_text", "qwen35", _QWEN_EXPERTS, publish=_qwen_prediction_layer),
    "qwen3_5_moe-fused": Case(
        "qwen3_5_moe_text",
        "qwen35",
        {**_QWEN_EXPERTS, "layer_types": ["full_attention", "linear_attention"] * 2},
        ("--no-nextn", "--fuse-qkv", "--fuse-gate-up-exps"),
    ),
    "qwen3_next": Case("qwen3_next", "qwen2", _QWEN_EXPERTS, publish=_qwen_prediction_layer),
    "gemma4": Case(
        "gemma4_text",
        "gemma4",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        publish=_unused_kv,
    ),
    "gemma4-moe": Case(
        "gemma4_text",
        "gemma4",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt_oss": Case(
        "gpt_oss",
        "gpt-4o",
        {**_HEADS, "num_local_experts": 6, "sliding_window": WINDOW, "max_position_embeddings": 131072},
    ),
    "deepseek_v3": Case(
        "deepseek_v3",
        "deepseek-v3",
        {
            **_LATENT,
            "first_k_dense_replace": 2,
            "n_shared_experts": 2,
            "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek_v3-whole-q": Case(
        "deepseek_v3",
        "deepseek-v3",
        {**_LATENT, "first_k_dense_replace": 1, "q_lora_rank": None, "norm_topk_prob": False},
    ),
    "glm4_moe": Case(
        "glm4_moe",
        "glm4",
        {**_HEADS, **_GROUPED_EXPERTS, "attention_bias": True, "use_qk_norm": True},
        publish=_glm_prediction_layer,
    ),
    "glm4_moe_lite": Case(
        "glm4_moe_lite", "glm4", {**_LATENT, "first_k_dense_replace": 1}, publish=_glm_prediction_layer
    ),
    "minimax_m2": Case(
        "minimax_m2",
        "minimax-m2",
        {
            **_HEADS,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            # The converter reads the first of these, and transformers 5.17 only the second.
            "rotary_dim": 16,
            "partial_rotary_factor": 0.5,
            "scoring_func": "sigmoid",
        },
    ),
    "llama4": Case(
        "llama4_text",
        "llama4",
        {
            **_HEADS,
            "num_local_experts": 4,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 128,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 16.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "nemotron_h": Case(
        "nemotron_h", "pixtral", {**_MAMBA, "hybrid_override_pattern": "M-*M"}, publish=_nvidia_config
    ),
    "nemotron_h-moe": Case(
        "nemotron_h",
        "pixtral",
        {
            **_MAMBA,
            **_GROUPED_EXPERTS,
            "hybrid_override_pattern": "ME*E",
            "moe_shared_expert_intermediate_size": 48,
            "moe_latent_size": 16,
        },
    ),
}


def save(case, folder, published):
    """`folder` is for plain transformers, and `published` for the converter."""
    model = _random_model(case)
    mxfp4 = _round_to_mxfp4(model) if case.model_type == "gpt_oss" else {}
    for each in (folder, published):
        model.save_pretrained(each)
        make_vocabulary(case.pre_tokenizer).save_pretrained(each)
    config = json.loads((published / "config.json").read_text())
    tensors = {name: each.clone() for name, each in load_file(published / "model.safetensors").items()}
    if mxfp4:
        tensors = {name: each for name, each in tensors.items() if f"{name}_blocks" not in mxfp4} | mxfp4
        config["quantization_config"] = {"quant_method": "mxfp4"}
    if case.publish:
        case.publish(config, tensors)
    (published / "config.json").write_text(json.dumps(config))
    save_file(tensors, published / "model.safetensors", {"format": "pt"})


def _random_model(case):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(_SHAPE | case.config))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Many start as ones or zeros, which would hide a wrong order.
    for name, tensor in model.state_dict().items():
        if "embed" not in name and "lm_head" not in name:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def _round_to_mxfp4(model):
    """Gives the experts random MXFP4 weights, and returns their stored form."""
    stored = {}
    for name, tensor in model.state_dict().items():
        if re.search(r"experts\.\w+_proj$", name):
            experts, columns, rows = tensor.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored
