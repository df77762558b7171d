"""The main loop: plan steps, send each down its route, sample, publish."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

import torch

from petalgate_proto.tasks import nap
from petalgate_proto.transport import SHUTTING_DOWN
from petalgate_proto.v1.worker_pb2 import Counts
from petalgate_worker.engine.choice import Choice
from petalgate_worker.engine.errors import (
    DrainingError,
    EngineError,
    OverloadedError,
    StepFailedError,
    UnservedError,
)
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.grammar import Grammar
from petalgate_worker.engine.lane import Step
from petalgate_worker.engine.readout import Read, Reading, Readout
from petalgate_worker.engine.request import Request
from petalgate_worker.engine.route import HopLostError, Router
from petalgate_worker.engine.scheduler import MAX_LOSSES, Limits, Scheduler
from petalgate_worker.engine.speculation import Speculator
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.rows import Outcome

_log = logging.getLogger(__name__)

MAX_WAITING = 8192
# How often waiting sequences are tried again when nothing else happens.
_RETRY_SECONDS = 0.1
# Powers of two, up to the most sequences that can be active.
_BATCH_BUCKETS = 13


class Engine:
    def __init__(
        self,
        ends: EmbeddingAndHead,
        tokenizer: Tokenizer,
        router: Router,
        compute: Compute,
        limits: Limits,
        speculator: Speculator,
    ) -> None:
        self._ends = ends
        self._tokenizer = tokenizer
        self._router = router
        self._compute = compute
        self._limits = limits
        self._speculator = speculator
        self._readout = Readout(ends, len(tokenizer.bytes))
        self._scheduler = Scheduler[Choice](router, limits, self._give_up)
        self._generations: set[Generation] = set()
        self._wake = asyncio.Event()
        self._counts = Counts(steps=[0] * _BATCH_BUCKETS)
        self.draining = False
        router.watch(self._wake.set)

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def load(self) -> tuple[int, int]:
        """Active and waiting sequences."""
        return self._scheduler.active, self._scheduler.waiting

    @property
    def counts(self) -> Counts:
        self._counts.reroutes = self._scheduler.reroutes
        return self._counts

    @contextlib.contextmanager
    def generate(self, request: Request, grammar: Grammar | None = None) -> Iterator[Generation]:
        """Leaving the block frees all that the request holds, here and on the nodes."""
        if self.draining:
            raise DrainingError(SHUTTING_DOWN)
        if self._scheduler.waiting + len(request.prompts) * request.n > MAX_WAITING:
            raise OverloadedError(f"the worker lets at most {MAX_WAITING} sequences wait")
        generation = Generation(request, self._tokenizer, grammar)
        self._generations.add(generation)
        for choice in generation.choices:
            if not choice.finished:
                self._scheduler.add(choice)
        self._wake.set()
        try:
            yield generation
        finally:
            self._generations.remove(generation)
            for choice in generation.choices:
                self._scheduler.remove(choice)
                self._speculator.forget(choice)
            self._wake.set()

    def abandon(self) -> None:
        """Ends every request with an error that tells the gateway to move it."""
        for generation in self._generations:
            generation.fail(DrainingError(SHUTTING_DOWN))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as steps:
            while True:
                for step in self._scheduler.plan(time.monotonic()):
                    steps.create_task(self._run_step(step))
                await nap(self._wake, _RETRY_SECONDS if self._scheduler.waiting else None)

    async def _run_step(self, step: Step[Choice]) -> None:
        try:
            started = time.monotonic()
            outcomes, hidden = await self._traverse(step)
            await self._advance(
                step, [i for i, outcome in enumerate(outcomes) if outcome is Outcome.DONE], hidden
            )
            chunked = not all(row.outputs for row in step.rows)
            step.pace.record(len(step.token_ids), time.monotonic() - started, chunked=chunked)
            self._counts.steps[(len(step.rows) - 1).bit_length()] += 1
            self._counts.rows += len(step.rows)
            await self._guess(step, outcomes)
        except HopLostError:
            self._scheduler.fail(step)
        except Exception as error:
            _log.exception("a step failed")
            for index in range(len(step.rows)):
                if choice := step.sequence(index):
                    self._scheduler.remove(choice)
                    choice.generation.fail(StepFailedError(f"a step failed: {type(error).__name__}: {error}"))
            self._scheduler.fail(step)
            # If even this fails, as after a CUDA error, the process ends and can be started again.
            await self._compute(lambda: self._ends.logits(self._ends.embed([0])).cpu())
        else:
            self._scheduler.complete(step, outcomes, time.monotonic())
        self._wake.set()

    async def _traverse(self, step: Step[Choice]) -> tuple[list[Outcome], torch.Tensor]:
        """Takes the rows through every hop. One that a hop does not finish goes no further."""
        route = step.route
        hidden = await self._compute(lambda: self._ends.embed(step.token_ids).to(route[0].device))
        outcomes = [Outcome.DONE] * len(step.rows)
        for hop in route:
            going = [index for index, outcome in enumerate(outcomes) if outcome is Outcome.DONE]
            if not going:
                break
            rows = [step.rows[index] for index in going]
            if hop is not route[-1]:
                rows = [row._replace(outputs=row.length) for row in rows]
            answers, hidden = await hop.step(rows, hidden)
            for index, answer in zip(going, answers, strict=True):
                outcomes[index] = answer.outcome
                if answer.outcome is Outcome.BROKEN and (choice := step.sequence(index)):
                    choice.shunned.add(hop)
        return outcomes, hidden

    async def _advance(self, step: Step[Choice], done: list[int], hidden: torch.Tensor) -> None:
        """`hidden` holds the states that the `done` rows asked for."""
        readings: dict[int, Reading] = {}
        line = 0
        for index in done:
            row = step.rows[index]
            if row.outputs and (choice := step.sequence(index)):
                readings[index] = Reading(
                    choice, line, row.start + row.length - row.outputs, row.outputs, choice.draft
                )
            line += row.outputs
        if not readings:
            return
        reads = await self._compute(self._readout.read, hidden, list(readings.values()))
        for index, read in zip(readings, reads, strict=True):
            # It may have left in the meantime.
            if choice := step.sequence(index):
                self._apply(choice, read)

    def _apply(self, choice: Choice, read: Read) -> None:
        if read.error:
            self._scheduler.remove(choice)
            choice.generation.fail(read.error)
            return
        if choice.unread is not None:
            choice.read_prompt(read.positions, read.prompt_scores, read.state_sum)
        if choice.draft and read.tokens:
            self._counts.drafted_tokens += len(choice.draft)
            self._counts.accepted_tokens += len(read.tokens) - 1
        for token in read.tokens:
            self._scheduler.extend(choice, token.token)
            choice.publish_last_token(token)
            if choice.finished:
                break
        if choice.finished:
            self._scheduler.remove(choice)

    async def _guess(self, step: Step[Choice], outcomes: list[Outcome]) -> None:
        """For the sequences that this step brought to their last token, before any can be packed again."""
        rows = {
            choice: index
            for index, row in enumerate(step.rows)
            if row.outputs and outcomes[index] is Outcome.DONE and (choice := step.sequence(index))
        }
        decoding = [choice for choice in rows if choice.unread is None and choice.generated]
        if decoding and all(hop.rewinds for hop in step.route):
            for choice, draft in (await self._speculator.guess(decoding, step.pace)).items():
                if step.sequence(rows[choice]):
                    choice.draft = draft

    def _give_up(self, choice: Choice, stranded: bool) -> None:
        if not stranded:
            overflow = "the request comes to NaN on every route; try a wider --dtype on the nodes"
            choice.generation.fail(
                EngineError(overflow if choice.shunned else f"the request lost {MAX_LOSSES} nodes in a row")
            )
            return
        gaps = ", ".join(f"{gap.start}:{gap.stop}" for gap in self._router.coverage().missing)
        lack = f"served blocks {gaps}" if gaps else f"had room for {len(choice.tokens)} tokens"
        choice.generation.fail(UnservedError(f"no node has {lack} for {self._limits.recovery_seconds:g} s"))
