"""Peak memory of a node while it loads, and of the gateway under load. Linux only: it reads /proc."""

import asyncio
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import load
from benchmarks.report import Row
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support.cluster import Launcher, multiaddr

IMPORTED_NODE = "import time, petalgate_worker.node; print('imported', flush=True); time.sleep(600)"


def peak_mebibytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run(launcher: Launcher) -> Iterator[Row]:
    bare = launcher.run([sys.executable, "-c", IMPORTED_NODE])
    node = launcher.role("node", model=load.MODEL, blocks=load.halves()[0])
    bare.wait_for_log("imported")
    node.wait_for_log("serving blocks")
    architecture = Architecture(SafetensorsSource(load.MODEL))
    weights = architecture.block_bytes(range(architecture.num_blocks // 2), torch.float32) / 2**20
    above = peak_mebibytes(node.pid) - peak_mebibytes(bare.pid)
    yield Row("node's peak MiB while loading, above its imports", above, "its weights", weights, at_most=1.5)

    gateway = launcher.gateway()
    launcher.role("node", model=load.MODEL, blocks=load.halves()[1], peer=multiaddr(node))
    launcher.role("worker", model=load.MODEL, peer=multiaddr(node), addr="127.0.0.1:0", gateway=gateway.url)
    gateway.wait_whole(workers=1, nodes=2)
    load.tokens_per_second(gateway.url, 16, 1)
    yield Row("gateway's peak MB, 16 clients", peak_mebibytes(gateway.process.pid) * 2**20 / 1e6, at_most=150)


def growth(launcher: Launcher) -> Iterator[Row]:
    """What all the processes grow by, for each token that the nodes hold, on a small load and on ten times it."""
    gateway = launcher.up(model=load.MODEL, workers=1, nodes=2, prefix_cache=0)
    pids = [process.pid for process in gateway.process.family()]
    load.tokens_per_second(gateway.url, 1, 1)

    async def hold(clients: int, prompt_tokens: int) -> int:
        replies = [load.Reply() for _ in range(clients)]
        async with load.open_session() as session:
            bodies = (load.body(load.prompt(prompt_tokens), max_tokens=2000) for _ in replies)
            streams = asyncio.gather(
                *(load.stream(session, gateway.url, *pair) for pair in zip(bodies, replies, strict=True))
            )
            while not streams.done() and min(len(reply.times) for reply in replies) < 8:
                await asyncio.wait([streams], timeout=0.05)
            tokens = sum(prompt_tokens + len(reply.times) for reply in replies)
            streams.cancel()
            await asyncio.gather(streams, return_exceptions=True)
        return tokens

    def kibibytes_per_token(clients: int, prompt_tokens: int) -> float:
        gateway.wait_idle()
        for pid in pids:
            # Resets the peak to the present size.
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        before = sum(map(peak_mebibytes, pids))
        tokens = asyncio.run(hold(clients, prompt_tokens))
        return 1024 * (sum(map(peak_mebibytes, pids)) - before) / tokens

    # The first full steps leave buffers behind, which are no part of the growth.
    kibibytes_per_token(3, 200)
    small = kibibytes_per_token(3, 200)
    for name, larger in {"the prompt length": (3, 2000), "the clients": (30, 200)}.items():
        measure = f"KiB per token held, at 10 x {name}"
        yield Row(measure, kibibytes_per_token(*larger), "3 clients of 200 tokens", small, at_most=1)
