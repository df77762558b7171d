"""`petalgate bench transport`: what streaming costs when there is no model."""

import asyncio
import json
import statistics
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import uvloop
from rich import box
from rich.table import Column, Table

from petalgate.bench.child import POLL_SECONDS, ManagedProcess
from petalgate.bench.output import check_writable, progress_bar, write_results
from petalgate.bench.settings import MAX_STREAMS, TransportSettings
from petalgate.bench.transport import readers
from petalgate.bench.transport.readers import StreamCounts, per_second
from petalgate.bench.transport.synthetic_worker import worker_command
from petalgate.bench.transport.token_schedule import TokenSchedule
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.errors import StartupError
from petalgate_common.file_limit import raise_file_limit
from petalgate_common.roles import role_command, role_environment
from petalgate_common.rpc.channel_options import CHANNEL_OPTIONS
from petalgate_common.security.runtime_dir import runtime_subfolder
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub

# By path and figure, the value of each trial.
_Trials = dict[str, dict[str, list[float]]]

_CONNECT_SECONDS = 30
_TITLES = {"grpc": "gRPC alone", "gateway": "through the gateway"}


def transport(settings: TransportSettings) -> None:
    check_writable(settings.output)
    raise_file_limit()
    with ExitStack() as stack:
        folder = stack.enter_context(runtime_subfolder())
        addresses = _start_workers(settings, folder, stack)
        options = GatewaySettings(port=0, worker=addresses, max_queued=MAX_STREAMS, data_dir=folder, grace=0)
        gateway = ManagedProcess("gateway", role_command("gateway"), role_environment(options), quiet=True)
        url = stack.enter_context(gateway).wait_for_word_after("listening on ")
        trials = uvloop.run(_run_trials(settings, addresses, url))
    paths = {path: {figure: _summary(each) for figure, each in own.items()} for path, own in trials.items()}
    document = {"settings": settings.model_dump(exclude={"output"}), **paths}
    write_results(_table(paths), json.dumps(document, indent=1), settings.output)


def _start_workers(settings: TransportSettings, folder: Path, stack: ExitStack) -> tuple[str, ...]:
    workers = []
    for index in range(settings.num_replicas):
        address = f"unix:{folder}/worker-{index}.sock" if settings.socket_type == "uds" else "127.0.0.1:0"
        command = worker_command(address, TokenSchedule(), settings.io_mode)
        workers.append(stack.enter_context(ManagedProcess(f"worker-{index}", command, quiet=True)))
    return tuple(worker.wait_for_word_after("listening on ") for worker in workers)


async def _run_trials(settings: TransportSettings, addresses: tuple[str, ...], url: str) -> _Trials:
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(readers.open_session())
        await _wait_for_workers(session, url, len(addresses))
        channels = [grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) for address in addresses]
        stubs = [WorkerStub(await stack.enter_async_context(channel)) for channel in channels]
        tokens = settings.tokens_per_request
        paths: dict[str, Callable[[int], Awaitable[StreamCounts]]] = {
            "grpc": lambda index: readers.read_grpc_stream(stubs[index % len(stubs)], tokens),
            "gateway": lambda _: readers.read_http_stream(session, url, tokens),
        }
        trials: _Trials = {path: {"tokens_per_second": [], "events_per_second": []} for path in paths}
        with progress_bar() as progress:
            bar = progress.add_task("trials", total=settings.num_trials * len(paths))
            # One batch that does not count opens the connections.
            for read in paths.values():
                await per_second(read, settings.batch_size, 0)
            # The paths take turns, so that a slow minute on the machine falls on both.
            for _ in range(settings.num_trials):
                for path, read in paths.items():
                    rates = await per_second(read, settings.batch_size, settings.trial_runtime)
                    trials[path]["tokens_per_second"].append(rates.tokens)
                    trials[path]["events_per_second"].append(rates.events)
                    progress.advance(bar)
        return trials


async def _wait_for_workers(session: aiohttp.ClientSession, url: str, count: int) -> None:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            while True:
                async with session.get(f"{url}/admin/status", raise_for_status=True) as response:
                    workers = (await response.json())["workers"]
                if sum(worker["state"] == "ready" for worker in workers) == count:
                    return
                await asyncio.sleep(POLL_SECONDS)
    except (aiohttp.ClientError, OSError) as error:
        raise StartupError(f"the gateway did not reach its workers: {str(error) or 'timed out'}") from error


def _summary(trials: list[float]) -> dict[str, Any]:
    deviation = statistics.stdev(trials) if len(trials) > 1 else 0.0
    return {"mean": statistics.mean(trials), "stdev": deviation, "trials": trials}


def _table(paths: dict[str, dict[str, Any]]) -> Table:
    columns = [Column(header, justify="right") for header in ("tokens/s", "events/s")]
    rows = Table("path", *columns, box=box.SIMPLE_HEAD)
    for path, summary in paths.items():
        rows.add_row(_TITLES[path], *(f"{s['mean']:,.0f} ± {s['stdev']:,.0f}" for s in summary.values()))
    return rows
