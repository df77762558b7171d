"""The supervised gateway, whose port stays open from one run to the next."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from petalgate.launch.supervisor.child import EXIT_SECONDS, SupervisedProcess, kill_group
from petalgate.server.listener import GatewayReport, KnownWorkers
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.errors import StartupError

_Exit = tuple[int, StartupError | None]


@dataclass(eq=False)
class SupervisedGateway(SupervisedProcess):
    """Gives each run the listening socket and the workers of the run before; `server/listener.py` has the protocol.

    A run that gets a SIGTERM from elsewhere is replaced at once, and finishes its streams beside the next one.
    """

    listener: socket.socket = field(kw_only=True)
    grace_seconds: float = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._workers = KnownWorkers()
        # The runs that were replaced and have not ended, by process id.
        self._draining: dict[int, asyncio.Task[_Exit]] = {}

    async def supervise(self, may_restart: Callable[[], bool]) -> None:
        try:
            await super().supervise(may_restart)
        except BaseException:
            self.kill()
            raise
        finally:
            # With no gateway to come, a connection must be refused and not left waiting.
            self.listener.close()
            await asyncio.gather(*self._draining.values())

    def kill(self) -> None:
        super().kill()
        for pid in self._draining:
            kill_group(pid)

    async def _stand_in(self, pause: Awaitable[None]) -> None:
        """A gateway does not start while its database is away, and its clients must hear why."""
        # Imported here, since a supervisor seldom needs an HTTP server.
        from petalgate.server.stand_in import refuse_requests

        assert isinstance(self.settings, GatewaySettings)
        await refuse_requests(self.listener, self.settings, until=pause)

    async def _run_once(self) -> _Exit | None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            spawned = self.spawner.spawn(self.role, self.settings, sockets=[self.listener, theirs])
            connection = ours.dup()
        pid = self.pid = spawned.process.pid
        run = asyncio.create_task(self._wait(spawned))
        if not await self._follow_reports(connection) or run.done():
            return await run
        self.pid, self._draining[pid] = None, run
        overdue = asyncio.get_running_loop().call_later(self.grace_seconds + EXIT_SECONDS, kill_group, pid)
        run.add_done_callback(lambda _: overdue.cancel())
        run.add_done_callback(lambda _: self._draining.pop(pid))
        return None

    async def _follow_reports(self, connection: socket.socket) -> bool:
        """Closes the connection when the run ends or drains. Returns true if it is to be replaced meanwhile."""
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(self._workers.model_dump_json().encode() + b"\n")
            while (line := await reader.readline()).endswith(b"\n"):
                report = GatewayReport.model_validate_json(line)
                self._workers = report.workers
                if report.draining:
                    if self._stopping.is_set():
                        break
                    writer.write(b"\n")
                    return True
        return False
