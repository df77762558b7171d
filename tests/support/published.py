"""Tiny random checkpoints in the layouts in which the large ones are published.

Those differ from what `save_pretrained` writes: a tensor for each expert, prediction layers, towers and scales.
"""

import copy
import json
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from tests.support import quantized
from tests.support.models import make_tokenizer
from tests.support.published_configs import CONFIGS, EXPERTS, LAYERS


def _prediction_layer(tensors):
    """As DeepSeek and GLM have it: one more layer, with an embedding and a head of its own."""
    last, extra = (f"model.layers.{i}." for i in (LAYERS - 1, LAYERS))
    tensors |= {name.replace(last, extra): t.clone() for name, t in tensors.items() if name.startswith(last)}
    names = ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head")
    tensors |= {f"{extra}{name}.weight": torch.ones(4) for name in names}


def _mtp_module(tensors):
    tensors |= {f"mtp.{name}.weight": torch.ones(4) for name in ("fc", "norm", "layers.0.input_layernorm")}


def _stack_experts(tensors, transposed=False):
    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        experts = first.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{i}.{kind}_proj.weight") for i in range(EXPERTS)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    for name in [name for name in tensors if transposed and name.endswith(("gate_up_proj", "down_proj"))]:
        tensors[name] = tensors[name].mT


def _base_model_with_masks(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    tensors |= {f"h.{i}.attn.bias": torch.ones(1, 1, 4, 4).tril() for i in range(LAYERS)}


def _unused_keys_and_values(tensors):
    """Gemma 4's layers that read another layer's KV have projections for their own."""
    for name in [name for name in tensors if re.search(r"language_model.layers.[01].self_attn.[kv]_", name)]:
        tensors[name.replace(".0.", ".2.").replace(".1.", ".3.")] = tensors[name].clone()


def _each_matrix(pattern, writer):
    """A quantiser takes a stored tensor, and gives the tensors to store and the one that they mean."""

    def quantizer(name, tensor):
        if tensor.ndim != 2 or not re.search(pattern, name) or re.search("vis", name):
            return {name: tensor}, tensor
        parts, meant = writer(tensor)
        return {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}, meant

    return quantizer


def _each_stack(writer, suffixes, transposed_after=False):
    """For experts that are stacked as [experts, in, out] in floats."""

    def quantizer(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}, tensor
        parts, meant = zip(*(writer(expert.T) for expert in tensor), strict=True)
        stored = {name + new: torch.stack([each[old] for each in parts]) for old, new in suffixes.items()}
        stored = {
            key: t.unflatten(2, (-1, 16)) if key.endswith("_blocks") else t.mT if transposed_after else t
            for key, t in stored.items()
        }
        return stored, torch.stack(meant).mT

    return quantizer


def _each_expert_apart(writer):
    """Llama 4's quantisers cut its stacked experts into linear layers."""

    def quantizer(name, tensor):
        experts, _, stack = name.rpartition(".")
        if not experts.endswith("experts"):
            return {name: tensor}, tensor
        kinds, stored, meant = stack.split("_")[:-1], {}, torch.empty_like(tensor)
        for i in range(EXPERTS):
            for kind, old, new in zip(
                kinds, *(t[i].T.chunk(len(kinds)) for t in (tensor, meant)), strict=True
            ):
                parts, new[:] = writer(old)
                stored |= {f"{experts}.{i}.{kind}_proj.{suffix}": part for suffix, part in parts.items()}
        return stored, meant

    return quantizer


def _fp8_with_fp4_experts(name, tensor):
    """DeepSeek-V4 stores powers of two as `scale`, and two FP4 codes in each int8 of an expert."""
    if re.search(r"\.experts\.\d", name):
        parts, meant = quantized.write_mxfp4(tensor)
        codes, scale = (
            parts["weight_packed"].view(torch.int8),
            parts["weight_scale"].view(torch.float8_e8m0fnu),
        )
        return {name: codes, name.removesuffix("weight") + "scale": scale}, meant
    writer = partial(quantized.write_fp8, block=_BLOCK, name="scale")
    return _each_matrix(r"(attn\.w\w+|\.w\d)\.weight$", writer)(name, tensor)


class Layout(NamedTuple):
    # A key of CONFIGS.
    model: str
    # Changes the tensors that `save_pretrained` wrote.
    edit: object = None
    quantization: dict | None = None
    quantizer: object = None
    # More keys for config.json.
    keys: dict | None = None


_PROJECTIONS = r"(_proj(_qkv|_z|_qkvz|_with_mqa)?|\.w\d)\.weight$"
# No matrix has a multiple of 64 rows and columns both, as some of the real ones have none of 128.
_BLOCK = (64, 64)
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": _BLOCK}
_FP8_BLOCKS = partial(quantized.write_fp8, block=_BLOCK, name="weight_scale_inv")
_FP8_ROWS = partial(quantized.write_fp8, block=(1, None))
_BY_BLOCK = _each_matrix(_PROJECTIONS, _FP8_BLOCKS)
_ROWS_CONFIG = quantized.FORMATS["compressed-fp8"].config
_QWEN_FP8 = _FP8 | {"weight_per_tensor": False, "act_per_tensor": False}
_QWEN_SKIPS = ["lm_head", "model.language_model.layers.0.linear_attn.in_proj_a", "model.visual", "mtp.fc"]
_PREDICTS = {"num_nextn_predict_layers": 1}

LAYOUTS = {name: Layout(name) for name in CONFIGS} | {
    "qwen3_5": Layout("qwen3_5", _mtp_module),
    "qwen3_5-awq": Layout(
        "qwen3_5",
        _mtp_module,
        quantized.FORMATS["awq"].config | {"modules_to_not_convert": ["visual", "in_proj_a", "in_proj_b"]},
        _each_matrix(_PROJECTIONS, partial(quantized.write_awq, group=32)),
    ),
    "qwen3_5_moe": Layout("qwen3_5_moe", _stack_experts),
    "qwen3_5_moe-fp8": Layout(
        "qwen3_5_moe", _mtp_module, _QWEN_FP8 | {"modules_to_not_convert": _QWEN_SKIPS}, _BY_BLOCK
    ),
    "qwen3_5_moe-gptq": Layout(
        "qwen3_5_moe",
        _mtp_module,
        quantized.FORMATS["gptq"].config | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
        _each_matrix(r"experts\.\d", partial(quantized.write_gptq, bits=4, group=64, symmetric=True)),
    ),
    "qwen3_next": Layout("qwen3_next", _mtp_module),
    "qwen3_next-w4": Layout(
        "qwen3_next",
        _mtp_module,
        quantized.FORMATS["compressed-w4"].config,
        _each_matrix(_PROJECTIONS, partial(quantized.write_integers, bits=4, group=32)),
    ),
    "gemma4": Layout("gemma4", _unused_keys_and_values),
    "gpt_oss-mxfp4": Layout(
        "gpt_oss",
        None,
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
        _each_stack(quantized.write_mxfp4, {"weight_packed": "_blocks", "weight_scale": "_scales"}),
    ),
    "deepseek_v3": Layout("deepseek_v3", _prediction_layer, keys=_PREDICTS),
    "deepseek_v3-fp8": Layout("deepseek_v3", _prediction_layer, _FP8 | {"fmt": "e4m3"}, _BY_BLOCK, _PREDICTS),
    "glm4_moe": Layout("glm4_moe", _prediction_layer, keys=_PREDICTS),
    "glm4_moe-fp8": Layout(
        "glm4_moe", _prediction_layer, _ROWS_CONFIG, _each_matrix(_PROJECTIONS, _FP8_ROWS), _PREDICTS
    ),
    "glm4_moe_lite": Layout("glm4_moe_lite", _prediction_layer, keys=_PREDICTS),
    "minimax_m2-fp8": Layout(
        "minimax_m2",
        None,
        _FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "e_score_correction_bias"]},
        _BY_BLOCK,
    ),
    "llama4-fp8": Layout("llama4", None, _ROWS_CONFIG, _each_expert_apart(_FP8_ROWS)),
    "nemotron_h": Layout("nemotron_h", _mtp_module),
    "qwen3_vl_moe": Layout("qwen3_vl_moe", partial(_stack_experts, transposed=True)),
    "qwen3_vl_moe-fp8": Layout(
        "qwen3_vl_moe",
        partial(_stack_experts, transposed=True),
        _FP8,
        _each_stack(_FP8_BLOCKS, {"weight": "", "weight_scale_inv": "_scale_inv"}, transposed_after=True),
    ),
    "deepseek_v4-fp4": Layout(
        "deepseek_v4", _mtp_module, _FP8, _fp8_with_fp4_experts, {"expert_dtype": "fp4"}
    ),
    "hrm_text-fp8": Layout("hrm_text", None, _FP8, _BY_BLOCK),
    "gpt2": Layout("gpt2", _base_model_with_masks),
}


class Published(NamedTuple):
    folder: Path
    # The same weights in floats, for plain transformers. It is `folder` unless that is quantised.
    twin: Path


def auto_class(config):
    multimodal = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def reference(folder):
    """Plain transformers' whole model, with any tower."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


def publish(name, folder, shards=3):
    """Writes the checkpoint of LAYOUTS[name], with a tokenizer, under `folder`."""
    layout, twin = LAYOUTS[name], folder / "floats"
    config = transformers.AutoConfig.for_model(name.split("-")[0], **copy.deepcopy(CONFIGS[layout.model]))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for tensor in model.state_dict().values():
        # They start as ones and zeros, which would hide one that was never loaded.
        if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor.add_(0.1 * torch.randn_like(tensor))
    if name.startswith("gemma"):
        # Else its tied head would answer every token with that same token.
        model.get_decoder().norm.weight.data -= 2
    model.save_pretrained(twin)
    tensors = {key: tensor.clone() for key, tensor in load_file(twin / "model.safetensors").items()}
    (twin / "model.safetensors").unlink()
    if layout.edit:
        layout.edit(tensors)
    keys = json.loads((twin / "config.json").read_text()) | (layout.keys or {})
    if not layout.quantizer:
        return Published(_write(twin, keys, tensors, shards), twin)
    stored = {}
    for key, tensor in tensors.items():
        parts, tensors[key] = layout.quantizer(key, tensor)
        stored |= parts
    packed = _write(folder / "quantized", keys | {"quantization_config": layout.quantization}, stored, shards)
    return Published(packed, _write(twin, keys, tensors, shards))


def _write(folder, config, tensors, shards):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    quantized.save(folder, tensors, shards)
    make_tokenizer().save_pretrained(folder)
    return folder
