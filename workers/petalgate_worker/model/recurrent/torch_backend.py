"""The recurrences in torch, on any device. It is the reference against which the kernels are checked."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from petalgate_worker.model.forward_context import Scan
from petalgate_worker.model.kv_cache.allocation import StateSlots
from petalgate_worker.model.rows import Row

# As in transformers' `l2norm`.
_EPSILON = 1e-6


class RecurrentBackend:
    """Built for one step, on the compute thread. `states` is a float32 [slots, size], and is updated in place."""

    def __init__(self, rows: Sequence[Row], slots: Sequence[StateSlots]) -> None:
        self._rows, self._slots = rows, slots

    def convolve(
        self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        """See `ForwardContext.convolve`. A state is the last inputs, as [width - 1, channels]."""
        channels, width = weight.shape
        results = []
        inputs = x.float().split([row.length for row in self._rows])
        for row, (slot, saved), own in zip(self._rows, self._slots, inputs, strict=True):
            history = torch.cat((states[slot].view(-1, channels), own))
            results.append((history.unfold(0, width, 1) * weight).sum(2))
            for position, target in (*saved.items(), (row.start + row.length, slot)):
                states[target] = history[position - row.start :][: width - 1].flatten()
        result = torch.cat(results) if bias is None else torch.cat(results) + bias
        return (functional.silu(result) if silu else result).to(x.dtype)

    def scan(self, states: Tensor, scan: Scan) -> Tensor:
        """See `Scan`. A state is [heads, key_dim, value_dim]."""
        tokens, heads, value_dim = scan.values.shape
        queries, keys = (each.float() for each in (scan.queries, scan.keys))
        if scan.normalize:
            queries, keys = (
                x * (x.square().sum(2, keepdim=True) + _EPSILON).rsqrt() for x in (queries, keys)
            )
        sharing = heads // keys.shape[1]
        queries, keys = (x.repeat_interleave(sharing, 1)[:, :, None] for x in (queries * scan.scale, keys))
        values, decays = scan.values.float()[:, :, None], scan.decays.float()[..., None]
        results = values.new_empty(tokens, heads, 1, value_dim)
        token = 0
        for row, (slot, saved) in zip(self._rows, self._slots, strict=True):
            state = states[slot].view(heads, -1, value_dim)
            for position in range(row.start + 1, row.start + row.length + 1):
                state *= decays[token]
                value = values[token]
                if scan.betas is not None:
                    value = (value - keys[token] @ state) * scan.betas[token, :, None, None]
                state.addcmul_(keys[token].mT, value)
                results[token] = queries[token] @ state
                if position in saved:
                    states[saved[position]] = states[slot]
                token += 1
        return results[:, :, 0]
