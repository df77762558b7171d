"""`make soak`: 16 clients, while workers and nodes are killed and stopped and clients leave, all at random."""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter

import aiohttp
import psutil
import torch

from benchmarks import load
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.engine.sampling.sampler import Sampler
from tests.support import rpc
from tests.support.cluster import Gateway, Launcher
from tests.support.models import reference

CLIENTS = 16
CASES = 32
# Float32 sums in another order move a logit by about 1e-5.
NEAR_TIE = 1e-3
# What an allocator may keep of the memory that a process has freed.
MEMORY_SLACK = 1.15


class Soak:
    def __init__(self, gateway: Gateway, model: str, seed: int) -> None:
        self.gateway, self.model = gateway, model
        self.random = random.Random(seed)
        self.cases = [load.body(load.prompt(), seed=index, temperature=index % 2) for index in range(CASES)]
        # One of each role is only ever stopped.
        self.spared = {role: gateway.status()[role][0]["pid"] for role in ("workers", "nodes")}
        self.expected: list[str] = []
        self.different: list[tuple[int, str]] = []
        self.counts: Counter[str] = Counter()

    async def undisturbed(self, session: aiohttp.ClientSession) -> list[str]:
        replies = await asyncio.gather(*(load.stream(session, self.gateway.url, case) for case in self.cases))
        await asyncio.to_thread(self.gateway.wait_idle)
        return [reply.text for reply in replies]

    async def client(self, session: aiohttp.ClientSession, deadline: float) -> None:
        while time.monotonic() < deadline:
            case = self.random.randrange(CASES)
            patience = self.random.uniform(0, 8) if self.random.random() < 0.2 else None
            try:
                async with asyncio.timeout(patience) as leaving:
                    reply = await load.stream(session, self.gateway.url, self.cases[case])
            except Exception as error:
                self.counts["clients that left" if leaving.expired() else "streams lost"] += 1
                if not leaving.expired():
                    print(f"lost a stream: {error!r}", file=sys.stderr)
                    await asyncio.sleep(1)
            else:
                self.counts["streams finished" if reply.tokens == load.OUTPUT_TOKENS else "streams lost"] += 1
                if reply.text != self.expected[case]:
                    self.different.append((case, reply.text))

    async def chaos(self, role: str, deadline: float) -> None:
        """One worker and one node at a time, so that the model can always be served."""
        while time.monotonic() < deadline - 20:
            await asyncio.sleep(self.random.uniform(2, 10))
            pid = self.random.choice((await asyncio.to_thread(self.gateway.status))[role])["pid"]
            number = (
                signal.SIGSTOP
                if pid == self.spared[role]
                else self.random.choice([signal.SIGKILL, signal.SIGSTOP])
            )
            os.kill(pid, number)
            self.counts[f"{number.name} of {role}"] += 1
            await asyncio.sleep(self.random.uniform(2, 15) if number is signal.SIGSTOP else 2)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            await asyncio.sleep(1)
            await asyncio.to_thread(
                self.gateway.wait_until, lambda status: _whole(status, role), f"all {role}", 180
            )

    def footprint(self) -> dict[str, int]:
        """The sum, and apart from it the processes that are never killed, in which a leak would build up."""
        family: list[psutil.Process] = self.gateway.process.family()
        gateway = next(process for process in family if "petalgate.server.main" in process.cmdline())
        figures = {
            "processes": len(family),
            "KV tokens": sum(n["kv_used_tokens"] for n in self.gateway.status()["nodes"]),
        }
        spared = {role: [psutil.Process(pid)] for role, pid in self.spared.items()}
        for name, group in {"all": family, "gateway": [gateway], **spared}.items():
            figures[f"MiB, {name}"] = sum(process.memory_info().rss for process in group) // 2**20
            figures[f"descriptors, {name}"] = sum(process.num_fds() for process in group)
        return figures

    async def settle(self) -> tuple[list[str], dict[str, int]]:
        """The same load before each footprint, so that restarted processes are as warm as the others."""
        await asyncio.to_thread(self.gateway.wait_whole, 2, 4)
        async with load.open_session() as session:
            texts = await self.undisturbed(session)
        await asyncio.sleep(2)
        return texts, self.footprint()

    def is_near_tie(self, case: int, text: str) -> bool:
        """Whether the text leaves the undisturbed run where plain transformers' two best scores nearly tie."""
        body, plain = self.cases[case], reference(self.model)
        with rpc.connect(
            self.gateway.status()["workers"][0]["address"], secret_file=self.gateway.secret_file
        ) as stub:
            request = rpc.request(
                body["prompt"], load.OUTPUT_TOKENS, seed=body["seed"], temperature=body["temperature"]
            )
            tokens = list(rpc.collect(stub.Generate(request)).token_ids)
        scores = plain.logits(body["prompt"] + tokens)[len(body["prompt"]) - 1 : -1]
        if body["temperature"]:
            draws = [
                SamplingMetadata(SamplingParams(seed=body["seed"]), 0, position)
                for position in range(len(tokens))
            ]
            scores = scores + Sampler(scores.shape[1], torch.device("cpu")).noise(draws)
        shared = len(os.path.commonprefix([text, self.expected[case]]))
        best = scores.topk(2)
        for position in itertools.takewhile(
            lambda p: len(plain.text(tokens[:p])) <= shared + 1, range(len(tokens))
        ):
            other = next(token for token in best.indices[position].tolist() if token != tokens[position])
            fork = plain.text([*tokens[:position], other])
            tied = best.values[position, 0] - best.values[position, 1] < NEAR_TIE
            if tied and (text.startswith(fork) or self.expected[case].startswith(fork)):
                return True
        return False

    async def run(self, seconds: float) -> bool:
        self.expected, before = await self.settle()
        deadline = time.monotonic() + seconds
        async with load.open_session() as session:
            clients = [self.client(session, deadline) for _ in range(CLIENTS)]
            await asyncio.gather(*clients, self.chaos("workers", deadline), self.chaos("nodes", deadline))
        _, after = await self.settle()
        ties = sum(self.is_near_tie(case, text) for case, text in self.different)
        self.counts.update({"streams lost": 0, "differences at a near-tie": ties})
        self.counts["other differences"] = len(self.different) - ties
        for name, count in sorted(self.counts.items()):
            print(f"{name}: {count}")
        for name, figure in before.items():
            print(f"{name}: {figure} before, {after[name]} after")
        # A peer may hold one more or one less connection to another.
        returned = all(
            after[name] <= before[name] * (1 if name == "processes" else MEMORY_SLACK) for name in before
        )
        return returned and not self.counts["streams lost"] and not self.counts["other differences"]


def _whole(status: dict, role: str) -> bool:
    ready = sum(worker["state"] == "ready" for worker in status["workers"])
    return ready == 2 if role == "workers" else sum(node["workers"] >= ready for node in status["nodes"]) == 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="petalgate-soak-")
    print(f"logs are in {folder}", file=sys.stderr)
    with Launcher(folder) as launcher:
        # A small prefix cache, so that it is as full before as after, and most prompts are not in it.
        gateway = launcher.up(model=load.MODEL, workers=2, nodes=2, replicas=2, prefix_cache=512)
        passed = asyncio.run(Soak(gateway, load.MODEL, args.seed).run(60 * args.minutes))
    sys.exit(0 if passed else "the soak failed")


if __name__ == "__main__":
    main()
