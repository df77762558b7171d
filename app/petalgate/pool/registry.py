"""Worker discovery: the addresses that --worker resolves to, those that workers register, and the launcher's."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from petalgate.pool.errors import OverloadedError
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.async_tasks import wait_and_clear
from petalgate_common.config.values import join_address, split_address
from petalgate_common.security.tls import Tls
from petalgate_proto.v1 import worker_pb2 as pb

MAX_REGISTERED = 256
_LOOKUP_SECONDS = 2
_LOOKUP_TIMEOUT_SECONDS = 5


class NodeReport(NamedTuple):
    model: str
    state: pb.NodeState
    # How many workers are connected to it.
    workers: int


class WorkerRegistry:
    """Owns a `WorkerClient` and its task for each address that may hold a worker. It runs on the event loop."""

    def __init__(
        self,
        targets: Sequence[str],
        lease_seconds: float,
        on_change: Callable[[], None],
        tls: Tls | None = None,
    ) -> None:
        self.clients: dict[str, WorkerClient] = {}
        self._resolved: dict[str, set[str]] = {target: set() for target in targets}
        self._never_resolved = set(targets)
        self._registered: dict[str, float] = {}
        self._launched: set[str] = set()
        self._lease_seconds = lease_seconds
        self._on_change = on_change
        self._tls = tls
        self._changed = asyncio.Event()

    @property
    def has_resolved(self) -> bool:
        """Whether each of --worker's names has been looked up once."""
        return not self._never_resolved

    def register(self, address: str) -> None:
        if address not in self._registered:
            if len(self._registered) >= MAX_REGISTERED:
                raise OverloadedError(f"{MAX_REGISTERED} workers are already registered")
            self._changed.set()
        self._registered[address] = time.monotonic()

    def set_launched(self, addresses: set[str]) -> None:
        """The workers that the gateway's own launcher runs."""
        if addresses != self._launched:
            self._launched = addresses
            self._changed.set()

    def forget(self, model: str) -> None:
        """The workers of a model that was unloaded are not waited for."""
        for address, client in self.clients.items():
            if client.state and client.state.model == model:
                self._registered.pop(address, None)
        self._changed.set()

    def distinct(self) -> list[WorkerClient]:
        """One client per worker, though a name such as localhost may stand for several addresses."""
        redundant = {
            address
            for addresses in self._resolved.values()
            if any(address in self.clients and self.clients[address].state for address in addresses)
            for address in addresses
        }
        found: dict[str, WorkerClient] = {}
        for client in sorted(self.clients.values(), key=lambda client: not client.connected):
            if client.state or client.address not in redundant:
                found.setdefault(client.state.id if client.state else client.address, client)
        return sorted(found.values(), key=lambda client: client.address)

    def nodes(self) -> dict[str, NodeReport]:
        """By peer id. Every worker reports the nodes that it is connected to; the freshest report wins."""
        found: dict[str, NodeReport] = {}
        for client in sorted(self.distinct(), key=lambda client: client.updated_at):
            if client.state and client.connected:
                for node in client.state.nodes:
                    workers = found[node.peer_id].workers if node.peer_id in found else 0
                    found[node.peer_id] = NodeReport(client.state.model, node, workers + 1)
        return found

    async def run(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            for target in self._resolved:
                group.create_task(self._keep_resolving(target))
            while True:
                oldest = time.monotonic() - self._lease_seconds
                self._registered = {address: at for address, at in self._registered.items() if at > oldest}
                listed = self._launched.union(self._registered, *self._resolved.values())
                for address in listed - self.clients.keys():
                    client = WorkerClient(address, self._on_change, self._tls, self._host_name(address))
                    self.clients[address], tasks[address] = client, group.create_task(client.run())
                for address in self.clients.keys() - listed:
                    # An unlisted worker that still answers keeps its streams.
                    if not self.clients[address].connected:
                        del self.clients[address]
                        tasks.pop(address).cancel()
                        self._on_change()
                await wait_and_clear(self._changed, _LOOKUP_SECONDS)

    def _host_name(self, address: str) -> str:
        targets = (name for name, found in self._resolved.items() if address in found and name != address)
        return next((split_address(target)[0] for target in targets), "")

    async def _keep_resolving(self, target: str) -> None:
        while True:
            # A failed lookup keeps the last answer.
            with contextlib.suppress(OSError, UnicodeError):
                async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
                    addresses = await _resolve(target)
                if addresses != self._resolved[target]:
                    self._resolved[target] = addresses
                    self._changed.set()
            self._never_resolved.discard(target)
            await asyncio.sleep(_LOOKUP_SECONDS)


async def _resolve(target: str) -> set[str]:
    if target.startswith("unix:"):
        return {target}
    host, port = split_address(target)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {join_address(str(address[0]), port) for *_, address in found}
