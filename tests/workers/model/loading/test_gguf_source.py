"""A GGUF file gives the logits of the transformers model that it was written from, or is refused."""

import random

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.swarm.naming import gguf_prefix
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.families import SWITCH
from tests.support.gguf import (
    GGUF_FAMILIES,
    as_gguf,
    family_folder,
    gguf_contents,
    write_changed,
    write_gguf,
    write_raw,
)
from tests.support.models import VOCAB_SIZE, reference


def tokens(count):
    return random.Random(count).choices(range(VOCAB_SIZE), k=count)


def logits(path, *prompts):
    architecture = Architecture(open_source(str(path)))
    placement = Placement(torch.device("cpu"), torch.float32)
    head, span = EmbeddingAndHead(architecture, placement), range(architecture.num_blocks)
    runner = ModelRunner(architecture, span, placement, 2**22)
    rows = [Row(number, 0, len(ids), len(ids)) for number, ids in enumerate(prompts)]
    ((_, hidden),) = runner.run(
        [StepInput(0, rows, head.embed([token for ids in prompts for token in ids]))], span
    )
    return head.logits(hidden)


def assert_like_transformers(path, folder):
    # The second is longer than the sliding window, and than longrope's original length.
    prompts = tokens(20), tokens(SWITCH + 6)
    found, expected = logits(path, *prompts), torch.cat([reference(folder).logits(ids) for ids in prompts])
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
    assert found.argmax(-1).tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_an_f32_file_gives_the_tokens_of_transformers(zoo, family):
    folder = family_folder(zoo, family)
    assert_like_transformers(as_gguf(folder), folder)


def test_a_split_file_is_one_model(zoo, tmp_path):
    folder = family_folder(zoo, "llama3")
    write_gguf(folder, tmp_path / "m.gguf", split_max_tensors=15)
    assert_like_transformers(tmp_path / "m-00001-of-00003.gguf", folder)


@pytest.mark.parametrize("joined", [False, True])
def test_biases_are_permuted_too_also_where_q_k_and_v_are_one_tensor(zoo, tmp_path, joined):
    def join(_, tensors):
        for index in range(4):
            for suffix in ("weight", "bias"):
                parts = [tensors.pop(f"blk.{index}.attn_{part}.{suffix}") for part in "qkv"]
                tensors[f"blk.{index}.attn_qkv.{suffix}"] = np.concatenate(parts)

    folder = zoo.get("gguf-biases", attention_bias=True, mlp_bias=True)
    assert_like_transformers(write_gguf(folder, tmp_path / "m.gguf", edit=join if joined else None), folder)


def test_a_file_that_mixes_types_is_near_its_dequantised_copy(zoo, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
    metadata, tensors = gguf_contents(zoo.get("gguf-wide", **shape))
    kinds = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
    kinds += ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
    kinds += ["MXFP4", "TQ1_0", "TQ2_0"]
    matrices = [name for name, values in tensors.items() if values.ndim == 2]
    mixed = write_raw(
        tmp_path / "mixed.gguf", metadata, tensors, dict(zip(matrices, 2 * kinds, strict=False)).get
    )
    stored = gguf.GGUFReader(mixed).tensors
    assert {tensor.tensor_type.name for tensor in stored} == {"F32", *kinds}
    dense = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    copy = write_raw(tmp_path / "copy.gguf", metadata, dense)
    found, expected = logits(mixed, tokens(20)), logits(copy, tokens(20))
    # The fast products round their input to 8 bits.
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert [open_source(str(path)).quantized for path in (mixed, copy)] == [True, False]


def test_matrices_lie_in_the_mapped_file_and_a_tied_head_counts_once(zoo):
    architecture = Architecture(open_source(str(as_gguf(family_folder(zoo, "mixtral"), "Q8_0"))))
    stored = np.asarray(architecture.checkpoint.files.buffer("blk.1.ffn_up_exps.weight"))
    method = architecture.checkpoint.linear_method(
        architecture.tensor("model.layers.1.mlp.experts.3.up_proj.weight", torch.Size((96, 64)))
    )
    assert method.memory_bytes == len(stored) // 4 == 96 * 2 * 34
    assert method.load().data.data_ptr() == stored.ctypes.data + 3 * method.memory_bytes
    tied = Architecture(open_source(str(as_gguf(family_folder(zoo, "llama3"), "Q8_0"))))
    assert (
        2 * tied.embedding_and_head_size(torch.float32).total_bytes
        == architecture.embedding_and_head_size(torch.float32).total_bytes
        == 2 * VOCAB_SIZE * 68
    )


@pytest.fixture(scope="module")
def contents(zoo):
    return gguf_contents(family_folder(zoo, "llama3"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (
            "general.architecture",
            "mamba",
            "its architecture is 'mamba'; choose a model of one of these: deepseek2,",
        ),
        ("general.type", "adapter", "it is a LoRA adapter"),
        ("general.type", "mmproj", "it is the vision or audio part"),
        ("llama.block_count", None, "it lacks the key llama.block_count"),
        ("llama.block_count", 2**20, "its llama.block_count is 1048576, and must be 1024 at most"),
        ("llama.block_count", 3, "it has the tensor blk.3.attn_k.weight, which could change"),
        ("llama.attention.head_count", "4\n", "its llama.attention.head_count is '4\\n', and must be"),
        ("llama.attention.head_count_kv", [2, 2, 1, 1], "its llama.attention.head_count_kv is [2, 2, 1, 1]"),
        ("llama.attention.causal", False, "it sets llama.attention.causal to False, which could change"),
        ("llama.attention.scale", 0.5, "it sets llama.attention.scale to 0.5"),
        ("llama.rope.dimension_count", 8, "it sets llama.rope.dimension_count to 8"),
        ("llama.rope.scaling.type", "dynamic", "it sets llama.rope.scaling.type to 'dynamic'"),
        ("llama.rope.freq_base", float("nan"), "its llama.rope.freq_base is nan"),
        ("prism.hadamard.version", 1, "it sets prism.hadamard.version to 1"),
        ("tokenizer.ggml.model", "t5", "its tokenizer is 't5'"),
        ("tokenizer.ggml.pre", "kimi-k2", "its pre-tokenizer is 'kimi-k2'"),
        ("tokenizer.ggml.merges", None, "it lacks the key tokenizer.ggml.merges"),
        ("tokenizer.ggml.suppress_tokens", [5], "it sets tokenizer.ggml.suppress_tokens to [5]"),
        ("token_embd.weight", None, "it lacks the tensor token_embd.weight"),
        ("blk.3.ffn_up.weight", None, "it lacks the tensor blk.3.ffn_up.weight"),
        ("blk.2.attn_q.bias", np.ones(64, "f"), "it has the tensor blk.2.attn_q.bias"),
        ("rope_freqs.weight", np.zeros(8, "f"), "its tensor rope_freqs.weight holds a factor that is not"),
        (
            "blk.2.attn_k.weight",
            np.ones((64, 64), "f"),
            "its tensor blk.2.attn_k.weight has the shape [64, 64], and its metadata implies [32, 64]",
        ),
    ],
)
def test_opening_refuses_a_file_in_one_line_that_names_the_cause(contents, tmp_path, name, value, cause):
    path = write_changed(contents, tmp_path / "m.gguf", {name: value})
    with pytest.raises(StartupError) as caught:
        open_source(path)
    assert str(caught.value).startswith(f"cannot run {path}: {cause}")
    assert "\n" not in str(caught.value)


def test_keys_without_effect_are_accepted(contents, tmp_path):
    notes = {"publisher.quantized_by": "a script", "llama.attention.causal": True, "llama.expert_count": 0}
    configs = [
        open_source(write_changed(contents, tmp_path / f"{len(c)}.gguf", c)).config for c in (notes, {})
    ]
    assert configs[0] == configs[1]


@settings(max_examples=100)
@given(data=st.data())
def test_any_value_of_any_key_opens_or_is_refused(contents, tmp_path_factory, data):
    scaling = [f"llama.rope.scaling.{key}" for key in ("type", "factor")]
    keys = [*contents[0], *scaling, "llama.expert_count", "llama.attention.sliding_window", "general.name"]
    keys.remove("general.architecture")
    values = [
        None,
        0,
        1,
        3,
        2**32 - 1,
        -1.5,
        float("inf"),
        True,
        "",
        "yarn",
        "longrope",
        [1, 2],
        ["a"],
        [0.5],
    ]
    changes = data.draw(
        st.dictionaries(st.sampled_from(keys), st.sampled_from(values), min_size=1, max_size=2)
    )
    path = write_changed(contents, tmp_path_factory.mktemp("keys") / "m.gguf", changes)
    try:
        source = open_source(path)
        tokenizer = Tokenizer(source, VOCAB_SIZE)
    except StartupError as error:
        assert str(error).startswith(f"cannot run {path}: it")
    else:
        assert all(token < VOCAB_SIZE for token in (*tokenizer.encode("the ok"), *tokenizer.eos_ids))


@pytest.mark.parametrize(
    "model",
    [
        "~/models/Smol-1.7B-Q4_K_M.gguf",
        "Smol-1.7B.Q4_K_M-00001-of-00003.gguf",
        "org/Smol-1.7B-GGUF:q4_k_m",
        "org/other:Smol-1.7B-Q4_K_M.gguf",
    ],
)
def test_a_file_and_its_variant_on_the_hub_have_one_name_in_the_swarm(model):
    assert gguf_prefix(model) == "Smol-1-7B-Q4_K_M-gguf"
