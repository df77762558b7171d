"""The gateway process: builds its parts, serves until SIGTERM, then drains."""

import asyncio
import logging
import os

import uvloop
from sse_starlette.sse import AppStatus

from petalgate.api.openai.responses.takeover import ResponseTakeover
from petalgate.auth.authenticator import Authenticator
from petalgate.auth.exposure import check_exposure
from petalgate.pool.pool import WorkerPool
from petalgate.server.app import create_app
from petalgate.server.connection import http_protocol_class
from petalgate.server.http.response_runner import ResponseRunner
from petalgate.server.http_server import HttpServer
from petalgate.server.listener import listen, serve_http
from petalgate.storage.database import StorageError
from petalgate.storage.responses import ResponseStore
from petalgate_common.async_tasks import race
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.config.values import join_address
from petalgate_common.file_limit import raise_file_limit
from petalgate_common.process import SETTINGS_VARIABLE, Shutdown, run_role
from petalgate_common.tracing.tracer import start_tracing

_log = logging.getLogger("petalgate.gateway")

# Time to send an error event on each stream that is still open when the grace period ends.
_FINAL_EVENTS_SECONDS = 1
# Longer than clients keep an idle connection, so that none is closed under a new request.
_KEEP_ALIVE_SECONDS = 75


async def serve(settings: GatewaySettings, *, has_keys: bool) -> None:
    raise_file_limit()
    listener = listen(settings.host, settings.port)
    shutdown = Shutdown()
    start_tracing("gateway")
    # Else sse-starlette ends streams at SIGTERM as if they were complete.
    AppStatus.disable_automatic_graceful_drain()
    pool, auth = WorkerPool(settings), Authenticator(settings, has_keys=has_keys)
    store = await ResponseStore.open(
        settings.data_dir,
        settings.retention_days,
        settings.max_stored,
        settings.database,
        settings.database_timeout,
    )
    runner = ResponseRunner(store)
    takeover = ResponseTakeover(settings, pool, runner, auth)
    server = HttpServer(
        create_app(settings, pool, runner, auth),
        settings,
        http=http_protocol_class(settings, pool.metrics),
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FINAL_EVENTS_SECONDS,
    )

    async def drain() -> None:
        await shutdown.requested.wait()
        _log.info("draining")
        pool.draining = True
        runner.drain()
        await shutdown.drain(lambda: bool(server.server_state.tasks) or runner.busy, settings.grace)
        runner.close()
        pool.abort_all()
        await runner.wait_idle(_FINAL_EVENTS_SECONDS)
        runner.end_streams()
        server.should_exit = True
        await asyncio.Event().wait()

    scheme = "https" if settings.tls_cert else "http"
    _log.info("listening on %s://%s", scheme, join_address(settings.host, listener.getsockname()[1]))
    serving = serve_http(server, listener, pool, shutdown, drain)
    await race(serving, pool.run(), store.run_cleanup(), takeover.run(), auth.keep_saving_usage())
    await asyncio.gather(_close(store), auth.save_usage())


async def _close(store: ResponseStore) -> None:
    try:
        await store.close()
    except StorageError as error:
        _log.warning("unfinished responses wait until this gateway is found dead: %s", error)


def _main() -> None:
    settings = GatewaySettings.model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
    level, style = settings.log_level, settings.log_format
    run_role(lambda: uvloop.run(serve(settings, has_keys=check_exposure(settings))), level, style)


if __name__ == "__main__":
    _main()
