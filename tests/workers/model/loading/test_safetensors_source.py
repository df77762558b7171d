"""The files that a folder in transformers' format may have."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support import quantized
from tests.support.models import CHATML, VOCAB_SIZE
from tests.support.stored_tensors import filled

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny, tmp_path):
    """Without weights."""
    return shutil.copytree(tiny, tmp_path / "repos/model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def tensors(tiny):
    return load_file(tiny / "model.safetensors")


@pytest.fixture(params=["folder", "hub"])
def model(request, folder, hub):
    return str(folder) if request.param == "folder" else "org/model"


def assert_holds(model, tensors):
    torch.testing.assert_close(dict(filled(model).state_dict()), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_in_bin_files(folder, tensors, model, shards):
    files = ["pytorch_model.bin"] if shards == 1 else ["pytorch_model-1.bin", "pytorch_model-2.bin"]
    index = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        torch.save({name: t.clone() for name, t in tensors.items() if index[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert_holds(model, tensors)
    manifest = open_source(model).describe(4, None)
    assert list(manifest.shards) == files
    assert ("pytorch_model.bin.index.json" in manifest.texts) == (shards > 1)


def test_safetensors_come_before_bin_files(folder, tensors, model):
    quantized.save(folder, tensors)
    (folder / "pytorch_model.bin").write_text("not read")
    assert_holds(model, tensors)


def test_a_bin_file_that_would_run_code_is_refused(folder, tensors):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    torch.save(tensors | {"extra": MakesAFile()}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="objects other than tensors"):
        filled(folder)
    assert not (folder / "ran").exists()


def test_a_bin_file_that_cannot_be_mapped_is_refused(folder, tensors):
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(StartupError, match=r"torch before 1\.6"):
        filled(folder)


def test_the_file_that_config_json_names(folder, tensors, model):
    quantized.save(folder, tensors)
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {
        "transformers_weights": "weights.safetensors"
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert_holds(model, tensors)


def test_an_index_that_no_longer_fits_its_shards(folder, tensors):
    quantized.save(folder, tensors, shards=2)
    stale = {"model.norm.weight": "./model-0.safetensors", "model.gone.weight": "model-1.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": stale}))
    assert_holds(folder, tensors)


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        (None, "has no weight_map"),
        (["model.safetensors"], "has no weight_map"),
        *(({"norm": name}, "outside the model's folder") for name in ("../a.safetensors", "/a", "..", "/")),
    ],
)
def test_a_broken_index_is_refused(folder, listed, reason):
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(StartupError, match=reason):
        open_source(str(folder)).tensor_names()


def test_a_tokenizer_that_is_only_a_vocabulary_and_merges(folder, tensors, model):
    quantized.save(folder, tensors)
    described = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(described["vocab"]))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in described["merges"]))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    checkpoint, text = open_source(model), "ok the 🌸"
    ids = Tokenizer(checkpoint, VOCAB_SIZE).encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert ids[:2] == [described["vocab"][piece] for piece in ("ok", "Ġthe")]
    assert {"vocab.json", "merges.txt"} <= checkpoint.describe(4, None).texts.keys()


def test_the_template_of_a_multimodal_folder(folder, tensors, model):
    quantized.save(folder, tensors)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    checkpoint = open_source(model)
    assert "chat_template.json" in checkpoint.describe(4, None).texts
    assert checkpoint.load_tokenizer().chat_template == CHATML
