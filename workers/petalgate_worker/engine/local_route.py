"""The route of `--local`: one hop, with all the blocks in this process."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from petalgate_proto.v1 import worker_pb2
from petalgate_worker.engine.route import Coverage, Hop, Route, mark_broken_rows
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput, StepResult

_OWNER = 0


class LocalRouter:
    """Both the hop and its router."""

    alive = True
    draining = False
    rewinds = True

    def __init__(self, runner: ModelRunner, compute: ComputeThread, max_step_tokens: int) -> None:
        self._runner = runner
        self._compute = compute
        self.device = runner.placement.device
        self.span, self.capacity_tokens = runner.span, runner.capacity_tokens
        self.max_step_tokens = max_step_tokens

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        return await self._compute(self._step, rows, hidden)

    def _step(self, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        (result,) = self._runner.run([StepInput(_OWNER, rows, hidden)], self._runner.span)
        finite = result.hidden.isfinite().all(dim=-1).tolist()
        return result if all(finite) else mark_broken_rows(rows, result, finite)

    def release(self, sequences: Sequence[int], evictable: Sequence[int] = ()) -> None:
        self._compute(self._runner.release, _OWNER, sequences, evictable)

    def shorten(self, lengths: Mapping[int, int]) -> None:
        self._compute(self._runner.shorten, _OWNER, lengths)

    async def run(self) -> None:
        await asyncio.Event().wait()

    def watch(self, on_change: Callable[[], None]) -> None:
        pass

    def choose(self, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop] = ()) -> Route | None:
        return None if self in excluded else (self,)

    def choose_span(
        self, blocks: range, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop]
    ) -> Route | None:
        return None

    def coverage(self) -> Coverage:
        return Coverage((), self._runner.capacity_tokens)

    def nodes(self) -> list[worker_pb2.NodeState]:
        return []
