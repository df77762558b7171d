"""A model that may be served: the verdict of the check at start, its shards, and the memory of its parts."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.check import find_fault
from petalgate_worker.model.layers.dense import fp16_bytes
from petalgate_worker.model.layers.experts import StackedExperts
from petalgate_worker.model.loading.model_config import unsupported_model
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.model.tracing.skeleton import TransposedLinear
from petalgate_worker.model.tracing.traced_model import ModelTensor, TracedModel

# nf4 adds a float32 scale to every 64 weights.
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5 + 4 / 64}
# Stock Petals servers hold the blocks of these types too, so a worker needs only their embedding and head.
_STOCK_TYPES = ("bloom", "falcon")
_LINEAR = (nn.Linear, TransposedLinear)


class WeightSize(NamedTuple):
    """The memory that a part of a model takes."""

    total_bytes: int
    # Of those, what is used in place in a mapped file.
    mapped_bytes: int
    # What is saved if the unpacked matrices are held in 16 bits. Padding makes it negative for narrow ones.
    halving_bytes: int
    # Of one matrix that is not stored packed, before it is quantised.
    largest_unpacked_bytes: int


class Architecture(TracedModel):
    """What sizing, downloading and the engine ask about a model. It refuses one that would give wrong logits."""

    def __init__(self, checkpoint: WeightSource) -> None:
        super().__init__(checkpoint)
        if self.trace.refusal and self.config.model_type not in _STOCK_TYPES:
            raise unsupported_model(checkpoint, self.trace.refusal)
        self.block_size = functools.cache(self._measure_block)
        self.embedding_and_head_size = functools.cache(self._measure_embedding_and_head)
        self._check_names = functools.cache(self._names.check)

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why our nodes cannot hold its blocks. The first call for a config runs the check at start."""
        return self.trace.refusal or find_fault(self)

    @functools.cached_property
    def stock_only(self) -> bool:
        return self.config.model_type in _STOCK_TYPES and self.refusal is not None

    def require_supported(self) -> None:
        """Also refuses files that do not fit the config. It downloads no weights."""
        if self.refusal and not self.stock_only:
            raise unsupported_model(self.checkpoint, self.refusal)
        if self.stock_only and self.checkpoint.quantized:
            reason = "its weights are already quantised, and stock Petals servers cannot read them"
            raise unsupported_model(self.checkpoint, reason)
        self._check_names()

    def require_own_blocks(self) -> None:
        self.require_supported()
        if self.stock_only:
            raise unsupported_model(
                self.checkpoint,
                f"Petalgate cannot hold the blocks of a {self.config.model_type} model, since {self.refusal}; "
                "it works only with a worker whose --peer is a stock Petals server",
            )

    def block_shards(self, blocks: range) -> set[str]:
        self.require_own_blocks()
        return self._shards(self._block_tensors(blocks))

    def embedding_and_head_shards(self) -> set[str]:
        self.require_supported()
        return self._shards(self._outer_tensors())

    def block_bytes(self, blocks: range, dtype: torch.dtype, quantize: str = "none") -> int:
        """The memory that the weights of these blocks take."""
        self.require_own_blocks()
        return sum(self.block_size(block, dtype, quantize).total_bytes for block in blocks)

    def heaviest_span(self, count: int, dtype: torch.dtype, quantize: str = "none") -> range:
        """Of the spans of `count` blocks, the one with the most bytes of weights."""
        spans = (range(start, start + count) for start in range(self.num_blocks - count + 1))
        return max(spans, key=lambda span: self.block_bytes(span, dtype, quantize))

    @property
    def stored_in_16_bits(self) -> bool:
        configs = (self.checkpoint.config, self.checkpoint.config.get("text_config") or {})
        return any(
            (each.get("dtype") or each.get("torch_dtype")) in ("float16", "bfloat16") for each in configs
        )

    @functools.cached_property
    def activations_per_token(self) -> int:
        """An upper bound on the activation values that exist at once for one token of a step."""
        hidden = self.trace.segments[0].stop
        return 2 * (self.hidden_size - hidden) + max(
            (6 + 3 * layer.experts_per_token) * hidden
            + (2 * (layer.heads + 2 * layer.kv.kv_heads) * layer.kv.head_dim if layer.kv else 0)
            + 4 * layer.widest
            for layer in self.trace.layers
        )

    def _measure_block(self, block: int, dtype: torch.dtype, quantize: str) -> WeightSize:
        total = mapped = halving = largest = 0
        for owner, name, shape in self._block_tensors(range(block, block + 1)):
            count, stacked = shape.numel(), isinstance(owner, StackedExperts)
            if method := self.linear_method(owner, name, shape):
                total += method.memory_bytes
                mapped += method.memory_bytes * method.mapped
            elif type(owner) in _LINEAR or stacked:
                total += int(count * _QUANTIZED_BYTES.get(quantize, dtype.itemsize))
                if len(shape) == 2:
                    halving += count * dtype.itemsize - (2 * count if stacked else fp16_bytes(shape))
                largest = max(largest, count * dtype.itemsize)
            else:
                total += (
                    count
                    * (self.storage_dtype(dtype) if isinstance(owner, LatentProjection) else dtype).itemsize
                )
        return WeightSize(total, mapped, halving, largest)

    def _measure_embedding_and_head(self, dtype: torch.dtype) -> WeightSize:
        matrices = [
            (each, self.linear_method(*each)) for each in self._outer_tensors() if len(each.shape) > 1
        ]
        packed = {method.stored_name: method for _, method in matrices if method}.values()
        floats = [(each, each.shape.numel() * dtype.itemsize) for each, method in matrices if not method]
        return WeightSize(
            total_bytes=sum(method.memory_bytes for method in packed) + sum(size for _, size in floats),
            mapped_bytes=sum(method.memory_bytes for method in packed if method.mapped),
            halving_bytes=sum(
                size - fp16_bytes(each.shape) for each, size in floats if type(each.owner) in _LINEAR
            ),
            largest_unpacked_bytes=max((size for _, size in floats), default=0),
        )

    def _shards(self, tensors: Iterable[ModelTensor]) -> set[str]:
        shards: set[str] = set()
        for owner, name, shape in tensors:
            method = self.linear_method(owner, name, shape)
            shards |= method.shards if method else self.checkpoint.shards_for(self.tensor(name, shape))
        return shards
