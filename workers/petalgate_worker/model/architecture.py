"""The shape of a model, from its config alone: which tensors each part needs, and how large they are."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.kv_cache.spec import CacheLayout, LayerCacheSpec
from petalgate_worker.model.layers.dense import fp16_bytes
from petalgate_worker.model.layers.experts import StackedExperts
from petalgate_worker.model.layers.rotary import kv_reset_lengths, unsupported_scaling
from petalgate_worker.model.loading.model_config import context_length, read_config, unsupported_model
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource
from petalgate_worker.model.loading.stored_names import StoredNames
from petalgate_worker.model.tracing.skeleton import (
    TransposedLinear,
    build_meta_model,
    stored_tensors,
    to_skeleton,
)
from petalgate_worker.model.tracing.tracer import TraceError, trace_model

HEAD = "lm_head"
# The default of --max-step-tokens.
STEP_TOKENS = 256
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


class _Tensor(NamedTuple):
    owner: nn.Module
    name: str
    shape: torch.Size


class Architecture:
    """What loading, sizing and the engine ask about a model. Owns its skeleton, and the trace of that.

    A *block* is the unit in which a model is cut: one layer, or several if they share more than hidden states.
    """

    def __init__(self, checkpoint: WeightSource) -> None:
        self.checkpoint = checkpoint
        self.config = read_config(checkpoint)
        if scaling := unsupported_scaling(self.config):
            raise unsupported_model(checkpoint, f"it uses {scaling} rope scaling")
        try:
            self.skeleton: Any = build_meta_model(self.config)
        except Exception as error:
            raise unsupported_model(checkpoint, f"its config.json is invalid ({error})") from error
        self._names = StoredNames(self.skeleton, checkpoint)
        self._check_names = functools.cache(self._names.check)
        to_skeleton(self.skeleton)
        try:
            self.trace = trace_model(self.skeleton)
        except TraceError as error:
            raise unsupported_model(checkpoint, str(error)) from error
        if self.trace.refusal and self.config.model_type not in _STOCK_TYPES:
            raise unsupported_model(checkpoint, self.trace.refusal)
        self.blocks = self.trace.blocks
        self.num_blocks = len(self.blocks)
        # What crosses a cut for each token: the hidden states, and any other inputs that the embedding gives layers.
        self.hidden_size = self.trace.width
        self.vocab_size = self.trace.vocab_size
        self.context_length = context_length(self.config)
        # When a sequence grows past one of these lengths, its cached KV is invalid and is computed again.
        self.kv_reset_lengths = kv_reset_lengths(self.config)
        self.block_size = functools.cache(self._measure_block)
        self.embedding_and_head_size = functools.cache(self._measure_embedding_and_head)

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why our nodes cannot hold its blocks. The first call for a config runs the check at start."""
        # The check builds an `Architecture` and a runner of its own.
        from petalgate_worker.model.check import find_fault

        return self.trace.refusal or find_fault(self)

    @property
    def stock_only(self) -> bool:
        return self.config.model_type in _STOCK_TYPES and self.refusal is not None

    def require_supported(self) -> None:
        """Refuses a model that would give wrong logits, or whose files do not fit it. It downloads no weights."""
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

    def tensor(self, name: str, shape: torch.Size) -> TensorSpec:
        return self._names.spec(name, shape)

    def linear_method(self, owner: nn.Module, name: str, shape: torch.Size) -> LinearMethod | None:
        """None unless the tensor is a matrix that the source keeps packed, and that `owner` can use so."""
        if not self.is_product(name, shape) or isinstance(owner, TransposedLinear | LatentProjection):
            return None
        return self.checkpoint.linear_method(self.tensor(name, shape))

    def is_product(self, name: str, shape: torch.Size) -> bool:
        """Whether the model only multiplies by this tensor, or looks up its rows."""
        return len(shape) == 2 and name.endswith(".weight") and name not in self.trace.dense

    def layers(self, blocks: range) -> range:
        return range(self.blocks[blocks[0]].start, self.blocks[blocks[-1]].stop) if blocks else range(0)

    def block_names(self, blocks: range) -> list[str]:
        """Of the modules of their layers."""
        self.require_own_blocks()
        return [f"{self.trace.layers_path}.{index}" for index in self.layers(blocks)]

    def block_shards(self, blocks: range) -> set[str]:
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

    @functools.cached_property
    def packed(self) -> bool:
        """Whether the blocks have matrices that stay as they are stored, which rules out --quantize."""
        return not self.stock_only and any(
            self.linear_method(*each) for each in self._block_tensors(range(1))
        )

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

    def cache_specs(
        self, blocks: range, dtype: torch.dtype, kv_dtype: str = "auto"
    ) -> dict[int, LayerCacheSpec]:
        """What each layer of these blocks keeps, when the model computes in `dtype`."""
        default = torch.float16 if self.checkpoint.quantized and dtype == torch.float32 else dtype
        held = default if kv_dtype == "auto" else getattr(torch, kv_dtype)
        return {index: self.trace.layers[index].cache_spec(held) for index in self.layers(blocks)}

    def cache_layout(
        self, blocks: range, dtype: torch.dtype, kv_dtype: str = "auto", step_tokens: int = STEP_TOKENS
    ) -> CacheLayout:
        return CacheLayout.of(self.cache_specs(blocks, dtype, kv_dtype).values(), step_tokens)

    @property
    def needs_snapshots(self) -> bool:
        return self.cache_layout(range(self.num_blocks), torch.float32).needs_snapshots

    def latent_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which a `LatentProjection` holds its matrix, which cannot stay packed."""
        return torch.float16 if self.checkpoint.quantized and dtype == torch.float32 else dtype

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
                    * (self.latent_dtype(dtype) if isinstance(owner, LatentProjection) else dtype).itemsize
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

    def _block_tensors(self, blocks: range) -> Iterator[_Tensor]:
        for layer in self.block_names(blocks):
            for path, owner in self.skeleton.get_submodule(layer).named_modules(prefix=layer):
                yield from (
                    _Tensor(owner, f"{path}.{name}", each.shape) for name, each in stored_tensors(owner)
                )
                if isinstance(owner, StackedExperts):
                    for name, shape in owner.tensors():
                        yield from (_Tensor(owner, f"{path}.{i}.{name}", shape) for i in range(owner.count))

    def _outer_tensors(self) -> Iterator[_Tensor]:
        for name in sorted(self.trace.embedding | self.trace.head):
            path, _, key = name.rpartition(".")
            owner = self.skeleton.get_submodule(path)
            yield _Tensor(owner, name, getattr(owner, key).shape)

    def _shards(self, tensors: Iterable[_Tensor]) -> set[str]:
        shards: set[str] = set()
        for owner, name, shape in tensors:
            method = self.linear_method(owner, name, shape)
            shards |= method.shards if method else self.checkpoint.shards_for(self.tensor(name, shape))
        return shards
