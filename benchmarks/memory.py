"""Peak memory of a node while it loads, and of the gateway under load. Linux only: it reads /proc."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import load
from benchmarks.report import Row
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.checkpoint import Checkpoint
from tests.support.cluster import Launcher, multiaddr

_BARE = "import time, petalgate_worker.node; print('imported', flush=True); time.sleep(600)"


def peak_mebibytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run(launcher: Launcher) -> Iterator[Row]:
    bare = launcher.run([sys.executable, "-c", _BARE])
    node = launcher.role("node", model=load.MODEL, blocks="0:15")
    bare.wait_for_log("imported")
    node.wait_for_log("serving blocks")
    weights = Architecture(Checkpoint(load.MODEL)).block_bytes(range(15), torch.float32) / 2**20
    above = peak_mebibytes(node.pid) - peak_mebibytes(bare.pid)
    yield Row("node's peak MiB while loading, above its imports", above, "its weights", weights, at_most=1.5)

    gateway = launcher.gateway()
    launcher.role("node", model=load.MODEL, blocks="15:30", peer=multiaddr(node))
    launcher.role("worker", model=load.MODEL, peer=multiaddr(node), addr="127.0.0.1:0", gateway=gateway.url)
    gateway.wait_whole(workers=1, nodes=2)
    load.tokens_per_second(gateway.url, 16, 1)
    yield Row("gateway's peak MB, 16 clients", peak_mebibytes(gateway.process.pid) * 2**20 / 1e6, at_most=150)
