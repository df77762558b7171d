"""Which models are recognised, and which are refused. tests/clients compares the results with the reference."""

import json
import shutil

import huggingface_hub
import pytest
import torch

from petalgate_common.errors import StartupError
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.pooling.model import PoolingModel
from petalgate_worker.pooling.source import open_pooling_model
from petalgate_worker.pooling.tokenizer import PoolingTokenizer
from tests.support import pooling_models
from tests.support.pooling_models import MAX_SEQ_LENGTH, POSITIONS, modules, tiny_model, write_json

POOLING = "1_Pooling/config.json"
DENSE = {"modules.json": modules("Transformer", "Pooling", "Dense")}
SIZES = {"in_features": 32, "out_features": 8}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return pooling_models.tiny_embedder(tmp_path_factory.mktemp("embedder"))


def load(folder):
    source = open_pooling_model(str(folder))
    tokenizer = PoolingTokenizer(source, source.context_length)
    return PoolingModel(source, tokenizer, torch.device("cpu"), torch.float32)


def changed(folder, target, files):
    config = json.loads((folder / "config.json").read_text()) | files.get("config.json", {})
    return write_json(shutil.copytree(folder, target), files | {"config.json": config})


def test_kinds_and_lengths(embedder, tiny, tmp_path):
    def describe(folder):
        source = open_pooling_model(str(folder))
        return source and (source.kind, source.context_length)

    assert describe(embedder) == ("embedding", MAX_SEQ_LENGTH)
    assert describe(pooling_models.tiny_reranker(tmp_path / "reranker")) == ("rerank", POSITIONS)
    assert describe(tiny_model(tmp_path / "roberta", "RobertaModel")) == ("embedding", POSITIONS - 2)
    too_long = changed(embedder, tmp_path / "long", {"sentence_bert_config.json": {"max_seq_length": 999}})
    assert describe(too_long) == ("embedding", POSITIONS)
    yes_or_no = {"modules.json": [], "config_sentence_transformers.json": {"model_type": "CrossEncoder"}}
    for other in (tiny, changed(tiny, tmp_path / "judge", yes_or_no), tmp_path / "absent"):
        assert describe(other) is None


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, "LayerNorm"),
        ({"modules.json": modules("Transformer")}, "its modules are Transformer;"),
        ({"modules.json": [{"path": "", "type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"modules.json": [modules("Transformer")[0] | {"path": "../other"}]}, "outside the model's"),
        ({"modules.json": {}}, "modules.json: Input should be a valid list"),
        ({POOLING: {"pooling_mode": "median"}}, "median"),
        ({POOLING: {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
        ({"sentence_bert_config.json": {"config_args": {"is_causal": False}}}, "config_args"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "default prompt query"),
        (DENSE | {"2_Dense/config.json": SIZES | {"activation_function": "os.abort"}}, "os.abort"),
        (DENSE | {"2_Dense/config.json": SIZES | {"use_residual": True}}, "use_residual"),
        (DENSE | {"2_Dense/config.json": SIZES}, "has no 2_Dense/model.safetensors"),
        ({"config.json": {"model_type": "new"}}, "its type is new"),
        ({"config.json": {"position_embedding_type": "alibi"}}, "alibi"),
        ({"config.json": {"quantization_config": {"quant_method": "awq"}}}, "quantization_config"),
        ({"config.json": {"num_hidden_layers": 3}}, "lacks the tensor encoder.layer.2"),
        ({"config.json": {"intermediate_size": 64}}, "transformers cannot load it"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(embedder, tmp_path, files, cause):
    with pytest.raises(StartupError, match=cause):
        load(changed(embedder, tmp_path / "model", files))


def test_a_classifier_is_no_reranker(tmp_path):
    with pytest.raises(StartupError, match="into 3 labels"):
        load(pooling_models.tiny_reranker(tmp_path, num_labels=3))


def test_a_model_that_sees_its_padding_gets_none(tmp_path):
    assert not load(tiny_model(tmp_path, "ConvBertModel", embedding_size=32)).allows_padding


def test_the_fingerprint_covers_the_pooling(embedder, tmp_path):
    same, other = (
        load(changed(embedder, tmp_path / mode, {POOLING: {"pooling_mode": mode}}))
        for mode in ("mean", "cls")
    )
    assert load(embedder).fingerprint == same.fingerprint != other.fingerprint


def test_only_so_much_of_a_text_is_read(embedder):
    tokenizer = PoolingTokenizer(open_pooling_model(str(embedder)), MAX_SEQ_LENGTH)
    assert tokenizer.encode("a b " * 2**22) == tokenizer.encode("a b " * MAX_SEQ_LENGTH)
    with pytest.raises(InvalidRequestError, match="hardly any tokens"):
        tokenizer.encode(" " * 2**20 + "a")


def test_a_hub_model_is_sized_without_its_weights_and_then_runs_offline(zoo, hub, monkeypatch, tmp_path):
    folder = tiny_model(zoo.folder / "hub-encoder")
    shutil.copy(folder / "model.safetensors", folder / "pytorch_model.bin")
    constants = huggingface_hub.constants
    template = hub.env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.env["HF_ENDPOINT"])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    source = open_pooling_model("zoo/hub-encoder")
    assert source.revision == "a" * 40
    assert source.memory_bytes(torch.float32) == 2 * source.memory_bytes(torch.bfloat16)
    assert source.memory_bytes(torch.float32) > (folder / "model.safetensors").stat().st_size
    assert hub.downloads == ["config.json", "tokenizer_config.json"]
    source.fetch()
    assert hub.downloads[2:] == ["tokenizer.json", "model.safetensors"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("zoo/hub-encoder").fingerprint == load(folder).fingerprint
