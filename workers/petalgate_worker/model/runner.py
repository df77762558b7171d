"""Runs steps through a span of transformer blocks."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.device import Placement, return_freed_memory
from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS, KVCacheManager
from petalgate_worker.model.kv_cache.store import KVCacheTensors
from petalgate_worker.model.loading.weights import load_module
from petalgate_worker.model.rows import Answer, Row

_log = logging.getLogger(__name__)


class StepInput(NamedTuple):
    """A step of one owner, which is a worker's stream, a stock client's session or the local worker."""

    owner: int
    rows: Sequence[Row]
    hidden: torch.Tensor


class StepResult(NamedTuple):
    answers: list[Answer]
    # The states that the done rows asked for, one row after another.
    hidden: torch.Tensor


class Occupancy(NamedTuple):
    active: Counter[int]
    used_tokens: int


class ModelRunner:
    """Owns the weights of a span of blocks and their KV cache, and runs the forward pass for a batch of steps.

    Only the compute thread calls its methods. Any thread may read `occupancy` and `free_tokens`.
    """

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
        # Replaced whole after each change, since other threads read it.
        self.occupancy = Occupancy(Counter(), 0)
        self._layers = {
            index: load_module(architecture, name, placement)
            for index, name in zip(span, architecture.block_names(span), strict=True)
        }
        self._rotary = architecture.rotary(placement.device)
        self._kv_manager = KVCacheManager(pages)
        self._kv_tensors = KVCacheTensors(spec, len(span), pages, placement.device)
        # Converting and quantising the weights frees more than is kept.
        return_freed_memory()

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.occupancy.used_tokens

    @torch.inference_mode()
    def run(self, inputs: Sequence[StepInput], span: range) -> list[StepResult]:
        """Runs the steps as one batch through `span`, which may be any part of this runner's."""
        rows = [(step.owner, self._rotary.with_cache_ids(row)) for step in inputs for row in step.rows]
        admission = self._kv_manager.admit(rows, span)
        self._update_occupancy()
        self._kv_tensors.grow(self._kv_manager.extent_pages)
        if admission.copies:
            self._kv_tensors.copy(admission.copies)

        hidden = torch.cat([step.hidden.to(self.placement.device, self.placement.dtype) for step in inputs])
        done = [index in admission.pages for index in range(len(rows))]
        # A row that missed or found no room takes no part in the forward pass.
        kept = [(row.length, row.length * ok) for (_, row), ok in zip(rows, done, strict=True)]
        hidden = _last_states(hidden, kept)
        running = [row for _, row in itertools.compress(rows, done)]
        if running:
            pages = [admission.pages[index] for index in sorted(admission.pages)]
            cache = dict(zip(self.span, self._kv_tensors.layers, strict=True))
            hidden = self._forward(hidden, PackedStep(running, pages, cache, self.placement), running, span)
            hidden = _last_states(hidden, [(row.length, row.outputs) for row in running])

        answers, outcomes = iter(admission.answers), iter(done)
        sizes = [sum(row.outputs * next(outcomes) for row in step.rows) for step in inputs]
        return [
            StepResult([next(answers) for _ in step.rows], states)
            for step, states in zip(inputs, hidden.split(sizes), strict=True)
        ]

    @torch.inference_mode()
    def release(
        self, owner: int, sequences: Iterable[int] | None = None, evictable: Iterable[int] = ()
    ) -> None:
        self._kv_manager.mark_evictable(owner, self._rotary.cache_ids(evictable))
        self._kv_manager.release(owner, None if sequences is None else self._rotary.cache_ids(sequences))
        self._kv_tensors.shrink(self._kv_manager.extent_pages)
        self._update_occupancy()
        if not self.occupancy.active:
            return_freed_memory()

    def close(self) -> None:
        """Frees the memory now, whoever still refers to this object."""
        self._layers.clear()
        self._kv_tensors.layers.clear()

    @torch.inference_mode()
    def time_one_token(self) -> float:
        """Seconds for one token through all the blocks. Leaves the cache alone."""
        started = time.perf_counter()
        sample = self._kv_tensors.layers[0]
        scratch = sample.new_zeros(PAGE_TOKENS, *sample.shape[1:])
        rows = [Row(0, 0, 1, 1)]
        step = PackedStep(rows, [[0]], dict.fromkeys(self.span, scratch), self.placement)
        hidden = sample.new_ones(1, self.hidden_size, dtype=self.placement.dtype)
        self._forward(hidden, step, rows, self.span).cpu()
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

    def _update_occupancy(self) -> None:
        self.occupancy = Occupancy(self._kv_manager.active(), self._kv_manager.used_pages * PAGE_TOKENS)


def _last_states(hidden: torch.Tensor, rows: list[tuple[int, int]]) -> torch.Tensor:
    """For each (length, kept), the last `kept` states of that row."""
    if all(length == kept for length, kept in rows):
        return hidden
    ends = itertools.accumulate(length for length, _ in rows)
    index = [i for end, (_, kept) in zip(ends, rows, strict=True) for i in range(end - kept, end)]
    return hidden.index_select(0, torch.tensor(index, dtype=torch.int64, device=hidden.device))
