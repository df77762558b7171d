"""Readers of synthetic streams. They only count, so that they are not what gets measured."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import aiohttp
import grpc

from petalgate.bench.transport.token_schedule import MODEL, TOKEN_MARKER
from petalgate_common.errors import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub

STREAM_TIMEOUT_SECONDS = 600


class StreamCounts(NamedTuple):
    tokens: float
    # SSE events or gRPC messages, with the few of each stream that carry no token.
    events: float


def open_session(timeout_seconds: float = STREAM_TIMEOUT_SECONDS) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=timeout_seconds)
    )


async def read_http_stream(
    session: aiohttp.ClientSession, url: str, tokens: int, on_open: Callable[[], None] = lambda: None
) -> StreamCounts:
    messages = [{"role": "user", "content": "Go on."}]
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
    mark, marks, line_ends = TOKEN_MARKER.encode(), 0, 0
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
    return _require_all(StreamCounts(marks, line_ends // 2), tokens)


async def read_grpc_stream(stub: "WorkerStub", tokens: int) -> StreamCounts:
    request = pb.GenerateRequest(prompts=[pb.Prompt(token_ids=[1000], max_tokens=tokens)])
    received = messages = 0
    try:
        async for response in stub.Generate(request, timeout=STREAM_TIMEOUT_SECONDS):  # type: ignore[attr-defined]
            messages += 1
            for delta in response.deltas:
                received += len(delta.token_ids)
    except grpc.aio.AioRpcError as error:
        raise StartupError(f"a gRPC stream failed: {error.details() or error.code().name}") from error
    return _require_all(StreamCounts(received, messages), tokens)


async def per_second(
    read: Callable[[int], Awaitable[StreamCounts]], streams: int, seconds: float
) -> StreamCounts:
    """Reads batches of `streams` until `seconds` have passed, and at least one. `read` gets a stream's index."""
    started = time.perf_counter()
    counts: list[StreamCounts] = []
    while not counts or time.perf_counter() - started < seconds:
        counts += await asyncio.gather(*map(read, range(streams)))
    elapsed = time.perf_counter() - started
    return StreamCounts(*(sum(column) / elapsed for column in zip(*counts, strict=True)))


def _require_all(counts: StreamCounts, tokens: int) -> StreamCounts:
    if counts.tokens != tokens:
        raise StartupError(f"a stream brought {counts.tokens} tokens of {tokens}")
    return counts
