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

from petalgate.bench.child import ManagedProcess
from petalgate.bench.output import check_writable, log_line, progress_bar, write_results
from petalgate.bench.serve import load
from petalgate.bench.serve.client import LoadClient, RequestError, RequestResult
from petalgate.bench.serve.results import LevelResult, SweepResult, read_result, summarise, table
from petalgate.bench.settings import ServeSettings
from petalgate_common.errors import StartupError
from petalgate_common.file_limit import raise_file_limit

_REQUESTS_PER_CLIENT = 4
_RETRY_SECONDS = 0.25
# Not the URL, key or command, which may hold secrets: results get passed around.
_RECORDED_OPTIONS = {"endpoint", "rate", "prompt_words", "max_tokens", "temperature", "ignore_eos"}


def serve(settings: ServeSettings) -> None:
    check_writable(settings.output)
    earlier = [read_result(path) for path in settings.compare]
    if settings.plot:
        from petalgate.bench.serve.plot import check_plot_path, draw

        check_plot_path(settings.plot)
    raise_file_limit()
    with contextlib.ExitStack() as stack:
        tensorboard = None
        if settings.logdir and settings.tensorboard_port:
            from petalgate.bench.serve.tensorboard import tensorboard_server

            tensorboard = stack.enter_context(tensorboard_server(settings.logdir, settings.tensorboard_port))
            log_line(f"TensorBoard is at http://127.0.0.1:{settings.tensorboard_port}")
        sweep = _Sweep(settings)
        result = sweep.result
        try:
            sweep.run()
        finally:
            # The levels that ended are kept through Ctrl-C or the server's crash.
            if result.levels:
                write_results(table(result), result.model_dump_json(indent=1), settings.output)
                if settings.plot:
                    draw([*earlier, result], settings.plot)
        if tensorboard:
            _wait_for_ctrl_c(tensorboard)
    if failed := [level for level in result.levels if level.errors == level.requests]:
        raise StartupError(f"every request failed at concurrency {failed[0].concurrency}")


class _Sweep:
    """Runs the levels in order and adds each to `result`. It owns the server of --server-command."""

    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        seed = secrets.randbits(32) if settings.seed is None else settings.seed
        options = settings.model_dump(include=_RECORDED_OPTIONS) | {"seed": seed}
        self.result = SweepResult(label="", model="", load=options, levels=[])
        # Separate generators, so that the arrivals do not depend on the order in which replies end.
        self._prompts, self._arrivals = random.Random(seed), random.Random(f"arrivals {seed}")
        self._server: ManagedProcess | None = None

    def run(self) -> None:
        settings, command, writer = self._settings, self._settings.server_command, None
        with contextlib.ExitStack() as stack:
            if settings.logdir:
                from petalgate.bench.serve.tensorboard import TensorBoardWriter

                writer = TensorBoardWriter(settings.logdir, settings.label)
                stack.callback(writer.close)
                if not command:
                    log_line("CPU, memory and GPU use are recorded only with --server-command")
            if command:
                _require_free_port(settings.url)
                self._server = stack.enter_context(ManagedProcess("server", ["/bin/sh", "-c", command]))
                if writer:
                    stack.enter_context(writer.watching(self._server))
            uvloop.run(self._run_levels(writer.add_level if writer else lambda _: None))

    async def _run_levels(self, record: Callable[[LevelResult], None]) -> None:
        async with contextlib.aclosing(LoadClient(self._settings)) as client:
            await self._warm_up(client)
            self.result.model = client.model or ""
            self.result.label = self._settings.label or self.result.model
            for concurrency in self._settings.concurrency:
                level = await self._run_level(client, concurrency)
                self.result.levels.append(level)
                record(level)
                _log_level(level)
                if self._server:
                    self._server.require_running()

    async def _run_level(self, client: LoadClient, concurrency: int) -> LevelResult:
        requests = self._settings.num_requests or _REQUESTS_PER_CLIENT * concurrency
        with progress_bar() as progress:
            bar = progress.add_task(f"concurrency {concurrency}", total=requests)

            async def send(due: float) -> RequestResult:
                reply = await client.stream(load.prompt(self._settings.prompt_words, self._prompts), due)
                progress.advance(bar)
                return reply

            started = time.perf_counter()
            if rate := self._settings.rate:
                replies = await load.poisson(send, requests, concurrency, rate, self._arrivals)
            else:
                replies = await load.closed_loop(send, requests, concurrency)
            return summarise(replies, concurrency, time.perf_counter() - started)

    async def _warm_up(self, client: LoadClient) -> None:
        """A whole reply is the one sign of readiness that all servers share."""
        url, seconds, problem = self._settings.url, self._settings.startup_timeout, "it gave no answer"
        prompt = load.prompt(self._settings.prompt_words, self._prompts)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if self._server else None):
                while True:
                    try:
                        await client.find_model()
                        if failure := (await client.stream(prompt, time.perf_counter())).error:
                            raise failure
                        return
                    except RequestError as error:
                        if not (self._server and error.transient):
                            raise StartupError(f"{url} gave no reply: {error}") from error
                        problem = str(error)
                        self._server.require_running()
                    await asyncio.sleep(_RETRY_SECONDS)
        raise StartupError(f"{url} was not ready within --startup-timeout ({seconds:g} s): {problem}")


def _require_free_port(url: str) -> None:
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


def _log_level(level: LevelResult) -> None:
    log_line(f"concurrency {level.concurrency}: {level.tokens_per_second:,.1f} tokens/s")
    for message, count in sorted(level.error_messages.items(), key=lambda item: -item[1])[:3]:
        log_line(f"{count} failed: {message}")
    if not level.tokens_from_usage:
        log_line("the server reports no usage, so each event counts as one token")


def _wait_for_ctrl_c(tensorboard: ManagedProcess) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        log_line("the run is over; Ctrl-C stops TensorBoard")
        while True:
            tensorboard.require_running()
            time.sleep(_RETRY_SECONDS)
