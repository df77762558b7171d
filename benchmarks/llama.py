"""llama.cpp as a peer: built for this processor, on files that its own tools wrote."""

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx
import psutil

from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.cluster import Launcher
from tests.support.processes import ROOT, free_port, wait_for

STANDARD_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_HOME = ROOT / ".venv-llama"
_BIN = _HOME / "build/bin"
_THREADS = psutil.cpu_count(logical=False)
# The processor's flags in /proc/cpuinfo, and their names in llama.cpp's `system_info` line.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def standard_gguf() -> Path:
    return gguf_file(STANDARD_MODEL, "Q4_K_M")


def gguf_file(model: str, kind: str) -> Path:
    """Made once, by `convert_hf_to_gguf.py` and `llama-quantize`."""
    path = _HOME / "gguf" / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".part")
        if kind in ("F32", "F16"):
            checkpoint = SafetensorsSource(model)
            for name in [*checkpoint.fetch_tokenizer(), *checkpoint.shards]:
                checkpoint.require(name)
            command = [sys.executable, _HOME / "convert_hf_to_gguf.py", checkpoint.folder]
            command += ["--outtype", kind.lower(), "--outfile", draft]
        else:
            command = [_BIN / "llama-quantize", gguf_file(model, "F16"), draft, kind]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(path)
    return path


def dequantized(path: Path) -> Path:
    """The same weights in F16. Made once."""
    target = path.with_stem(f"{path.stem}-F16")
    if not target.exists():
        draft = target.with_suffix(".part")
        command = [_BIN / "llama-quantize", "--allow-requantize", path, draft, "F16"]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(target)
    return target


def require_instructions(log: str, cpuinfo: str) -> None:
    """A build that leaves out some of the processor's instructions is up to ten times slower."""
    info = re.search(r"system_info:.*", log)
    if not info:
        raise RuntimeError("llama.cpp printed no system_info line, so its build cannot be checked")
    flags = set(cpuinfo.split())
    if unused := [
        name for flag, name in _INSTRUCTIONS.items() if flag in flags and f" {name} = 1" not in info[0]
    ]:
        raise RuntimeError(
            f"this llama.cpp was built without {', '.join(unused)}, which the processor has; "
            f"delete {_HOME.name} and run make bench again"
        )


def serve(launcher: Launcher, path: Path, slots: int, context: int, options: Sequence[object] = ()) -> str:
    """The URL of a server whose slots each have a cache of `context` tokens."""
    port = free_port()
    command = [_BIN / "llama-server", "--model", path, "--host", "127.0.0.1", "--port", port, *options]
    command += ["--parallel", slots, "--ctx-size", slots * context, "--threads", _THREADS]
    # Plain sampling, as ours does. No prompt is sent twice, so saving caches would only cost it time.
    command += ["--top-k", 0, "--top-p", 1, "--min-p", 0, "--cache-ram", 0, "--offline", "--no-webui"]
    process = launcher.run([*command, "--log-verbosity", 4], name="llama")

    def ready() -> bool:
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    wait_for(ready, "llama-server")
    require_instructions(process.log, Path("/proc/cpuinfo").read_text())
    return f"http://127.0.0.1:{port}"


def rpc_servers(launcher: Launcher, count: int) -> list[object]:
    """Starts them, and gives the options that split a server's blocks among them."""
    ports = [free_port() for _ in range(count)]
    for port in ports:
        command = [_BIN / "ggml-rpc-server", "--host", "127.0.0.1", "--port", port, "--threads", _THREADS]
        server = psutil.Process(launcher.run(command, name="llama-rpc").pid)
        wait_for(server.net_connections, "ggml-rpc-server")
    return ["--rpc", ",".join(f"127.0.0.1:{port}" for port in ports), "--n-gpu-layers", 999]


def perplexity(path: Path, text: Path, context: int, chunks: int) -> float:
    """`llama-perplexity` cuts the text into chunks of `context` tokens, and scores the second half of each."""
    command = [_BIN / "llama-perplexity", "--model", path, "--file", text, "--no-escape"]
    command += ["--ctx-size", context, "--chunks", chunks, "--threads", _THREADS]
    run = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)[1])


def whole_characters(model: str) -> dict[str, object]:
    """Request options. The server aborts a stream that is not UTF-8, so it must not draw a part of a character."""
    checkpoint = SafetensorsSource(model)
    pieces = enumerate(Tokenizer(checkpoint, checkpoint.config["vocab_size"]).token_bytes)
    return {
        "logit_bias": [
            [token, False] for token, piece in pieces if piece.decode(errors="ignore").encode() != piece
        ]
    }
