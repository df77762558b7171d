"""A converted file with a key or a tensor changed opens as another model, or is refused by name."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.source import TensorSpec
from tests.converter.models import CASES
from tests.support.gguf import read_raw, write_changed

contents = functools.cache(read_raw)


@pytest.mark.parametrize(
    ("case", "name", "value", "cause"),
    [
        ("qwen3_5", "qwen35.nextn_predict_layers", 5, "and must be below its 5 blocks"),
        ("qwen3_5", "qwen35.rope.dimension_sections", [1, 1, 1, 1], "which could change"),
        ("qwen3_5", "qwen35.ssm.group_count", 4, "and must be a divisor of its 6 value heads"),
        ("qwen3_5", "blk.5.attn_norm.weight", np.ones(64, "f"), "which could change"),
        ("qwen3_5", "blk.0.ssm_out.scale", np.ones(1, "f"), "which could change"),
        ("qwen3_5_moe", "qwen35moe.expert_gating_func", 2, "which could change"),
        ("qwen3_next", "blk.0.attn_gate.weight", None, "it lacks the tensor"),
        ("gemma4", "rope_freqs.weight", np.full(16, 2, "f"), "does not describe proportional rope"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 3, "each type of layer has KV of its own"),
        ("gemma4", "gemma4.attention.causal", False, "which could change"),
        ("gemma4-moe", "blk.3.attn_v.weight", np.ones((32, 64), "f"), "which could change"),
        ("gpt_oss", "blk.1.attn_sinks.weight", None, "it lacks the tensor"),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 100.0, "which could change"),
        ("deepseek_v3", "deepseek2.expert_gating_func", 1, "which could change"),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1, "which could change"),
        ("deepseek_v3", "deepseek2.expert_group_used_count", 1, "enough for a token's experts"),
        (
            "deepseek_v3",
            "blk.0.attn_v_b.weight",
            np.ones((4, 32, 24), "f"),
            "its metadata implies [4, 24, 32]",
        ),
        ("minimax_m2", "minimax-m2.expert_weights_scale", 2.0, "which could change"),
        ("llama4", "llama4.attention.sliding_window", 512, "which could change"),
        ("nemotron_h-moe", "nemotron_h_moe.expert_used_count", [0, 2, 0, 3], "must be one whole number"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(converted, tmp_path, case, name, value, cause):
    path = write_changed(contents(converted[case].file), tmp_path / "m.gguf", {name: value})
    with pytest.raises(StartupError) as caught:
        open_source(path)
    assert name in str(caught.value)
    assert cause in str(caught.value)


def test_deepseek_v2_is_refused(converted, tmp_path):
    changes = {f"blk.{index}.exp_probs_b.bias": None for index in (2, 3)}
    with pytest.raises(StartupError, match="as DeepSeek-V2 does"):
        open_source(write_changed(contents(converted["deepseek_v3"].file), tmp_path / "m.gguf", changes))


def test_there_is_no_expert_past_the_last(converted):
    spec = TensorSpec("model.layers.0.mlp.experts.6.up_proj.weight", torch.Size((32, 64)), {})
    with pytest.raises(StartupError, match=r"it has no tensor for model\.layers\.0\.mlp\.experts\.6"):
        open_source(str(converted["qwen3_next"].file)).linear_method(spec)


@settings(max_examples=200)
@given(case=st.sampled_from(list(CASES)), data=st.data())
def test_any_value_of_any_key_opens_or_is_refused(converted, tmp_path_factory, case, data):
    metadata, tensors = contents(converted[case].file)
    keys = [key for key in metadata if key.startswith(f"{metadata['general.architecture']}.")]
    values = [None, 0, 1, 3, 2**26, -1.5, True, "", [0] * 4, [1] * 5, [0, 2, 0, 1], ["a"]]
    changes = data.draw(
        st.dictionaries(st.sampled_from(keys), st.sampled_from(values), min_size=1, max_size=2)
    )
    path = write_changed((metadata, tensors), tmp_path_factory.getbasetemp() / "changed.gguf", changes)
    try:
        source = open_source(path)
    except StartupError as error:
        assert str(error).startswith(f"cannot run {path}: it")
        assert "\n" not in str(error)
    else:
        assert source.config["vocab_size"] == len(tensors["token_embd.weight"])
