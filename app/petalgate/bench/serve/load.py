"""The requests of one level of a sweep: what they ask, and when."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from petalgate.bench.serve.client import RequestResult

# Common enough to be one token each in the usual vocabularies.
_WORDS = """
air answer area art back bird book box boy car case child city class color day door earth end eye face fact
family field fire fish food form friend game girl group hand head heart home horse hour house idea land law
life light line list man map mind money month moon music name night number order page paper part place plan
point power problem river road rock room school sea ship side song sound star state story street sun table
team time town tree voice water way week wind word work world year
""".split()  # noqa: SIM905

Send = Callable[[float], Awaitable[RequestResult]]


def prompt(words: int, source: random.Random) -> str:
    return " ".join(source.choices(_WORDS, k=words))


async def closed_loop(send: Send, requests: int, concurrency: int) -> list[RequestResult]:
    """Each client sends its next request when its last one ends."""
    remaining = iter(range(requests))

    async def client() -> list[RequestResult]:
        return [await send(time.perf_counter()) for _ in remaining]

    clients = await asyncio.gather(*(client() for _ in range(concurrency)))
    return [reply for replies in clients for reply in replies]


async def poisson(
    send: Send, requests: int, concurrency: int, rate: float, source: random.Random
) -> list[RequestResult]:
    """Requests fall due on a schedule that a slow server cannot delay."""
    slots = asyncio.Semaphore(concurrency)

    async def arrive(due: float) -> RequestResult:
        async with slots:
            # A timer can fire a little early.
            return await send(min(due, time.perf_counter()))

    tasks = []
    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for _ in range(requests):
            await asyncio.sleep(max(due - time.perf_counter(), 0))
            tasks.append(group.create_task(arrive(due)))
            due += source.expovariate(rate)
    return [task.result() for task in tasks]
