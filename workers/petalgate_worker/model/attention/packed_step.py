"""The context of a real step: many sequences' tokens in one tensor, with their pages and states."""

import functools
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Scores, Tables
from petalgate_worker.model.attention.cpu_backend import CpuBackend, library_for
from petalgate_worker.model.attention.device_metadata import DeviceMetadata
from petalgate_worker.model.attention.torch_backend import TorchBackend
from petalgate_worker.model.attention.triton_backend import AttentionCall, TritonBackend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.forward_context import ForwardContext, Scan
from petalgate_worker.model.kv_cache.span_cache import HybridCache
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.recurrent import RecurrentBackend, recurrent_backend
from petalgate_worker.model.recurrent.triton_backend import TritonRecurrentBackend
from petalgate_worker.model.rows import Row

# malloc would put a buffer this large in a new place at each step, and keep the memory of the old one.
_MAPPED_FROM_BYTES = 4 * 2**20
_FULL_ATTENTION = HybridCache({}, (), (), {})


class PackedStep(ForwardContext):
    """A step's metadata, back ends and scratch buffers. The runner builds it once, for all its layers."""

    def __init__(
        self,
        rows: Sequence[Row],
        pages: Sequence[list[int]],
        cache: dict[int, Tensor],
        placement: Placement,
        hybrid: HybridCache = _FULL_ATTENTION,
        on_device: DeviceMetadata[Tensor] | None = None,
    ) -> None:
        """`cache` has the keys and values of each layer. Without `hybrid`, all layers keep every token.

        The GPU kernels need `on_device`. A step that is recorded as a graph has nothing else: no rows and no pages.
        """
        self.rows, self._pages, self._on_device = rows, pages, on_device
        if on_device:
            self.positions = on_device.positions
        else:
            self.positions = torch.from_numpy(self._metadata.positions).to(placement.device)
        self.tokens = len(self.positions)
        self._cache, self._placement, self._hybrid = cache, placement, hybrid
        self._buffers: dict[tuple[tuple[int, ...], int], tuple[list[Tensor], list[int]]] = {}
        self._backends: dict[KVCacheSpec, AttentionBackend] = {}
        # How much of each layer's state its convolutions and scans have taken so far.
        self._state_offsets: dict[int, int] = {}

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
        """See `AttentionBackend.attend`. `window` counts only for a layer that has no cache spec."""
        spec = self._spec(layer, window)
        scores = Scores(spec.head_dim**-0.5 if scale is None else scale)
        return self._attend(spec, self._cache[layer], projected, tables, scores)

    def attend_heads(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor | None, options: Mapping[str, Any]
    ) -> Tensor:
        spec = self._spec(layer, options.get("sliding_window"))
        parts = [part.transpose(1, 2) for part in (query, key, value) if part is not None]
        # Where keys and values differ in width, the narrower are padded with zeros.
        padded = [pad(part, (0, lack)) if (lack := spec.head_dim - part.shape[3]) else part for part in parts]
        projected = torch.cat(padded, 2).flatten(2).contiguous().to(self._placement.dtype)
        scale = options.get("scaling") or query.shape[3] ** -0.5
        scores = Scores(scale, options.get("softcap"), options.get("s_aux"))
        attended = self._attend(spec, self._cache[layer], projected, None, scores)
        return attended.view(1, self.tokens, -1, spec.head_dim)[..., : parts[-1].shape[3]].contiguous()

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        channels, width = weight.shape
        return self._recurrent.convolve(self._next_states((width - 1) * channels), x, weight, bias, silu=silu)

    def scan(self, scan: Scan) -> Tensor:
        return self._recurrent.scan(self._next_states(scan.state_size), scan)

    def _spec(self, layer: int, window: int | None) -> KVCacheSpec:
        return self._hybrid.specs.get(layer) or replace(KVCacheSpec.of(self._cache[layer]), window=window)

    def _attend(
        self, spec: KVCacheSpec, cache: Tensor, projected: Tensor, tables: Tables | None, scores: Scores
    ) -> Tensor:
        # The Triton and the torch back end lay out a page alike, so each call may take either.
        if self._on_device and AttentionCall.of(spec, projected, tables, scores).passes(cache.device):
            return TritonBackend(self._on_device, spec).attend(cache, projected, tables, scores)
        return self._backend(spec).attend(cache, projected, tables, scores)

    @functools.cached_property
    def _metadata(self) -> AttentionMetadata:
        if not self.rows:
            raise NotImplementedError("a graph needs the attention kernel")
        return AttentionMetadata(self.rows, self._pages)

    def _backend(self, spec: KVCacheSpec) -> AttentionBackend:
        if not (backend := self._backends.get(spec)):
            metadata = self._metadata
            if spec.window and (tables := self._hybrid.window_pages):
                metadata = AttentionMetadata(self.rows, [t.pages for t in tables], [t.first for t in tables])
            library = library_for(spec, self._placement)
            backend = self._backends[spec] = (
                CpuBackend(library, metadata, spec)
                if library
                else TorchBackend(metadata, spec, self._placement)
            )
        return backend

    @functools.cached_property
    def _recurrent(self) -> RecurrentBackend:
        if arrays := self._on_device:
            return TritonRecurrentBackend(
                self.rows, self._hybrid.state_slots, arrays.state_rows, arrays.saved_states
            )
        return recurrent_backend(self.rows, self._hybrid.state_slots, self._placement.device)

    def _next_states(self, size: int) -> Tensor:
        assert self.layer is not None
        start = self._state_offsets.get(self.layer, 0)
        self._state_offsets[self.layer] = start + size
        return self._hybrid.states[self.layer].narrow(1, start, size)


def _empty_floats(count: int) -> Tensor:
    size = count * torch.float32.itemsize
    if size < _MAPPED_FROM_BYTES:
        return torch.empty(count, dtype=torch.float32)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.float32)
