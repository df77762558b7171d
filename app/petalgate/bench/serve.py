"""`petalgate bench serve`: one sweep, from starting the server to the plot."""

import asyncio
import contextlib
import random
import secrets
import socket
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import uvloop

from petalgate.bench import load
from petalgate.bench.child import Child
from petalgate.bench.client import Client, Reply, RequestError
from petalgate.bench.output import check_writable, progress_bar, publish, say
from petalgate.bench.results import Level, Result, read_result, summarise, table
from petalgate.bench.settings import ServeSettings
from petalgate.descriptors import allow_many_connections
from petalgate_proto.process import StartupError

_REQUESTS_PER_CLIENT = 4
_RETRY_SECONDS = 0.25
# Not the URL, key or command, which may hold secrets: results get passed around.
_RECORDED = {"endpoint", "rate", "prompt_words", "max_tokens", "temperature", "ignore_eos"}


def serve(settings: ServeSettings) -> None:
    check_writable(settings.output)
    earlier = [read_result(path) for path in settings.compare]
    if settings.plot:
        from petalgate.bench.plot import check_plot_path, draw

        check_plot_path(settings.plot)
    allow_many_connections()
    with contextlib.ExitStack() as stack:
        viewer = None
        if settings.logdir and settings.tensorboard_port:
            from petalgate.bench.board import tensorboard_server

            viewer = stack.enter_context(tensorboard_server(settings.logdir, settings.tensorboard_port))
            say(f"TensorBoard is at http://127.0.0.1:{settings.tensorboard_port}")
        result = Result(label="", model="", load=settings.model_dump(include=_RECORDED), levels=[])
        try:
            _measure(settings, result)
        finally:
            # The levels that ended are kept through Ctrl-C or the server's crash.
            if result.levels:
                publish(table(result), result.model_dump_json(indent=1), settings.output)
                if settings.plot:
                    draw([*earlier, result], settings.plot)
        if viewer:
            _linger(viewer)
    if failed := [level for level in result.levels if level.errors == level.requests]:
        raise StartupError(f"every request failed at concurrency {failed[0].concurrency}")


def _measure(settings: ServeSettings, result: Result) -> None:
    with contextlib.ExitStack() as stack:
        board = server = None
        if settings.logdir:
            from petalgate.bench.board import Board

            board = stack.enter_context(contextlib.closing(Board(settings.logdir, settings.label)))
            if not settings.server_command:
                say("CPU, memory and GPU use are recorded only with --server-command")
        if settings.server_command:
            _require_vacant(settings.url)
            server = stack.enter_context(Child("server", ["/bin/sh", "-c", settings.server_command]))
            if board:
                stack.enter_context(board.watching(server))
        uvloop.run(_sweep(settings, server, result, board.add_level if board else lambda _: None))


async def _sweep(
    settings: ServeSettings, server: Child | None, result: Result, record: Callable[[Level], None]
) -> None:
    result.load["seed"] = seed = secrets.randbits(32) if settings.seed is None else settings.seed
    # Apart, so that the schedule does not depend on the order in which replies end.
    prompts, arrivals = random.Random(seed), random.Random(f"arrivals {seed}")
    async with contextlib.aclosing(Client(settings)) as client:
        await _warm_up(settings, client, server, load.prompt(settings.prompt_words, prompts))
        result.model = client.model or ""
        result.label = settings.label or result.model
        for concurrency in settings.concurrency:
            level = await _run_level(settings, client, concurrency, prompts, arrivals)
            result.levels.append(level)
            record(level)
            _comment_on(level)
            if server:
                server.require_running()


async def _run_level(
    settings: ServeSettings, client: Client, concurrency: int, prompts: random.Random, arrivals: random.Random
) -> Level:
    requests = settings.num_requests or _REQUESTS_PER_CLIENT * concurrency
    with progress_bar() as progress:
        bar = progress.add_task(f"concurrency {concurrency}", total=requests)

        async def send(due: float) -> Reply:
            reply = await client.stream(load.prompt(settings.prompt_words, prompts), due)
            progress.advance(bar)
            return reply

        started = time.perf_counter()
        if settings.rate:
            replies = await load.poisson(send, requests, concurrency, settings.rate, arrivals)
        else:
            replies = await load.closed_loop(send, requests, concurrency)
        return summarise(replies, concurrency, time.perf_counter() - started)


async def _warm_up(settings: ServeSettings, client: Client, server: Child | None, prompt: str) -> None:
    """A whole reply is the one sign of readiness that all servers share."""
    problem = "it gave no answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(settings.startup_timeout if server else None):
            while True:
                try:
                    await client.find_model()
                    if failure := (await client.stream(prompt, time.perf_counter())).error:
                        raise failure
                    return
                except RequestError as error:
                    if not (server and error.transient):
                        raise StartupError(f"{settings.url} gave no reply: {error}") from error
                    problem = str(error)
                    server.require_running()
                await asyncio.sleep(_RETRY_SECONDS)
    raise StartupError(
        f"{settings.url} was not ready within --startup-timeout ({settings.startup_timeout:g} s): {problem}"
    )


def _require_vacant(url: str) -> None:
    """Else the figures would be of a server other than the one that we start."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), timeout=2).close()
    except ValueError as error:
        raise StartupError(f"--url: {error}") from error
    except OSError:
        return
    raise StartupError(f"something already listens at {url}; stop it, or leave out --server-command")


def _comment_on(level: Level) -> None:
    say(f"concurrency {level.concurrency}: {level.tokens_per_second:,.1f} tokens/s")
    for message, count in sorted(level.error_messages.items(), key=lambda item: -item[1])[:3]:
        say(f"{count} failed: {message}")
    if not level.tokens_from_usage:
        say("the server reports no usage, so each event counts as one token")


def _linger(viewer: Child) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        say("the run is over; Ctrl-C stops TensorBoard")
        while True:
            viewer.require_running()
            time.sleep(_RETRY_SECONDS)
