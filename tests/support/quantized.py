"""Writes quantised safetensors checkpoints, each with a twin that holds the same weights dequantised.

A writer takes a matrix, and gives the tensors to store and the matrix that they mean.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _round(weight, bits, group, symmetric, shuffled=False):
    """Unsigned codes, scales, zero points, each column's group, and the matrix that they mean."""
    columns, top = weight.shape[1], 2**bits - 1
    order = torch.randperm(columns) if shuffled else torch.arange(columns)
    index = order // (columns if group == -1 else group)
    groups = [weight[:, index == i] for i in range(int(index.max()) + 1)]
    low, high = (torch.stack([end(g, 1) for g in groups], 1) for end in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), index.int(), (codes - zeros[:, index]) * scales[:, index]


def _pack(codes, bits, order=None):
    """Neighbours in a row share an int32, the first in its lowest bits."""
    count = 32 // bits
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return sum(runs[..., j] << bits * i for i, j in enumerate(order or range(count))).int()


def write_awq(weight, group):
    codes, scales, zeros, _, meant = _round(weight, 4, group, False)
    pack = partial(_pack, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, meant


def write_gptq(weight, bits, group, symmetric=False, shuffled=False, version=1):
    codes, scales, zeros, index, meant = _round(weight, bits, group, symmetric, shuffled)
    zeros = (zeros - 1) % 2**bits if version == 1 else zeros
    stored = {"qweight": _pack(codes, bits).T, "qzeros": _pack(zeros.T, bits), "scales": scales.T}
    return stored | {"g_idx": index}, meant


def write_integers(weight, bits, group, symmetric=True, shuffled=False, packed=True):
    codes, scales, zeros, index, meant = _round(weight, bits, group, symmetric, shuffled)
    stored = {"weight_scale": scales} | ({"weight_g_idx": index} if shuffled else {})
    if packed:
        stored |= {"weight_packed": _pack(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        zeros = _pack(zeros.T, bits).T
    else:
        stored["weight"], zeros = ((values - 2 ** (bits - 1)).to(torch.int8) for values in (codes, zeros))
    return stored | ({} if symmetric else {"weight_zero_point": zeros}), meant


def write_fp8(weight, block, name="weight_scale"):
    rows, columns = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales if any(block) else scales[0, 0]}, codes.float() * spread


def write_mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = ((groups / 2**exponents)[..., None] - _E2M1).abs().argmin(-1)
    pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1)
    stored = {"weight_packed": pairs.byte(), "weight_scale": (exponents[..., 0] + 127).byte()}
    return stored, (_E2M1[codes] * 2**exponents).flatten(1)


def write_nf4(weight, nested, blocksize=64):
    """By bitsandbytes itself."""
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(
        weight, blocksize=blocksize, compress_statistics=nested, quant_type="nf4"
    )
    stored = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    # Flat, since its CPU kernel takes no block that spans two rows.
    state.shape = torch.Size((1, weight.numel()))
    return stored | {"weight": codes}, functional.dequantize_4bit(codes, state).view_as(weight)


class Format(NamedTuple):
    config: dict
    # By a pattern for the modules that it writes. The first that matches counts.
    writers: dict[str, Callable | None]


def _projections(config, writer, *arguments, **options):
    return Format(config, {r".*(_proj|\.w\d)$": lambda weight: writer(weight, *arguments, **options)})


def _gptq(bits, group, **config):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False} | config


def compressed(*groups, **config):
    """Each group is its targets and its weights."""
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "ignore": ["lm_head"],
        "config_groups": {f"group_{i}": {"targets": t, "weights": w} for i, (t, w) in enumerate(groups)},
    } | config


def _compressed(stored_as, weights, *writing, **options):
    return _projections(compressed((["Linear"], weights), format=stored_as), *writing, **options)


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
_MXFP4 = _INT4 | {"type": "float"}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_ASYMMETRIC = {"symmetric": False}

FORMATS = {
    "awq": _projections({"quant_method": "awq", "group_size": 32, "version": "GEMM"}, write_awq, 32),
    # 64 does not divide the 96 columns of the tiny models' down_proj.
    "gptq": _projections(_gptq(4, 64, sym=True), write_gptq, 4, 64, symmetric=True),
    "gptq-rows": _projections(_gptq(4, -1, desc_act=True), write_gptq, 4, -1),
    "gptq-ordered": _projections(_gptq(4, 32, desc_act=True), write_gptq, 4, 32, shuffled=True),
    "gptq-8bit": _projections(_gptq(8, 64, desc_act=True), write_gptq, 8, 64, shuffled=True),
    "gptq-v2": Format(
        _gptq(4, 32, checkpoint_format="gptq_v2", lm_head=True)
        | {"dynamic": {r"-:.*\.1\..*(up|k)_proj": {}, r"+:.*down_proj": {"bits": 8, "group_size": -1}}},
        {
            r".*\.1\..*(up|k)_proj": None,
            ".*down_proj": partial(write_gptq, bits=8, group=-1, version=2),
            ".*_proj|lm_head": partial(write_gptq, bits=4, group=32, version=2),
        },
    ),
    "compressed-w4": _compressed("pack-quantized", _INT4, write_integers, 4, 32),
    "compressed-w4-ordered": _compressed(
        "pack-quantized", _INT4 | _ASYMMETRIC | {"actorder": "group"}, write_integers, 4, 32, False, True
    ),
    "compressed-w4-unpacked": _compressed("int-quantized", _INT4, write_integers, 4, 32, packed=False),
    "compressed-w8": _compressed("pack-quantized", _INT8 | _ASYMMETRIC, write_integers, 8, -1, False),
    "compressed-w8-unpacked": _compressed(
        "int-quantized", _INT8 | _ASYMMETRIC, write_integers, 8, -1, False, packed=False
    ),
    "compressed-fp8": _compressed("float-quantized", _FP8, write_fp8, (1, None)),
    "compressed-fp8-blocks": _compressed(
        "float-quantized", _FP8 | {"strategy": "block", "block_structure": [64, 32]}, write_fp8, (64, 32)
    ),
    "compressed-mixed": Format(
        compressed(
            (["Linear"], _INT4 | _ASYMMETRIC), (["re:.*(q|down)_proj"], _INT8), (["re:.*(v|up)_proj"], _FP8)
        ),
        {
            ".*(q|down)_proj": partial(write_integers, bits=8, group=-1, packed=False),
            ".*(v|up)_proj": partial(write_fp8, block=(1, None)),
            ".*_proj": partial(write_integers, bits=4, group=32, symmetric=False),
        },
    ),
    "mxfp4": _compressed("mxfp4-pack-quantized", _MXFP4, write_mxfp4),
    "fp8-blocks": _projections(
        {"quant_method": "fp8", "weight_block_size": [24, 64]}, write_fp8, (24, 64), "weight_scale_inv"
    ),
    "fp8-tensor": _projections({"quant_method": "fp8"}, write_fp8, (None, None)),
    "nf4": _projections(_NF4, write_nf4, nested=False, blocksize=128),
    "nf4-nested": Format(
        _NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "model.layers.2.mlp.gate_proj"]},
        {r".*\.(1\.mlp|2\.mlp\.gate_proj)": None, ".*_proj": partial(write_nf4, nested=True)},
    ),
}


def save(folder, tensors, shards=1):
    """Shards are cut by count, so some modules have their tensors in two."""
    names, index = sorted(tensors), {}
    for number in range(shards):
        file = f"model-{number}.safetensors" if shards > 1 else "model.safetensors"
        part = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        save_file({name: tensors[name].contiguous() for name in part}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(part, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": index})
        )


def quantize(model, folder, written_as, shards=1):
    """The folders of the quantised model and of its dequantised twin."""
    torch.manual_seed(0)
    stored, meant = {}, {}
    for path in sorted(model.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            module = name.removesuffix(".weight")
            matches = [writer for pattern, writer in written_as.writers.items() if re.match(pattern, module)]
            if matches and matches[0] and tensor.ndim == 2:
                parts, meant[name] = matches[0](tensor)
                stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
            else:
                stored[name] = meant[name] = tensor
    without_weights = shutil.ignore_patterns("*.safetensors*")
    quantized, twin = (shutil.copytree(model, folder / n, ignore=without_weights) for n in ("model", "twin"))
    save(quantized, stored, shards)
    save(twin, meant)
    config = json.loads((model / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": written_as.config}))
    return quantized, twin
