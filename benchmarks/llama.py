"""llama.cpp's server, unsplit, on the same weights."""

import json
import subprocess
from pathlib import Path

import gguf
import httpx
import torch
from safetensors.torch import load_file

from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.loading.checkpoint import Checkpoint
from tests.support.cluster import Launcher
from tests.support.processes import ROOT, free_port, wait_for

_BIN = ROOT / ".venv-llama/bin"


def serve(launcher: Launcher, model: str, kind: str) -> str:
    """The URL of a server with 16 slots. `kind` is F32 or Q8_0."""
    path = launcher.folder / "F32.gguf"
    if not path.exists():
        _convert(Checkpoint(model), path)
    if kind != "F32":
        source, path = path, launcher.folder / f"{kind}.gguf"
        subprocess.run([_BIN / "llama-quantize", source, path, kind], check=True, capture_output=True)
    port = free_port()
    options = [
        "--parallel",
        16,
        "--ctx-size",
        16 * 256,
        "--threads",
        torch.get_num_threads(),
        "--offline",
        "--no-webui",
    ]
    # Plain sampling, as ours does.
    options += ["--top-k", 0, "--top-p", 1, "--min-p", 0]
    launcher.run(
        [_BIN / "llama-server", "--model", path, "--host", "127.0.0.1", "--port", port, *options],
        name="llama",
    )

    def ready() -> bool:
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    wait_for(ready, "llama-server")
    return f"http://127.0.0.1:{port}"


def whole_characters(model: str) -> dict[str, object]:
    """Request options. The server aborts a stream that is not UTF-8, so it must not draw a part of a character."""
    checkpoint = Checkpoint(model)
    pieces = enumerate(Tokenizer(checkpoint, checkpoint.config["vocab_size"]).bytes)
    return {
        "logit_bias": [
            [token, False] for token, piece in pieces if piece.decode(errors="ignore").encode() != piece
        ]
    }


def _convert(checkpoint: Checkpoint, path: Path) -> None:
    """For SmolLM2: the packaged llama.cpp has no converter."""
    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads(checkpoint.require("tokenizer.json").read_text())
    vocabulary, controls = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if i in controls else kinds.NORMAL for i in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in load_file(checkpoint.require("model.safetensors")).items():
        weight = stored.float()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers rotates halves.
            weight = weight.view(-1, 2, head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
