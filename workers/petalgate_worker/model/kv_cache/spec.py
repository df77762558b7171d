"""What each layer keeps in the cache. Memory is computed from these specs, and tensors are made from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

PAGE_TOKENS = 16
# In an int8 cache, each head's key and value is followed by its float32 scale.
INT8_SCALE_BYTES = 4
# What a page is charged where no layer keeps every token, since its entry in the page table still takes memory.
_PAGE_TABLE_BYTES = 128
# The protocols count tokens in 32 bits.
_MAX_TOKENS = 2**31 - PAGE_TOKENS


@dataclass(frozen=True)
class KVCacheSpec:
    """A key and a value for each token."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    # A query sees at most this many tokens, so older ones are not kept.
    window: int | None = None
    # The windows do not slide: the sequence is cut into chunks of that length.
    chunked: bool = False
    # Multi-head latent attention (MLA): one vector serves as the key and as the value.
    latent: bool = False

    @classmethod
    def of(cls, cache: torch.Tensor) -> Self:
        """The spec of a cache of full attention, which is [slots, *token_shape]."""
        _, _, kv_heads, width = cache.shape
        return cls(kv_heads, width - (INT8_SCALE_BYTES if cache.dtype == torch.int8 else 0), cache.dtype)

    @property
    def token_shape(self) -> tuple[int, int, int]:
        scale = INT8_SCALE_BYTES if self.dtype == torch.int8 else 0
        return 1 if self.latent else 2, self.kv_heads, self.head_dim + scale

    @property
    def bytes_per_token(self) -> int:
        return torch.Size(self.token_shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class LayerCacheSpec:
    """All that one layer keeps. A layer may have attention, a recurrent state, both or neither."""

    kv: KVCacheSpec | None = None
    # The earlier layer whose keys and values it attends to, in place of its own.
    kv_source: int | None = None
    # The float32 values of its recurrent state, for each sequence.
    state_size: int = 0

    @property
    def own_kv(self) -> KVCacheSpec | None:
        return self.kv if self.kv_source is None else None


class CacheLayout(NamedTuple):
    """The cache of a span, as three pools in one budget. The first three fields are the bytes of a unit of each."""

    # PAGE_TOKENS tokens, in all the layers that keep every token.
    page_bytes: int = 1
    # The same in all the layers with a window.
    window_page_bytes: int = 0
    # One sequence's state in all the recurrent layers.
    state_bytes: int = 0
    # The longest of the windows.
    window: int = 0
    # The most tokens in a row, which a window layer holds beside its window.
    step_tokens: int = 0
    # The longest sequence; 0 for no limit.
    context_length: int = 0

    @classmethod
    def of(cls, layers: Iterable[LayerCacheSpec], step_tokens: int, context_length: int) -> Self:
        full = windowed = states = window = 0
        for layer in layers:
            states += layer.state_size * torch.float32.itemsize
            if (kv := layer.own_kv) and kv.window:
                windowed, window = windowed + kv.bytes_per_token, max(window, kv.window)
            elif kv:
                full += kv.bytes_per_token
        page_bytes = PAGE_TOKENS * full or _PAGE_TABLE_BYTES
        return cls(page_bytes, PAGE_TOKENS * windowed, states, window, step_tokens, context_length)

    @property
    def unit_bytes(self) -> tuple[int, int, int]:
        return self.page_bytes, self.window_page_bytes, self.state_bytes

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence can be forked or rewound only at some of its positions."""
        return bool(self.window or self.state_bytes)

    def bytes_for(self, tokens: int) -> int:
        """What one sequence of this length needs. Snapshots take more, but only while there is room."""
        pages = -(-tokens // PAGE_TOKENS)
        window_pages = min(pages, self._window_pages)
        return pages * self.page_bytes + window_pages * self.window_page_bytes + self.state_bytes

    def token_bytes(self, length: int) -> int:
        """The mean for a token of a sequence of this length."""
        return -(-self.bytes_for(length) // length)

    def tokens_within(self, budget_bytes: int) -> int:
        """The tokens that fit, in as few sequences as the context length allows."""
        whole = 0
        if self.context_length and self.needs_snapshots:
            whole, budget_bytes = divmod(budget_bytes, self.bytes_for(self.context_length))
        left = max(budget_bytes - self.state_bytes, 0)
        pages = left // (self.page_bytes + self.window_page_bytes)
        if pages >= self._window_pages:
            pages = (left - self._window_pages * self.window_page_bytes) // self.page_bytes
        return min(whole * self.context_length + pages * PAGE_TOKENS, _MAX_TOKENS)

    @property
    def _window_pages(self) -> int:
        # Either end of the range may lie inside a page.
        return (self.window + self.step_tokens) // PAGE_TOKENS + 2
