"""The gateway with no model behind it: CPU per token, tokens per second, and memory per open stream."""

import asyncio
import functools
import statistics
import sys
from collections.abc import Iterator

import psutil
import uvloop

from benchmarks.peers import proxies
from benchmarks.peers.proxies import Server
from benchmarks.report import ROUNDS, Row, medians
from petalgate.bench.transport.readers import StreamCounts, open_session, per_second, read_http_stream
from petalgate.bench.transport.synthetic_worker import worker_command
from petalgate.bench.transport.token_schedule import TokenSchedule
from petalgate_common.errors import StartupError
from petalgate_common.file_limit import raise_file_limit
from tests.support.cluster import Launcher

PACED_STREAMS = 100
PACED_TOKENS = 120
UNPACED_STREAMS = 10
UNPACED_TOKENS = 1024
UNPACED_SECONDS = 1.5
OPEN_STREAMS = 2000
# At one a second: long enough that the first stream outlasts the opening of the last.
OPEN_TOKENS = 15


def run(launcher: Launcher) -> Iterator[Row]:
    if not proxies.BIN.exists():
        sys.exit("the peers are not installed: run this through make bench")
    raise_file_limit()
    # An upstream that is ahead of its reader sends several tokens at once, so both cases count.
    parts = [paced, *(functools.partial(unpaced, tokens_per_write=size) for size in (1, 16)), open_streams]
    for part in parts:
        with Launcher(launcher.folder) as own:
            yield from part(own)


def paced(launcher: Launcher) -> Iterator[Row]:
    schedule = TokenSchedule(tokens_per_second=20)
    servers = {
        "ours": _ours(launcher, schedule),
        "LiteLLM": proxies.litellm(launcher, proxies.upstream(launcher, schedule)),
    }

    def microseconds_per_token(server: Server) -> float:
        before = _cpu_seconds(server)
        _rates(server.url, PACED_STREAMS, PACED_TOKENS)
        return 1e6 * (_cpu_seconds(server) - before) / (PACED_STREAMS * PACED_TOKENS)

    for server in servers.values():
        _rates(server.url, PACED_STREAMS, 2)
    costs = medians({name: functools.partial(microseconds_per_token, s) for name, s in servers.items()})
    measure = f"gateway CPU per token in µs, {PACED_STREAMS} paced streams"
    yield Row(measure, costs["ours"], "LiteLLM", costs["LiteLLM"], at_most=0.1)


def unpaced(launcher: Launcher, tokens_per_write: int) -> Iterator[Row]:
    schedule = TokenSchedule(tokens_per_write=tokens_per_write)
    upstream = proxies.upstream(launcher, schedule)
    urls = [_ours(launcher, schedule).url, proxies.sglang_router(launcher, upstream).url]
    for url in urls:
        _rates(url, UNPACED_STREAMS, 64)
    rounds = [
        [_rates(url, UNPACED_STREAMS, UNPACED_TOKENS, UNPACED_SECONDS) for url in urls] for _ in range(ROUNDS)
    ]
    ours, peer = (
        StreamCounts(*map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)
    )
    # A peer that comes near this was held back by its upstream.
    alone = _rates(upstream, UNPACED_STREAMS, UNPACED_TOKENS, UNPACED_SECONDS)
    load = f"unpaced, {tokens_per_write} per upstream write"
    yield Row(f"gateway tokens/s, {load}", ours.tokens, "sglang-router", peer.tokens, at_least=0.7)
    yield Row(f"gateway events/s, {load}", ours.events, "sglang-router", peer.events)
    yield Row(f"tokens/s of sglang-router's upstream alone, {load}", alone.tokens)


def open_streams(launcher: Launcher) -> Iterator[Row]:
    server = _ours(launcher, TokenSchedule(tokens_per_second=1))
    gateway = psutil.Process(server.process.pid)
    _rates(server.url, 1, 1)
    idle_bytes = peak_bytes = gateway.memory_info().rss
    opened = 0

    def count_opened() -> None:
        nonlocal opened
        opened += 1

    async def stream(session) -> int:
        """How many streams had opened when this one ended whole; else zero."""
        try:
            await read_http_stream(session, server.url, OPEN_TOKENS, count_opened)
        except StartupError as error:
            failures.append(error)
            return 0
        return opened

    async def hold() -> list[int]:
        nonlocal peak_bytes
        async with open_session(timeout_seconds=60) as session:
            streams = asyncio.gather(*(stream(session) for _ in range(OPEN_STREAMS)))
            while not streams.done():
                peak_bytes = max(peak_bytes, gateway.memory_info().rss)
                await asyncio.wait([streams], timeout=0.1)
            return streams.result()

    failures: list[StartupError] = []
    finished = [count for count in uvloop.run(hold()) if count]
    if failures:
        print(f"  {len(failures)} streams failed, first: {failures[0]}", file=sys.stderr)
    at_once = min(finished, default=0)
    measure = f"of {OPEN_STREAMS:,} streams, open at once and finished"
    yield Row(measure, min(at_once, len(finished)), at_least=OPEN_STREAMS)
    yield Row("gateway KB per open stream", (peak_bytes - idle_bytes) / 1000 / max(at_once, 1), at_most=100)


def _ours(launcher: Launcher, schedule: TokenSchedule) -> Server:
    address = f"unix:{launcher.folder}/{schedule.tokens_per_second:g}-{schedule.tokens_per_write}.sock"
    launcher.run(worker_command(address, schedule), name="synthetic").wait_for_log("listening on")
    # A burst waits in the queue while its prompts are tokenized.
    gateway = launcher.gateway(worker=address, max_queued=OPEN_STREAMS)
    gateway.wait_until(lambda status: any(w["state"] == "ready" for w in status["workers"]), "the worker")
    return Server(gateway.url, gateway.process)


def _rates(url: str, streams: int, tokens: int, seconds: float = 0) -> StreamCounts:
    async def read() -> StreamCounts:
        async with open_session(timeout_seconds=60) as session:
            session.headers.update(proxies.HEADERS)
            return await per_second(lambda _: read_http_stream(session, url, tokens), streams, seconds)

    return uvloop.run(read())


def _cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.process.family())
