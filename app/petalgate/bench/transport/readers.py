"""Readers of synthetic streams. They only count, so that they are not what gets measured."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import aiohttp
import grpc

from petalgate.bench.pace import MARK, MODEL
from petalgate_proto.process import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub

STREAM_TIMEOUT_SECONDS = 600


class Tally(NamedTuple):
    tokens: float
    # SSE events or gRPC messages, with the few of each stream that carry no token.
    events: float


def open_session(timeout_seconds: float = STREAM_TIMEOUT_SECONDS) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=timeout_seconds)
    )


async def drain_http(
    session: aiohttp.ClientSession, url: str, tokens: int, on_open: Callable[[], None] = lambda: None
) -> Tally:
    messages = [{"role": "user", "content": "Go on."}]
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
    mark, marks, line_ends = MARK.encode(), 0, 0
    try:
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if response.status != 200:
                raise StartupError(f"{url} answered {response.status}: {await response.text()}")
            on_open()
            async for data in response.content.iter_any():
                marks += data.count(mark)
                line_ends += data.count(b"\n")
    except (aiohttp.ClientError, OSError) as error:
        raise StartupError(f"a stream from {url} failed: {str(error) or type(error).__name__}") from error
    return _whole(Tally(marks, line_ends // 2), tokens)


async def drain_grpc(stub: "WorkerStub", tokens: int) -> Tally:
    request = pb.GenerateRequest(prompts=[pb.Prompt(token_ids=[1000], max_tokens=tokens)])
    received = messages = 0
    try:
        async for response in stub.Generate(request, timeout=STREAM_TIMEOUT_SECONDS):  # type: ignore[attr-defined]
            messages += 1
            for delta in response.deltas:
                received += len(delta.token_ids)
    except grpc.aio.AioRpcError as error:
        raise StartupError(f"a gRPC stream failed: {error.details() or error.code().name}") from error
    return _whole(Tally(received, messages), tokens)


async def per_second(drain: Callable[[int], Awaitable[Tally]], streams: int, seconds: float) -> Tally:
    """Reads batches of `streams` until `seconds` have passed, and at least one. `drain` gets its place."""
    started = time.perf_counter()
    tallies: list[Tally] = []
    while not tallies or time.perf_counter() - started < seconds:
        tallies += await asyncio.gather(*map(drain, range(streams)))
    elapsed = time.perf_counter() - started
    return Tally(*(sum(counts) / elapsed for counts in zip(*tallies, strict=True)))


def _whole(tally: Tally, tokens: int) -> Tally:
    if tally.tokens != tokens:
        raise StartupError(f"a stream brought {tally.tokens} tokens of {tokens}")
    return tally
