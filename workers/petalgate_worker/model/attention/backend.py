"""The interface of an attention back end, and the metadata of a step that it works from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from petalgate_worker.model.rows import Row

# Rotary cosines and sines, each [1, tokens, head_dim]. A back end gets the same tables from all layers of a step.
Tables = tuple[Tensor, Tensor]


class AttentionMetadata:
    """Where each token of a step lies in its sequence and in the cache. Its arrays are on the CPU."""

    def __init__(self, rows: Sequence[Row], pages: Sequence[list[int]]) -> None:
        self.rows = rows
        # Each row's page table.
        self.pages = pages
        # Where each row begins among the step's tokens, and then the number of tokens.
        self.offsets = np.cumsum([0, *(row.length for row in rows)])
        self.positions = np.concatenate([row.start + np.arange(row.length) for row in rows])


class AttentionBackend(ABC):
    """Made once for a step, on the compute thread, and called by every layer.

    A back end may lay out the bytes of a page as it likes, so one back end serves a cache for all its life.
    """

    @abstractmethod
    def attend(
        self, cache: Tensor, projected: Tensor, tables: Tables | None, scale: float | None, window: int | None
    ) -> Tensor:
        """Takes each token's queries, keys and values, as a dense [1, tokens, size], and may overwrite them.

        The result is [1, tokens, heads * head_dim]. With `tables`, queries and keys are rotated first.
        `window` is the layer's sliding window.
        """
