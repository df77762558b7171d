"""Stand-ins for what `petalgate_worker.model` had."""

import torch

from petalgate_common.config.settings import ModelSettings
from petalgate_worker.model.device import KV_SHARE, Placement, require_memory, usable_bytes
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS
from petalgate_worker.model.kv_cache.store import PoolTensors


class KvStore(PoolTensors):
    def __init__(
        self, layers: int, kv_heads: int, head_dim: int, max_pages: int, placement: Placement
    ) -> None:
        empty = torch.empty(0, 2, kv_heads, head_dim, device=placement.device, dtype=placement.dtype)
        super().__init__([empty] * layers, PAGE_TOKENS, max_pages)


extent_pages = property(lambda self: self.extents[0])


def kv_budget_bytes(settings: ModelSettings, device: torch.device, weight_bytes: int) -> int:
    usable = usable_bytes(settings, device)
    require_memory(weight_bytes + (settings.kv_memory or 0), usable, device)
    return settings.kv_memory or int((usable - weight_bytes) * KV_SHARE[device.type])
