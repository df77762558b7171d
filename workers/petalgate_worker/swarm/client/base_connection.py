"""What the router knows of a server of blocks, be it one of our nodes or a stock Petals server."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import Hop
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import StepResult
from petalgate_worker.swarm.client.latency import LatencyStats


class Connection(ABC):
    """One server's limits, load and latency. `ConnectionManager` owns it, and only the event loop calls it."""

    def __init__(self, blocks: range, welcome: pb.Welcome, hidden_size: int) -> None:
        self.blocks, self.welcome, self.status = blocks, welcome, welcome.status
        # Set by `ConnectionManager`.
        self.peer_id = ""
        self.alive = True
        self.steps = 0
        self.step_times = LatencyStats()
        self._round_trips = LatencyStats()
        self._hidden_size = hidden_size
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def run(self) -> None:
        """Lasts as long as the connection, and raises the reason for its end."""

    @abstractmethod
    def hop(self, span: range) -> Hop: ...

    @abstractmethod
    async def step(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult: ...

    @property
    def round_trip_seconds(self) -> float:
        """The minimum of the recent ones: the rest of a ping's time is other work, not distance."""
        return self._round_trips.minimum

    @property
    def max_sequence_tokens(self) -> int:
        return self.welcome.kv_capacity_tokens

    def has_room(self, tokens: int) -> bool:
        return tokens <= self.welcome.kv_capacity_tokens - self.status.kv_used_tokens

    def _fail(self, reason: Exception) -> None:
        self.alive = False
        if not self._failure.done():
            self._failure.set_exception(reason)


_C = TypeVar("_C", bound=Connection)


@dataclass(frozen=True)
class RemoteHop(Generic[_C]):
    """Some or all of a server's blocks, as a hop of a route."""

    connection: _C
    span: range
    device = torch.device("cpu")

    @property
    def peer_id(self) -> str:
        return self.connection.peer_id

    @property
    def alive(self) -> bool:
        return self.connection.alive

    @property
    def draining(self) -> bool:
        return self.connection.status.draining

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        return await self.connection.step(self.span, rows, hidden)
