"""The gateway process."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from petalgate.access.authority import Authority
from petalgate.access.exposure import check_exposure
from petalgate.api.app import create_app
from petalgate.api.responses.runs import Runs
from petalgate.api.responses.store import Store
from petalgate.connection import bounded_protocol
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


async def serve(settings: GatewaySettings, *, keyed: bool) -> None:
    allow_many_connections()
    listener = listen(settings.host, settings.port)
    shutdown = Shutdown()
    # Else sse-starlette ends streams at SIGTERM as if they were complete.
    AppStatus.disable_automatic_graceful_drain()
    pool, authority = Pool(settings), Authority(settings, keyed=keyed)
    runs = Runs(await Store.open(settings.data_dir, settings.retention_days, settings.max_stored))
    server = _Server(
        uvicorn.Config(
            create_app(settings, pool, runs, authority),
            http=bounded_protocol(settings, pool.meters),
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            lifespan="off",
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

    scheme = "https" if settings.tls_cert else "http"
    _log.info("listening on %s://%s", scheme, join_address(settings.host, listener.getsockname()[1]))
    await race(
        server.serve([listener]), pool.run(), runs.store.keep_tidy(), authority.keep_saving_usage(), drain()
    )
    await authority.save_usage()


def _main() -> None:
    settings = GatewaySettings.model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
    run_role(
        lambda: uvloop.run(serve(settings, keyed=check_exposure(settings))),
        settings.log_level,
        settings.log_format,
    )


if __name__ == "__main__":
    _main()
