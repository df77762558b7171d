"""uvicorn, as the gateway and its supervisor's stand-in both run it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from petalgate.server.listener import BACKLOG
from petalgate_common.config.settings import GatewaySettings


class HttpServer(uvicorn.Server):
    """Leaves signals and logging to its process, which lets streams drain first."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings, **options: Any) -> None:
        """`options` are further ones of `uvicorn.Config`."""
        config = uvicorn.Config(
            app,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            **options,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
