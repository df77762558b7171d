"""The hidden states that each sequence has sent into each hop, from which a lost hop's KV cache is rebuilt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_worker.model.rows import Row

_PAGE_TOKENS = 32


@dataclass(eq=False, slots=True)
class _Page:
    # [tokens, bytes]: NumPy copies a row several times faster than torch, but has no bfloat16.
    data: NDArray[np.uint8]
    references: int = 1


@dataclass(slots=True)
class _Inputs:
    """One sequence's states before one block, from position 0."""

    dtype: torch.dtype
    length: int = 0
    pages: list[_Page] = field(default_factory=list)


class HopInputCache:
    """Keeps states on the host within `max_bytes`, and shares a prefix's pages as the nodes do.

    To make room it drops those of finished sequences, least recently used first, and then those that it was
    about to extend. The engine owns it, and it is called on the event loop.
    """

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        # By sequence, and by the first block of the hop.
        self._inputs: dict[int, dict[int, _Inputs]] = {}
        self._evictable: dict[int, None] = {}

    def length(self, sequence: int, block: int) -> int:
        inputs = self._find(sequence, block)
        return inputs.length if inputs else 0

    def write(self, block: int, rows: Sequence[Row], hidden: torch.Tensor) -> None:
        """Follows the rows' forks and rewinds. A sequence whose earlier states are missing keeps none."""
        data, offset = hidden.detach().contiguous().view(torch.uint8).numpy(), 0
        for row in rows:
            inputs = self._continue(row, block, hidden.dtype)
            if not inputs or not self._append(inputs, data[offset : offset + row.length]):
                self.release_blocks(row.sequence, range(block, block + 1))
            offset += row.length

    def read(self, block: int, rows: Sequence[Row]) -> torch.Tensor:
        parts = []
        for row in rows:
            inputs = self._inputs[row.sequence][block]
            first, offset = divmod(row.start, _PAGE_TOKENS)
            pages = inputs.pages[first : -(-(row.start + row.length) // _PAGE_TOKENS)]
            data = np.concatenate([page.data for page in pages])[offset : offset + row.length]
            parts.append(torch.from_numpy(data).view(inputs.dtype))
        return torch.cat(parts)

    def release(self, sequences: Iterable[int], evictable: Iterable[int] = ()) -> None:
        """As `Hop.release`."""
        for sequence in sequences:
            self._evictable.pop(sequence, None)
            for inputs in self._inputs.pop(sequence, {}).values():
                self._release_pages(inputs, 0)
        self._evictable.update(dict.fromkeys(each for each in evictable if each in self._inputs))

    def release_blocks(self, sequence: int, blocks: range) -> None:
        kept = self._inputs.get(sequence, {})
        for block in [each for each in kept if each in blocks]:
            self._release_pages(kept.pop(block), 0)

    def _find(self, sequence: int, block: int) -> _Inputs | None:
        return self._inputs.get(sequence, {}).get(block)

    def _continue(self, row: Row, block: int, dtype: torch.dtype) -> _Inputs | None:
        """The row's sequence, cut to the row's start."""
        source = (
            self._find(row.sequence if row.parent is None else row.parent, block)
            if row.start
            else _Inputs(dtype)
        )
        if source is None or source.length < row.start or source.dtype != dtype:
            return None
        count = -(-row.start // _PAGE_TOKENS)
        if row.parent is None and row.start:
            self._release_pages(source, count)
            source.length = row.start
            return source
        if row.parent in self._evictable:
            self._evictable[row.parent] = self._evictable.pop(row.parent)
        self.release_blocks(row.sequence, range(block, block + 1))
        inputs = self._inputs.setdefault(row.sequence, {})[block] = _Inputs(
            dtype, row.start, source.pages[:count]
        )
        for page in inputs.pages:
            page.references += 1
        return inputs

    def _append(self, inputs: _Inputs, data: NDArray[np.uint8]) -> bool:
        while len(data):
            index, offset = divmod(inputs.length, _PAGE_TOKENS)
            if not offset or inputs.pages[index].references > 1:
                if (page := self._allocate(data.shape[1])) is None:
                    return False
                if offset:
                    page.data[:offset] = inputs.pages[index].data[:offset]
                self._release_pages(inputs, index)
                inputs.pages.append(page)
            count = min(len(data), _PAGE_TOKENS - offset)
            inputs.pages[index].data[offset : offset + count] = data[:count]
            inputs.length += count
            data = data[count:]
        return True

    def _allocate(self, token_bytes: int) -> _Page | None:
        size = _PAGE_TOKENS * token_bytes
        while self.used_bytes + size > self._max_bytes:
            if not self._evictable:
                return None
            self.release([next(iter(self._evictable))])
        self.used_bytes += size
        return _Page(np.empty((_PAGE_TOKENS, token_bytes), np.uint8))

    def _release_pages(self, inputs: _Inputs, kept: int) -> None:
        while len(inputs.pages) > kept:
            page = inputs.pages.pop()
            page.references -= 1
            if not page.references:
                self.used_bytes -= page.data.nbytes
