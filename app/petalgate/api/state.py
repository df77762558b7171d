"""How a route gets at the app's resources."""

from typing import Annotated

from fastapi import Depends, Request

from petalgate.access.authority import Caller
from petalgate.pool.pool import Pool
from petalgate_proto.settings import GatewaySettings


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


ThePool = Annotated[Pool, Depends(_pool)]


async def _settings(request: Request) -> GatewaySettings:
    settings: GatewaySettings = request.app.state.settings
    return settings


TheSettings = Annotated[GatewaySettings, Depends(_settings)]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]
