"""config.json as it is published, and as model cards have people edit it."""

import copy
import json
import math

import pytest
import torch
import transformers

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.model_config import context_length, read_config
from petalgate_worker.model.loading.registry import open_source
from tests.support.published_configs import CONFIGS

YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
QWEN = {"model_type": "qwen3", "max_position_embeddings": 40960}
OLD_YARN, NEW_YARN = (
    {"rope_scaling": YARN | {"type": "yarn"}},
    {"rope_parameters": YARN | {"rope_type": "yarn"}},
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_config(open_source(str(tmp_path)))

    return write_and_read


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (QWEN, 40960),
        (QWEN | OLD_YARN, 131072),
        (QWEN | NEW_YARN, 131072),
        (QWEN | NEW_YARN | {"max_position_embeddings": 200000}, 200000),
        (QWEN | {"rope_scaling": {"type": "yarn", "factor": 2.0}}, 81920),
        (QWEN | {"rope_scaling": {"type": "linear", "factor": 8.0}}, 40960),
        ({"model_type": "qwen3_5", "text_config": OLD_YARN}, 131072),
        ({"model_type": "qwen3_5_moe", "text_config": NEW_YARN}, 131072),
        ({"model_type": "qwen3_vl", "text_config": NEW_YARN | {"max_position_embeddings": 32768}}, 131072),
        ({"model_type": "gpt2", "n_positions": 1024}, 1024),
        ({"model_type": "mpt", "max_seq_len": 8192}, 8192),
        ({"model_type": "bloom"}, 2048),
    ],
)
def test_the_context_length(read, config, length):
    assert context_length(read(config)) == length


def test_a_yarn_block_at_the_top_of_a_multimodal_config_joins_the_text_parts_keys(read):
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}}
    config = read({"model_type": "qwen3_5", "text_config": text} | OLD_YARN)
    assert context_length(config) == 131072
    assert config.rope_parameters.items() >= (YARN | {"rope_type": "yarn", "rope_theta": 1e7}).items()


def test_a_theta_that_an_added_rope_scaling_hides_is_logged(read, caplog):
    read(QWEN | OLD_YARN | {"rope_theta": 1e6})
    assert not caplog.text
    config = read(QWEN | OLD_YARN | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}})
    assert f"rope_theta of {config.rope_parameters['rope_theta']}, not the 1000000.0" in caplog.text


@pytest.mark.parametrize(
    ("config", "built", "tied"),
    [
        (
            {"model_type": "mistral", "head_dim": 8, "layer_types": ["full_attention"] * 32},
            "Ministral",
            False,
        ),
        ({"model_type": "gemma3"}, "Gemma3", True),
        ({"model_type": "gemma3", "tie_word_embeddings": False}, "Gemma3", False),
        ({"model_type": "qwen3_5", "tie_word_embeddings": True}, "Qwen3_5", True),
        ({"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": True}}, "Qwen3_5", True),
        ({"model_type": "qwen3_vl", "tie_word_embeddings": True}, "Qwen3", True),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "Mistral4", True),
    ],
)
def test_the_text_model_that_is_built(read, config, built, tied):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(read(config))
    assert type(model).__name__ == f"{built}ForCausalLM"
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_infinity_as_transformers_writes_it(read):
    config = read({"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]})
    assert config.time_step_limit[1] == math.inf


def test_a_sibling_that_computes_otherwise_is_refused(read):
    config = copy.deepcopy(CONFIGS["qwen3_vl_moe"]) | {"model_type": "qwen3_vl_moe"}
    assert read(config).model_type == "qwen3_moe"
    # Qwen3-MoE obeys this key, and Qwen3-VL-MoE does not.
    config["text_config"]["norm_topk_prob"] = False
    with pytest.raises(StartupError, match="no causal language model for its type qwen3_vl_moe"):
        read(config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (
            {"model_type": "novel", "auto_map": {"AutoConfig": "custom.Config"}},
            f"its type is novel, which transformers {transformers.__version__} does not have",
        ),
        ({"model_type": ["llama"]}, "its type is"),
        ({}, "has no model_type"),
        ({"model_type": "t5"}, "t5 is an encoder with a decoder"),
        ({"model_type": "vit"}, "no causal language model for its type vit"),
        (QWEN | {"hidden_size": "wide"}, "config.json is invalid.*hidden_size"),
        (QWEN | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_what_is_refused(read, config, reason):
    with pytest.raises(StartupError, match=reason):
        read(config)
