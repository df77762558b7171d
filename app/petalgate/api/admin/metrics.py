"""`GET /metrics`: the gateway's own metrics, and what the workers report of themselves and of the nodes."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from petalgate.api.admin.cluster_status import Status, cluster_status
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.dependencies import PoolDep
from petalgate_common.block_ranges import format_ranges
from petalgate_common.version import VERSION

router = APIRouter()

_WORKER_STATES = ("ready", "incomplete", "draining", "lost")
# Help texts, by the field of `/admin/status` or of the worker's counts that each metric shows.
_WORKER_GAUGES = {
    "active": "Sequences that are being generated.",
    "waiting": "Sequences that wait in the worker.",
    "max_active": "Sequences that the worker generates at once at most.",
}
_NODE_GAUGES = {
    "active": "Sequences of all workers.",
    "kv_used_tokens": "KV cache that running sequences hold.",
    "kv_capacity_tokens": "Size of the KV cache.",
    "step_seconds": "Mean time of recent steps, as a worker sees it.",
    "round_trip_seconds": "Round trip from a worker.",
}
_WORKER_COUNTERS = {
    "drafted_tokens": "Draft tokens that speculative decoding proposed.",
    "accepted_tokens": "Draft tokens that were accepted.",
    "reroutes": "Sequences that had to leave a lost or draining node.",
    "replayed_tokens": "Tokens that were computed again on a lost node's blocks alone.",
}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(pool: PoolDep) -> Response:
    """In Prometheus' text format."""
    text = generate_latest(pool.metrics.registry) + generate_latest(_ClusterCollector(pool))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _ClusterCollector(Collector):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        status = cluster_status(self._pool)
        yield _gauge("queued_requests", "Requests that wait for a worker.", (), {(): status.queued})
        yield from _coverage(status)
        for name, text in _WORKER_GAUGES.items():
            by_worker = {(w.model, w.address): getattr(w, name) for w in status.workers if w.model}
            yield _gauge(f"worker_{name}", text, ("model", "worker"), by_worker)
        nodes = {(n.model, n.peer_id, n.host, format_ranges([n.blocks])): n for n in status.nodes}
        for name, text in _NODE_GAUGES.items():
            by_node = {labels: getattr(node, name) for labels, node in nodes.items()}
            yield _gauge(f"node_{name}", text, ("model", "node", "host", "blocks"), by_node)
        yield from self._counts()
        yield self._versions()

    def _versions(self) -> Metric:
        processes = {("gateway", "", "", VERSION): 1}
        for client in self._pool.registry.distinct():
            if (state := client.state) and client.connected:
                processes["worker", client.address, state.model, state.version] = 1
                processes |= {("node", node.peer_id, state.model, node.version): 1 for node in state.nodes}
        labels = ("role", "process", "model", "version")
        return _gauge("build_info", "Each process's version of Petalgate, if it is known.", labels, processes)

    def _counts(self) -> Iterator[Metric]:
        labels = ("model", "worker")
        clients = self._pool.registry.distinct()
        counts = {(c.state.model, c.address): c.state.counts for c in clients if c.state and c.connected}
        for name, text in _WORKER_COUNTERS.items():
            counter = CounterMetricFamily(f"petalgate_{name}", text, labels=labels)
            for worker, count in counts.items():
                counter.add_metric(worker, getattr(count, name))
            yield counter
        sizes = HistogramMetricFamily("petalgate_batch_size", "Sequences in a worker's step.", labels=labels)
        for worker, count in counts.items():
            buckets = [(f"{2**i}.0", steps) for i, steps in enumerate(itertools.accumulate(count.steps))]
            sizes.add_metric(worker, [*buckets, ("+Inf", sum(count.steps))], count.rows)
        yield sizes


def _coverage(status: Status) -> Iterator[Metric]:
    ready, served = {}, {}
    workers: dict[tuple[str, str], int] = {}
    for model in status.models:
        states = [worker.state for worker in status.workers if worker.model == model.id]
        missing = sum(gap.blocks[1] - gap.blocks[0] for gap in model.gaps)
        ready[model.id,] = float(model.ready)
        served[model.id,] = 1 - missing / max(model.num_blocks, 1) if set(states) != {"lost"} else 0
        workers |= {(model.id, state): states.count(state) for state in _WORKER_STATES}
    yield _gauge("model_ready", "1 if a request for the model can start now.", ("model",), ready)
    text = "Share of the model's blocks that a worker can reach."
    yield _gauge("model_coverage_ratio", text, ("model",), served)
    yield _gauge("workers", "Workers, by state.", ("model", "state"), workers)


def _gauge(name: str, text: str, labels: tuple[str, ...], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"petalgate_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
