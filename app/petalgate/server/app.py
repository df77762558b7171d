"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from petalgate.access.authority import Authority
from petalgate.api import admin, chat, cluster, completions, embeddings, metrics, models, tokens
from petalgate.api.cluster_directory import Directory
from petalgate.api.errors import ERROR_RESPONSES, install_handlers
from petalgate.api.guard import Guard
from petalgate.api.responses import routes as responses
from petalgate.api.responses.runs import Runs
from petalgate.api.trace import Trace
from petalgate.console import routes as console
from petalgate.pool.pool import Pool
from petalgate_proto.settings import GatewaySettings


def create_app(settings: GatewaySettings, pool: Pool, runs: Runs, authority: Authority) -> ASGIApp:
    app = create_routes()
    app.state.settings = settings
    app.state.pool = pool
    app.state.runs = runs
    app.state.authority = authority
    app.state.directory = Directory()
    return Trace(Guard(app, settings, authority, runs.store), pool.meters, app.routes)


def create_routes() -> FastAPI:
    # FastAPI's own docs page loads its scripts from a CDN.
    app = FastAPIOffline(
        title="Petalgate",
        version=version("petalgate"),
        redoc_url=None,
        responses=ERROR_RESPONSES,
        swagger_ui_parameters={"validatorUrl": None},
    )
    install_handlers(app)
    for routes in (
        chat,
        completions,
        responses,
        embeddings,
        tokens,
        models,
        admin,
        metrics,
        cluster,
        console,
    ):
        app.include_router(routes.router)
    # Gives the docs page its button for a key.
    app.openapi()["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    app.openapi()["security"] = [{"key": []}, {}]
    return app
