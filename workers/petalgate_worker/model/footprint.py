"""The memory that one worker or node takes. Every command that sizes a process asks here.

A process's *limit* is what --max-memory gives it, and covers its weights and KV caches. Its *overhead*, which is
the process itself and a step's activations, comes on top.
"""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch

from petalgate_common.config.settings import ModelSettings
from petalgate_common.config.values import format_size
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import KV_SHARE, Placement, require_memory, usable_bytes
from petalgate_worker.model.gpu.memory import GPU_TILE_BYTES, SLACK_BYTES, cap_memory
from petalgate_worker.model.kv_cache.manager import FRAGMENTATION
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout
from petalgate_worker.model.layers.dense import has_fbgemm

_log = logging.getLogger(__name__)

MAX_DRAFT_KV_TOKENS = 32768

_MIB = 2**20
# Measured with benchmarks/plan.py, on Linux with torch's CPU build. A worker's and a node's include their p2pd.
_NODE_BYTES = 125 * _MIB
_WORKER_BYTES = 130 * _MIB
_GATEWAY_BYTES = 65 * _MIB
# The supervisor, and the libraries' code.
_MACHINE_BYTES = 205 * _MIB
# What importing the libraries allocates. On Linux a machine's processes are forks that share it.
_IMPORT_BYTES = 315 * _MIB
_SHARED_IMPORT_BYTES = _IMPORT_BYTES if sys.platform == "linux" else 0
# The tokenizer, and the sampler's tables.
_BYTES_PER_VOCABULARY_TOKEN = 1024
# Only the rows that are sampled get logits: each sequence's last token, and its draft.
_MAX_LOGIT_ROWS = 512
# An estimate.
_CUDA_CONTEXT_BYTES = 500 * _MIB
# While an unpacked block is converted, copies exist that add up to this many times its largest matrix.
_LOADING_COPIES = 8
# Stands for the embedding and the head among block numbers.
_EMBEDDING_AND_HEAD = -1


class CacheSizes(NamedTuple):
    kv_bytes: int
    draft_tokens: int


@dataclass(frozen=True)
class Footprint:
    """The memory of one process, computed from the model's metadata without loading any weights."""

    device: torch.device
    # What the limit must have room for, the draft model aside.
    weight_bytes: int
    kv_memory: int
    cache: CacheLayout
    # The mean bytes of cache for a token of a long sequence, by which processes share memory. 0 without blocks.
    token_bytes: int
    process_bytes: int
    activation_bytes: int
    loading_bytes: int
    # The part of `weight_bytes` that is saved if float32 weights can be held in 16 bits.
    unused_bytes: int
    # By model and block, the weights that are mapped from a file, and so exist once on a machine.
    mapped: Mapping[tuple[str, int], int] = field(repr=False)
    draft: "Footprint | None" = None

    @classmethod
    def measure(
        cls,
        model: Architecture,
        blocks: range,
        placement: Placement,
        settings: ModelSettings,
        *,
        worker: bool = False,
        draft: Architecture | None = None,
    ) -> Self:
        """A `worker` also holds the embedding and the head, and perhaps a `draft` model."""
        on_cpu, dtype, name = placement.device.type == "cpu", placement.dtype, model.checkpoint.name
        parts = {block: model.block_size(block, dtype, placement.quantize) for block in blocks}
        copies = [_LOADING_COPIES * size.largest_unpacked_bytes for size in parts.values()]
        if worker:
            parts[_EMBEDDING_AND_HEAD] = model.embedding_and_head_size(dtype)
            copies.append(parts[_EMBEDDING_AND_HEAD].largest_unpacked_bytes if on_cpu else 0)
        own = _WORKER_BYTES + model.vocab_size * _BYTES_PER_VOCABULARY_TOKEN if worker else _NODE_BYTES
        tokens = settings.for_device(placement.device.type).max_step_tokens
        step_bytes = min(tokens, _MAX_LOGIT_ROWS) * model.vocab_size * torch.float32.itemsize if worker else 0
        step_bytes += tokens * model.activations_per_token * dtype.itemsize if blocks else 0
        if not on_cpu:
            step_bytes += GPU_TILE_BYTES + SLACK_BYTES
        cache = model.cache_layout(blocks, dtype, placement.kv_dtype, tokens)
        savings = sum(size.halving_bytes for size in parts.values())
        drafting = (
            cls.measure(draft, range(draft.num_blocks), placement, settings, worker=True) if draft else None
        )
        return cls(
            placement.device,
            weight_bytes=sum(size.total_bytes for size in parts.values()),
            kv_memory=(settings.kv_memory or 0) if blocks else 0,
            cache=cache,
            token_bytes=cache.token_bytes(MAX_DRAFT_KV_TOKENS) if blocks else 0,
            process_bytes=own + _IMPORT_BYTES - _SHARED_IMPORT_BYTES if on_cpu else _CUDA_CONTEXT_BYTES,
            activation_bytes=step_bytes,
            loading_bytes=max(copies, default=0),
            unused_bytes=savings if _held_in_16_bits(model, placement) else 0,
            mapped={(name, part): size.mapped_bytes for part, size in parts.items()} if on_cpu else {},
            draft=drafting,
        )

    @property
    def all_weight_bytes(self) -> int:
        return self.weight_bytes + (self.draft.weight_bytes if self.draft else 0)

    @property
    def needed_bytes(self) -> int:
        """The lowest limit that works."""
        return self.all_weight_bytes + self.kv_memory

    @property
    def overhead_bytes(self) -> int:
        return self.process_bytes + self._step_bytes

    def own_limit(self, settings: ModelSettings) -> int:
        """The limit of the calling process, before it loads weights. Free memory already excludes its overhead."""
        return usable_bytes(settings, self.device) - (0 if settings.max_memory else self._step_bytes)

    def enforce(self, settings: ModelSettings) -> None:
        """Holds the calling process to --max-memory on a GPU, with its overhead. Call it before loading weights."""
        # Without a cache it has no spare memory, and its use does not grow with the contexts.
        if settings.max_memory and self.token_bytes:
            limit = max(settings.max_memory, self.needed_bytes)
            loading_end = self.loading_peak_bytes - self.process_bytes + SLACK_BYTES
            cap_memory(self.device, max(limit + self._step_bytes, loading_end))

    def own_caches(self, settings: ModelSettings) -> CacheSizes:
        """`caches` for the running process. Its draft model alone never makes --max-memory too small."""
        limit = self.own_limit(settings)
        if settings.max_memory and self.draft and limit >= replace(self, draft=None).needed_bytes:
            page_bytes = self.cache.bytes_for(PAGE_TOKENS) if self.token_bytes else 0
            if limit < self.needed_bytes or self.caches(limit).kv_bytes < page_bytes:
                beyond = self.draft.weight_bytes
                _log.warning("the draft model takes %s beyond --max-memory", format_size(beyond))
                return replace(self, draft=None).caches(limit)._replace(draft_tokens=PAGE_TOKENS)
        caches = self.caches(limit)
        if self.draft and caches.draft_tokens == PAGE_TOKENS:
            _log.warning("--max-memory leaves the draft model a cache of only %d tokens", PAGE_TOKENS)
        return caches

    def caches(self, limit: int) -> CacheSizes:
        """The KV caches take a share of what the weights leave. Both hold equally many tokens, if they can."""
        require_memory(self.needed_bytes, limit, self.device)
        budget = int((limit - self.needed_bytes) * KV_SHARE[self.device.type])
        if not self.draft:
            return CacheSizes(self.kv_memory or budget, 0)
        per_token = self.draft.token_bytes + (0 if self.kv_memory else self.token_bytes)
        tokens = min(budget // per_token, MAX_DRAFT_KV_TOKENS)
        return CacheSizes(
            self.kv_memory or budget - tokens * self.draft.token_bytes, max(tokens, PAGE_TOKENS)
        )

    def full_bytes(self, limit: int) -> int:
        """The weights, and the KV caches when they are full."""
        caches = self.caches(limit)
        draft_bytes = caches.draft_tokens * self.draft.token_bytes if self.draft else 0
        return self.all_weight_bytes + (caches.kv_bytes if self.token_bytes else 0) + draft_bytes

    def kv_tokens(self, limit: int) -> int:
        return self.cache.tokens_within(self.caches(limit).kv_bytes) if self.token_bytes else 0

    def serving_peak_bytes(self, limit: int) -> int:
        """During a full step, with its KV caches full. Mapped weights are included."""
        kv_bytes = self.kv_tokens(limit) * self.token_bytes
        if self.cache.needs_snapshots:
            kv_bytes = int((1 + FRAGMENTATION) * self.caches(limit).kv_bytes)
        if self.draft:
            kv_bytes += self.caches(limit).draft_tokens * self.draft.token_bytes
        return self._idle_bytes + kv_bytes + self._step_bytes

    @property
    def loading_peak_bytes(self) -> int:
        return self._idle_bytes + max(self.loading_bytes, self.draft.loading_bytes if self.draft else 0)

    @property
    def _idle_bytes(self) -> int:
        unused_bytes = self.unused_bytes + (self.draft.unused_bytes if self.draft else 0)
        return self.process_bytes + self.all_weight_bytes - unused_bytes

    @property
    def _step_bytes(self) -> int:
        return max(self.activation_bytes, self.draft.activation_bytes if self.draft else 0)


def worker_bytes(device: torch.device, vocab_size: int) -> int:
    """A worker's process, without its model."""
    if device.type != "cpu":
        return _CUDA_CONTEXT_BYTES
    return _WORKER_BYTES + vocab_size * _BYTES_PER_VOCABULARY_TOKEN + _IMPORT_BYTES - _SHARED_IMPORT_BYTES


def machine_bytes(device: torch.device, *, gateway: bool) -> int:
    """What a device holds once, however many workers and nodes use it."""
    return _MACHINE_BYTES + _SHARED_IMPORT_BYTES + gateway * _GATEWAY_BYTES if device.type == "cpu" else 0


def imported_bytes(device: torch.device) -> int:
    """The part of the overhead that is already in use when a process that has imported torch reads the free memory."""
    return _IMPORT_BYTES if device.type == "cpu" else 0


def shared_bytes(processes: list[Footprint]) -> int:
    """What the sum of these processes' weights counts more than once, since they map the same files."""
    maps = [each.mapped for process in processes for each in (process, process.draft) if each]
    distinct = {part: size for mapped in maps for part, size in mapped.items()}
    return sum(sum(mapped.values()) for mapped in maps) - sum(distinct.values())


def _held_in_16_bits(model: Architecture, placement: Placement) -> bool:
    """What `fastest_linear` will most likely do. It decides from the weights' values, so no limit relies on it."""
    return (
        (placement.device.type, placement.dtype, placement.quantize) == ("cpu", torch.float32, "none")
        and model.stored_in_16_bits
        and has_fbgemm()
    )
