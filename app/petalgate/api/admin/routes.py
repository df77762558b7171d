"""Health checks, the state of the cluster, and the registration of workers."""

import time

from fastapi import APIRouter, Request
from pydantic import BaseModel

from petalgate.api.admin.cluster_status import Status, cluster_status
from petalgate.api.admin.gaps import find_secret_file
from petalgate.pool.errors import InvalidRequestError
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import MachinesDep, PoolDep, SettingsDep
from petalgate_common.config.values import GrpcAddress, is_loopback, join_address, split_address

router = APIRouter(route_class=JsonRoute)


class Health(BaseModel):
    status: str = "ok"


class Registration(BaseModel):
    address: GrpcAddress


@router.get("/healthz")
async def alive() -> Health:
    return Health()


@router.get("/readyz")
@router.get("/health")
async def ready(pool: PoolDep) -> Health:
    """200 if a generation can start now, else 503 and why."""
    pool.require_ready()
    return Health()


@router.get("/admin/status")
async def status(
    pool: PoolDep, settings: SettingsDep, machine_registry: MachinesDep, history: bool = False
) -> Status:
    """The models, workers, nodes and events. With `history`, also the totals of the last two minutes."""
    has_gaps = any(client.phase == "incomplete" for client in pool.registry.clients.values())
    return cluster_status(
        pool,
        machine_registry.join_url(time.monotonic()),
        has_secret=bool(settings.secret or settings.secret_file),
        secret_file=find_secret_file(settings) if has_gaps else None,
        history=history,
    )


@router.post("/admin/workers", include_in_schema=False)
async def register_worker(body: Registration, request: Request, pool: PoolDep) -> Registration:
    """What `petalgate worker --gateway` calls. A wildcard host stands for the caller's address."""
    address = body.address
    host, port = ("localhost", 0) if address.startswith("unix:") else split_address(address)
    caller = request.client.host if request.client else ""
    if host in ("0.0.0.0", "::"):
        address = join_address(caller, port)
    elif is_loopback(host) and not is_loopback(caller) and caller != request.scope["server"][0]:
        message = f"the gateway cannot reach {address} on another machine; use --addr 0.0.0.0:PORT"
        raise InvalidRequestError(message)
    pool.registry.register(address)
    return Registration(address=address)
