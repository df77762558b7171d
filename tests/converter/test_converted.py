"""A file that llama.cpp's converter wrote is the model of the folder that it came from."""

import random

import gguf
import numpy as np
import pytest
import torch
import transformers

from petalgate_worker.model.kernels import matmul
from petalgate_worker.model.loading.gguf.header import parse_header
from petalgate_worker.model.loading.gguf.tokenizer import build_tokenizer
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.source import TensorSpec
from tests.converter.models import CASES, WINDOW
from tests.converter.plain import dequantize, plain_model, read
from tests.converter.vocabularies import TEXTS, VOCAB_SIZE
from tests.support.gguf import read_raw, write_raw
from tests.support.models import CHATML, EOS, reference
from tests.support.runner import SplitModel, assert_batch_invariant

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=3 * WINDOW)


@torch.inference_mode()
def forward(model, token_ids):
    return model(torch.tensor([token_ids]), use_cache=False).logits[0]


# Each gives the logits of a GGUF file for some token ids.
RUNNERS = {
    "read": lambda file, token_ids: forward(plain_model(file, read), token_ids),
    "linear_method": lambda file, token_ids: forward(plain_model(file, dequantize), token_ids),
    "runner": lambda file, token_ids: SplitModel(file).logits([token_ids], [WINDOW + 3, WINDOW + 4])[0],
}


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def assert_like_folder(file, folder, runner):
    assert_same_logits(RUNNERS[runner](file, PROMPT), forward(reference(folder).model, PROMPT))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_logits_of_its_folder(converted, case, runner, monkeypatch):
    folder, file = converted[case]
    if (case, runner) == ("gpt_oss", "runner"):
        # Its experts are always MXFP4, whose kernel rounds activations to 8 bits. The plain product does not.
        found, expected = RUNNERS[runner](file, PROMPT), forward(reference(folder).model, PROMPT)
        assert 0 < (found - expected).norm() < 0.03 * expected.norm()
        monkeypatch.setattr(matmul, "_shared_library", lambda _: None)
    assert_like_folder(file, folder, runner)


@pytest.mark.parametrize("case", CASES)
def test_no_row_depends_on_its_batch(converted, case):
    assert_batch_invariant(converted[case].file)


@pytest.mark.parametrize("case", CASES)
def test_a_file_has_the_type_the_context_length_and_the_tensors_of_its_folder(converted, case):
    """Logits do not show all of them: without rope, for one, any order of Q and K would do."""
    found, expected = plain_model(converted[case].file), reference(converted[case].folder).model
    assert type(found) is type(expected)
    assert found.config.max_position_embeddings == expected.config.max_position_embeddings
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_file_has_the_tokenizer_of_its_folder(converted, case):
    ours = open_source(str(converted[case].file)).load_tokenizer()
    plain = transformers.PreTrainedTokenizerFast.from_pretrained(converted[case].folder)
    for text in [*TEXTS, "<|im_start|>".join(TEXTS)]:
        ids = plain.encode(text, add_special_tokens=False)
        assert ours.backend_tokenizer.encode(text, add_special_tokens=False).ids == ids
        assert ours.backend_tokenizer.decode(ids) == plain.backend_tokenizer.decode(ids)
    assert ours.backend_tokenizer.encode("a").ids == plain.encode("a")
    assert (ours.chat_template, ours.eos_token_id) == (CHATML, EOS)


@pytest.mark.parametrize("name", ["gemma-4", "qwen35"])
def test_a_real_vocabulary_gives_the_ids_that_llama_cpp_is_tested_against(llama_cpp, name):
    path = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    data = path.read_bytes()
    metadata = parse_header(name, lambda start, size: data[start : start + size], len(data)).metadata
    backend = build_tokenizer(metadata, len(metadata["tokenizer.ggml.tokens"])).backend_tokenizer
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [backend.encode(text, add_special_tokens=False).ids for text in texts] == expected


def test_llama4_attends_in_chunks(converted):
    """No file can give a shorter chunk than 8,192 tokens, so both models get one after their own is compared."""
    folder, file = converted["llama4"]
    short = {"attention_chunk_size": WINDOW, "floor_scale": WINDOW}
    for config in (plain_model(file).config, reference(folder).model.config):
        assert [getattr(config, key) for key in short] == [8192, 8192]
    expected = forward(transformers.AutoModelForCausalLM.from_pretrained(folder, **short), PROMPT)
    assert_same_logits(forward(plain_model(file, **short), PROMPT), expected)
    assert not torch.allclose(expected, forward(reference(folder).model, PROMPT), atol=0.1)


def _whole_kv_b(metadata, tensors, weights):
    for key, value in (("key_length", 24), ("value_length", 24), ("head_count_kv", 4)):
        metadata.pop(f"deepseek2.attention.{key}_mla", None)
        metadata[f"deepseek2.attention.{key}"] = value
    for index in range(4):
        del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
        tensors[f"blk.{index}.attn_kv_b.weight"] = weights[f"model.layers.{index}.self_attn.kv_b_proj.weight"]


def _whole_qkvz(metadata, tensors, weights):
    del metadata["qwen3next.attention.recurrent_layers"], metadata["qwen3next.full_attention_interval"]
    for index in range(3):
        del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
        tensors[f"blk.{index}.ssm_in.weight"] = weights[
            f"model.layers.{index}.linear_attn.in_proj_qkvz.weight"
        ]


def _without_truncate(metadata, tensors, weights):
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]


def _without_rope_pattern(metadata, tensors, weights):
    del metadata["llama4.attention.rope_pattern"]


def _without_leading_ones(metadata, tensors, weights):
    """As llama-quantize writes them."""
    tensors |= {name: values.reshape(-1) for name, values in tensors.items() if "gate_inp_shexp" in name}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("case", "edit"),
    [
        ("deepseek_v3", _whole_kv_b),
        ("qwen3_next", _whole_qkvz),
        ("gpt_oss", _without_truncate),
        ("llama4", _without_rope_pattern),
        ("qwen3_5_moe", _without_leading_ones),
    ],
)
def test_the_layouts_of_other_versions_give_the_same_logits(converted, tmp_path, case, edit, runner):
    folder, file = converted[case]
    metadata, tensors = read_raw(file)
    edit(
        metadata, tensors, {name: each.numpy() for name, each in reference(folder).model.state_dict().items()}
    )
    assert_like_folder(write_raw(tmp_path / "m.gguf", metadata, tensors), folder, runner)


def test_the_parts_of_a_split_matrix_keep_their_own_types(converted, tmp_path):
    folder, file = converted["qwen3_next"]
    types = {"blk.1.attn_qkv.weight": "Q8_0", "blk.1.attn_gate.weight": "F16"}
    path = write_raw(tmp_path / "m.gguf", *read_raw(file), lambda name: types.get(name, "F32"))
    name = "model.layers.1.linear_attn.in_proj_qkvz.weight"
    expected = reference(folder).model.get_parameter(name).data
    parts, index = open_source(str(path)).linear_method(TensorSpec(name, expected.shape, {})).load_parts()
    assert [part.format.name for part in parts] == ["Q8_0", "F16"]
    products = [torch.eye(64) @ part.dequantize().T for part in parts]
    torch.testing.assert_close(torch.cat(products, -1)[..., index], expected.T, atol=0.005, rtol=0)


def test_a_matrix_may_lie_in_two_files_of_a_split_model(converted, tmp_path):
    metadata, tensors = read_raw(converted["deepseek_v3"].file)
    tensors = {"blk.1.attn_k_b.weight": None} | tensors
    tensors["blk.1.attn_v_b.weight"] = tensors.pop("blk.1.attn_v_b.weight")
    write_raw(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=len(tensors) - 1)
    source = open_source(str(tmp_path / "m-00001-of-00002.gguf"))
    spec = TensorSpec("model.layers.1.self_attn.kv_b_proj.weight", torch.Size((160, 32)), {})
    assert source.shards_for(spec) == {"blk.1", "blk.1-2"}


@pytest.mark.parametrize(
    ("case", "stored_name", "rows", "kind", "place"),
    [("gpt_oss", "ffn_up_exps", 96, "MXFP4", 3), ("qwen3_5_moe-fused", "ffn_gate_up_exps", 32, "F32", 7)],
)
def test_an_expert_is_a_view_of_its_mapped_tensor(converted, case, stored_name, rows, kind, place):
    source = open_source(str(converted[case].file))
    spec = TensorSpec("model.layers.1.mlp.experts.3.up_proj.weight", torch.Size((rows, 64)), {})
    weight = source.linear_method(spec).load()
    stored = np.asarray(source.files.buffer(f"blk.1.{stored_name}.weight"))
    assert (weight.format.name, weight.data.untyped_storage().nbytes()) == (kind, len(stored))
    assert weight.data.data_ptr() == stored.ctypes.data + place * weight.data.numel()


@pytest.mark.parametrize(
    ("case", "stored_name"),
    [
        ("qwen3_5", "blk.4.nextn.eh_proj.weight"),
        ("qwen3_5", "blk.0.attn_qkv_gate.weight"),
        ("qwen3_5_moe", "blk.4.ffn_up_exps.weight"),
        ("qwen3_5_moe-fused", "blk.0.attn_qkv.weight"),
        ("gemma4", "blk.3.attn_k.weight"),
        ("glm4_moe", "blk.4.nextn.eh_proj.weight"),
        ("glm4_moe_lite", "blk.4.nextn.eh_proj.weight"),
        ("deepseek_v3", "blk.0.attn_k_b.weight"),
    ],
)
def test_the_converter_wrote_what_a_case_is_there_for(converted, case, stored_name):
    assert stored_name in {tensor.name for tensor in gguf.GGUFReader(converted[case].file).tensors}
