"""The gateway process."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from petalgate.api.app import create_app
from petalgate.api.responses.runs import Runs
from petalgate.api.responses.store import Store
from petalgate.descriptors import allow_many_connections
from petalgate.listener import BACKLOG, listen
from petalgate.pool.pool import Pool
from petalgate_proto.process import SETTINGS_VARIABLE, Shutdown, run_role
from petalgate_proto.settings import GatewaySettings
from petalgate_proto.tasks import race
from petalgate_proto.values import join_address

_log = logging.getLogger("petalgate.gateway")

# For the last events of the streams that the end of the grace period cuts.
_FAREWELL_SECONDS = 1
# Longer than clients keep an idle connection, so that none is closed under a new request.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _protocol(send_timeout: float) -> type[HttpToolsProtocol]:
    class DropsStalledReaders(HttpToolsProtocol):
        """Closing would wait for ever for a reader that has stopped, so the connection is reset."""

        _stall: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._stall = self.loop.call_later(send_timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall:
                self._stall.cancel()

    return DropsStalledReaders


async def serve(settings: GatewaySettings) -> None:
    allow_many_connections()
    listener = listen(settings.host, settings.port)
    shutdown = Shutdown()
    # Else sse-starlette ends streams at SIGTERM as if they were complete.
    AppStatus.disable_automatic_graceful_drain()
    pool = Pool(settings)
    runs = Runs(await Store.open(settings.data_dir, settings.retention_days, settings.max_stored))
    server = _Server(
        uvicorn.Config(
            create_app(settings, pool, runs),
            http=_protocol(settings.send_timeout),
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
        )
    )

    async def drain() -> None:
        await shutdown.asked.wait()
        _log.info("draining")
        pool.draining = True
        await shutdown.drain(lambda: bool(server.server_state.tasks) or runs.busy, settings.grace)
        pool.abandon()
        await runs.settle(_FAREWELL_SECONDS)
        server.should_exit = True
        await asyncio.Event().wait()

    _log.info("listening on http://%s", join_address(settings.host, listener.getsockname()[1]))
    await race(server.serve([listener]), pool.run(), runs.store.keep_tidy(), drain())


def _main() -> None:
    settings = GatewaySettings.model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
    run_role(lambda: uvloop.run(serve(settings)), settings.log_level)


if __name__ == "__main__":
    _main()
