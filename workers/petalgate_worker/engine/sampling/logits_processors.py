"""Logits processors: penalties, logit bias and masks. Each kind is one indexed update over the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from petalgate_worker.engine.sampling.metadata import SamplingMetadata
from petalgate_worker.engine.sampling.token_counts import CountedHistory, Occurrences, TokenCounter
from petalgate_worker.model.gpu.transfer import upload


class _Updates:
    """Values for some tokens of some rows, by their index in the flattened logits."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._indices: list[NDArray[Any]] = [np.empty(0, np.int64)]
        self._values: list[NDArray[Any]] = [np.empty(0, np.float32)]

    def __bool__(self) -> bool:
        return len(self._indices) > 1

    def add(self, row: int, tokens: ArrayLike, values: ArrayLike) -> None:
        self._indices.append(np.asarray(tokens, dtype=np.int64) + row * self._vocab_size)
        self._values.append(np.broadcast_to(np.asarray(values, dtype=np.float32), self._indices[-1].shape))

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return np.concatenate(self._indices), np.concatenate(self._values)


def process_logits(logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    scaled, shifted = _Updates(logits.shape[1]), _Updates(logits.shape[1])
    for row, item in enumerate(metadata):
        sampling = item.sampling
        if sampling.penalises:
            tokens, counts = _occurrences(item)
            if sampling.repetition_penalty != 1:
                scaled.add(row, tokens, sampling.repetition_penalty)
            if sampling.presence_penalty or sampling.frequency_penalty:
                used = counts > 0
                shifted.add(
                    row, tokens[used], -sampling.presence_penalty - sampling.frequency_penalty * counts[used]
                )
        if sampling.logit_bias:
            shifted.add(row, *zip(*sampling.logit_bias, strict=True))
        if item.banned:
            shifted.add(row, item.banned, -np.inf)
    masks = {row: item.allowed for row, item in enumerate(metadata) if item.allowed is not None}
    if not (scaled or shifted or masks):
        return
    mask_arrays = np.array(list(masks), np.int64), np.frombuffer(bytearray().join(masks.values()), np.uint8)
    arrays = upload([*scaled.arrays(), *shifted.arrays(), *mask_arrays], logits.device)
    (indices, factors, shift_indices, shifts, rows, allowed), flat = arrays, logits.view(-1)
    if scaled:
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / factors, seen * factors)
    if shifted:
        flat.index_add_(0, shift_indices, shifts)
    if masks:
        logits[rows] = logits[rows].masked_fill_(allowed.view(len(masks), -1) == 0, -torch.inf)


def _occurrences(item: SamplingMetadata) -> Occurrences:
    if isinstance(item.history, CountedHistory):
        return item.history.occurrences
    return TokenCounter(len(item.history) - item.position).count(item.history)
