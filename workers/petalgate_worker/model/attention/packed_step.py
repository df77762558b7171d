"""Attention over a packed step, registered with transformers so that its own layers call it."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Tables
from petalgate_worker.model.attention.cpu_backend import CpuBackend, library_for
from petalgate_worker.model.attention.torch_backend import TorchBackend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.rows import Row

ATTENTION_NAME = "petalgate"
# malloc would put a buffer this large in a new place at each step, and keep the memory of the old one.
_MAPPED_FROM_BYTES = 4 * 2**20


class PackedStep:
    """A step's metadata, back end and scratch buffers. The runner builds it once, and passes it to every layer."""

    def __init__(
        self,
        rows: Sequence[Row],
        pages: Sequence[list[int]],
        cache: dict[int, Tensor],
        placement: Placement,
    ) -> None:
        metadata = AttentionMetadata(rows, pages)
        self.positions = torch.from_numpy(metadata.positions).to(placement.device, non_blocking=True)
        self.tokens = len(metadata.positions)
        self._cache = cache
        self._buffers: dict[tuple[tuple[int, ...], int], tuple[list[Tensor], list[int]]] = {}
        spec = KVCacheSpec.of(next(iter(cache.values())))
        library = library_for(spec, placement)
        self._backend: AttentionBackend = (
            CpuBackend(library, metadata, spec) if library else TorchBackend(metadata, spec, placement)
        )

    def buffers(self, sizes: tuple[int, ...], room: int) -> tuple[list[Tensor], list[int]]:
        """A float32 [1, tokens, size] on the CPU for each size, and their addresses. All layers reuse them.

        At least `room` numbers may be written at the last one's address.
        """
        if (sizes, room) not in self._buffers:
            *counts, last = (self.tokens * size for size in sizes)
            flat = [_empty_floats(count) for count in (*counts, max(last, room))]
            pairs = zip(flat, sizes, strict=True)
            views = [buffer[: self.tokens * size].view(1, -1, size) for buffer, size in pairs]
            self._buffers[sizes, room] = views, [view.data_ptr() for view in views]
        return self._buffers[sizes, room]

    def attend(
        self, layer: int, projected: Tensor, tables: Tables | None, scale: float | None, window: int | None
    ) -> Tensor:
        """See `AttentionBackend.attend`."""
        return self._backend.attend(self._cache[layer], projected, tables, scale, window)


def _empty_floats(count: int) -> Tensor:
    size = count * torch.float32.itemsize
    if size < _MAPPED_FROM_BYTES:
        return torch.empty(count, dtype=torch.float32)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.float32)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_step: PackedStep,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    projected = torch.cat([part.transpose(1, 2) for part in (query, key, value)], 2).flatten(2).contiguous()
    return packed_step.attend(module.layer_idx, projected, None, scaling, sliding_window), None


AttentionInterface.register(ATTENTION_NAME, _attention)
