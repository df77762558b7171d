"""Runs a machine's children until a signal or a failure, and stops them in an order that lets streams finish."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence

from petalgate.launch.supervisor.child import EXIT_SECONDS, SupervisedProcess
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.async_tasks import race
from petalgate_common.process import Shutdown


async def supervise(
    children: Sequence[SupervisedProcess],
    watch: Callable[[asyncio.Event], Awaitable[None]],
    grace_seconds: float,
    log: LogMux,
) -> bool:
    """Returns true after a signal, and false if `watch` returned.

    `watch` sets its event once all children have served. Until then, a child's `StartupError` stops them all.
    """
    shutdown = Shutdown()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, shutdown.requested.set)
    started = asyncio.Event()
    tasks = {child: asyncio.create_task(child.supervise(started.is_set)) for child in children}

    async def stop(roles: set[str], grace_seconds: float) -> None:
        if chosen := {child: task for child, task in tasks.items() if child.role in roles}:
            for child in chosen:
                child.stop()
            exited = asyncio.wait(chosen.values(), timeout=grace_seconds + EXIT_SECONDS)
            await race(exited, shutdown.forced.wait())

    try:
        gave_up = asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        await race(shutdown.requested.wait(), gave_up, watch(started))
        if shutdown.requested.is_set():
            log.info("stopping; a second Ctrl-C cuts running streams short")
        if started.is_set() and any(child.role == "gateway" for child in children):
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
