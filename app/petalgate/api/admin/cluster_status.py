"""The state of the cluster, as `/admin/status` gives it."""

import itertools
import shlex
import time

from pydantic import BaseModel

from petalgate.pool.member import Member
from petalgate.pool.meters import Meters, total
from petalgate.pool.pool import Pool
from petalgate.pool.roster import Node
from petalgate_proto.v1 import worker_pb2 as pb


class WorkerStatus(BaseModel):
    id: str | None
    address: str
    model: str | None
    state: str
    active: int
    waiting: int
    max_active: int
    missing_blocks: list[tuple[int, int]]
    # It holds all the blocks itself.
    local: bool
    pid: int | None


class NodeStatus(BaseModel):
    peer_id: str
    model: str
    blocks: tuple[int, int]
    host: str
    address: str
    stock: bool
    active: int
    kv_used_tokens: int
    kv_capacity_tokens: int
    blocks_per_second: float
    step_seconds: float
    round_trip_seconds: float
    draining: bool
    # How many workers are linked to it.
    workers: int
    pid: int | None


class Gap(BaseModel):
    blocks: tuple[int, int]
    command: str


class ModelStatus(BaseModel):
    id: str
    num_blocks: int
    ready: bool
    problem: str
    window: int
    gaps: list[Gap]


class Totals(BaseModel):
    """Since the gateway started."""

    requests: int
    prompt_tokens: int
    completion_tokens: int
    first_tokens: int
    first_token_seconds: float
    token_gaps: int
    token_gap_seconds: float


class Event(BaseModel):
    time: float
    kind: str
    text: str


class Status(BaseModel):
    workers: list[WorkerStatus]
    nodes: list[NodeStatus]
    queued: int
    models: list[ModelStatus]
    totals: Totals
    events: list[Event]
    time: float


def cluster_status(pool: Pool, join_url: str | None = None, *, closed: bool = False) -> Status:
    """`join_url` is the gateway's own, where `petalgate join` works with it. `closed`: there is a secret."""
    members = pool.roster.distinct()
    nodes = sorted(
        map(_node, pool.roster.nodes().values()), key=lambda node: (node.model, node.blocks, node.peer_id)
    )
    models = []
    for model in pool.dispatcher.models():
        own = [m for m in members if m.state and m.state.model == model]
        peer = next((node.address for node in nodes if node.model == model and node.address), "ADDRESS")
        start = ["join", join_url] if join_url else ["node", "--model", model, "--peer", peer]
        command = shlex.join(["petalgate", *start, *["--secret", "SECRET"] * closed])
        ready = bool(pool.dispatcher.ready(model))
        models.append(
            ModelStatus(
                id=model,
                num_blocks=max(m.state.num_blocks for m in own if m.state),
                ready=ready,
                problem="" if ready else pool.dispatcher.why_unavailable(model),
                window=pool.window(model),
                gaps=[Gap(blocks=(a, b), command=f"{command} --blocks {a}:{b}") for a, b in _gaps(own)],
            )
        )
    return Status(
        workers=[_worker(member) for member in members],
        nodes=nodes,
        queued=pool.dispatcher.queued,
        models=models,
        totals=_totals(pool.meters),
        events=[Event(**entry._asdict()) for entry in pool.journal.entries],
        time=time.time(),
    )


def _gaps(members: list[Member]) -> list[tuple[int, int]]:
    """The blocks for which none of these workers has a node."""
    missing = [
        {block for gap in member.state.missing_blocks for block in range(gap.start, gap.end)}
        for member in members
        if member.state and member.connected
    ]
    blocks = sorted(set.intersection(*missing)) if missing else []
    runs = (list(run) for _, run in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]


def _totals(meters: Meters) -> Totals:
    return Totals(
        requests=int(total(meters.generations, "_total")),
        prompt_tokens=int(total(meters.prompt_tokens, "_total")),
        completion_tokens=int(total(meters.completion_tokens, "_total")),
        first_tokens=int(total(meters.first_token, "_count")),
        first_token_seconds=total(meters.first_token, "_sum"),
        token_gaps=int(total(meters.gap, "_count")),
        token_gap_seconds=total(meters.gap, "_sum"),
    )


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
        local=live.local,
        pid=live.pid or None,
    )


def _node(node: Node) -> NodeStatus:
    state = node.state
    return NodeStatus(
        peer_id=state.peer_id,
        model=node.model,
        blocks=(state.blocks.start, state.blocks.end),
        # /ip4/HOST/tcp/...
        host="".join(state.address.split("/")[2:3]),
        address=state.address,
        stock=state.stock,
        active=state.active,
        kv_used_tokens=state.kv_used_tokens,
        kv_capacity_tokens=state.kv_capacity_tokens,
        blocks_per_second=state.speed,
        step_seconds=state.step_seconds,
        round_trip_seconds=state.round_trip_seconds,
        draining=state.draining,
        workers=node.workers,
        pid=state.pid or None,
    )
