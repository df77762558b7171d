"""`petalgate bench transport`: what streaming costs when there is no model."""

import asyncio
import contextlib
import json
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import uvloop
from rich import box
from rich.table import Column, Table

from petalgate.bench.child import POLL_SECONDS, Child
from petalgate.bench.drain import Tally, drain_grpc, drain_http, open_session, per_second
from petalgate.bench.output import check_writable, progress_bar, publish
from petalgate.bench.pace import Pace
from petalgate.bench.settings import MAX_STREAMS, TransportSettings
from petalgate.bench.synthetic import worker_command
from petalgate.descriptors import allow_many_connections
from petalgate.launch.roles import role_command, role_environment
from petalgate_proto.process import StartupError
from petalgate_proto.settings import GatewaySettings
from petalgate_proto.transport import CHANNEL_OPTIONS
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub

_CONNECT_SECONDS = 30
_TITLES = {"grpc": "gRPC alone", "gateway": "through the gateway"}


def transport(settings: TransportSettings) -> None:
    check_writable(settings.output)
    allow_many_connections()
    with contextlib.ExitStack() as stack:
        # Not $TMPDIR, which can be too long for a socket's path.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="petalgate-", dir="/tmp")))
        addresses = _start_workers(settings, scratch, stack)
        options = GatewaySettings(port=0, worker=addresses, max_queued=MAX_STREAMS, data_dir=scratch, grace=0)
        gateway = stack.enter_context(
            Child("gateway", role_command("gateway"), role_environment(options), quiet=True)
        )
        trials = uvloop.run(_run_trials(settings, addresses, gateway.wait_for_word_after("listening on ")))
    paths = {path: _summary(rates) for path, rates in trials.items()}
    document = {"settings": settings.model_dump(exclude={"output"}), **paths}
    publish(_table(paths), json.dumps(document, indent=1), settings.output)


def _start_workers(
    settings: TransportSettings, scratch: Path, stack: contextlib.ExitStack
) -> tuple[str, ...]:
    workers = []
    for index in range(settings.num_replicas):
        address = f"unix:{scratch}/worker-{index}.sock" if settings.socket_type == "uds" else "127.0.0.1:0"
        command = worker_command(address, Pace(), settings.io_mode)
        workers.append(stack.enter_context(Child(f"worker-{index}", command, quiet=True)))
    return tuple(worker.wait_for_word_after("listening on ") for worker in workers)


async def _run_trials(
    settings: TransportSettings, addresses: tuple[str, ...], url: str
) -> dict[str, list[Tally]]:
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        await _wait_for_workers(session, url, len(addresses))
        channels = [grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) for address in addresses]
        stubs = [WorkerStub(await stack.enter_async_context(channel)) for channel in channels]
        paths: dict[str, Callable[[int], Awaitable[Tally]]] = {
            "grpc": lambda place: drain_grpc(stubs[place % len(stubs)], settings.tokens_per_request),
            "gateway": lambda _: drain_http(session, url, settings.tokens_per_request),
        }
        trials: dict[str, list[Tally]] = {path: [] for path in paths}
        with progress_bar() as progress:
            bar = progress.add_task("trials", total=settings.num_trials * len(paths))
            # One batch that does not count opens the connections.
            for drain in paths.values():
                await per_second(drain, settings.batch_size, 0)
            # The paths take turns, so that a slow minute on the machine falls on both.
            for _ in range(settings.num_trials):
                for path, drain in paths.items():
                    trials[path].append(await per_second(drain, settings.batch_size, settings.trial_runtime))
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


def _summary(rates: list[Tally]) -> dict[str, Any]:
    def spread(values: list[float]) -> dict[str, Any]:
        deviation = statistics.stdev(values) if len(values) > 1 else 0.0
        return {"mean": statistics.mean(values), "stdev": deviation, "trials": values}

    return {
        "tokens_per_second": spread([rate.tokens for rate in rates]),
        "events_per_second": spread([rate.events for rate in rates]),
    }


def _table(paths: dict[str, dict[str, Any]]) -> Table:
    columns = [Column(header, justify="right") for header in ("tokens/s", "events/s")]
    rows = Table("path", *columns, box=box.SIMPLE_HEAD)
    for path, summary in paths.items():
        rows.add_row(_TITLES[path], *(f"{s['mean']:,.0f} ± {s['stdev']:,.0f}" for s in summary.values()))
    return rows
