"""What one layer keeps in the cache. Memory is computed from these specs, and tensors are made from them."""

from dataclasses import dataclass
from typing import Self

import torch

# In an int8 cache, each head's key and value is followed by its float32 scale.
INT8_SCALE_BYTES = 4


@dataclass(frozen=True)
class KVCacheSpec:
    """A key and a value for every token."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @classmethod
    def of(cls, cache: torch.Tensor) -> Self:
        """The spec of a layer's cache, which is [slots, *token_shape]."""
        _, _, kv_heads, width = cache.shape
        return cls(kv_heads, width - (INT8_SCALE_BYTES if cache.dtype == torch.int8 else 0), cache.dtype)

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 2, self.kv_heads, self.head_dim + (INT8_SCALE_BYTES if self.dtype == torch.int8 else 0)

    @property
    def bytes_per_token(self) -> int:
        return torch.Size(self.token_shape).numel() * self.dtype.itemsize
