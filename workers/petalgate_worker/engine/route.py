"""The seam under the engine: routes of hops. Nothing above it knows where a hop's blocks are."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from petalgate_proto.v1 import worker_pb2
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import Result


class HopLostError(Exception):
    """The hop is gone, with everything that it had cached."""


class Hop(Protocol):
    @property
    def alive(self) -> bool: ...

    @property
    def draining(self) -> bool: ...

    @property
    def device(self) -> torch.device:
        """Where it wants its input."""

    @property
    def max_step_tokens(self) -> int: ...

    @property
    def rewinds(self) -> bool:
        """Whether it can rewind and fork. If not, each row starts where the last ended, and none is parked."""

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        """Steps run, and end, in the order of the calls."""

    def release(self, sequences: Sequence[int], parked: Sequence[int] = ()) -> None:
        """Parked sequences stay, to be forked, until the hop needs their room."""


# Equal hops make equal routes, which share a batch.
Route = tuple[Hop, ...]


@dataclass(frozen=True)
class Coverage:
    missing: tuple[range, ...]
    # The longest sequence that every block has room for.
    capacity_tokens: int


class Router(Protocol):
    async def run(self) -> None:
        """Keeps the routes current, for ever."""

    def watch(self, on_change: Callable[[], None]) -> None:
        """Has `on_change` called whenever a hop comes, goes or begins to drain."""

    def choose(self, tokens: int, load: Mapping[Route, int], shunned: Collection[Hop] = ()) -> Route | None:
        """The best route for a sequence of this length, given our sequences on each route."""

    def coverage(self) -> Coverage: ...

    def nodes(self) -> list[worker_pb2.NodeState]: ...
