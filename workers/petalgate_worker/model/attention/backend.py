"""The interface of an attention back end, and the metadata of a step that it works from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from petalgate_worker.model.rows import Row

# Cosines and sines, each [1, tokens, head_dim]. All layers that leave the rotation to us have the same.
Tables = tuple[torch.Tensor, torch.Tensor]


class AttentionMetadata:
    """Where each token of a step lies in its sequence and in the cache. It is on the host."""

    def __init__(self, rows: Sequence[Row], pages: Sequence[list[int]]) -> None:
        self.rows = rows
        # Each row's page table.
        self.pages = pages
        # Where each row begins among the step's tokens, and then their number.
        self.offsets = np.cumsum([0, *(row.length for row in rows)])
        self.positions = np.concatenate([row.start + np.arange(row.length) for row in rows])


class AttentionBackend(ABC):
    """Made once for a step, on the compute thread, and called by every layer.

    A back end may lay out the bytes of a page as it likes, so one back end serves a cache for all its life.
    """

    @abstractmethod
    def attend(
        self,
        cache: torch.Tensor,
        projected: torch.Tensor,
        tables: Tables | None,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Takes each token's queries, keys and values, as a dense [1, tokens, size], and uses them up.

        The result is [1, tokens, heads * head_dim]. With `tables`, queries and keys are rotated first.
        """
