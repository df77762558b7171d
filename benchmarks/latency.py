"""What the prefix cache, chunked prefill and speculation do for one client."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from tests.support.cluster import INSTRUMENTED, Gateway, Launcher

_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TASKS = [
    "How should I plan a first week of learning to swim?",
    "Summarise this in three sentences: The town council met on Tuesday to discuss the old mill. The roof has leaked "
    "for two winters, and the repair would cost more than the yearly budget for all public buildings. Some members "
    "want to sell the mill to a baker. Others want to ask the region for a grant. The council will vote in March.",
    "Rename total to result in this function, and reply with the code alone.\n\ndef mean_length(words):\n"
    "    total = 0\n    for word in words:\n        total += len(word)\n    if not words:\n        return 0\n"
    "    return total / len(words)",
]


def long_prompts(launcher: Launcher) -> Iterator[Row]:
    url = launcher.up(model=load.MODEL, workers=1, nodes=2).url
    rounds = [asyncio.run(_round(url)) for _ in range(ROUNDS)]
    cold, warm, idle, busy, usual, worst = map(statistics.median, zip(*rounds, strict=True))
    yield Row("s to a second turn's first token, after 1,500", warm, "cold", cold, at_most=0.1)
    yield Row("p99 gap in s while 2,000 tokens arrive", worst, "usual gap", usual, at_most=5)
    yield Row("s to that prompt's first token", busy, "idle swarm", idle, at_most=2)


async def _round(url: str) -> tuple[float, ...]:
    async with load.open_session() as session:
        first = load.prompt(1500)
        cold = await load.first_token_seconds(session, url, first)
        warm = await load.first_token_seconds(session, url, first + load.prompt(16))
        idle = await load.first_token_seconds(session, url, load.prompt(2000))

        reply = load.Reply()
        decoding = asyncio.create_task(
            load.stream(session, url, load.body(load.prompt(), max_tokens=1000), reply)
        )
        while not decoding.done() and len(reply.times) < 32:
            await asyncio.wait([decoding], timeout=0.01)
        before = len(reply.times)
        busy = await load.first_token_seconds(session, url, load.prompt(2000))
        decoding.cancel()
        await asyncio.gather(decoding, return_exceptions=True)
    gaps = [later - earlier for earlier, later in itertools.pairwise(reply.times)]
    worst = statistics.quantiles(gaps[before - 1 :], n=100, method="inclusive")[-1]
    return cold, warm, idle, busy, statistics.median(gaps[: before - 1]), worst


def slow_link(launcher: Launcher) -> Iterator[Row]:
    """Three workers take turns on two nodes that answer 100 ms late, as 50 ms each way would make them."""
    shared = {"model": _LARGER, "peer_dir": launcher.folder / "peers"}
    for blocks in ("0:16", "16:32"):
        launcher.role("node", blocks=blocks, program=INSTRUMENTED, env={"LINK_DELAY": "0.1"}, **shared)
    gateways = {}
    for name, options in {
        "plain": {"speculate": 0},
        "lookup": {},
        "draft": {"draft_model": load.STANDARD_MODEL},
    }.items():
        gateways[name] = launcher.gateway()
        launcher.role(
            "worker", addr="127.0.0.1:0", gateway=gateways[name].url, prefix_cache=0, **shared, **options
        )
    for gateway in gateways.values():
        gateway.wait_whole(workers=1, nodes=2)
    texts = set()

    def rate(gateway: Gateway) -> float:
        started, options = time.perf_counter(), {"temperature": 0, "max_tokens": 48}
        replies = [
            gateway.complete(messages=[{"role": "user", "content": task}], **options) for task in _TASKS
        ]
        texts.add(tuple(reply["choices"][0]["message"]["content"] for reply in replies))
        return sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - started)

    rates = medians({name: partial(rate, gateway) for name, gateway in gateways.items()})
    assert len(texts) == 1, "speculation changed the text"
    yield Row(
        "tokens/s on a slow link, 135M drafting for 360M",
        rates["draft"],
        "without speculation",
        rates["plain"],
        at_least=2,
    )
    yield Row(
        "tokens/s on a slow link, default speculation",
        rates["lookup"],
        "without speculation",
        rates["plain"],
        at_least=0.95,
    )
