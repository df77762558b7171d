"""Logits processors: penalties, logit bias and masks. Each kind is one indexed update over the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from petalgate_worker.engine.sampling.metadata import SamplingMetadata


class _Updates:
    """Values for some tokens of some rows, by their index in the flattened logits."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self.indices: list[Any] = []
        self._values: list[Any] = []

    def add(self, row: int, tokens: ArrayLike, values: ArrayLike) -> None:
        self.indices.append(np.asarray(tokens, dtype=np.int64) + row * self._logits.shape[1])
        self._values.append(np.broadcast_to(np.asarray(values, dtype=np.float32), self.indices[-1].shape))

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        indices, values = (torch.from_numpy(np.concatenate(parts)) for parts in (self.indices, self._values))
        return indices.to(self._logits.device), values.to(self._logits.device)


def process_logits(logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    scaled, shifted = _Updates(logits), _Updates(logits)
    for row, item in enumerate(metadata):
        sampling = item.sampling
        if sampling.repetition_penalty != 1:
            scaled.add(row, np.unique(item.history), sampling.repetition_penalty)
        if item.position and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = np.unique(item.history[-item.position :], return_counts=True)
            shifted.add(row, tokens, -sampling.presence_penalty - sampling.frequency_penalty * counts)
        if sampling.logit_bias:
            shifted.add(row, *zip(*sampling.logit_bias, strict=True))
        if item.banned:
            shifted.add(row, item.banned, -np.inf)

    flat = logits.view(-1)
    if scaled.indices:
        indices, factors = scaled.tensors()
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / factors, seen * factors)
    if shifted.indices:
        flat.index_add_(0, *shifted.tensors())
    if masks := {row: item.allowed for row, item in enumerate(metadata) if item.allowed is not None}:
        allowed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(logits.device)
        rows = torch.tensor(list(masks), device=logits.device)
        logits[rows] = logits[rows].masked_fill_(allowed.view(len(masks), -1) == 0, -torch.inf)
