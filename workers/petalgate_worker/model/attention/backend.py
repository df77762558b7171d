"""The interface of an attention back end, and the metadata of a step that it works from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from petalgate_worker.model.rows import Row

# Rotary cosines and sines, each [1, tokens, head_dim]. A back end gets the same tables from all layers of a step.
Tables = tuple[Tensor, Tensor]


class Scores(NamedTuple):
    """How a layer turns the products of queries and keys into the inputs of its softmax."""

    scale: float
    # A score becomes softcap * tanh(score / softcap).
    softcap: float | None = None
    # For each head, the score of one more key, which has no value.
    sinks: Tensor | None = None


class AttentionMetadata:
    """Where each token of a step lies in its sequence and in one pool of pages. Its arrays are on the CPU."""

    def __init__(
        self, rows: Sequence[Row], pages: Sequence[list[int]], first_pages: Sequence[int] | None = None
    ) -> None:
        self.rows = rows
        # Each row's page table, and how many pages at the start of its sequence that table leaves out.
        self.pages = pages
        self.first_pages = first_pages or [0] * len(rows)
        # Where each row begins among the step's tokens, and then the number of tokens.
        self.offsets = np.cumsum([0, *(row.length for row in rows)])
        self.positions = np.concatenate([row.start + np.arange(row.length) for row in rows])


class AttentionBackend(ABC):
    """Made once for a step and a cache spec, on the compute thread, and called by every layer with that spec.

    A back end may lay out the bytes of a page as it likes, so one back end serves a cache for all its life.
    """

    @abstractmethod
    def attend(self, cache: Tensor, projected: Tensor, tables: Tables | None, scores: Scores) -> Tensor:
        """Takes each token's queries, keys and values, as a dense [1, tokens, size], and may overwrite them.

        The result is [1, tokens, heads * head_dim], and the next call may overwrite it. With `tables`, queries and
        keys are rotated first. A latent stands once, for both the key and the value.
        """
