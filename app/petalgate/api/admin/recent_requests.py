"""`GET /admin/requests`: this gateway's latest requests, with where their time went."""

import itertools
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from petalgate.pool.request_history import MAX_RECENT
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep

router = APIRouter(route_class=JsonRoute)


class HopTime(BaseModel):
    # Empty for blocks that the worker holds itself.
    peer_id: str
    blocks: tuple[int, int]
    steps: int
    seconds: float


class RecentRequest(BaseModel):
    id: str
    # Unix time of its arrival.
    time: float
    route: str
    status: int
    key: str | None
    model: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    queue_seconds: float | None
    first_token_seconds: float | None
    seconds: float
    tokens_per_second: float | None
    moves: int | None
    worker_moves: int | None
    node_moves: int | None
    reason: str | None
    trace_id: str | None
    hops: list[HopTime]


class RecentRequests(BaseModel):
    data: list[RecentRequest]


@router.get("/admin/requests")
async def recent_requests(
    pool: PoolDep, limit: Annotated[int, Query(ge=1, le=MAX_RECENT)] = 100
) -> RecentRequests:
    """The requests for a model that have ended on this gateway, the latest to end first."""
    return RecentRequests.model_validate({"data": list(itertools.islice(pool.metrics.history.recent, limit))})
