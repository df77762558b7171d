"""What changes the logits before a token is drawn. Each rule is one indexed update over the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from petalgate_worker.engine.draw import Draw


class _Updates:
    """Values for some tokens of some rows."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._places: list[Any] = []
        self._values: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, row: int, tokens: ArrayLike, values: ArrayLike) -> None:
        self._places.append(np.asarray(tokens, dtype=np.int64) + row * self._logits.shape[1])
        self._values.append(np.broadcast_to(np.asarray(values, dtype=np.float32), self._places[-1].shape))

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        places, values = (torch.from_numpy(np.concatenate(parts)) for parts in (self._places, self._values))
        return places.to(self._logits.device), values.to(self._logits.device)


def adjust(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    scaled, shifted = _Updates(logits), _Updates(logits)
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.repetition_penalty != 1:
            scaled.add(row, np.unique(draw.history), sampling.repetition_penalty)
        if draw.position and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = np.unique(draw.history[-draw.position :], return_counts=True)
            shifted.add(row, tokens, -sampling.presence_penalty - sampling.frequency_penalty * counts)
        if sampling.logit_bias:
            shifted.add(row, *zip(*sampling.logit_bias, strict=True))
        if draw.banned:
            shifted.add(row, draw.banned, -np.inf)

    flat = logits.view(-1)
    if scaled:
        places, factors = scaled.tensors()
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / factors, seen * factors)
    if shifted:
        flat.index_add_(0, *shifted.tensors())
    if guided := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        allowed = torch.frombuffer(bytearray().join(guided.values()), dtype=torch.uint8).to(logits.device)
        rows = torch.tensor(list(guided), device=logits.device)
        logits[rows] = logits[rows].masked_fill_(allowed.view(len(guided), -1) == 0, -torch.inf)
