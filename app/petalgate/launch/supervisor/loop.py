"""Runs children until a stop or a failure, and stops them in an order that lets streams finish."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from petalgate.launch.supervisor.child import EXIT_SECONDS, SupervisedProcess
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.async_tasks import race
from petalgate_common.process import Shutdown

STOPPING = "stopping; a second Ctrl-C cuts running streams short"


@dataclass
class StopRequest:
    requested: asyncio.Event = field(default_factory=asyncio.Event)
    # Ends the grace period.
    forced: asyncio.Event = field(default_factory=asyncio.Event)
    # Whether workers and nodes may still have streams, and so get the grace period.
    drain: bool = True


def stop_on_signals() -> StopRequest:
    shutdown = Shutdown()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, shutdown.requested.set)
    return StopRequest(shutdown.requested, shutdown.forced)


async def supervise(
    children: Sequence[SupervisedProcess],
    watch: Callable[[asyncio.Event], Awaitable[None]],
    grace_seconds: float,
    log: LogMux,
    request: StopRequest | None = None,
) -> bool:
    """Returns true after the `request`, by default a signal, and false if `watch` returned.

    `watch` sets its event once all children have served. Until then, a child's `StartupError` stops them all.
    """
    shutdown = request or stop_on_signals()
    started = asyncio.Event()
    tasks = {child: asyncio.create_task(child.supervise(started.is_set)) for child in children}

    async def stop(roles: set[str], grace_seconds: float) -> None:
        if chosen := {child: task for child, task in tasks.items() if child.role in roles}:
            for child in chosen:
                child.stop()
            exited = asyncio.wait(chosen.values(), timeout=grace_seconds + EXIT_SECONDS)
            await race(exited, shutdown.forced.wait())

    try:
        gave_up = [asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)] if tasks else []
        await race(shutdown.requested.wait(), *gave_up, watch(started))
        has_gateway = any(child.role == "gateway" for child in children)
        if shutdown.requested.is_set() and has_gateway:
            log.info(STOPPING)
        if started.is_set() and (has_gateway or not shutdown.drain):
            # The gateway first, so that its streams can finish on the others.
            await stop({"gateway"}, grace_seconds)
            await stop({"worker", "node"}, 0)
        elif started.is_set():
            await stop({"worker"}, grace_seconds)
            await stop({"node"}, grace_seconds)
    finally:
        for child in children:
            child.kill()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
    for task in tasks.values():
        task.result()
    return shutdown.requested.is_set()
