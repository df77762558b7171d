"""The main loop of a worker that embeds or reranks: requests in, one vector for each text out."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_common.delta_queue import DeltaQueue
from petalgate_proto.v1.worker_pb2 import Counts
from petalgate_worker import errors
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.gpu.faults import require_working_device
from petalgate_worker.pooling.model import PoolingModel
from petalgate_worker.pooling.scheduler import BatchLimits, Job, PoolingScheduler, Text
from petalgate_worker.pooling.source import BATCH_TOKENS
from petalgate_worker.pooling.tokenizer import Tokenized

_log = logging.getLogger(__name__)

# A batch of any size costs a CPU the reading of the weights, and a GPU the launching of its kernels.
_PADDING_TOKENS = {"cpu": 64, "cuda": 2048}
# Batches are counted by their number of texts, in powers of two.
_BATCH_BUCKETS = 13
_SHUTTING_DOWN = "the worker is shutting down"


@dataclass
class Result:
    choice: int
    vector: NDArray[np.float32]

    def merge(self, later: "Result") -> None:
        raise AssertionError("a text has one result")


class PoolingRequest(DeltaQueue[Result]):
    """One request while it runs. Iterate over it, on the event loop, for its results as their batches end."""

    def __init__(self, owner: str, texts: Mapping[int, Tokenized]) -> None:
        super().__init__()
        self.texts = texts
        self.job = Job(owner, {choice: len(text.token_ids) for choice, text in texts.items()})
        # The batches that held a text of it, and their time.
        self.batches = 0
        self.seconds = 0.0
        self._unfinished = len(texts)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    async def admitted(self) -> None:
        while not self.job.admitted:
            await self._wait_for_change()

    def notify_admitted(self) -> None:
        self._changed.set()

    def publish(self, delta: Result) -> None:
        self._unfinished -= 1
        super().publish(delta)


class PoolingEngine:
    """Owns the scheduler and the running requests. The event loop calls it, and batches go to the compute thread."""

    def __init__(self, model: PoolingModel, compute: ComputeThread, device: torch.device) -> None:
        padding_tokens = _PADDING_TOKENS[device.type] if model.allows_padding else 0
        self._scheduler = PoolingScheduler(BatchLimits(BATCH_TOKENS[device.type], padding_tokens))
        self._model = model
        self._compute = compute
        self._requests: dict[Job, PoolingRequest] = {}
        self._wake = asyncio.Event()
        self._batch_size = 0
        self.counts = Counts(steps=[0] * _BATCH_BUCKETS)
        self.draining = False

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of active and of waiting texts."""
        return self._scheduler.active + self._batch_size, self._scheduler.waiting

    @contextlib.contextmanager
    def submit(self, owner: str, texts: Mapping[int, Tokenized]) -> Iterator[PoolingRequest]:
        """Leaving the block drops the texts that no batch has taken."""
        if self.draining:
            raise errors.DrainingError(_SHUTTING_DOWN)
        request = PoolingRequest(owner, texts)
        self._scheduler.add(request.job)
        self._requests[request.job] = request
        self._admit()
        try:
            yield request
        finally:
            del self._requests[request.job]
            self._scheduler.remove(request.job)
            self._admit()

    def abort_all(self) -> None:
        """Ends every request with an error that tells the gateway to resume it on another worker."""
        for request in self._requests.values():
            request.fail(errors.DrainingError(_SHUTTING_DOWN))

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while batch := self._scheduler.next_batch():
                self._admit()
                self._batch_size = len(batch)
                await self._run_batch(batch)
                self._batch_size = 0

    def _admit(self) -> None:
        for job in self._scheduler.admit():
            self._requests[job].notify_admitted()
            self._wake.set()

    async def _run_batch(self, batch: list[Text]) -> None:
        requests = [self._requests[text.job] for text in batch]
        rows = [request.texts[text.choice] for request, text in zip(requests, batch, strict=True)]
        started = time.monotonic()
        try:
            vectors = await self._compute(self._model.run, rows)
        except Exception as error:
            _log.exception("a batch failed")
            await self._compute(require_working_device)
            for request in requests:
                request.fail(errors.StepFailedError(f"a batch failed: {error}"))
            return
        for request in set(requests):
            request.batches += 1
            request.seconds += time.monotonic() - started
        self.counts.steps[min((len(batch) - 1).bit_length(), _BATCH_BUCKETS - 1)] += 1
        self.counts.rows += len(batch)
        self.counts.tokens += sum(text.length for text in batch)
        for request, text, vector in zip(requests, batch, vectors, strict=True):
            if np.isfinite(vector).all():
                request.publish(Result(text.choice, vector))
            else:
                reason = f"the result for text {text.choice} is not finite; try --dtype float32"
                request.fail(errors.EngineError(reason))
