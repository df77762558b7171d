"""The worker's main loop. `Engine.run` schedules steps and `Engine._run_step` runs each, in six numbered stages."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

import torch

from petalgate_common.async_tasks import wait_and_clear
from petalgate_common.block_ranges import format_ranges
from petalgate_common.rpc.channel_options import SHUTTING_DOWN
from petalgate_proto.v1.worker_pb2 import Counts
from petalgate_worker import errors
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.output_collector import RequestOutputCollector
from petalgate_worker.engine.request import Request
from petalgate_worker.engine.route import HopLostError, Router
from petalgate_worker.engine.sampling.output_head import HeadInput, HeadOutput, OutputHead
from petalgate_worker.engine.scheduling.scheduler import MAX_ROUTE_FAILURES, Scheduler, SchedulerConfig
from petalgate_worker.engine.scheduling.state import KVAllocation, Step
from petalgate_worker.engine.sequence import Sequence
from petalgate_worker.engine.speculative.speculator import Speculator
from petalgate_worker.engine.structured.grammar import Grammar
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.gpu.faults import require_working_device
from petalgate_worker.model.rows import Outcome
from petalgate_worker.tokenization.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

# For each salt. Small and resumed requests go beyond it, so that a few large ones cannot shut them out.
MAX_WAITING = 8192
_SMALL_REQUEST_SEQUENCES = 8
_MAX_WAITING_IN_ALL = 4 * MAX_WAITING
# How often waiting sequences are tried again when nothing else happens.
_RETRY_SECONDS = 0.1
# Steps are counted by batch size, in powers of two up to the most sequences that can be active.
_BATCH_BUCKETS = 13

_Outputs = dict[KVAllocation[Sequence], HeadOutput]


class Engine:
    """Generates for all the requests of one model, with continuous batching.

    Owns the scheduler and the running requests. The worker's event loop calls it, and tensor work goes to the
    compute thread. Several steps can be in flight, and a sequence can leave during any `await` of theirs.
    """

    def __init__(
        self,
        embedding_and_head: EmbeddingAndHead,
        tokenizer: Tokenizer,
        router: Router,
        compute: ComputeThread,
        config: SchedulerConfig,
        speculator: Speculator,
    ) -> None:
        self._model = embedding_and_head
        self._tokenizer = tokenizer
        self._router = router
        self._compute = compute
        self._config = config
        self._speculator = speculator
        self._head = OutputHead(embedding_and_head, len(tokenizer.token_bytes))
        self._scheduler = Scheduler[Sequence](router, config, self._give_up, self._on_admitted)
        self._inputs = self._scheduler.hop_inputs
        self._generations: set[Generation] = set()
        # Those that the scheduler has yet to see.
        self._arrivals: set[RequestOutputCollector] = set()
        self._wake = asyncio.Event()
        self._counts = Counts(steps=[0] * _BATCH_BUCKETS)
        self.draining = False
        router.watch(self._wake.set)

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of active and of waiting sequences."""
        return self._scheduler.active, self._scheduler.waiting

    @property
    def counts(self) -> Counts:
        self._counts.reroutes = self._scheduler.reroutes
        self._counts.reroutes_by_node.clear()
        self._counts.reroutes_by_node.update(self._scheduler.reroutes_by_node)
        return self._counts

    @contextlib.contextmanager
    def generate(self, request: Request, grammar: Grammar | None = None) -> Iterator[Generation]:
        """Adds a request. Leaving the block ends its sequences, whose pages are freed or become evictable."""
        if self.draining:
            raise errors.DrainingError(SHUTTING_DOWN)
        self._require_room_to_wait(request)
        generation = Generation(request, self._tokenizer, grammar)
        self._generations.add(generation)
        self._arrivals.add(generation)
        for sequence in generation.sequences:
            if not sequence.finished:
                self._scheduler.add(sequence)
        self._wake.set()
        try:
            yield generation
        finally:
            self._generations.remove(generation)
            for sequence in generation.sequences:
                self._scheduler.remove(sequence)
                self._speculator.release(sequence)
            self._wake.set()

    def _require_room_to_wait(self, request: Request) -> None:
        count = len(request.prompts) * request.n
        if self._scheduler.waiting + count > _MAX_WAITING_IN_ALL:
            raise errors.OverloadedError(f"the worker lets at most {_MAX_WAITING_IN_ALL} sequences wait")
        exempt = count <= _SMALL_REQUEST_SEQUENCES or any(progress.token_ids for progress in request.resume)
        if not exempt and self._scheduler.waiting_of(request.cache_salt) + count > MAX_WAITING:
            raise errors.OverloadedError(f"the worker lets at most {MAX_WAITING} sequences of a key wait")

    def abort_all(self) -> None:
        """Ends every request with an error that tells the gateway to resume it on another worker."""
        for generation in self._generations:
            generation.fail(errors.DrainingError(SHUTTING_DOWN))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                # 1. Pack: each route's next tokens become steps, with one row for each sequence.
                for step in self._scheduler.schedule(time.monotonic()):
                    tasks.create_task(self._run_step(step))
                while self._arrivals:
                    self._arrivals.pop().set_queued(True)
                await wait_and_clear(self._wake, _RETRY_SECONDS if self._scheduler.waiting else None)

    async def _run_step(self, step: Step[Sequence]) -> None:
        outcomes = [Outcome.DONE] * len(step.rows)
        try:
            started = time.monotonic()
            # 2. Embed the tokens, and send the hidden states through every hop of the route.
            hidden = await self._timed_forward(step, outcomes)
            # 3. Sample from the last hop's states, and verify the draft tokens.
            outputs = await self._sample(step, outcomes, hidden)
            # 4. Append the tokens, which streams them to the client and can end the sequence.
            for allocation, output in outputs.items():
                if allocation.held:
                    self._apply(allocation.sequence, output)
            self._record(step, time.monotonic() - started)
            # 5. Propose the draft tokens of the next step, while these sequences cannot yet be packed.
            await self._propose_drafts(step, outputs)
        except HopLostError as loss:
            self._scheduler.fail(step, loss.hop, outcomes)
        except Exception as error:
            _log.exception("a step failed")
            reason = f"a step failed: {type(error).__name__}: {error}"
            for allocation in step.allocations:
                if allocation.held:
                    self._fail(allocation.sequence, errors.StepFailedError(reason))
            self._scheduler.fail(step)
            # If either raises, the process ends and can be started again.
            await self._compute(require_working_device)
            await self._compute(lambda: self._model.logits(self._model.embed([0])).cpu())
        else:
            # 6. Hand the sequences back to the scheduler, which requeues those that a hop did not run.
            self._scheduler.complete(step, outcomes, time.monotonic())
        self._wake.set()

    async def _timed_forward(self, step: Step[Sequence], outcomes: list[Outcome]) -> torch.Tensor:
        hop_seconds: list[float] = []
        try:
            return await self._forward(step, outcomes, hop_seconds)
        finally:
            hops = step.hops
            for timing in {allocation.sequence.collector.timing for allocation in step.allocations}:
                timing.add_step(hops, hop_seconds)

    async def _forward(
        self, step: Step[Sequence], outcomes: list[Outcome], hop_seconds: list[float]
    ) -> torch.Tensor:
        """Sets each row's outcome, and gives the output states of the DONE rows. Any other row goes no further."""
        hops = step.hops
        if self._inputs and hops[0] is not step.route[0]:
            hidden = self._inputs.read(hops[0].span.start, step.rows)
        else:
            hidden = await self._compute(
                lambda: self._model.embed(step.token_ids, step.rows).to(hops[0].device)
            )
        for hop in hops:
            remaining = [index for index, outcome in enumerate(outcomes) if outcome is Outcome.DONE]
            if not remaining:
                break
            rows = [step.rows[index] for index in remaining]
            if self._inputs and hop is not hops[0]:
                self._inputs.write(hop.span.start, rows, hidden)
            if hop is not hops[-1]:
                rows = [row._replace(outputs=row.length) for row in rows]
            sent = time.monotonic()
            try:
                answers, hidden = await hop.step(rows, hidden)
            except HopLostError as loss:
                loss.hop = hop
                raise
            finally:
                # The wait for a node that hangs is time at that hop too.
                hop_seconds.append(time.monotonic() - sent)
            for index, answer in zip(remaining, answers, strict=True):
                outcomes[index] = answer.outcome
                if answer.outcome is Outcome.MISS:
                    step.nearest[index] = answer.cached
                if answer.outcome is Outcome.BROKEN and (sequence := step.sequence(index)):
                    sequence.excluded.add(hop)
        return hidden

    def _record(self, step: Step[Sequence], seconds: float) -> None:
        if step.partial:
            self._counts.replayed_tokens += len(step.token_ids)
            return
        step.cost_model.record(
            len(step.token_ids), seconds, chunked=not all(row.outputs for row in step.rows)
        )
        self._counts.steps[(len(step.rows) - 1).bit_length()] += 1
        self._counts.rows += len(step.rows)
        self._counts.tokens += len(step.token_ids)

    async def _sample(self, step: Step[Sequence], outcomes: list[Outcome], hidden: torch.Tensor) -> _Outputs:
        inputs = {}
        offset = 0
        for allocation, row, outcome in zip(step.allocations, step.rows, outcomes, strict=True):
            if outcome is Outcome.DONE and row.outputs:
                if allocation.held:
                    sequence, position = allocation.sequence, row.start + row.length - row.outputs
                    inputs[allocation] = HeadInput(sequence, offset, position, row.outputs, sequence.draft)
                offset += row.outputs
        outputs = await self._compute(self._head.run, hidden, list(inputs.values())) if inputs else []
        return dict(zip(inputs, outputs, strict=True))

    def _apply(self, sequence: Sequence, output: HeadOutput) -> None:
        if output.error:
            self._fail(sequence, output.error)
            return
        if sequence.next_prompt_output is not None:
            sequence.add_prompt_outputs(output.positions, output.prompt_logprobs, output.state_sum)
        if sequence.draft and output.tokens:
            self._counts.drafted_tokens += len(sequence.draft)
            self._counts.accepted_tokens += len(output.tokens) - 1
        if output.tokens and (timing := sequence.collector.timing).first_token_at is None:
            timing.begin_decode(time.monotonic())
        for sampled in output.tokens:
            sequence.append(sampled.token)
            sequence.publish_last_token(sampled)
            if sequence.finished:
                break
        if sequence.finished:
            self._scheduler.remove(sequence)

    async def _propose_drafts(self, step: Step[Sequence], outputs: _Outputs) -> None:
        decoding = {each.sequence: each for each in outputs if each.held and each.sequence.generated}
        decoding = {sequence: each for sequence, each in decoding.items() if sequence.speculates}
        if decoding and all(hop.rewinds for hop in step.route):
            for sequence, draft in (await self._speculator.propose(list(decoding), step.cost_model)).items():
                if decoding[sequence].held:
                    sequence.draft = draft

    def _on_admitted(self, sequence: Sequence) -> None:
        self._arrivals.discard(sequence.collector)
        sequence.collector.set_queued(False)
        timing = sequence.collector.timing
        timing.admitted_at = timing.admitted_at or time.monotonic()

    def _fail(self, sequence: Sequence, error: errors.EngineError) -> None:
        self._scheduler.remove(sequence)
        sequence.collector.fail(error)

    def _give_up(self, sequence: Sequence, unroutable: bool) -> None:
        error_type = errors.ModelUnavailableError if unroutable else errors.EngineError
        if unroutable:
            gaps = format_ranges((gap.start, gap.stop) for gap in self._router.coverage().missing)
            lack = f"served blocks {gaps}" if gaps else f"had room for {len(sequence.tokens)} tokens"
            reason = f"no node has {lack} for {self._config.recovery_seconds:g} s"
        elif sequence.excluded:
            reason = "the request comes to NaN on every route; give the blocks a wider --dtype or --kv-dtype"
        else:
            reason = f"the request lost {MAX_ROUTE_FAILURES} nodes in a row"
        sequence.collector.fail(error_type(reason))
