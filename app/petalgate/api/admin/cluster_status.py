"""The state of the cluster, as `/admin/status` gives it."""

import shlex
import time
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel

from petalgate.pool.metrics import GatewayMetrics, sum_samples
from petalgate.pool.pool import WorkerPool
from petalgate.pool.registry import NodeReport
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_proto.v1 import worker_pb2 as pb

ModelKind = Literal["chat", "embedding", "rerank"]

_VERSION = version("petalgate")
_KINDS: dict[int, ModelKind] = {pb.MODEL_KIND_EMBEDDING: "embedding", pb.MODEL_KIND_RERANK: "rerank"}


class _Process(BaseModel):
    # All four are empty for a stock server, and for a process of the first release.
    device: str = ""
    kernels: list[str] = []
    kernels_left_out: list[str] = []
    version: str = ""


class WorkerStatus(_Process):
    id: str | None
    address: str
    model: str | None
    state: str
    active: int
    waiting: int
    max_active: int
    missing_blocks: list[tuple[int, int]]
    # The worker holds all the blocks itself, and uses no nodes.
    local: bool
    # Hashes of its weights, and of its tokenizer, template, formats and defaults. Requests move only among equals.
    fingerprint: str = ""
    prompt_fingerprint: str = ""
    pid: int | None


class NodeStatus(_Process):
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
    # How many workers are connected to it.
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
    kind: ModelKind = "chat"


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
    # The gateway's.
    version: str = ""


def cluster_status(pool: WorkerPool, join_url: str | None = None, *, has_secret: bool = False) -> Status:
    """`join_url` is the gateway's own URL, if `petalgate join` works with it."""
    clients = pool.registry.distinct()
    nodes = [_node(report) for report in pool.registry.nodes().values()]
    nodes.sort(key=lambda node: (node.model, node.blocks, node.peer_id))

    def model_status(model: str) -> ModelStatus:
        states = [(c.state, c.connected) for c in clients if c.state and c.state.model == model]
        peer = next((node.address for node in nodes if node.model == model and node.address), "ADDRESS")
        start = ["join", join_url] if join_url else ["node", "--model", model, "--peer", peer]
        command = shlex.join(["petalgate", *start, *["--secret", "SECRET"] * has_secret])
        ready = bool(pool.dispatcher.ready(model))
        gaps = _gaps([state for state, connected in states if connected])
        return ModelStatus(
            id=model,
            num_blocks=max(state.num_blocks for state, _ in states),
            ready=ready,
            problem="" if ready else pool.dispatcher.why_unavailable(model),
            window=pool.context_length(model),
            gaps=[Gap(blocks=(a, b), command=f"{command} --blocks {a}:{b}") for a, b in gaps],
            kind=_KINDS.get(states[0][0].kind, "chat"),
        )

    return Status(
        workers=[_worker(client) for client in clients],
        nodes=nodes,
        queued=pool.dispatcher.queued,
        models=[model_status(model) for model in pool.dispatcher.models()],
        totals=_totals(pool.metrics),
        events=[Event(**entry._asdict()) for entry in pool.event_log.entries],
        time=time.time(),
        version=_VERSION,
    )


def _gaps(workers: list[pb.WorkerState]) -> list[tuple[int, int]]:
    """The blocks for which none of these workers has a node."""
    missing = [[(gap.start, gap.end) for gap in worker.missing_blocks] for worker in workers]
    end = max((last for gaps in missing for _, last in gaps), default=0)
    return uncovered_ranges((reachable for gaps in missing for reachable in uncovered_ranges(gaps, end)), end)


def _totals(metrics: GatewayMetrics) -> Totals:
    return Totals(
        requests=int(sum_samples(metrics.generations, "_total")),
        prompt_tokens=int(sum_samples(metrics.prompt_tokens, "_total")),
        completion_tokens=int(sum_samples(metrics.completion_tokens, "_total")),
        first_tokens=int(sum_samples(metrics.first_token, "_count")),
        first_token_seconds=sum_samples(metrics.first_token, "_sum"),
        token_gaps=int(sum_samples(metrics.between_tokens, "_count")),
        token_gap_seconds=sum_samples(metrics.between_tokens, "_sum"),
    )


def _worker(client: WorkerClient) -> WorkerStatus:
    live = client.state if client.state and client.connected else pb.WorkerState()
    return WorkerStatus(
        id=client.state.id if client.state else None,
        address=client.address,
        model=client.state.model if client.state else None,
        state=client.phase,
        active=live.active,
        waiting=live.waiting,
        max_active=live.max_active,
        missing_blocks=[(gap.start, gap.end) for gap in live.missing_blocks],
        local=live.local,
        fingerprint=live.fingerprint,
        prompt_fingerprint=live.prompt_fingerprint,
        pid=live.pid or None,
        device=live.device,
        kernels=list(live.kernels),
        kernels_left_out=list(live.kernels_left_out),
        version=client.state.version if client.state else "",
    )


def _node(node: NodeReport) -> NodeStatus:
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
        device=state.device,
        kernels=list(state.kernels),
        kernels_left_out=list(state.kernels_left_out),
        version=state.version,
    )
