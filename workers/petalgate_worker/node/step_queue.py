"""A node's steps, from all its streams. Those that wait together run as one batch."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.gpu.faults import require_working_device
from petalgate_worker.model.gpu.transfer import download
from petalgate_worker.model.runner import ModelRunner, StepInput, StepResult

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class QueuedStep:
    input: StepInput
    span: range
    done: Callable[[StepResult], None]
    failed: Callable[[Exception], None]


class StepQueue:
    """Holds the waiting steps on the event loop, and runs one batch at a time on the compute thread."""

    def __init__(self, runner: ModelRunner, compute: ComputeThread, max_step_tokens: int) -> None:
        self.max_step_tokens = max_step_tokens
        self._runner = runner
        self._compute = compute
        self._owners = itertools.count()
        self._waiting: list[QueuedStep] = []
        self._arrived = asyncio.Event()

    def new_owner(self) -> int:
        """An id for a worker's stream or a stock client's session, within which sequence ids are unique."""
        return next(self._owners)

    def put(self, step: QueuedStep) -> None:
        self._waiting.append(step)
        self._arrived.set()

    def release(self, owner: int, sequences: list[int], evictable: list[int]) -> None:
        self._compute(self._runner.release, owner, sequences, evictable)

    def shorten(self, owner: int, lengths: dict[int, int]) -> None:
        self._compute(self._runner.shorten, owner, lengths)

    def release_owner(self, owner: int) -> None:
        self._waiting = [step for step in self._waiting if step.input.owner != owner]
        self._compute(self._runner.release, owner)

    async def run(self) -> None:
        while True:
            while not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            batch = take_batch(self._waiting, self.max_step_tokens)
            _log.debug("a batch from %d owners", len({step.input.owner for step in batch}))
            try:
                results = await self._compute(self._run, batch)
            except Exception as error:
                _log.exception("a step failed")
                # After a fatal CUDA error this raises. The process then ends, and its streams move to other nodes.
                await self._compute(require_working_device)
                for step in batch:
                    step.failed(error)
            else:
                for step, result in zip(batch, results, strict=True):
                    step.done(result)

    def _run(self, batch: list[QueuedStep]) -> list[StepResult]:
        results = self._runner.run([step.input for step in batch], batch[0].span)
        parts = [result.hidden for result in results]
        on_host = download(torch.cat(parts) if parts[1:] else parts[0]).split([len(part) for part in parts])
        return [result._replace(hidden=hidden) for result, hidden in zip(results, on_host, strict=True)]


def take_batch(waiting: list[QueuedStep], max_tokens: int) -> list[QueuedStep]:
    """Removes the oldest step and all that can run with it. Each owner's steps keep their order."""
    batch: list[QueuedStep] = []
    passed_over: set[int] = set()
    sequences: set[tuple[int, int]] = set()
    for step in waiting:
        owner, rows, hidden = step.input
        own = {(owner, row.sequence) for row in rows}
        parents = {(owner, row.parent) for row in rows}
        fits = len(hidden) <= max_tokens and step.span == waiting[0].span
        if not batch or (fits and owner not in passed_over and sequences.isdisjoint(own | parents)):
            batch.append(step)
            sequences |= own
            max_tokens -= len(hidden)
        else:
            passed_over.add(owner)
    waiting[:] = [step for step in waiting if step not in batch]
    return batch
