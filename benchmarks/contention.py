"""What one request, one key or one lost process costs the others. Each figure is a ratio within one run."""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Iterator

import aiohttp
import psutil
import uvloop

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from petalgate.bench.transport.readers import open_session, read_http_stream
from petalgate.bench.transport.synthetic_worker import worker_command
from petalgate.bench.transport.token_schedule import TokenSchedule
from tests.support.cluster import Gateway, Launcher
from tests.support.models import Zoo
from tests.support.postgres import Postgres
from tests.support.processes import wait_for

_PREFILL_TOKENS = 6000
_BATCH, _FLOOD, _LIGHT_REQUESTS = 16, 96, 12
_CONVERSATION_TOKENS, _CONTEXT_LENGTH = 18_000, 32_768
_REPLAYED_TOKENS = 4000
_KEY_CLIENTS, _KEY_SECONDS = 32, 2

_random = random.Random(0)


def short_chat(launcher: Launcher) -> Iterator[Row]:
    """Three chats, spread over one prefill. The peer is the same prefill alone."""
    url = launcher.up(model=load.MODEL, workers=1, nodes=2).url

    async def chat(session: aiohttp.ClientSession, delay_seconds: float = 0) -> tuple[float, float]:
        await asyncio.sleep(delay_seconds)
        started = time.perf_counter()
        messages = [{"role": "user", "content": f"What is {_random.randrange(10**6)} and one?"}]
        await _chat(session, url, messages)
        return started, time.perf_counter() - started

    async def run() -> tuple[float, float]:
        async with load.open_session() as session:
            await chat(session)
            alone = await load.first_token_seconds(session, url, load.prompt(_PREFILL_TOKENS))
            started = time.perf_counter()
            beside, *chats = await asyncio.gather(
                load.first_token_seconds(session, url, load.prompt(_PREFILL_TOKENS)),
                *(chat(session, alone * share) for share in (0.1, 0.35, 0.6)),
            )
        waits = [seconds for sent, seconds in chats if sent < started + beside]
        print(f"  prefill {alone:.3g} alone, {beside:.3g} beside chats of {waits}", file=sys.stderr)
        return statistics.median(waits), alone

    wait, prefill = asyncio.run(run())
    measure = f"s to a short chat's first token during a {_PREFILL_TOKENS:,}-token prefill"
    yield Row(measure, wait, "that prefill", prefill, at_most=0.15)


def flood(launcher: Launcher) -> Iterator[Row]:
    """The heavy key has as many clients as the batch has places, and then many more."""
    heavy, light = (launcher.keys("create", name).split()[-1] for name in ("heavy", "light"))
    url = launcher.up(model=load.MODEL, workers=1, nodes=2, max_active=_BATCH).url

    async def keep_asking(session: aiohttp.ClientSession, finished: list[int]) -> None:
        while True:
            # Replies of one length would end together, and the wait for a place would depend on the moment.
            request = load.body(load.prompt(), max_tokens=_random.randint(16, 48))
            try:
                finished.append((await load.stream(session, url, request)).tokens)
            except RuntimeError as error:
                if not str(error).startswith("429"):
                    raise

    async def mean_wait(clients: int) -> float:
        finished: list[int] = []
        waits = []
        async with (
            load.open_session(heavy) as own,
            load.open_session(light) as other,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(keep_asking(own, finished)) for _ in range(clients)]
            while len(finished) < _BATCH // 2:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            for _ in range(_LIGHT_REQUESTS):
                await asyncio.sleep(_random.uniform(0.1, 0.5))
                waits.append(await load.first_token_seconds(other, url, load.prompt()))
            for task in tasks:
                task.cancel()
        print(f"  beside {clients} clients: {[round(wait, 2) for wait in waits]}", file=sys.stderr)
        return statistics.fmean(waits)

    full, flooded = (asyncio.run(mean_wait(clients)) for clients in (_BATCH, _BATCH + _FLOOD))
    measure = f"s to a light key's first token, while another key has {_FLOOD} requests queued"
    yield Row(measure, flooded, "beside a full batch", full, at_most=3)


def second_turn(launcher: Launcher) -> Iterator[Row]:
    shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
    model = Zoo(launcher.folder).get(max_position_embeddings=_CONTEXT_LENGTH, **shape)
    url = launcher.up(model=model, workers=1, nodes=2).url

    async def turns() -> list[float]:
        # This tokenizer makes a token of each digit.
        messages = [
            {"role": "user", "content": "".join(_random.choices("0123456789", k=_CONVERSATION_TOKENS))}
        ]
        seconds = []
        async with load.open_session() as session:
            for _ in range(2):
                started = time.perf_counter()
                reply = await _chat(session, url, messages)
                seconds.append(time.perf_counter() - started)
                print(f"  {seconds[-1]:.3g} s, {reply['usage']}", file=sys.stderr)
                messages += [
                    {"role": "assistant", "content": "Noted."},
                    {"role": "user", "content": "Go on."},
                ]
        return seconds

    cold, warm = map(statistics.median, zip(*(asyncio.run(turns()) for _ in range(ROUNDS)), strict=True))
    measure = f"s to the second turn's first token, {_CONVERSATION_TOKENS:,}-token conversation"
    yield Row(measure, warm, "cold", cold, at_most=0.05)


def span_replay(launcher: Launcher) -> Iterator[Row]:
    """Each span has a spare. With --replay-memory 0, every span computes the tokens again."""
    for replay_memory, note, target in [(None, "", 0.5), ("0", ", with --replay-memory 0", None)]:
        with Launcher(launcher.folder, launcher.device, launcher.dtype) as own:
            gateway = own.up(model=load.MODEL, workers=1, nodes=3, replicas=2, replay_memory=replay_memory)
            gateway.wait_whole(workers=1, nodes=6)
            pause, prefill = asyncio.run(_pause_and_prefill(gateway))
        measure = f"pause in s when one of three spans dies after {_REPLAYED_TOKENS:,} tokens{note}"
        yield Row(measure, pause, "the prefill", prefill, at_most=target)


async def _pause_and_prefill(gateway: Gateway) -> tuple[float, float]:
    reply = load.Reply()
    async with load.open_session() as session:
        await load.first_token_seconds(session, gateway.url, load.prompt())
        await asyncio.to_thread(gateway.wait_idle)
        started = time.perf_counter()
        request = load.body(load.prompt(_REPLAYED_TOKENS))
        stream = asyncio.create_task(load.stream(session, gateway.url, request, reply))
        while not stream.done() and len(reply.times) < 8:
            await asyncio.wait([stream], timeout=0.01)
        _, middle, _ = sorted((n["blocks"], n["pid"]) for n in gateway.status()["nodes"] if n["active"])
        os.kill(middle[1], signal.SIGKILL)
        before = len(reply.times)
        await stream
    assert reply.tokens == load.OUTPUT_TOKENS
    return max(b - a for a, b in itertools.pairwise(reply.times[before - 1 :])), reply.times[0] - started


def gateway_restart(launcher: Launcher) -> Iterator[Row]:
    """Ten new requests a second, from the signal until the old gateway has ended and the next has answered."""
    gateway = launcher.up(model=load.MODEL, workers=1, nodes=0, grace=5)

    async def ask(session: aiohttp.ClientSession) -> float | None:
        """None if it was refused."""
        with contextlib.suppress(RuntimeError, aiohttp.ClientError):
            return await load.first_token_seconds(session, gateway.url, load.prompt(4))
        return None

    async def restart(number: signal.Signals) -> list[float | None]:
        (old,) = [p for p in gateway.process.family() if "petalgate.server.main" in p.cmdline()]
        async with load.open_session() as session:
            # This stream keeps a draining gateway for its whole grace period.
            request = load.body(load.prompt(), max_tokens=4000)
            async with session.post(f"{gateway.url}/v1/completions", json=request) as holding:
                await holding.content.readline()
                old.send_signal(number)
                asked, later = [], []
                while not any(task.done() and task.result() for task in later):
                    await asyncio.sleep(0.1)
                    asked.append(asyncio.create_task(ask(session)))
                    later += [] if psutil.pid_exists(old.pid) else asked[-1:]
                return await asyncio.gather(*asked)

    for number in (signal.SIGKILL, signal.SIGTERM):
        waits = asyncio.run(restart(number))
        event = f"while `up` restarts its gateway after {number.name}"
        yield Row(f"requests refused {event}", waits.count(None), "sent", len(waits), at_most=0)
        yield Row(f"longest wait in s {event}", max(filter(None, waits)))


def keyed_requests(launcher: Launcher) -> Iterator[Row]:
    """One-token chats with no model behind the gateway, so that the key is as large a share as it can be."""
    address = f"unix:{launcher.folder}/worker.sock"
    launcher.run(worker_command(address, TokenSchedule()), name="synthetic").wait_for_log("listening on")
    unreachable = dict.fromkeys(("requests_per_minute", "tokens_per_minute", "max_concurrent"), 10**9)
    limits = {"a key": {}, "a key that has limits": unreachable}
    contenders: dict[str, dict] = {kind: {} for kind in limits}
    with Postgres(fsync=True) as postgres, Launcher(launcher.folder) as own:
        for name, env in {
            "SQLite": {},
            "PostgreSQL": {"PETALGATE_DATABASE": postgres.new_database()},
        }.items():
            keys = {
                kind: own.keys("create", f"key-{index}", env=env, **given).split()[-1]
                for index, (kind, given) in enumerate(limits.items())
            }
            gateway = own.gateway(worker=address, env=env)
            wait_for(lambda g=gateway: g.http.get("/readyz").is_success, "the worker")
            for kind, key in keys.items():
                contenders[kind][name] = functools.partial(_requests_per_second, gateway.url, key)
        for kind, both in contenders.items():
            for warm_up in both.values():
                warm_up(0.3)
            rates = medians(both)
            measure = f"requests/s with {kind}, on PostgreSQL"
            yield Row(measure, rates["PostgreSQL"], "SQLite", rates["SQLite"], at_least=0.8)
            rates = medians({name: functools.partial(run, clients=1) for name, run in both.items()})
            yield Row(f"{measure}, from one client", rates["PostgreSQL"], "SQLite", rates["SQLite"])


def _requests_per_second(
    url: str, key: str, seconds: float = _KEY_SECONDS, clients: int = _KEY_CLIENTS
) -> float:
    async def run() -> float:
        async with open_session(timeout_seconds=60) as session:
            session.headers["Authorization"] = f"Bearer {key}"
            started = time.perf_counter()

            async def client() -> int:
                count = 0
                while time.perf_counter() - started < seconds:
                    await read_http_stream(session, url, 1)
                    count += 1
                return count

            counts = await asyncio.gather(*(client() for _ in range(clients)))
            return sum(counts) / (time.perf_counter() - started)

    return uvloop.run(run())


async def _chat(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> dict:
    """A reply of one token."""
    request = {"messages": messages, "max_tokens": 1}
    async with session.post(f"{url}/v1/chat/completions", json=request, raise_for_status=True) as response:
        return await response.json()
