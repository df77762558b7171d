"""What loading and the runner ask about a model, all of it known from its config alone."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.kv_cache.spec import CacheLayout, LayerCacheSpec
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

# The default of --max-step-tokens.
STEP_TOKENS = 256


class ModelTensor(NamedTuple):
    owner: nn.Module
    name: str
    shape: torch.Size


class TracedModel:
    """Owns a model's skeleton and the trace of that. Only the check at start uses it without `Architecture`.

    A *block* is the unit in which a model is cut: one layer, or several if they share more than hidden states.
    """

    def __init__(self, checkpoint: WeightSource) -> None:
        self.checkpoint = checkpoint
        self.config = read_config(checkpoint)
        # Some types ignore this key, and their checkpoints were trained with code of their own.
        if getattr(self.config, "use_bidirectional_attention", False) in (True, "all"):
            raise unsupported_model(checkpoint, "its attention is not causal")
        try:
            self.skeleton: Any = build_meta_model(self.config)
        except Exception as error:
            raise unsupported_model(checkpoint, f"its config.json is invalid ({error})") from error
        self._names = StoredNames(self.skeleton, checkpoint)
        to_skeleton(self.skeleton)
        try:
            self.trace = trace_model(self.skeleton)
        except TraceError as error:
            raise unsupported_model(checkpoint, str(error)) from error
        if scaling := unsupported_scaling(self.config):
            self.trace.refusal = f"it uses {scaling} rope scaling"
        self.blocks = self.trace.blocks
        self.num_blocks = len(self.blocks)
        # What crosses a cut for each token: the hidden states, and any other inputs that the embedding gives layers.
        self.hidden_size = self.trace.width
        self.vocab_size = self.trace.vocab_size
        self.context_length = context_length(self.config)
        # When a sequence grows past one of these lengths, its cached KV is invalid and is computed again.
        self.kv_reset_lengths = kv_reset_lengths(self.config)

    def require_supported(self) -> None:
        """Raises a `StartupError` unless a worker can hold the embedding and the head."""
        if self.trace.refusal:
            raise unsupported_model(self.checkpoint, self.trace.refusal)

    def require_own_blocks(self) -> None:
        """The same for the blocks."""
        self.require_supported()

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
        return [f"{self.trace.layers_path}.{index}" for index in self.layers(blocks)]

    @functools.cached_property
    def packed(self) -> bool:
        """Whether the blocks have matrices that stay as they are stored, which rules out --quantize."""
        return any(self.linear_method(*each) for each in self._block_tensors(range(1)))

    def cache_specs(
        self, blocks: range, dtype: torch.dtype, kv_dtype: str = "auto"
    ) -> dict[int, LayerCacheSpec]:
        """What each layer of these blocks keeps, when the model computes in `dtype`."""
        held = self.storage_dtype(dtype) if kv_dtype == "auto" else getattr(torch, kv_dtype)
        return {index: self.trace.layers[index].cache_spec(held) for index in self.layers(blocks)}

    def cache_layout(
        self, blocks: range, dtype: torch.dtype, kv_dtype: str = "auto", step_tokens: int = STEP_TOKENS
    ) -> CacheLayout:
        specs = self.cache_specs(blocks, dtype, kv_dtype)
        return CacheLayout.of(specs.values(), step_tokens, self.context_length)

    @property
    def needs_snapshots(self) -> bool:
        return self.cache_layout(range(self.num_blocks), torch.float32).needs_snapshots

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For what cannot be packed: the KV cache by default, and a `LatentProjection`'s matrix."""
        return torch.float16 if self.checkpoint.quantized and dtype == torch.float32 else dtype

    def _block_tensors(self, blocks: range) -> Iterator[ModelTensor]:
        for layer in self.block_names(blocks):
            for path, owner in self.skeleton.get_submodule(layer).named_modules(prefix=layer):
                yield from (
                    ModelTensor(owner, f"{path}.{name}", each.shape) for name, each in stored_tensors(owner)
                )
                if isinstance(owner, StackedExperts):
                    for name, shape in owner.tensors():
                        yield from (
                            ModelTensor(owner, f"{path}.{i}.{name}", shape) for i in range(owner.count)
                        )

    def _outer_tensors(self) -> Iterator[ModelTensor]:
        for name in sorted(self.trace.embedding | self.trace.head):
            path, _, key = name.rpartition(".")
            owner = self.skeleton.get_submodule(path)
            yield ModelTensor(owner, name, getattr(owner, key).shape)
