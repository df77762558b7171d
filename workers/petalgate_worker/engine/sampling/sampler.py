"""Picks the next token of every row at once, by Gumbel-max.

The noise is a function of (seed, choice, position, token id) and of nothing else, so a sequence gets the
same tokens in any batch, on any worker and on any device, except where two scores nearly tie.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_worker.engine.sampling.logits_processors import process_logits
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.model.gpu.cards import on_cpu
from petalgate_worker.model.gpu.transfer import to_device, upload

# Below this, dividing by the temperature overflows and the result is greedy anyway.
_GREEDY_BELOW = 1e-5
_OFFSETS = 2**18
# Sampling makes several tensors as large as the logits. With this many rows they stay in a CPU's cache.
_CPU_ROWS = 4
# On a GPU they take about 48 bytes for each logit of this many rows.
_GPU_ROWS = 32


class Sampler:
    """Owns the random tables that the noise comes from. Runs on the compute thread."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._on_cpu = on_cpu(device)
        # Tabulation hashing: a row's noise XORs one slice of each table, which costs a fraction of running a
        # generator over the vocabulary. SHAKE fills them because its output can never change.
        size = 4 * (_OFFSETS + vocab_size)
        data = [bytearray(hashlib.shake_128(name).digest(size)) for name in (b"petalgate-a", b"petalgate-b")]
        self._tables = [(torch.frombuffer(each, dtype=torch.int32) & (2**31 - 1)).to(device) for each in data]

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        """Takes float32 [rows, vocabulary] logits, which it may overwrite."""
        if not self._on_cpu or len(metadata) <= _CPU_ROWS:
            return self._sample(logits, metadata)
        parts = [slice(start, start + _CPU_ROWS) for start in range(0, len(metadata), _CPU_ROWS)]
        return torch.cat([self._sample(logits[part], metadata[part]) for part in parts])

    def _sample(self, logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        process_logits(logits, metadata)
        random = [index for index, item in enumerate(metadata) if item.sampling.temperature >= _GREEDY_BELOW]
        if len(random) == len(metadata):
            return self._sample_random(logits, metadata)
        tokens = logits.max(dim=-1).indices
        if random:
            rows = to_device(np.array(random), self._device)
            tokens[rows] = self._sample_random(logits[rows], [metadata[index] for index in random])
        return tokens

    def noise(
        self, metadata: Sequence[SamplingMetadata], offsets: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`offsets` are those of `_offsets`, if they are on the device already."""
        size, (first, second) = self._vocab_size, self._tables
        offsets = to_device(_offsets(metadata), self._device) if offsets is None else offsets
        if self._on_cpu:
            bits = torch.empty(len(metadata), size, dtype=torch.int32)
            for row, (a, b) in zip(bits, offsets.tolist(), strict=True):
                torch.bitwise_xor(first.narrow(0, a, size), second.narrow(0, b, size), out=row)
        else:
            columns = torch.arange(size, device=self._device)
            bits = first[offsets[:, :1] + columns] ^ second[offsets[:, 1:] + columns]
        # Small uniforms give the large noise, and floats are densest there.
        minus_uniform = bits.float().mul_(-(2.0**-31)).clamp_(2.0**-24 - 1, -(2.0**-32))
        return minus_uniform.log1p_().neg_().log_().neg_()

    def _sample_random(self, logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        options = [item.sampling for item in metadata]
        reals = [[(o.temperature, o.min_p, o.top_p if o.top_p < 1 else np.inf)] for o in options]
        top_k = [[self._top_k(option)] for option in options]
        tensors = upload([np.array(reals, np.float32), np.array(top_k), _offsets(metadata)], self._device)
        parts = [slice(start, start + _GPU_ROWS) for start in range(0, len(metadata), _GPU_ROWS)]
        tokens = [
            self._gumbel_max(logits[part], metadata[part], *(each[part] for each in tensors))
            for part in parts
        ]
        return torch.cat(tokens) if tokens[1:] else tokens[0]

    def _top_k(self, option: SamplingParams) -> int:
        return option.top_k if option.top_k < self._vocab_size else 0

    def _gumbel_max(
        self,
        logits: torch.Tensor,
        metadata: Sequence[SamplingMetadata],
        columns: torch.Tensor,
        k: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        options = [item.sampling for item in metadata]
        temperature, min_p, top_p = columns.unbind(2)
        if any(option.temperature != 1 for option in options):
            logits /= temperature
        if top_k := max(map(self._top_k, options)):
            floor = logits.topk(top_k).values.gather(1, (k - 1).clamp_(min=0))
            logits.masked_fill_(logits < floor.masked_fill_(k == 0, -torch.inf), -torch.inf)
        best = logits.amax(dim=-1, keepdim=True) if any(option.min_p for option in options) else None
        scores = self.noise(metadata, offsets).add_(logits)
        if best is not None:
            scores.masked_fill_(logits < best + min_p.log(), -torch.inf)
        if all(option.top_p >= 1 for option in options):
            return scores.max(dim=-1).indices
        choose = _best_in_nucleus if self._on_cpu else _best_in_sorted_nucleus
        return choose(scores, logits.softmax(dim=-1), top_p)


def _offsets(metadata: Sequence[SamplingMetadata]) -> NDArray[np.int64]:
    """Where each row's slices of the two tables begin."""
    keys = (struct.pack("<QII", item.sampling.seed, item.choice, item.position) for item in metadata)
    digests = b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys)
    return np.frombuffer(digests, "<u4").reshape(-1, 2).astype(np.int64) % _OFFSETS


def _best_in_sorted_nucleus(
    scores: torch.Tensor, probabilities: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    """Needs no wait for the device. Tokens as likely as the nucleus's last one belong to it too."""
    ordered = probabilities.sort(descending=True).values
    last = (ordered.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return scores.masked_fill_(probabilities < ordered.gather(1, last), -torch.inf).max(dim=-1).indices


def _best_in_nucleus(scores: torch.Tensor, probabilities: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Needs no sort: a winner outside the nucleus rules out itself and every less likely token."""
    while True:
        tokens = scores.max(dim=-1, keepdim=True).indices
        likelier = probabilities > probabilities.gather(1, tokens)
        mass = (probabilities * likelier).sum(dim=-1, keepdim=True)
        outside = (mass >= top_p) & (mass > 0)
        if not outside.any():
            return tokens[:, 0]
        scores.masked_fill_(outside & ~likelier, -torch.inf)
