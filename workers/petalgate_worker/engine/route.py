"""What the engine runs on: a route is a pipeline of hops, and a hop runs a range of transformer blocks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from petalgate_proto.v1 import worker_pb2
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import StepResult


class HopLostError(Exception):
    """The hop is gone, with everything that it had cached."""

    hop: "Hop | None" = None


class Hop(Protocol):
    """One of our nodes, a stock Petals server, or blocks in this process. Called on the event loop."""

    @property
    def alive(self) -> bool: ...

    @property
    def draining(self) -> bool: ...

    @property
    def span(self) -> range: ...

    @property
    def device(self) -> torch.device:
        """The device that its input must be on."""

    @property
    def max_step_tokens(self) -> int: ...

    @property
    def rewinds(self) -> bool:
        """Whether a row may start before the end of its KV, or fork another's: drafts and prefixes need it."""

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        """Steps run, and end, in the order of the calls."""

    def release(self, sequences: Sequence[int], evictable: Sequence[int] = ()) -> None:
        """Frees `sequences`. The `evictable` ones stay, as prefixes, until the hop needs their memory."""


@runtime_checkable
class PagedHop(Protocol):
    """What a hop adds whose KV cache is in our pages, as a stock server's is not."""

    @property
    def capacity_tokens(self) -> int: ...

    def shorten(self, lengths: Mapping[int, int]) -> None:
        """Frees all but the start of these evictable sequences."""


def mark_broken_rows(rows: Sequence[Row], result: StepResult, finite: Sequence[bool]) -> StepResult:
    """A row with a state that is not `finite` becomes BROKEN, and its states are left out."""
    answers, offset = list(result.answers), 0
    kept: list[int] = []
    for index, row in enumerate(rows):
        if answers[index].outcome is Outcome.DONE:
            if all(finite[offset : offset + row.outputs]):
                kept += range(offset, offset + row.outputs)
            else:
                answers[index] = Answer(Outcome.BROKEN, 0)
            offset += row.outputs
    return StepResult(answers, result.hidden[kept])


# Equal hops make equal routes, which share a batch.
Route = tuple[Hop, ...]


def peer_id_of(hop: Hop) -> str:
    """Empty for a hop that is not in the swarm."""
    return getattr(hop, "peer_id", "")


def is_alive(route: Route) -> bool:
    return all(hop.alive for hop in route)


def is_healthy(route: Route) -> bool:
    return all(hop.alive and not hop.draining for hop in route)


@dataclass(frozen=True)
class Coverage:
    missing: tuple[range, ...]
    # The longest sequence that every block has room for.
    capacity_tokens: int


class Router(Protocol):
    async def run(self) -> None:
        """Keeps the routes current, until cancelled."""

    def watch(self, on_change: Callable[[], None]) -> None:
        """Has `on_change` called whenever a hop comes, goes or begins to drain."""

    def choose(self, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop] = ()) -> Route | None:
        """The best route for a sequence of this length, given our sequences on each route."""

    def choose_span(
        self, blocks: range, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop]
    ) -> Route | None:
        """As `choose`, for these blocks alone, and only of hops that are not draining."""

    def coverage(self) -> Coverage: ...

    def nodes(self) -> list[worker_pb2.NodeState]: ...


@runtime_checkable
class SwarmMember(Protocol):
    """What a router adds whose hops are in a swarm."""

    def swarm(self) -> worker_pb2.SwarmState: ...
