"""A route of two nodes in processes of their own, over Unix sockets: a swarm without libp2p."""

import asyncio
import contextlib
import multiprocessing
import socket
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from types import SimpleNamespace

import uvloop

from benchmarks.gpu.workload import Workload
from petalgate_common.async_tasks import race
from petalgate_proto.v1 import node_pb2, worker_pb2
from petalgate_worker.engine.route import Coverage, Hop, Route
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.gpu.cards import use_device
from petalgate_worker.node import server as node_server
from petalgate_worker.node.server import NodeServer
from petalgate_worker.node.step_queue import StepQueue
from petalgate_worker.swarm.client.connection import NodeConnection
from petalgate_worker.swarm.naming import PROTOCOL_VERSION
from petalgate_worker.swarm.p2p.framing import FrameStream
from petalgate_worker.swarm.p2p.membership import Membership

_TIMEOUT_SECONDS = 600


class _FixedRouter:
    def __init__(self, connections: list[NodeConnection]) -> None:
        self._connections = connections
        self._route = tuple(each.hop(each.blocks) for each in connections)

    async def run(self) -> None:
        await race(*(each.run() for each in self._connections))

    def watch(self, on_change: Callable[[], None]) -> None:
        pass

    def choose(self, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop] = ()) -> Route | None:
        return None if excluded else self._route

    def coverage(self) -> Coverage:
        return Coverage((), min(each.max_sequence_tokens for each in self._connections))

    def nodes(self) -> list[worker_pb2.NodeState]:
        return []


@contextlib.asynccontextmanager
async def two_spans(workload: Workload) -> AsyncIterator[_FixedRouter]:
    blocks, streams = range(workload.config["num_hidden_layers"]), []
    with contextlib.ExitStack() as stack:
        for span in (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]):
            ours, theirs = socket.socketpair()
            process = multiprocessing.get_context("spawn").Process(
                target=_node, args=(workload, span, theirs)
            )
            with theirs:
                process.start()
            stack.callback(process.kill)
            streams.append(FrameStream(*await asyncio.open_connection(sock=ours), _TIMEOUT_SECONDS))
        connections = []
        for stream in streams:
            stream.send(node_pb2.Frame(hello=node_pb2.Hello(version=PROTOCOL_VERSION)))
            welcome, size = (await stream.receive())[0].welcome, workload.config["hidden_size"]
            connections.append(NodeConnection(stream, welcome, size, _TIMEOUT_SECONDS, lambda: None))
        yield _FixedRouter(connections)


def _node(workload: Workload, span: range, connection: socket.socket) -> None:
    async def serve() -> None:
        compute = ComputeThread(None, _TIMEOUT_SECONDS)
        await compute(use_device, workload.placement.device)
        runner = await compute(workload.runner, workload.model(), span, 1)
        queue, peer = StepQueue(runner, compute, workload.step_tokens), SimpleNamespace(to_bytes=bytes)
        server = NodeServer(runner, queue, "", {}, Membership(None, peer))
        reader, writer = await asyncio.open_connection(sock=connection)
        await race(queue.run(), server.serve_stream(SimpleNamespace(peer_id=peer), reader, writer))

    # The worker is silent while the other node loads.
    node_server._SILENCE_SECONDS = _TIMEOUT_SECONDS
    uvloop.run(serve())
