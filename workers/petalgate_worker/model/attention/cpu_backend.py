"""Attention by csrc/attention.c, which reads the pages in place."""

import ctypes
import functools
import itertools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Scores, Tables
from petalgate_worker.model.attention.torch_backend import TorchBackend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import on_cpu
from petalgate_worker.model.kernels.loader import load_checked
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, KVCacheSpec
from petalgate_worker.model.rows import Row

# As in attention.c.
_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_MAX_HEAD_DIM = 640


class _CLayer(ctypes.Structure):
    _fields_ = [
        ("sinks", ctypes.c_void_p),
        *(
            (name, ctypes.c_int64)
            for name in ("heads", "kv_heads", "dim", "type", "window", "chunked", "latent")
        ),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    ]


class CpuBackend(AttentionBackend):
    """Attends in the pages themselves, with the C kernel. Built for one step, on the compute thread."""

    def __init__(self, library: ctypes.CDLL, metadata: AttentionMetadata, spec: KVCacheSpec) -> None:
        self._kernel, self._dim = library.attend, spec.head_dim
        self._cached_heads = spec.token_shape[0] * spec.kv_heads
        kind = _TYPES.index(spec.dtype), spec.window or 0, spec.chunked, spec.latent
        self._layer = _CLayer(None, 0, spec.kv_heads, spec.head_dim, *kind)
        lengths = np.diff(metadata.offsets)
        firsts = np.cumsum([0, *map(len, metadata.pages)])[:-1] - metadata.first_pages
        places = np.arange(len(metadata.positions)) - metadata.offsets[:-1].repeat(lengths)
        columns = (metadata.positions, firsts.repeat(lengths), places, lengths.repeat(lengths))
        # See `attend` in attention.c.
        self._plan = torch.from_numpy(np.stack(columns, 1, dtype=np.int64))
        self._pages = torch.from_numpy(np.fromiter(itertools.chain.from_iterable(metadata.pages), np.int64))
        self._rotation: list[Tensor] = []
        self._addresses = self._plan.data_ptr(), self._pages.data_ptr(), len(places)
        # By the size of a token's input: the result, which all layers reuse, and its address and heads.
        self._results: dict[int, tuple[Tensor, int, int]] = {}

    def attend(self, cache: Tensor, projected: Tensor, tables: Tables | None, scores: Scores) -> Tensor:
        layer, size = self._layer, projected.shape[2]
        if size not in self._results:
            heads = size // self._dim - self._cached_heads
            result = projected.new_empty(1, projected.shape[1], heads * self._dim)
            self._results[size] = result, result.data_ptr(), heads
        result, out, layer.heads = self._results[size]
        layer.scale, layer.softcap = scores.scale, scores.softcap or 0
        layer.sinks = None if scores.sinks is None else scores.sinks.data_ptr()
        if tables and not self._rotation:
            self._rotation = [table.view(-1, self._dim).float().contiguous() for table in tables]
        cos, sin = (self._rotation[0].data_ptr(), self._rotation[1].data_ptr()) if tables else (None, None)
        self._kernel(
            ctypes.addressof(layer), projected.data_ptr(), cos, sin, cache.data_ptr(), out, *self._addresses
        )
        return result


def library_for(spec: KVCacheSpec, placement: Placement) -> ctypes.CDLL | None:
    """None where the kernel cannot serve."""
    usable = on_cpu(placement.device) and placement.dtype == torch.float32
    fits = spec.head_dim <= _MAX_HEAD_DIM and not spec.head_dim % (16 if spec.latent else 8)
    return _library(spec.head_dim, spec.dtype, spec.latent) if usable and fits else None


@functools.cache
def _library(head_dim: int, dtype: torch.dtype, latent: bool) -> ctypes.CDLL | None:
    check = functools.partial(random_case, KVCacheSpec(2, head_dim, dtype, latent=latent))
    # A rotated key may round the other way in a narrow type.
    return load_checked("attention", "attention", check, 1e-4 if dtype == torch.float32 else 1e-2)


def random_case(spec: KVCacheSpec, library: ctypes.CDLL) -> tuple[Tensor, Tensor]:
    """Two sequences in scattered pages, by the kernel and by torch: with a window, and in chunks with sinks."""
    generator = torch.Generator().manual_seed(0)
    metadata = AttentionMetadata([Row(0, 0, 75, 75), Row(1, 0, 3, 3)], [[4, 1, 5, 0, 3], [2]])
    randn = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
    projected = randn(1, 78, (3 + spec.token_shape[0]) * spec.kv_heads * spec.head_dim)
    angles = randn(1, 78, spec.head_dim // 2).repeat(1, 1, 2)
    placement, scale = Placement(torch.device("cpu"), torch.float32), spec.head_dim**-0.5
    cases = (
        (replace(spec, window=70), Scores(scale)),
        (replace(spec, window=50, chunked=True), Scores(scale, 2.0, randn(3 * spec.kv_heads))),
    )
    results = [
        backend.attend(
            torch.zeros(6 * PAGE_TOKENS, *spec.token_shape, dtype=spec.dtype),
            *(projected.clone(), (angles.cos(), angles.sin()), scores),
        )
        for each, scores in cases
        for backend in (CpuBackend(library, metadata, each), TorchBackend(metadata, each, placement))
    ]
    return torch.cat(results[::2]), torch.cat(results[1::2])
