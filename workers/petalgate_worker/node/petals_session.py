"""A stock client's session on a node. Its steps become rows, and wait in the same queue as the workers'."""

import asyncio
import itertools

import torch

from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import StepInput, StepResult
from petalgate_worker.node.step_queue import QueuedStep, StepQueue
from petalgate_worker.swarm.p2p.framing import ProtocolError
from petalgate_worker.swarm.petals_compat.stream import join_states

# A stock client cannot replay its tokens, so it counts as the earliest arrival, which is never preempted.
_ARRIVED = 0.0


class PetalsSession:
    """Owns the session's sequences in the KV cache, one for each beam. The event loop calls it."""

    def __init__(self, queue: StepQueue, span: range, batch_size: int, max_length: int) -> None:
        self._queue = queue
        self._owner = queue.new_owner()
        self._span = span
        self._max_length = max_length
        self._ids = itertools.count(1)
        self._sequences = [next(self._ids) for _ in range(batch_size)]
        self._position = 0

    async def step(self, states: torch.Tensor, hypo_ids: list[int]) -> torch.Tensor:
        """`states` is [batch, tokens, hidden]. `hypo_ids`, if any, name the beam that each row continues."""
        batch_size, tokens, _ = states.shape
        if batch_size != len(self._sequences):
            raise ProtocolError(f"the session has a batch of {len(self._sequences)}, not {batch_size}")
        if self._position + tokens > self._max_length:
            raise ProtocolError(f"{self._position} + {tokens} tokens exceed max_length, {self._max_length}")
        in_range = all(0 <= beam < batch_size for beam in hypo_ids)
        if hypo_ids and not (len(hypo_ids) == batch_size and tokens and in_range):
            raise ProtocolError("hypo_ids must name one row of the batch for each, in a step with tokens")
        if not tokens:
            return states
        old = self._sequences
        parents: list[int | None] = [None] * batch_size
        if self._position and hypo_ids and hypo_ids != list(range(batch_size)):
            parents = [old[beam] for beam in hypo_ids]
            self._sequences = [next(self._ids) for _ in old]
        outputs = []
        for chunk in states.split(self._queue.max_step_tokens // batch_size, dim=1):
            outputs.append(await self._run(chunk, parents))
            if any(parents):
                self._queue.release(self._owner, old, [])
                parents = [None] * batch_size
        return join_states(outputs, axis=1)

    def close(self) -> None:
        self._queue.release_owner(self._owner)

    async def _run(self, chunk: torch.Tensor, parents: list[int | None]) -> torch.Tensor:
        tokens = chunk.shape[1]
        rows = [
            Row(sequence, self._position, tokens, tokens, parent, self._max_length, _ARRIVED)
            for sequence, parent in zip(self._sequences, parents, strict=True)
        ]
        outcome: asyncio.Queue[StepResult | Exception] = asyncio.Queue(1)
        step = StepInput(self._owner, rows, join_states(chunk.unbind()))
        self._queue.put(QueuedStep(step, self._span, outcome.put_nowait, outcome.put_nowait))
        result = await outcome.get()
        if isinstance(result, Exception):
            raise ProtocolError(f"a step failed: {type(result).__name__}: {result}")
        if any(answer.outcome is not Outcome.DONE for answer in result.answers):
            raise ProtocolError("the node's KV cache is full")
        self._position += tokens
        return result.hidden.view(chunk.shape)
