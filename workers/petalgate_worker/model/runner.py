"""Runs steps through a span of transformer blocks."""

import functools
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.attention.device_metadata import (
    DeviceMetadata,
    PageArrays,
    describe_admitted,
    describe_step,
)
from petalgate_worker.model.device import Placement, return_freed_memory
from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.gpu.memory import room_for_cache
from petalgate_worker.model.gpu.transfer import take_rows, upload
from petalgate_worker.model.kv_cache.manager import FRAGMENTATION, Admission
from petalgate_worker.model.kv_cache.span_cache import SpanCache
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS
from petalgate_worker.model.layers.rotary import CacheIds
from petalgate_worker.model.loading.weights import load_module, load_shells
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.static_step import StaticSteps
from petalgate_worker.model.tracing.shell import Arguments, EarlyExit, call_layer
from petalgate_worker.model.tracing.traced_model import STEP_TOKENS, TracedModel

_log = logging.getLogger(__name__)

# How many sequences are remembered to have been in a step that ran out of memory.
_MAX_RETRIED = 8192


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
        self.capacity_tokens = self._tokens_within(kv_bytes)
        gpu = on_gpu(placement.device)
        if architecture.packed and not gpu and placement.dtype != torch.float32:
            _log.warning(
                "on a CPU, the kernels for %s need --dtype float32; here it is slow, "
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
        self._specs = architecture.cache_specs(span, placement.dtype, placement.kv_dtype)
        self._page_arrays, self._retried = PageArrays(), deque[float](maxlen=_MAX_RETRIED)
        self._static: StaticSteps | None = None
        if gpu:
            room = self._room_after_trial(min(max_step_tokens, architecture.context_length))
            if room < kv_bytes:
                _log.warning(
                    "a trial step leaves the KV cache %s, not %s", *map(format_size, (room, kv_bytes))
                )
                kv_bytes, self.capacity_tokens = room, self._tokens_within(room)
        # With full attention alone, what is less than a page is of no use.
        capacity = kv_bytes if self.layout.needs_snapshots else self.layout.bytes_for(self.capacity_tokens)
        self._cache = SpanCache(self._specs, self.layout, capacity, placement.device)
        # Longrope chooses each row's table on the host.
        if gpu and not architecture.kv_reset_lengths:
            forward = functools.partial(self._forward, span=span)
            static = StaticSteps(self._cache, span, placement, self.hidden_size, max_step_tokens, forward)
            self._static = static if static.passes(architecture.checkpoint.config_fingerprint) else None
        # Converting and quantising the weights frees more than is kept.
        return_freed_memory()

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.occupancy.used_tokens

    @torch.inference_mode()
    def run(self, inputs: Sequence[StepInput], span: range) -> list[StepResult]:
        """Runs the steps as one batch through `span`, which may be any part of this runner's.

        If it fails, its sequences lose their cache. Out of memory, their rows are answered FULL the first time.
        """
        rows = [(step.owner, self._ids.with_cache_ids(row)) for step in inputs for row in step.rows]
        try:
            found, hidden = self._admit_and_run(rows, [step.hidden for step in inputs], span)
        except Exception as error:
            # Their pages hold the step's tokens in some layers only.
            for owner, row in rows:
                self._cache.manager.release(owner, [row.sequence])
            self._update_occupancy()
            if not self._may_retry(error, {row.arrived for _, row in rows}):
                raise
            found, hidden = [Answer(Outcome.FULL, 0)] * len(rows), inputs[0].hidden[:0]
        answers, outcomes = iter(found), (answer.outcome is Outcome.DONE for answer in found)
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

    def shorten(self, owner: int, lengths: Mapping[int, int]) -> None:
        for sequence, length in lengths.items():
            for cache_id in self._ids.cache_ids([sequence]):
                self._cache.manager.shorten(owner, cache_id, length)

    def close(self) -> None:
        """Frees the memory now, whoever still refers to this object."""
        self._static = None
        self._layers.clear()
        self._cache.close()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def time_one_token(self) -> float:
        """Seconds for one token through all the blocks. Leaves the cache alone."""
        if not self._static:
            return self._time_scratch_step(1)
        size, started = self._static.sizes[0], time.perf_counter()
        hidden = torch.ones(1, self.hidden_size, dtype=self.placement.dtype)
        self._static.run(size, hidden, describe_step((), (), padded=size)).cpu()
        return time.perf_counter() - started

    @torch.inference_mode()
    def _time_scratch_step(self, tokens: int) -> float:
        placement, row = self.placement, Row(0, 0, tokens, tokens)
        scratch = SpanCache(self._specs, self.layout, self.layout.bytes_for(tokens), placement.device)
        admission = scratch.admit([(0, row)], self.span)
        hidden = torch.ones(tokens, self.hidden_size, dtype=placement.dtype)
        started = time.perf_counter()
        self._run_admitted(scratch, admission, [row], hidden, self.span).cpu()
        return time.perf_counter() - started

    def _room_after_trial(self, tokens: int) -> int:
        """The bytes that a GPU has left for the cache, beside the weights and a full step."""
        # What loading, or an earlier span, has freed would count as used.
        torch.cuda.empty_cache()
        try:
            self._time_scratch_step(tokens)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"too little memory on {self.placement.device} for a step of {tokens} tokens; "
                "lower --max-step-tokens, or hold fewer blocks"
            ) from error
        return int(room_for_cache(self.placement.device) / (1 + FRAGMENTATION * self.layout.needs_snapshots))

    def _tokens_within(self, kv_bytes: int) -> int:
        if tokens := self.layout.tokens_within(kv_bytes):
            return tokens
        raise StartupError(
            f"too little memory: the KV cache gets {format_size(kv_bytes)} and needs at least "
            f"{format_size(self.layout.bytes_for(PAGE_TOKENS))}; raise --kv-memory or --max-memory, "
            "or hold fewer blocks"
        )

    def _may_retry(self, error: Exception, arrivals: set[float]) -> bool:
        """Once for each sequence, which keeps its time of arrival when it is replayed under another id."""
        if not isinstance(error, torch.OutOfMemoryError | MemoryError):
            return False
        _log.warning("a step ran out of memory; if that recurs, lower --max-step-tokens or --kv-memory")
        first_time = arrivals.isdisjoint(self._retried)
        self._retried += arrivals
        return first_time

    def _admit_and_run(
        self, rows: list[tuple[int, Row]], states: list[torch.Tensor], span: range
    ) -> tuple[list[Answer], torch.Tensor]:
        admission = self._cache.admit(rows, span)
        self._update_occupancy()
        hidden = torch.cat([each.to(self.placement.dtype) for each in states])
        done = [index in admission.pages for index in range(len(rows))]
        # A row that missed or found no room takes no part in the forward pass.
        kept = [(row.length, row.length * ok) for (_, row), ok in zip(rows, done, strict=True)]
        hidden = _last_states(hidden, kept)
        if not (running := [row for _, row in itertools.compress(rows, done)]):
            return admission.answers, hidden
        if self._static and span == self.span and (size := self._static.size_for(running, admission)):
            hidden = self._static.run(
                size, hidden, describe_admitted(running, admission, self._page_arrays, size)
            )
        else:
            hidden = self._run_admitted(self._cache, admission, running, hidden, span)
        return admission.answers, _last_states(hidden, [(row.length, row.outputs) for row in running])

    def _run_admitted(
        self, cache: SpanCache, admission: Admission, rows: Sequence[Row], hidden: torch.Tensor, span: range
    ) -> torch.Tensor:
        device, on_device = self.placement.device, None
        if on_gpu(device):
            hidden, *arrays = upload([hidden, *describe_admitted(rows, admission, self._page_arrays)], device)
            on_device = DeviceMetadata[torch.Tensor]._make(arrays)
        pages, tensors, hybrid = cache.for_step(admission)
        return self._forward(
            hidden.to(device), PackedStep(rows, pages, tensors, self.placement, hybrid, on_device), span
        )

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
    return take_rows(hidden, index)
