"""The route of `--local`: one hop, with all the blocks in this process."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from petalgate_proto.v1 import worker_pb2
from petalgate_worker.engine.route import Coverage, Hop, Route
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import Job, ModelRunner, Result

_OWNER = 0


class LocalBlocks:
    """Both the hop and its router."""

    alive = True
    draining = False
    rewinds = True

    def __init__(self, blocks: ModelRunner, compute: Compute, max_step_tokens: int) -> None:
        self._blocks = blocks
        self._compute = compute
        self.device = blocks.placement.device
        self.max_step_tokens = max_step_tokens

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        (result,) = await self._compute(self._blocks.run, [Job(_OWNER, rows, hidden)], self._blocks.span)
        return result

    def release(self, sequences: Sequence[int], parked: Sequence[int] = ()) -> None:
        self._compute(self._blocks.release, _OWNER, sequences, parked)

    async def run(self) -> None:
        await asyncio.Event().wait()

    def watch(self, on_change: Callable[[], None]) -> None:
        pass

    def choose(self, tokens: int, load: Mapping[Route, int], shunned: Collection[Hop] = ()) -> Route:
        return (self,)

    def coverage(self) -> Coverage:
        return Coverage((), self._blocks.capacity_tokens)

    def nodes(self) -> list[worker_pb2.NodeState]:
        return []
