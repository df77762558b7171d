"""Runs a machine's children until a signal or a failure, and stops them in an order that lets streams finish."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence

from petalgate.launch.child import Child
from petalgate.launch.voice import Voice
from petalgate_proto.process import Shutdown
from petalgate_proto.tasks import race

# On top of a role's own grace period, before it is killed.
_EXIT_SECONDS = 5


async def supervise(
    children: Sequence[Child],
    watch: Callable[[asyncio.Event], Awaitable[None]],
    grace_seconds: float,
    voice: Voice,
) -> bool:
    """`watch` sets its event once all have served; until then a child's own error ends everything.

    True if a signal ended it, and false if `watch` did.
    """
    shutdown = Shutdown()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, shutdown.asked.set)
    started = asyncio.Event()
    tasks = {child: asyncio.create_task(child.supervise(started.is_set)) for child in children}

    async def stop(roles: set[str], grace_seconds: float) -> None:
        chosen = {child: task for child, task in tasks.items() if child.role in roles}
        for child in chosen:
            child.stop()
        await shutdown.drain(
            lambda: not all(task.done() for task in chosen.values()), grace_seconds + _EXIT_SECONDS
        )

    try:
        await race(
            shutdown.asked.wait(),
            asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED),
            watch(started),
        )
        if shutdown.asked.is_set():
            voice.say("stopping; a second Ctrl-C cuts running streams short")
        has_gateway = any(child.role == "gateway" for child in children)
        if started.is_set() and has_gateway:
            # The gateway first, so that its streams can finish on the others.
            await stop({"gateway"}, grace_seconds)
            await stop({"worker", "node"}, 0)
        elif started.is_set():
            await stop({"worker"}, grace_seconds)
            await stop({"node"}, grace_seconds)
    finally:
        for child in children:
            child.kill()
        endings = await asyncio.gather(*tasks.values(), return_exceptions=True)
    for ending in endings:
        if isinstance(ending, BaseException):
            raise ending
    return shutdown.asked.is_set()
