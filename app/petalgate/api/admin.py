"""Health checks, the state of the cluster, and the registration of workers."""

from collections import Counter

from fastapi import APIRouter, Request
from pydantic import BaseModel

from petalgate.api.body import JsonRoute
from petalgate.api.state import ThePool
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.member import Member
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.values import GrpcAddress, is_loopback, join_address, split_address

router = APIRouter(route_class=JsonRoute)


class Health(BaseModel):
    status: str = "ok"


class WorkerStatus(BaseModel):
    id: str | None
    address: str
    model: str | None
    state: str
    active: int
    waiting: int
    max_active: int
    missing_blocks: list[tuple[int, int]]
    pid: int | None


class NodeStatus(BaseModel):
    peer_id: str
    model: str
    blocks: tuple[int, int]
    active: int
    kv_used_tokens: int
    kv_capacity_tokens: int
    blocks_per_second: float
    round_trip_seconds: float
    draining: bool
    # How many workers are linked to it.
    workers: int
    pid: int | None


class Status(BaseModel):
    workers: list[WorkerStatus]
    nodes: list[NodeStatus]
    queued: int


class Registration(BaseModel):
    address: GrpcAddress


@router.get("/healthz")
async def alive() -> Health:
    return Health()


@router.get("/readyz")
@router.get("/health")
async def ready(pool: ThePool) -> Health:
    """200 if a generation can start now, else 503 and why."""
    pool.require_ready()
    return Health()


@router.get("/admin/status")
async def status(pool: ThePool) -> Status:
    members = pool.roster.distinct()
    linked = Counter(node.peer_id for m in members if m.state and m.connected for node in m.state.nodes)
    # Every worker reports the nodes that it is linked to; the freshest report wins.
    nodes = {
        node.peer_id: _node(node, member.state.model, linked[node.peer_id])
        for member in sorted(members, key=lambda member: member.heard_at)
        if member.state and member.connected
        for node in member.state.nodes
    }
    return Status(
        workers=[_worker(member) for member in members],
        nodes=sorted(nodes.values(), key=lambda node: (node.model, node.blocks, node.peer_id)),
        queued=pool.dispatcher.queued,
    )


@router.post("/admin/workers", include_in_schema=False)
async def register_worker(body: Registration, request: Request, pool: ThePool) -> Registration:
    """What `petalgate worker --gateway` calls. A wildcard host stands for the caller's address."""
    address = body.address
    host, port = ("localhost", 0) if address.startswith("unix:") else split_address(address)
    caller = request.client.host if request.client else ""
    if host in ("0.0.0.0", "::"):
        address = join_address(caller, port)
    elif is_loopback(host) and not is_loopback(caller) and caller != request.scope["server"][0]:
        raise InvalidRequestError(
            f"the gateway cannot reach {address} on another machine; use --addr 0.0.0.0:PORT"
        )
    pool.roster.register(address)
    return Registration(address=address)


def _worker(member: Member) -> WorkerStatus:
    live = member.state if member.state and member.connected else pb.WorkerState()
    return WorkerStatus(
        id=member.state.id if member.state else None,
        address=member.address,
        model=member.state.model if member.state else None,
        state=member.phase,
        active=live.active,
        waiting=live.waiting,
        max_active=live.max_active,
        missing_blocks=[(gap.start, gap.end) for gap in live.missing_blocks],
        pid=live.pid or None,
    )


def _node(node: pb.NodeState, model: str, workers: int) -> NodeStatus:
    return NodeStatus(
        peer_id=node.peer_id,
        model=model,
        blocks=(node.blocks.start, node.blocks.end),
        active=node.active,
        kv_used_tokens=node.kv_used_tokens,
        kv_capacity_tokens=node.kv_capacity_tokens,
        blocks_per_second=node.speed,
        round_trip_seconds=node.round_trip_seconds,
        draining=node.draining,
        workers=workers,
        pid=node.pid or None,
    )
