"""Which addresses may hold a worker: the configured ones, what their names resolve to, and the registered."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from petalgate.pool.errors import OverloadedError
from petalgate.pool.member import Member
from petalgate_proto.tasks import nap
from petalgate_proto.tls import Tls
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.values import join_address, split_address

MAX_REGISTERED = 256
_LOOKUP_SECONDS = 2
_LOOKUP_TIMEOUT_SECONDS = 5


class Node(NamedTuple):
    model: str
    state: pb.NodeState
    # How many workers are linked to it.
    workers: int


class Roster:
    def __init__(
        self,
        targets: Sequence[str],
        lease_seconds: float,
        on_change: Callable[[], None],
        tls: Tls | None = None,
    ) -> None:
        self.members: dict[str, Member] = {}
        self._resolved: dict[str, set[str]] = {target: set() for target in targets}
        self._registered: dict[str, float] = {}
        self._lease_seconds = lease_seconds
        self._on_change = on_change
        self._tls = tls
        self._changed = asyncio.Event()

    def register(self, address: str) -> None:
        if address not in self._registered:
            if len(self._registered) >= MAX_REGISTERED:
                raise OverloadedError(f"{MAX_REGISTERED} workers are already registered")
            self._changed.set()
        self._registered[address] = time.monotonic()

    def distinct(self) -> list[Member]:
        """One member per worker, though a name such as localhost may stand for several addresses."""
        spare = {
            address
            for addresses in self._resolved.values()
            if any(address in self.members and self.members[address].state for address in addresses)
            for address in addresses
        }
        found: dict[str, Member] = {}
        for member in sorted(self.members.values(), key=lambda member: not member.connected):
            if member.state or member.address not in spare:
                found.setdefault(member.state.id if member.state else member.address, member)
        return sorted(found.values(), key=lambda member: member.address)

    def nodes(self) -> dict[str, Node]:
        """By peer id. Every worker reports the nodes that it is linked to; the freshest report wins."""
        found: dict[str, Node] = {}
        for member in sorted(self.distinct(), key=lambda member: member.heard_at):
            if member.state and member.connected:
                for node in member.state.nodes:
                    workers = found[node.peer_id].workers if node.peer_id in found else 0
                    found[node.peer_id] = Node(member.state.model, node, workers + 1)
        return found

    async def run(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            for target in self._resolved:
                group.create_task(self._follow(target))
            while True:
                oldest = time.monotonic() - self._lease_seconds
                self._registered = {address: at for address, at in self._registered.items() if at > oldest}
                listed = set(self._registered).union(*self._resolved.values())
                for address in listed - self.members.keys():
                    self.members[address] = Member(
                        address, self._on_change, self._tls, self._name_of(address)
                    )
                    tasks[address] = group.create_task(self.members[address].run())
                # One that still answers keeps its streams, whatever the list says.
                for address in [
                    a for a, member in self.members.items() if a not in listed and not member.connected
                ]:
                    del self.members[address]
                    tasks.pop(address).cancel()
                    self._on_change()
                await nap(self._changed, _LOOKUP_SECONDS)

    def _name_of(self, address: str) -> str:
        targets = (
            target for target, found in self._resolved.items() if address in found and target != address
        )
        return next((split_address(target)[0] for target in targets), "")

    async def _follow(self, target: str) -> None:
        while True:
            # A failed lookup keeps the last answer.
            with contextlib.suppress(OSError, UnicodeError):
                async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
                    addresses = await _resolve(target)
                if addresses != self._resolved[target]:
                    self._resolved[target] = addresses
                    self._changed.set()
            await asyncio.sleep(_LOOKUP_SECONDS)


async def _resolve(target: str) -> set[str]:
    if target.startswith("unix:"):
        return {target}
    host, port = split_address(target)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {join_address(str(address[0]), port) for *_, address in found}
