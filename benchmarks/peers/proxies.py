"""Starts the gateways that ours is compared with: on loopback, quiet, and otherwise at their defaults."""

import json
import secrets
import sys
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from petalgate.bench.transport.token_schedule import MODEL, TokenSchedule
from tests.support.cluster import Launcher
from tests.support.processes import ROOT, Process, free_port, is_gone, wait_for

BIN = ROOT / ".venv-peers/bin"
# LiteLLM does not start without a key. The others get the same header, and ignore it.
_KEY = f"sk-{secrets.token_hex(32)}"
HEADERS = {"Authorization": f"Bearer {_KEY}"}
# Each of these LiteLLM would otherwise fetch.
_LOCAL = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"]
_ENVIRONMENT = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LOCAL},
    "LITELLM_MASTER_KEY": _KEY,
    # Reads no .env file.
    "LITELLM_MODE": "PRODUCTION",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
    "PYTHONPATH": "",
}


class Server(NamedTuple):
    url: str
    process: Process


def upstream(launcher: Launcher, schedule: TokenSchedule) -> str:
    script = Path(__file__).with_name("upstream.py")
    command = [sys.executable, script, schedule.tokens_per_second, schedule.tokens_per_write]
    return launcher.run(command, name="upstream").wait_for_log(r"listening on (\S+)\n")[1]


def litellm(launcher: Launcher, upstream_url: str) -> Server:
    route = {"model": f"openai/{MODEL}", "api_base": f"{upstream_url}/v1", "api_key": "unused"}
    config = launcher.folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": route}]}))
    return _start(launcher, "litellm", [BIN / "litellm", "--config", config])


def sglang_router(launcher: Launcher, upstream_url: str) -> Server:
    command = [BIN / "python", "-m", "sglang_router.launch_router", "--worker-urls", upstream_url]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "warn"]
    return _start(launcher, "sglang-router", command)


def _start(launcher: Launcher, name: str, command: list[object]) -> Server:
    port = free_port()
    process = launcher.run([*command, "--host", "127.0.0.1", "--port", port], _ENVIRONMENT, name)
    url = f"http://127.0.0.1:{port}"
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True}

    def answers() -> bool:
        assert not is_gone(psutil.Process(process.pid)), f"{name} ended"
        try:
            return httpx.post(
                f"{url}/v1/chat/completions", json=body, headers=HEADERS, timeout=30, trust_env=False
            ).is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(answers, f"{name} to answer", timeout=60)
    except AssertionError as error:
        raise RuntimeError(f"{error}:\n{process.log[-3000:]}") from None
    return Server(url, process)
