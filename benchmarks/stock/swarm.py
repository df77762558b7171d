"""Starts stock Petals servers and clients from our own environment."""

import itertools
import json
import os
from pathlib import Path

from benchmarks import load
from tests.support.cluster import Launcher, flags, multiaddr
from tests.support.processes import ROOT, Process

_PYTHON = ROOT / ".venv-stock/bin/python"
_RUN = Path(__file__).with_name("run.py")
# Its processes share the cores as ours do, so they get our OpenMP wait policy.
TUNED = {"GOMP_SPINCOUNT": "10000"}


def start(
    launcher: Launcher, role: str, env: dict[str, str] | None = None, script: Path = _RUN, **options: object
) -> Process:
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), **(env or {})}
    return launcher.run([_PYTHON, "-u", script, role, *flags(options)], env, f"stock-{role}")


def servers(
    launcher: Launcher, spans: list[str], peer: str | None = None, **options
) -> tuple[str, list[Process]]:
    """The swarm's address, and a server for each span, all serving."""
    started = []
    for span in spans:
        started.append(start(launcher, "serve", blocks=span, peer=peer, **options))
        peer = peer or multiaddr(started[0])
    for server in started:
        server.wait_for_log("Started")
    return peer, started


def generate(launcher: Launcher, prompts: list[list[list[int]]], timeout: float = 300, **options) -> dict:
    return result(start(launcher, "generate", prompts=json.dumps(prompts), **options), timeout)


def result(client: Process, timeout: float = 300) -> dict:
    try:
        return json.loads(client.wait_for_log(r"result (.*)\n", timeout)[1])
    finally:
        client.close()


class Client:
    """Stays up between the rounds of a benchmark, as our worker does."""

    def __init__(self, launcher: Launcher, **options: object) -> None:
        os.mkfifo(path := launcher.folder / "stock-prompts")
        # Open at both ends, so that opening waits for nobody.
        self._pipe = launcher.enter_context(path.open("r+b", buffering=0))
        self._rounds = itertools.count()
        self._process = start(launcher, "stand-by", prompts=path, **options)
        self._process.wait_for_log("standing by")

    def tokens_per_second(self, clients: int, each: int) -> float:
        self._pipe.write(json.dumps(load.prompts(clients, each)).encode() + b"\n")
        done = json.loads(self._process.wait_for_log(rf"round {next(self._rounds)} (.*)\n", 600)[1])
        return sum(len(reply) for client in done["replies"] for reply in client) / done["seconds"]
