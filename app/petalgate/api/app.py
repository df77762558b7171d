"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from petalgate.api import admin, chat, completions, embeddings, models, tokens
from petalgate.api.errors import ERROR_RESPONSES, install_handlers
from petalgate.api.responses import routes as responses
from petalgate.api.responses.runs import Runs
from petalgate.pool.pool import Pool
from petalgate_proto.settings import GatewaySettings


def create_app(settings: GatewaySettings, pool: Pool, runs: Runs) -> FastAPI:
    # FastAPI's own docs page loads its scripts from a CDN.
    app = FastAPIOffline(
        title="Petalgate",
        version=version("petalgate"),
        redoc_url=None,
        responses=ERROR_RESPONSES,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.settings = settings
    app.state.pool = pool
    app.state.runs = runs
    install_handlers(app)
    for routes in (chat, completions, responses, embeddings, tokens, models, admin):
        app.include_router(routes.router)
    return app
