"""The state of the cluster, as `/admin/status` gives it."""

import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from petalgate.api.admin.gaps import Gap, JoinOptions, find_gaps
from petalgate.pool.load_history import LoadSample, Totals, read_totals
from petalgate.pool.model_kinds import kind_of
from petalgate.pool.node_tracker import host_of
from petalgate.pool.pool import WorkerPool
from petalgate.pool.registry import NodeReport
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.cluster.model_messages import ModelKind
from petalgate_common.version import VERSION
from petalgate_proto.v1 import worker_pb2 as pb

ModelPhase = Literal["serving", "shutting_down", "stopped", "unavailable"]

# How long a lost node is listed, unless its blocks are still missing.
_LOST_SECONDS = 60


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
    # Its `state` is "lost" because it was shut down.
    stopped: bool = False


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


class AbsentNode(NodeStatus):
    """A node as it was last reported. It is "unknown" while no worker can tell whether it is there."""

    state: Literal["unknown", "lost"]


class ModelStatus(BaseModel):
    id: str
    num_blocks: int
    ready: bool
    problem: str
    window: int
    gaps: list[Gap]
    kind: ModelKind = "chat"
    # "stopped": all its workers were shut down, as by an unload. None from a gateway of the first release.
    state: ModelPhase | None = None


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
    started_at: float | None = None
    # The gateway finishes its streams, and refuses new requests.
    draining: bool = False
    absent_nodes: list[AbsentNode] = []
    # A sample a second for the last two minutes, if asked for.
    history: list[LoadSample] = []


def cluster_status(
    pool: WorkerPool,
    join_url: str | None = None,
    *,
    has_secret: bool = False,
    secret_file: Path | None = None,
    history: bool = False,
) -> Status:
    """`join_url` is the gateway's own URL, if `petalgate join` works with it."""
    clients = pool.registry.distinct()
    nodes = [_node(report) for report in pool.registry.nodes().values()]
    nodes.sort(key=lambda node: (node.model, node.blocks, node.peer_id))
    chat_models = {c.state.model for c in clients if c.state and kind_of(c.state) == "chat"}
    options = JoinOptions(join_url, has_secret, secret_file, len(chat_models) == 1)
    models = [_model(pool, model, clients, options) for model in pool.dispatcher.models()]
    return Status(
        workers=[_worker(client) for client in clients],
        nodes=nodes,
        queued=pool.dispatcher.queued,
        models=models,
        totals=read_totals(pool.metrics),
        events=[Event(**entry._asdict()) for entry in pool.event_log.entries],
        time=time.time(),
        version=VERSION,
        started_at=pool.event_log.started_at,
        draining=pool.draining,
        absent_nodes=_absent_nodes(pool, nodes, models),
        history=list(pool.load_history.samples) if history else [],
    )


def _model(pool: WorkerPool, model: str, clients: list[WorkerClient], options: JoinOptions) -> ModelStatus:
    workers = [(client, client.state) for client in clients if client.state and client.state.model == model]
    ready = bool(pool.dispatcher.ready(model))
    connected = [state for client, state in workers if client.connected]
    serving = [state for state in connected if state.phase != pb.PHASE_DRAINING]
    phase: ModelPhase = "serving" if ready else "unavailable"
    if not connected and _stopped(max(workers, key=lambda worker: worker[0].updated_at)[0]):
        phase = "stopped"
    elif pool.draining or (connected and not serving):
        phase = "shutting_down"
    return ModelStatus(
        id=model,
        num_blocks=max(state.num_blocks for _, state in workers),
        ready=ready,
        problem="" if ready else pool.dispatcher.why_unavailable(model),
        window=pool.context_length(model),
        gaps=find_gaps(connected, options),
        kind=kind_of(workers[0][1]),
        state=phase,
    )


def _absent_nodes(pool: WorkerPool, live: list[NodeStatus], models: list[ModelStatus]) -> list[AbsentNode]:
    gaps = {model.id: model.gaps for model in models if model.state != "stopped"}
    reported = {node.peer_id for node in live}
    absent = []
    for peer, tracked in pool.event_log.node_tracker.nodes.items():
        if (
            peer in reported
            or tracked.report.model not in gaps
            or tracked.phase == "stopped"
            or tracked.released
        ):
            continue
        node, lost = _node(tracked.report._replace(workers=0)), tracked.phase == "lost"
        missed = any(
            gap.blocks[0] < node.blocks[1] and node.blocks[0] < gap.blocks[1] for gap in gaps[node.model]
        )
        if not lost or missed or time.monotonic() - tracked.since < _LOST_SECONDS:
            absent.append(AbsentNode(**dict(node), state="lost" if lost else "unknown"))
    return absent


def _stopped(client: WorkerClient) -> bool:
    return not client.connected and client.state is not None and client.state.phase == pb.PHASE_DRAINING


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
        stopped=_stopped(client),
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
        host=host_of(state.address),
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
