"""Assembles the ASGI app. A request passes, in this order:

server/connection.py              timeouts, and the size of headers
server/middleware/request_log.py  its id, log line and metrics
server/middleware/auth.py         origin, key and request rate
server/http/body.py               bytes to JSON, within the limits; a short name to its model, loaded if it was idle
api/openai/chat.py (or another)   JSON to a `GenerationRequest`, and the choice of an encoder
server/http/streaming.py          token quota, `WorkerPool.generate`, and deltas back to the client
"""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from petalgate.api.admin import cluster, metrics, recent_requests
from petalgate.api.admin import models as admin_models
from petalgate.api.admin import routes as admin
from petalgate.api.anthropic import routes as messages
from petalgate.api.openai import chat, completions, embeddings, models, rerank, tokenize
from petalgate.api.openai.responses import routes as responses
from petalgate.auth.authenticator import Authenticator
from petalgate.cluster.models.admission import ModelAdmission
from petalgate.cluster.models.controller import ModelController
from petalgate.console import routes as console
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.errors import ERROR_RESPONSES, install_error_handlers
from petalgate.server.http.response_runner import ResponseRunner
from petalgate.server.middleware.auth import AuthMiddleware
from petalgate.server.middleware.request_log import RequestLogMiddleware
from petalgate_common.config.settings import GatewaySettings

_API_MODULES = (
    chat,
    completions,
    responses,
    messages,
    embeddings,
    rerank,
    tokenize,
    models,
    admin,
    admin_models,
    recent_requests,
    metrics,
    cluster,
)


def create_app(
    settings: GatewaySettings, pool: WorkerPool, runner: ResponseRunner, authenticator: Authenticator
) -> ASGIApp:
    app = create_routes()
    app.state.settings = settings
    app.state.pool = pool
    app.state.runner = runner
    app.state.authenticator = authenticator
    controller = app.state.model_controller = ModelController(
        settings.models_file, pool, settings.idle_timeout
    )
    app.state.model_admission = ModelAdmission(controller, settings.max_queued)
    app.state.machine_registry = controller.first_registry
    authenticated = AuthMiddleware(app, settings, authenticator, runner.store)
    return RequestLogMiddleware(authenticated, pool.metrics, app.routes)


def create_routes() -> FastAPI:
    # FastAPI's own docs page loads its scripts from a CDN.
    app = FastAPIOffline(
        title="Petalgate",
        version=version("petalgate"),
        redoc_url=None,
        responses=ERROR_RESPONSES,
        swagger_ui_parameters={"validatorUrl": None},
    )
    install_error_handlers(app)
    for routes in (*_API_MODULES, console):
        app.include_router(routes.router)
    # Gives the docs page its button for a key.
    app.openapi()["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    app.openapi()["security"] = [{"key": []}, {}]
    return app
