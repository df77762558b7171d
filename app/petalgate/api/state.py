"""How a route gets at the app's resources."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

from fastapi import Depends, Request

from petalgate.access.authority import Authority, Caller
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


def tokenizer_turn(request: Request) -> AbstractAsyncContextManager[None]:
    authority: Authority = request.app.state.authority
    return authority.turnstile.turn(request.state.caller.owner)
