"""Embedding and reranking through HTTP, beside sentence-transformers in a process with no server."""

import asyncio
import functools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from tests.support.cluster import Launcher
from tests.support.pooling_models import CROSS_ENCODER, MINILM
from tests.support.processes import ROOT

# From a search's query to a passage, in words.
TEXT_WORDS = (8, 100)
TEXTS = 512
BATCH_SIZES = (8, 16, 32, 64, 128)
QUERY = "How does a request move to another worker?"
# Each is a number of clients, and of texts in a request.
LOADS = ((1, TEXTS), (4, 32), (32, 1))


def passages(count: int) -> list[str]:
    """Runs of words from the licence, which is prose that every checkout has."""
    words, dice = (ROOT / "LICENSE").read_text().split(), random.Random(0)
    starts = [dice.randrange(len(words) - TEXT_WORDS[1]) for _ in range(count)]
    return [" ".join(words[start : start + dice.randint(*TEXT_WORDS)]) for start in starts]


def through_http(url: str, kind: str, texts: list[str], clients: int, each: int) -> float:
    async def run() -> float:
        requests = (texts[start : start + each] for start in range(0, len(texts), each))
        async with load.open_session() as session:

            async def client() -> int:
                count = 0
                for part in requests:
                    body = {"query": QUERY, "documents": part} if kind == "rerank" else {"input": part}
                    async with session.post(f"{url}/v1/{kind}", json=body, raise_for_status=True) as response:
                        count += len((await response.json())["results" if kind == "rerank" else "data"])
                return count

            started = time.perf_counter()
            counts = await asyncio.gather(*(client() for _ in range(clients)))
            return sum(counts) / (time.perf_counter() - started)

    return asyncio.run(run())


def compare(
    launcher: Launcher, model: str, kind: str, texts: list[str], rounds: int = ROUNDS
) -> Iterator[Row]:
    """The peer gets all the texts in one call, which it sorts by length."""
    address = f"unix:{launcher.folder}/{kind}"
    launcher.role("worker", model=model, local=True, addr=address)
    gateway = launcher.gateway(worker=address)
    gateway.wait_whole(workers=1)
    through_http(gateway.url, kind, texts[:32], 1, 32)
    command = [sys.executable, "-P", ROOT / "benchmarks/peers/pooling.py", model, kind, launcher.device]
    env = os.environ | {"PYTHONPATH": str(ROOT / ".venv-pooling")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as peer:
        inputs = [(QUERY, text) for text in texts] if kind == "rerank" else texts

        def theirs(batch_size: int, threads: int) -> float:
            print(json.dumps([inputs, batch_size, threads]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        cores = psutil.cpu_count(logical=False)
        batch_size = max(BATCH_SIZES, key=lambda size: theirs(size, cores))
        counts = {max(cores // 2, 1), cores, psutil.cpu_count()}
        threads = max(counts, key=lambda count: theirs(batch_size, count))
        ours = {
            f"{load.clients(clients)}, {each} a request": functools.partial(
                through_http, gateway.url, kind, texts, clients, each
            )
            for clients, each in LOADS
        }
        figures = medians({**ours, "peer": lambda: theirs(batch_size, threads)}, rounds)
    name = f"sentence-transformers (batch {batch_size}, {threads} threads)"
    for shape, (_, each) in zip(ours, LOADS, strict=True):
        # The peer has no figure for texts that come one at a time, so that row has no target.
        target = 0.8 if each > 1 else None
        yield Row(f"{kind}, texts/s: {shape}", figures[shape], name, figures["peer"], at_least=target)


def run(launcher: Launcher) -> Iterator[Row]:
    for model, kind in ((MINILM, "embeddings"), (CROSS_ENCODER, "rerank")):
        yield from compare(launcher, model, kind, passages(TEXTS))
