"""A span of transformer blocks with its KV cache. One thread at a time may call it."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from petalgate_proto.process import StartupError
from petalgate_proto.values import format_size
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.device import Placement, return_freed_memory
from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS, KVCacheManager
from petalgate_worker.model.kv_cache.store import KvStore
from petalgate_worker.model.loading.weights import load_module
from petalgate_worker.model.rows import Answer, Row

_log = logging.getLogger(__name__)


class Job(NamedTuple):
    """One owner's step."""

    owner: int
    rows: Sequence[Row]
    hidden: torch.Tensor


class Result(NamedTuple):
    answers: list[Answer]
    # The states that the done rows asked for, one row after another.
    hidden: torch.Tensor


class Occupancy(NamedTuple):
    active: Counter[int]
    used_tokens: int


class ModelRunner:
    def __init__(self, architecture: Architecture, span: range, placement: Placement, kv_bytes: int) -> None:
        spec = architecture.cache_spec(placement.dtype, placement.kv_dtype)
        page_bytes = PAGE_TOKENS * len(span) * spec.bytes_per_token
        pages = kv_bytes // page_bytes
        if not pages:
            raise StartupError(
                f"too little memory: the KV cache gets {format_size(kv_bytes)} and needs at least "
                f"{format_size(page_bytes)}; raise --kv-memory or --max-memory, or hold fewer blocks"
            )
        if architecture.packed and (placement.device.type, placement.dtype) != ("cpu", torch.float32):
            _log.warning(
                "the kernels for %s need --device cpu and --dtype float32; here it is slow, "
                "and its text may depend on the batch",
                architecture.checkpoint.name,
            )
        self.span = span
        self.placement = placement
        self.hidden_size = architecture.hidden_size
        self.capacity_tokens = pages * PAGE_TOKENS
        # Replaced whole after each change, so that another thread may read it.
        self.occupancy = Occupancy(Counter(), 0)
        self._layers = {
            index: load_module(architecture, name, placement)
            for index, name in zip(span, architecture.block_names(span), strict=True)
        }
        self._rotary = architecture.rotary(placement.device)
        self._table = KVCacheManager(pages)
        self._store = KvStore(len(span), spec.kv_heads, spec.head_dim, pages, placement, spec.dtype)
        # Converting and quantising the weights frees more than is kept.
        return_freed_memory()

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job], span: range) -> list[Result]:
        """Runs the jobs as one batch through `span`, which is any part of ours."""
        rows = [(job.owner, self._rotary.as_cached(row)) for job in jobs for row in job.rows]
        admission = self._table.admit(rows, span)
        self._note_occupancy()
        self._store.grow(self._table.extent_pages)
        if admission.copies:
            self._store.copy(admission.copies)

        hidden = torch.cat([job.hidden.to(self.placement.device, self.placement.dtype) for job in jobs])
        done = [index in admission.pages for index in range(len(rows))]
        hidden = _tails(
            hidden, [(row.length, row.length * ok) for (_, row), ok in zip(rows, done, strict=True)]
        )
        running = [row for _, row in itertools.compress(rows, done)]
        if running:
            pages = [admission.pages[index] for index in sorted(admission.pages)]
            cache = dict(zip(self.span, self._store.layers, strict=True))
            hidden = self._forward(hidden, PackedStep(running, pages, cache, self.placement), running, span)
            hidden = _tails(hidden, [(row.length, row.outputs) for row in running])

        answers, outcomes = iter(admission.answers), iter(done)
        sizes = [sum(row.outputs * next(outcomes) for row in job.rows) for job in jobs]
        return [
            Result([next(answers) for _ in job.rows], states)
            for job, states in zip(jobs, hidden.split(sizes), strict=True)
        ]

    @torch.inference_mode()
    def release(self, owner: int, sequences: Iterable[int] | None = None, parked: Iterable[int] = ()) -> None:
        self._table.park(owner, self._rotary.cached_numbers(parked))
        self._table.release(owner, None if sequences is None else self._rotary.cached_numbers(sequences))
        self._store.shrink(self._table.extent_pages)
        self._note_occupancy()
        if not self.occupancy.active:
            return_freed_memory()

    def close(self) -> None:
        """Frees the memory now, whoever still refers to this object."""
        self._layers.clear()
        self._store.layers.clear()

    @torch.inference_mode()
    def time_one_token(self) -> float:
        """Seconds for one token through all the blocks. Leaves the cache alone."""
        started = time.perf_counter()
        sample = self._store.layers[0]
        scratch = sample.new_zeros(PAGE_TOKENS, *sample.shape[1:])
        rows = [Row(0, 0, 1, 1)]
        step = PackedStep(rows, [[0]], dict.fromkeys(self.span, scratch), self.placement)
        self._forward(
            sample.new_ones(1, self.hidden_size, dtype=self.placement.dtype), step, rows, self.span
        ).cpu()
        return time.perf_counter() - started

    def _forward(
        self, hidden: torch.Tensor, step: PackedStep, rows: Sequence[Row], span: range
    ) -> torch.Tensor:
        hidden = hidden[None]
        tables = self._rotary.tables(hidden, step.positions, rows, span)
        for index in span:
            if self.placement.cores:
                self.placement.cores.take()
            hidden = self._layers[index].forward(hidden, position_embeddings=tables[index], packed_step=step)
        return hidden[0]

    def _note_occupancy(self) -> None:
        self.occupancy = Occupancy(self._table.active(), self._table.used_pages * PAGE_TOKENS)


def _tails(hidden: torch.Tensor, rows: list[tuple[int, int]]) -> torch.Tensor:
    """For each (length, kept), the last `kept` states of that row."""
    if all(length == kept for length, kept in rows):
        return hidden
    ends = itertools.accumulate(length for length, _ in rows)
    index = [i for end, (_, kept) in zip(ends, rows, strict=True) for i in range(end - kept, end)]
    return hidden.index_select(0, torch.tensor(index, dtype=torch.int64, device=hidden.device))
