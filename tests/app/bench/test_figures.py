import asyncio
import random

import pytest

from petalgate.bench.serve import load
from petalgate.bench.serve.client import RequestError, RequestResult
from petalgate.bench.serve.results import summarise


def test_a_level_counts_whole_replies_only():
    replies = [
        RequestResult(0, [1, 1.25, 2], 6),
        RequestResult(1, [4], 4),
        RequestResult(0, [9, 99], 50, RequestError("cut")),
    ]
    level = summarise(replies, concurrency=2, seconds=5)
    assert (level.tokens_per_second, level.events_per_second) == (2, 0.8)
    assert (level.requests, level.errors, level.error_messages) == (3, 1, {"cut": 1})
    assert level.first_token_ms.model_dump() == pytest.approx({"p50": 2000, "p95": 2900, "p99": 2980})
    assert level.between_tokens_ms.p50 == 500


def test_without_usage_events_stand_for_tokens():
    level = summarise([RequestResult(0, [1])], concurrency=1, seconds=1)
    assert (level.tokens, level.tokens_from_usage, level.between_tokens_ms) == (1, False, None)


@pytest.mark.parametrize("rate", [None, 1e9])
async def test_a_load_fills_its_concurrency_and_no_more(rate):
    running, seen, full = set(), [], asyncio.Event()

    async def send(due):
        running.add(mine := object())
        seen.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(mine)
        return RequestResult(due)

    replies = await (
        load.poisson(send, 10, 3, rate, random.Random(0)) if rate else load.closed_loop(send, 10, 3)
    )
    assert (len(replies), max(seen)) == (10, 3)
