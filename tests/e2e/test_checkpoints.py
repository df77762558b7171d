"""Where a model's files come from, which forms they may take, and what is refused."""

import hashlib
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from petalgate_common.config.provision_messages import PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.provision.prepare import prepare
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support import rpc
from tests.support.models import EOS, VOCAB_SIZE, reference
from tests.support.processes import ROOT

TOKEN = "hf_of_this_test"
COMMIT = "b" * 40
CPU = Placement(torch.device("cpu"), torch.float32)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def amend(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def start_worker(launch, **options):
    process = launch.role("worker", local=True, addr="127.0.0.1:0", threads=1, **options)
    return launch.enter_context(rpc.connect(process.wait_for_log(r"serving .* on (\S+)")[1]))


def test_a_private_revision_is_fetched_with_the_token_and_then_runs_offline(launch, zoo, tmp_path):
    model = shutil.copytree(zoo.get("sharded", shard_size="100KB"), tmp_path / "repository")
    expected = reference(model).greedy([5, 6], 12)
    # The reply must end at the last of several end-of-text ids.
    end = next(token for token in expected[5:] if token not in expected[:5])
    amend(model / "generation_config.json", eos_token_id=[EOS, VOCAB_SIZE - 1, end])
    (model / "custom.py").write_text("raise SystemExit('the code of the repository was run')")
    amend(model / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    amend(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            asked.append(name)
            allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" and revision in ("v2", COMMIT)
            self.data = (model / name).read_bytes() if allowed and (model / name).is_file() else b""
            self.send_response(200 if self.data else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(self.data).hexdigest())
            if not self.data:
                self.send_header("X-Error-Code", "EntryNotFound" if allowed else "RepoNotFound")
            self.send_header("Content-Length", str(len(self.data)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.data)

        def log_message(self, *args):
            pass

    def check(env):
        stub = start_worker(launch, model="org/private", revision="v2", env=env)
        reply = rpc.collect(stub.Generate(rpc.request([5, 6], 12, ignore_eos=False)))
        assert reply.token_ids == expected[: expected.index(end) + 1]
        assert reply.finish_reason == pb.FINISH_REASON_STOP

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}
        check({**env, "HF_TOKEN": TOKEN})
        assert "custom.py" not in asked
        asked.clear()
        check({**env, "HF_HUB_OFFLINE": "1"})
        assert not asked
        check({**env, "HF_TOKEN": TOKEN})
        assert asked == ["config.json"]
        hub.shutdown()


def test_code_in_a_models_folder_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    amend(folder / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    amend(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    checkpoint = SafetensorsSource(str(folder))
    EmbeddingAndHead(Architecture(checkpoint), CPU)
    assert Tokenizer(checkpoint, VOCAB_SIZE).encode("ok")
    assert not (folder / "ran").exists()


def test_a_tokenizer_that_is_only_a_sentencepiece_file(folder):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "LICENSE").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    tokenizer, text = Tokenizer(SafetensorsSource(str(folder)), 500), "Licensed under the 🌸 terms"
    ids = tokenizer.encode(text)
    assert ids == sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(
        text, add_bos=True
    )
    assert b"".join(tokenizer.text_bytes[token] for token in ids).decode() == f" {text}"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "unheard_of"}, "its type is unheard_of"),
        ({"model_type": "jamba", "num_experts": 2}, "gives other logits than in transformers"),
        ({"model_type": ["llama"]}, "its type is"),
        ({"model_type": "bloom"}, "cannot hold the blocks of a bloom model"),
        ({"model_type": "bloom", "quantization_config": {"quant_method": "awq"}}, "already quantised"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic rope scaling",
        ),
        ({"use_bidirectional_attention": True}, "not causal"),
        ({"hidden_size": "wide"}, "config.json is invalid"),
        ({"hidden_act": "unheard-of"}, "config.json is invalid"),
    ],
)
def test_up_refuses_from_the_config_alone(tiny, tmp_path, change, reason):
    amend(shutil.copyfile(tiny / "config.json", tmp_path / "config.json"), **change)
    with pytest.raises(StartupError, match=f"{reason}.*docs/types.md"):
        prepare(PrepareRequest(model=str(tmp_path), device="cpu"))


def test_weights_that_cannot_be_read_are_named(folder):
    def load():
        EmbeddingAndHead(Architecture(SafetensorsSource(str(folder))), CPU)

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, path)
    with pytest.raises(StartupError, match=r"already quantised \(lm_head\.weight is torch\.int8\)"):
        load()
    del tensors["lm_head.weight"]
    save_file(tensors, path)
    with pytest.raises(StartupError, match=r"lacks the tensor lm_head\.weight"):
        load()
    path.rename(folder / "tf_model.h5")
    with pytest.raises(StartupError, match=r"has no model\.safetensors.*only safetensors, pytorch_model"):
        load()
