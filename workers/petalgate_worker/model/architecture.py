"""The shape of a model, from its config alone: which tensors each part needs, and how large they are."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from petalgate_worker.model.attention import ATTENTION_NAME
from petalgate_worker.model.families import identify_family, unsupported_model
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.layers.dense import fp16_bytes
from petalgate_worker.model.layers.experts import stacked_part, unstack_experts
from petalgate_worker.model.layers.rotary import Rotary, kv_reset_lengths
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

HEAD = "lm_head"
# nf4 adds a float32 scale to every 64 weights.
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5 + 4 / 64}
# BLOOM's config states no context length. It was trained on this many tokens, and stock servers allow no more.
_BLOOM_CONTEXT_LENGTH = 2048


class WeightSize(NamedTuple):
    """The memory that a part of a model takes."""

    total_bytes: int
    # Of those, what is used in place in a mapped file.
    mapped_bytes: int
    # What is saved if the unpacked matrices are held in 16 bits. Padding makes it negative for narrow ones.
    halving_bytes: int
    # Of one matrix that is not stored packed, before it is quantised.
    largest_unpacked_bytes: int


class Architecture:
    """What loading, sizing and the engine ask about a model. Owns a copy of it on the meta device."""

    def __init__(self, checkpoint: WeightSource) -> None:
        self.checkpoint = checkpoint
        self.family, self.config = identify_family(checkpoint)
        self.stock_only = self.family.stock_only
        try:
            self._meta_model = _build_meta_model(self.config, self.stock_only)
        except Exception as error:
            raise unsupported_model(checkpoint, f"its config.json is invalid ({error})") from error
        self.num_blocks: int = self.config.num_hidden_layers
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = self.config.vocab_size
        self.context_length: int = getattr(self.config, "max_position_embeddings", _BLOOM_CONTEXT_LENGTH)
        # When a sequence grows past one of these lengths, its cached KV is invalid and is computed again.
        self.kv_reset_lengths = kv_reset_lengths(self.config)
        heads = self.config.num_attention_heads
        self.kv_heads: int = getattr(self.config, "num_key_value_heads", heads)
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.hidden_size // heads
        self.block_size = functools.cache(self._measure_block)
        self.embedding_and_head_size = functools.cache(self._measure_embedding_and_head)

    def require_own_blocks(self) -> None:
        if self.stock_only:
            reason = f"Petalgate cannot hold the blocks of a {self.config.model_type} model"
            raise unsupported_model(self.checkpoint, reason)

    def empty_module(self, name: str) -> nn.Module:
        """A copy of transformers' module of that name, without weights."""
        module: nn.Module = self._meta_model.get_submodule(name)
        return copy.deepcopy(module, {id(self.config): self.config})

    def rotary(self, device: torch.device) -> Rotary:
        return Rotary(type(self._meta_model.model.rotary_emb)(self.config).to(device), self.config)

    def tensor(self, name: str, shape: torch.Size) -> TensorSpec:
        """With the names under which a checkpoint may keep it, best first, each with its slice if stacked."""
        # As in transformers, either of a tied pair stands in for the other, but only if that is absent.
        pair = [f"{self.family.embedding[0]}.weight", f"{HEAD}.weight"]
        names = [name, *pair] if self.config.tie_word_embeddings and name in pair else [name]
        stored = dict.fromkeys(each for name in names for each in self.family.checkpoint_names(name))
        if stacked := stacked_part(name, shape[0]):
            stored[stacked[0]] = stacked[1]
        return TensorSpec(name, shape, stored)

    def linear_method(self, name: str, shape: torch.Size) -> LinearMethod | None:
        """None for a vector, and for a matrix that the source does not keep packed."""
        return self.checkpoint.linear_method(self.tensor(name, shape)) if len(shape) == 2 else None

    def block_names(self, blocks: range) -> list[str]:
        self.require_own_blocks()
        return [f"model.layers.{index}" for index in blocks]

    def block_shards(self, blocks: range) -> set[str]:
        return self._shards(self.block_names(blocks))

    def embedding_and_head_shards(self) -> set[str]:
        return self._shards([*self.family.embedding, self.family.norm, HEAD])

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
        if self.stock_only:
            return False
        tensors = (tensor for block in self.block_names(range(1)) for tensor in self._tensors(block))
        return any(self.linear_method(name, shape) for _, name, shape in tensors)

    @property
    def stored_in_16_bits(self) -> bool:
        config = self.checkpoint.config
        return (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")

    @functools.cached_property
    def activations_per_token(self) -> int:
        """An upper bound on the activation values that exist at once for one token of a step."""
        config = self.config
        experts = getattr(config, "num_experts_per_tok", None) or 0
        expanded = max(config.intermediate_size, experts * getattr(config, "moe_intermediate_size", 0))
        projected = (config.num_attention_heads + 2 * self.kv_heads) * self.head_dim
        return int((6 + 3 * experts) * self.hidden_size + 2 * projected + 4 * expanded)

    def cache_spec(self, dtype: torch.dtype, kv_dtype: str = "auto") -> KVCacheSpec:
        """What each layer keeps, when the model computes in `dtype`."""
        default = torch.float16 if self.checkpoint.quantized and dtype == torch.float32 else dtype
        held = default if kv_dtype == "auto" else getattr(torch, kv_dtype)
        return KVCacheSpec(self.kv_heads, self.head_dim, held)

    def kv_bytes_per_token(self, num_blocks: int, dtype: torch.dtype, kv_dtype: str = "auto") -> int:
        return num_blocks * self.cache_spec(dtype, kv_dtype).bytes_per_token

    def _measure_block(self, block: int, dtype: torch.dtype, quantize: str) -> WeightSize:
        total = mapped = halving = largest = 0
        for owner, name, shape in self._tensors(self.block_names(range(block, block + 1))[0]):
            if method := self.linear_method(name, shape):
                total += method.memory_bytes
                mapped += method.memory_bytes * method.mapped
            elif type(owner) is nn.Linear:
                total += int(shape.numel() * _QUANTIZED_BYTES.get(quantize, dtype.itemsize))
                halving += shape.numel() * dtype.itemsize - fp16_bytes(shape) if len(shape) == 2 else 0
                largest = max(largest, shape.numel() * dtype.itemsize)
            else:
                total += shape.numel() * dtype.itemsize
        return WeightSize(total, mapped, halving, largest)

    def _measure_embedding_and_head(self, dtype: torch.dtype) -> WeightSize:
        shape = torch.Size((self.vocab_size, self.hidden_size))
        methods = [self.linear_method(f"{name}.weight", shape) for name in (self.family.embedding[0], HEAD)]
        packed = {method.stored_name: method for method in methods if method}.values()
        matrix_bytes = shape.numel() * dtype.itemsize
        return WeightSize(
            total_bytes=sum(method.memory_bytes for method in packed) + methods.count(None) * matrix_bytes,
            mapped_bytes=sum(method.memory_bytes for method in packed if method.mapped),
            halving_bytes=0 if methods[1] else matrix_bytes - fp16_bytes(shape),
            largest_unpacked_bytes=0 if all(methods) else matrix_bytes,
        )

    def _tensors(self, module: str) -> Iterator[tuple[nn.Module, str, torch.Size]]:
        for path, owner in self._meta_model.get_submodule(module).named_modules(prefix=module):
            for name, parameter in owner.named_parameters(path, recurse=False):
                yield owner, name, parameter.shape

    def _shards(self, modules: Iterable[str]) -> set[str]:
        shards: set[str] = set()
        for module in modules:
            for _, name, shape in self._tensors(module):
                method = self.linear_method(name, shape)
                shards |= method.shards if method else {self.checkpoint.shard_for(self.tensor(name, shape))}
        return shards


def _build_meta_model(config: Any, stock_only: bool) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager" if stock_only else ATTENTION_NAME, trust_remote_code=False
        )
        if not stock_only:
            unstack_experts(model.model.layers, config)
    return model.eval()
