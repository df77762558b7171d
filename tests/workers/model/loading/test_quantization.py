"""Quantised safetensors: each format's weights, memory and shards, and what is refused."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from petalgate_common.config.provision_messages import PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.quantization import method as repacking
from petalgate_worker.model.loading.quantization.registry import read_quantization
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.provision.prepare import prepare
from tests.support.families import family_model
from tests.support.quantized import FORMATS, Format, compressed, quantize, save, write_gptq, write_integers

Q = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.1.mlp.experts"
SHAPE = torch.Size((64, 64))


def open_model(folder):
    return Architecture(SafetensorsSource(str(folder)))


def without_weights(model):
    return shutil.copytree(model, model.with_name("bare"), ignore=shutil.ignore_patterns("*.safetensors"))


def method_of(model, name, shape):
    return model.checkpoint.linear_method(model.tensor(name, shape)) if len(shape) == 2 else None


def load_q(model):
    return method_of(open_model(model), f"{Q}.weight", SHAPE).load()


def amend(model, **values):
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] |= values
    (model / "config.json").write_text(json.dumps(config))


def rewrite(model, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    change(tensors)
    save(model, tensors)


def footprint(folder):
    model, blocks = open_model(folder), [range(i, i + 1) for i in range(4)]
    sizes = [
        model.embedding_and_head_size(torch.float32).total_bytes,
        *(model.block_bytes(span, torch.float32) for span in blocks),
    ]
    return sizes, [model.embedding_and_head_shards(), *map(model.block_shards, blocks)]


@pytest.mark.parametrize("shards", [1, 7])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_exactly_and_knows_its_memory_and_shards(tiny, tmp_path, monkeypatch, name, shards):
    # Several tiles to a matrix, the last of them short.
    monkeypatch.setattr(repacking, "_TILE_WEIGHTS", 24 * 64)
    folder, twin = quantize(tiny, tmp_path, FORMATS[name], shards)
    model, original = open_model(folder), load_file(tiny / "model.safetensors")
    file_of = {key: path.name for path in folder.glob("*.safetensors") for key in load_file(path)}
    assert model.checkpoint.quantized
    packed = 0
    for key, meant in load_file(twin / "model.safetensors").items():
        method = method_of(model, key, meant.shape)
        if torch.equal(meant, original[key]):
            assert meant.ndim == 1 or torch.equal(method.load().dequantize(), meant)
        else:
            weight, packed = method.load(), packed + 1
            # bitsandbytes rounds its nested scales in another order.
            torch.testing.assert_close(weight.dequantize(), meant, atol=0, rtol=1e-6 if "nf4" in name else 0)
            order_bytes = 0 if weight.column_order is None else weight.column_order.nbytes
            assert method.memory_bytes == weight.data.nbytes + order_bytes < 1.25 * meant.numel()
            parts = [n for n in file_of if n.startswith(key.removesuffix("weight")) and "_shape" not in n]
            assert method.shards == {file_of[part] for part in parts}
    assert packed > 20
    assert footprint(without_weights(folder)) == footprint(folder)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3", "llama3"])
def test_the_config_alone_gives_the_memory_of_experts_renamed_tensors_and_a_tied_head(zoo, tmp_path, family):
    original = family_model(zoo, family)
    # The vision tower's matrices are too narrow for any group.
    written_as = Format(FORMATS["awq"].config, {".*vision": None} | FORMATS["awq"].writers)
    folder, _ = quantize(original, tmp_path, written_as)
    sizes, dense = footprint(folder)[0], footprint(original)[0]
    assert footprint(without_weights(folder))[0] == sizes
    assert sizes[0] == 320 * 64 * 4 * (1 if family in ("gemma3", "llama3") else 2)
    assert all(size < whole / 5 for size, whole in zip(sizes[1:], dense[1:], strict=True))


def test_a_matrix_loads_from_a_file_that_arrives_after_it_was_sized(zoo, tmp_path):
    folder, twin = quantize(family_model(zoo, "mixtral"), tmp_path, FORMATS["gptq-ordered"])
    bare = without_weights(folder)
    method = method_of(open_model(bare), "model.layers.2.mlp.experts.3.up_proj.weight", torch.Size((96, 64)))
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        method.load()
    shutil.copy(folder / "model.safetensors", bare)
    meant = load_file(twin / "model.safetensors")["model.layers.2.block_sparse_moe.experts.3.w3.weight"]
    assert torch.equal(method.load().dequantize(), meant)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq_zero_points_at_both_ends_of_their_range(tiny, tmp_path, bits, version):
    def write(weight):
        signs = torch.tensor([1, -1]).repeat(32)[:, None]
        return write_gptq(weight.abs() * signs, bits, 32, version=version)

    config = FORMATS["gptq-ordered"].config | {"bits": bits, "format": ["gptq", "GPTQ_V2"][version - 1]}
    folder, twin = quantize(tiny, tmp_path, Format(config, {Q: write}))
    assert torch.equal(load_q(folder).dequantize(), load_file(twin / "model.safetensors")[f"{Q}.weight"])


def test_an_activation_order_counts_even_if_the_config_denies_it(tiny, tmp_path):
    folder, twin = quantize(tiny, tmp_path, FORMATS["gptq-ordered"])
    amend(folder, desc_act=False)
    assert torch.equal(load_q(folder).dequantize(), load_file(twin / "model.safetensors")[f"{Q}.weight"])


def test_float32_scales_of_integers_keep_16_bits(tiny, tmp_path):
    folder, twin = quantize(tiny, tmp_path, FORMATS["compressed-w4-ordered"])
    rewrite(folder, lambda t: t.update({f"{Q}.weight_scale": t[f"{Q}.weight_scale"].float() / 3}))
    meant = load_file(twin / "model.safetensors")[f"{Q}.weight"] / 3
    torch.testing.assert_close(load_q(folder).dequantize(), meant, atol=0, rtol=1.02 * 2**-16)


@pytest.mark.parametrize(("family", "head_bytes"), [("llama3", 0), ("mistral", 320 * 64 * 4)])
def test_a_quantised_embedding_works_with_a_tied_head_and_a_dense_one(zoo, tmp_path, family, head_bytes):
    config = compressed((["Embedding"], {"num_bits": 8}))
    written_as = Format(config, {".*embed_tokens": partial(write_integers, bits=8, group=-1)})
    folders = quantize(family_model(zoo, family), tmp_path, written_as)
    assert (
        open_model(folders[0]).embedding_and_head_size(torch.float32).total_bytes
        == 320 * (64 + 4) + head_bytes
    )
    heads = [EmbeddingAndHead(open_model(f), Placement(torch.device("cpu"), torch.float32)) for f in folders]
    torch.testing.assert_close(*(head.logits(head.embed([5, 6])) for head in heads), atol=0.1, rtol=0)


GPTQ, AWQ, NF4, FP8 = (FORMATS[name].config for name in ("gptq", "awq", "nf4", "fp8-blocks"))
INT4 = FORMATS["compressed-w4"].config


def with_weights(**weights):
    return compressed((["Linear"], weights))


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"damp_percent": 0.01, "true_sequential": True, "model_file_base_name": "model", "new": None},
        GPTQ | {"dataset": "c4", "exllama_config": {"version": 1}, "use_exllama": True, "batch_size": 1},
        GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}, "pack_dtype": "int32", "dynamic": None},
        GPTQ | {"autoround_version": "0.5.1", "iters": 200, "act_bits": 16, "act_sym": True},
        AWQ | {"bits": 4, "zero_point": True, "backend": "autoawq", "modules_to_not_convert": None},
        NF4 | {"_load_in_4bit": True, "load_in_8bit": False, "llm_int8_threshold": 6.0},
        FP8 | {"fmt": "e4m3", "activation_scheme": "dynamic", "modules_to_not_convert": ["lm_head"]},
        INT4 | {"sparsity_config": {}, "transform_config": {}, "kv_cache_scheme": None, "version": "0.12"},
        INT4 | {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}},
        with_weights(num_bits=4, group_size=128, actorder="static", observer="minmax", dynamic=False),
    ],
)
def test_keys_that_do_not_change_the_weights_are_accepted_wherever_the_config_is(config):
    found = read_quantization("m", {"quantization_config": config})
    assert found.quant_method == config["quant_method"]
    assert read_quantization("m", {"text_config": {"quantization_config": config}}) == found
    assert read_quantization("m", {"compression_config": config}) == found


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (
            {"quant_method": "hqq"},
            'quant_method "hqq"; choose .* awq, bitsandbytes, compressed-tensors, fp8, gptq',
        ),
        ({"quant_method": ["awq\n"]}, "has the quant_method"),
        ({"bits": 4, "group_size": 64}, "no quant_method, like MLX's"),
        ("awq", "no quant_method"),
        ({"quant_method": "gptq"}, 'lacks "bits"'),
        (GPTQ | {"bits": 3}, '"bits": 3, which should be 4 or 8'),
        (GPTQ | {"group_size": 16}, '"group_size": 16, which must be a multiple of 32'),
        (GPTQ | {"group_size": 0}, '"group_size": 0'),
        (GPTQ | {"checkpoint_format": "marlin"}, '"checkpoint_format": "marlin"'),
        (GPTQ | {"is_marlin_format": True}, 'sets "is_marlin_format", which is not supported'),
        (GPTQ | {"pack_dtype": "int16"}, '"pack_dtype": "int16"'),
        (GPTQ | {"adapter": {"name": "lora"}}, 'sets "adapter"'),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, r'up_proj\.bits": 2'),
        (GPTQ | {"dynamic": {"-:(\n": {}}}, "must be a regular expression"),
        (AWQ | {"bits": 8}, '"bits": 8, which should be 4'),
        (AWQ | {"version": "GEMV"}, '"version": "gemv"'),
        (AWQ | {"backend": "llm-awq"}, '"backend": "llm-awq"'),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, '"bnb_4bit_quant_type": "fp4"'),
        (NF4 | {"load_in_4bit": False, "load_in_8bit": True}, '"load_in_8bit": true'),
        (FP8 | {"fmt": "e5m2"}, '"fmt": "e5m2"'),
        (FP8 | {"weight_block_size": [16, 16]}, r'"weight_block_size\.1": 16'),
        (FP8 | {"expert_dtype": "int4"}, '"expert_dtype": "int4"'),
        (INT4 | {"format": "nvfp4-pack-quantized"}, '"format": "nvfp4-pack-quantized"'),
        (
            INT4 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            'sets "transform_config"',
        ),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (with_weights(num_bits=2), r'"config_groups\.group_0\.weights\.num_bits": 2'),
        (with_weights(strategy="tensor_group"), '"tensor_group"'),
        (with_weights(block_structure=[128, 128]), "no block_structure for integers"),
        (with_weights(type="float", symmetric=False), "must be symmetric"),
        (with_weights(type="float", num_bits=4, group_size=64), "as MXFP4 has"),
    ],
)
def test_up_refuses_a_quantisation_by_name_from_the_config_alone(tiny, tmp_path, config, reason):
    whole = json.loads((tiny / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    with pytest.raises(StartupError, match=rf"\Acannot run {re.escape(str(tmp_path))}: .*{reason}.*\Z"):
        prepare(PrepareRequest(model=str(tmp_path), device="cpu"))


def test_mlx_and_a_width_that_fits_no_block_are_refused_from_the_config_alone(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    for change, reason in [
        ({"quantization": {"bits": 4}}, "its quantization has no quant_method"),
        ({"quantization_config": AWQ, "intermediate_size": 80}, "down_proj has 80 columns in groups of 32"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(StartupError, match=reason):
            footprint(tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({f"{Q}.qzeros": None}, "q_proj lacks its qzeros"),
        ({f"{Q}.lora_A.weight": "model-0.safetensors"}, f"has the tensor {Q}.lora_A.weight"),
        ({f"{Q}.weight_norm": "model-0.safetensors"}, "q_proj has a tensor 'weight_norm'"),
        (
            {f"{EXPERTS}.down_proj_scales": "model-0.safetensors"}
            | {f"{EXPERTS}.0.down_proj.{suffix}": None for suffix in ("qweight", "qzeros", "scales")},
            "experts are stacked",
        ),
    ],
)
def test_missing_and_unknown_tensors_are_refused_from_the_index_alone(zoo, tmp_path, change, reason):
    bare = without_weights(quantize(family_model(zoo, "qwen3_moe"), tmp_path, FORMATS["awq"], 2)[0])
    path = bare / "model.safetensors.index.json"
    index = json.loads(path.read_text())["weight_map"] | change
    path.write_text(json.dumps({"weight_map": {name: shard for name, shard in index.items() if shard}}))
    with pytest.raises(StartupError, match=reason):
        footprint(bare)


def state(**values):
    text = json.dumps({"shape": [64, 64], "blocksize": 128} | values)
    return lambda _: torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "reason"),
    [
        ("awq", "qweight", lambda t: t.T, r"is I32 \[8, 64\], but config.json implies I32 \[64, 8\]"),
        ("awq", "scales", lambda t: t.int(), "is I32 .* implies F16 or BF16 or F32"),
        ("gptq", "qzeros", lambda t: t + 1, "not symmetric when read as gptq"),
        ("gptq-ordered", "g_idx", lambda t: t * 0, "g_idx that does not give each group 32 columns"),
        ("gptq-ordered", "g_idx", lambda t: t + 7, "g_idx that does not give each group 32 columns"),
        ("compressed-w4-unpacked", "weight", lambda t: t * 3, "more than the 4 bits"),
        ("fp8-blocks", "weight", lambda t: t.to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8-blocks", "weight_scale_inv", lambda t: t[:2], r"is F32 \[2, 1\]"),
        ("fp8-tensor", "weight_zero_point", lambda _: torch.ones(1), "weight_zero_point other than 0"),
        ("fp8-tensor", "weight_scale_inv", lambda _: torch.ones(1), "either weight_scale or"),
        ("nf4", "weight.quant_map", lambda t: t.flip(0), "not NormalFloat's"),
        ("nf4", "weight", lambda t: t[:0], r"is U8 \[0, 1\]"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "has an invalid"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", state(shape=[32, 128]), "is not 64 by 64"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", state(blocksize=32), "blocksize of 32"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(tiny, tmp_path, name, suffix, change, reason):
    config, writers = FORMATS[name]
    folder, _ = quantize(tiny, tmp_path, Format(config, {Q: next(iter(writers.values()))}))
    rewrite(folder, lambda tensors: tensors.update({f"{Q}.{suffix}": change(tensors.get(f"{Q}.{suffix}"))}))
    with pytest.raises(StartupError, match=f"{Q}.*{reason}"):
        load_q(folder)


def test_a_cut_file_is_named(tiny, tmp_path):
    path = quantize(tiny, tmp_path, FORMATS["awq"])[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"cannot read {re.escape(str(path))}: .*get a fresh copy"):
        load_q(path.parent)
