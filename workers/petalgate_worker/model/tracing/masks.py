"""Reads a layer's window from the function with which transformers would build its attention mask."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A longer window counts as none. It is odd, so that it lies inside a chunk.
_MAX_POSITION = 2**18 + 3


class Window(NamedTuple):
    size: int | None = None
    chunked: bool = False


def read_window(mask_function: Callable[..., Tensor]) -> Window | None:
    """None unless the mask is causal, and lets a query see every key, a sliding window, or its own chunk."""
    zero = torch.zeros((), dtype=torch.int64)

    def seen(position: int) -> int:
        visible = mask_function(zero, zero, zero + position, torch.arange(position + 2)).flatten()
        count = int(visible.sum())
        return (
            count if count and visible[position + 1 - count : position + 1].all() and not visible[-1] else 0
        )

    count = seen(_MAX_POSITION)
    if count == _MAX_POSITION + 1:
        return Window()
    if count and seen(_MAX_POSITION - 1) == count:
        return Window(count)
    chunk = seen(_MAX_POSITION - count) if count else 0
    return Window(chunk, chunked=True) if chunk and _MAX_POSITION % chunk + 1 == count else None
