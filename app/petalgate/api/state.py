"""How a route gets at the app's resources."""

from typing import Annotated

from fastapi import Depends, Request

from petalgate.pool.pool import Pool


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


ThePool = Annotated[Pool, Depends(_pool)]
