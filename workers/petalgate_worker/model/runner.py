"""Runs steps through a span of transformer blocks."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.device import Placement, return_freed_memory
from petalgate_worker.model.kv_cache.manager import Admission
from petalgate_worker.model.kv_cache.span_cache import SpanCache
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS
from petalgate_worker.model.layers.rotary import CacheIds
from petalgate_worker.model.loading.weights import load_module, load_shells
from petalgate_worker.model.rows import Answer, Row
from petalgate_worker.model.tracing.shell import Arguments, EarlyExit, call_layer
from petalgate_worker.model.tracing.traced_model import STEP_TOKENS, TracedModel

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

    def __init__(
        self,
        architecture: TracedModel,
        span: range,
        placement: Placement,
        kv_bytes: int,
        max_step_tokens: int = STEP_TOKENS,
    ) -> None:
        architecture.require_own_blocks()
        self.layout = architecture.cache_layout(span, placement.dtype, placement.kv_dtype, max_step_tokens)
        self.capacity_tokens = self.layout.tokens_within(kv_bytes)
        if not self.capacity_tokens:
            raise StartupError(
                f"too little memory: the KV cache gets {format_size(kv_bytes)} and needs at least "
                f"{format_size(self.layout.bytes_for(PAGE_TOKENS))}; raise --kv-memory or --max-memory, "
                "or hold fewer blocks"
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
        # Replaced whole after each change, since other threads read it.
        self.occupancy = Occupancy(Counter(), 0)
        self._trace, self._layers_of = architecture.trace, architecture.layers
        self._layers = {
            index: load_module(architecture, name, placement)
            for index, name in zip(architecture.layers(span), architecture.block_names(span), strict=True)
        }
        (self._shell,) = load_shells(architecture, placement, ())
        self._ids = CacheIds(architecture.kv_reset_lengths)
        specs = architecture.cache_specs(span, placement.dtype, placement.kv_dtype)
        # With full attention alone, what is less than a page is of no use.
        capacity = kv_bytes if self.layout.needs_snapshots else self.layout.bytes_for(self.capacity_tokens)
        self._cache = SpanCache(specs, self.layout, capacity, placement.device)
        # Converting and quantising the weights frees more than is kept.
        return_freed_memory()

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.occupancy.used_tokens

    @torch.inference_mode()
    def run(self, inputs: Sequence[StepInput], span: range) -> list[StepResult]:
        """Runs the steps as one batch through `span`, which may be any part of this runner's."""
        rows = [(step.owner, self._ids.with_cache_ids(row)) for step in inputs for row in step.rows]
        admission = self._cache.admit(rows, span)
        self._update_occupancy()

        hidden = torch.cat([step.hidden.to(self.placement.device, self.placement.dtype) for step in inputs])
        done = [index in admission.pages for index in range(len(rows))]
        # A row that missed or found no room takes no part in the forward pass.
        kept = [(row.length, row.length * ok) for (_, row), ok in zip(rows, done, strict=True)]
        hidden = _last_states(hidden, kept)
        running = [row for _, row in itertools.compress(rows, done)]
        if running:
            hidden = self._forward(hidden, self._packed_step(self._cache, admission, running), span)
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
        freed = None if sequences is None else self._ids.cache_ids(sequences)
        self._cache.release(owner, freed, self._ids.cache_ids(evictable))
        self._update_occupancy()
        if not self.occupancy.active:
            return_freed_memory()

    def close(self) -> None:
        """Frees the memory now, whoever still refers to this object."""
        self._layers.clear()
        self._cache.close()

    @torch.inference_mode()
    def time_one_token(self) -> float:
        """Seconds for one token through all the blocks. Leaves the cache alone."""
        scratch, row = self._cache.scratch(), Row(0, 0, 1, 1)
        admission = scratch.admit([(0, row)], self.span)
        hidden = torch.ones(1, self.hidden_size, dtype=self.placement.dtype, device=self.placement.device)
        started = time.perf_counter()
        self._forward(hidden, self._packed_step(scratch, admission, [row]), self.span).cpu()
        return time.perf_counter() - started

    def _packed_step(self, cache: SpanCache, admission: Admission, rows: Sequence[Row]) -> PackedStep:
        pages, tensors, hybrid = cache.for_step(admission)
        return PackedStep(rows, pages, tensors, self.placement, hybrid)

    def _forward(self, states: torch.Tensor, step: PackedStep, span: range) -> torch.Tensor:
        """The model's own forward pass, in which the layers before the span do nothing, and which ends after it."""
        trace, own, cores = self._trace, self._layers_of(span), self.placement.cores
        if self._shell.plain_rotary:
            return self._forward_plain(states[None], step, own)[0]

        def run_layer(index: int, arguments: Arguments) -> Any:
            layer = trace.layers[index]
            if index < own.start:
                return layer.skip(arguments)
            if index == own.stop:
                raise EarlyExit(arguments[layer.hidden_key])
            if index == own.start:
                arguments[layer.hidden_key] = trace.segments[0].read(states)
            for key, segment in layer.inputs.items():
                arguments[key] = segment.read(states)
            if cores:
                cores.take()
            step.layer = index
            result = call_layer(self._layers[index], arguments)
            if index + 1 == len(trace.layers):
                raise EarlyExit(result[0] if layer.outputs else result)
            return result

        positions = step.positions[None]
        with step.activate():
            hidden = self._shell.decode(torch.zeros_like(positions), positions, run_layer)
        hidden = hidden.reshape(step.tokens, -1).to(states.dtype)
        return torch.cat((hidden, states[:, hidden.shape[1] :]), 1) if trace.segments[1:] else hidden

    def _forward_plain(self, hidden: torch.Tensor, step: PackedStep, layers: range) -> torch.Tensor:
        cores = self.placement.cores
        with step.activate():
            tables = self._shell.plain_rotary.forward(hidden, step.positions[None])
            for step.layer in layers:
                if cores:
                    cores.take()
                hidden = self._layers[step.layer].forward(
                    hidden, position_embeddings=tables, packed_step=step
                )
        return hidden

    def _update_occupancy(self) -> None:
        manager = self._cache.manager
        free_tokens = self.layout.tokens_within(manager.capacity - manager.used_bytes)
        self.occupancy = Occupancy(manager.active(), self.capacity_tokens - free_tokens)


def _last_states(hidden: torch.Tensor, rows: list[tuple[int, int]]) -> torch.Tensor:
    """For each (length, kept), the last `kept` states of that row."""
    if all(length == kept for length, kept in rows):
        return hidden
    ends = itertools.accumulate(length for length, _ in rows)
    index = [i for end, (_, kept) in zip(ends, rows, strict=True) for i in range(end - kept, end)]
    return hidden.index_select(0, torch.tensor(index, dtype=torch.int64, device=hidden.device))
