"""The tensors behind the KV pages. They grow and shrink with the pages in use."""

import math
import mmap

import torch

from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS
from petalgate_worker.model.kv_cache.spec import KVCacheSpec

_MIN_PAGES = 16


class KVCacheTensors:
    """Owns one tensor for each layer of a span. Its `ModelRunner` calls it, on the compute thread."""

    def __init__(self, spec: KVCacheSpec, layers: int, max_pages: int, device: torch.device) -> None:
        self._max_pages = max_pages
        self._device = device
        self._pages = 0
        # Each is [slots, *token_shape], with PAGE_TOKENS slots to a page. The attention back end lays out a page.
        self.layers = [torch.empty(0, *spec.token_shape, device=device, dtype=spec.dtype)] * layers

    def grow(self, pages: int) -> None:
        if pages > self._pages:
            self._resize(pages)

    def shrink(self, pages: int) -> None:
        if self._pages > 4 * max(pages, _MIN_PAGES):
            self._resize(pages)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(pairs, device=self._device).unbind(1)
        for layer in self.layers:
            pages = layer.view(self._pages, -1)
            pages.index_copy_(0, targets, pages.index_select(0, sources))

    def _resize(self, pages: int) -> None:
        size = min(max(pages * 3 // 2, _MIN_PAGES), self._max_pages)
        kept = min(size, self._pages) * PAGE_TOKENS
        # Layer by layer, so that only one layer exists twice.
        for index, old in enumerate(self.layers):
            self.layers[index] = _empty_like(old, size * PAGE_TOKENS)
            self.layers[index][:kept] = old[:kept]
        self._pages = size
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _empty_like(layer: torch.Tensor, slots: int) -> torch.Tensor:
    shape = (slots, *layer.shape[1:])
    if layer.device.type != "cpu":
        return layer.new_empty(shape)
    # malloc would keep the memory of every outgrown layer; a mapping goes back to the system.
    memory = mmap.mmap(-1, math.prod(shape) * layer.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=layer.dtype).view(shape)
