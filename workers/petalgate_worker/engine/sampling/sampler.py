"""Picks the next token of every row at once, by Gumbel-max.

The noise is a function of (seed, choice, position, token id) and of nothing else, so a sequence gets the
same tokens in any batch, on any worker and on any device, except where two scores nearly tie.
"""

import hashlib
import struct
from collections.abc import Sequence

import torch

from petalgate_worker.engine.sampling.logits_processors import process_logits
from petalgate_worker.engine.sampling.metadata import SamplingMetadata

# Below this, dividing by the temperature overflows and the result is greedy anyway.
_GREEDY_BELOW = 1e-5
_OFFSETS = 2**18
# Sampling makes several tensors as large as the logits. With this many rows they stay in a CPU's cache.
_CPU_ROWS = 4


class Sampler:
    """Owns the random tables that the noise comes from. Runs on the compute thread."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        # Tabulation hashing: a row's noise XORs one slice of each table, which costs a fraction of running a
        # generator over the vocabulary. SHAKE fills them because its output can never change.
        size = 4 * (_OFFSETS + vocab_size)
        data = [bytearray(hashlib.shake_128(name).digest(size)) for name in (b"petalgate-a", b"petalgate-b")]
        self._tables = [(torch.frombuffer(each, dtype=torch.int32) & (2**31 - 1)).to(device) for each in data]

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        """Takes float32 [rows, vocabulary] logits, which it may overwrite."""
        if self._device.type != "cpu" or len(metadata) <= _CPU_ROWS:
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
            rows = torch.tensor(random, device=self._device)
            tokens[rows] = self._sample_random(logits[rows], [metadata[index] for index in random])
        return tokens

    def noise(self, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        size, (first, second) = self._vocab_size, self._tables
        bits = torch.empty(len(metadata), size, dtype=torch.int32, device=self._device)
        for row, item in zip(bits, metadata, strict=True):
            key = struct.pack("<QII", item.sampling.seed, item.choice, item.position)
            offsets = struct.unpack("<II", hashlib.blake2b(key, digest_size=8).digest())
            a, b = (offset % _OFFSETS for offset in offsets)
            torch.bitwise_xor(first.narrow(0, a, size), second.narrow(0, b, size), out=row)
        # Small uniforms give the large noise, and floats are densest there.
        minus_uniform = bits.float().mul_(-(2.0**-31)).clamp_(2.0**-24 - 1, -(2.0**-32))
        return minus_uniform.log1p_().neg_().log_().neg_()

    def _sample_random(self, logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
        options = [item.sampling for item in metadata]
        if any(option.temperature != 1 for option in options):
            logits /= self._column([option.temperature for option in options])
        top_k = [option.top_k if option.top_k < self._vocab_size else 0 for option in options]
        if any(top_k):
            k = self._column(top_k)
            floor = logits.topk(max(top_k)).values.gather(1, (k - 1).clamp_(min=0))
            logits.masked_fill_(logits < floor.masked_fill_(k == 0, -torch.inf), -torch.inf)
        best = logits.amax(dim=-1, keepdim=True) if any(option.min_p for option in options) else None
        scores = self.noise(metadata).add_(logits)
        if best is not None:
            scores.masked_fill_(logits < best + self._column([o.min_p for o in options]).log(), -torch.inf)
        if all(option.top_p >= 1 for option in options):
            return scores.max(dim=-1).indices
        top_p = self._column([option.top_p if option.top_p < 1 else torch.inf for option in options])
        return _best_in_nucleus(scores, logits.softmax(dim=-1), top_p)

    def _column(self, values: Sequence[float]) -> torch.Tensor:
        return torch.tensor(values, device=self._device)[:, None]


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
