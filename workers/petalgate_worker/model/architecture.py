"""The shape of a model, from its config alone: which tensors each part needs, and how large they are."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from petalgate_worker.model.attention import ATTENTION_NAME
from petalgate_worker.model.families import identify, refusal
from petalgate_worker.model.kv_cache.spec import KVCacheSpec, choose_kv_dtype
from petalgate_worker.model.layers.experts import stacked_part, unstack_experts
from petalgate_worker.model.layers.rotary import Rotary, table_switch
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

HEAD = "lm_head"
# nf4 adds a float32 scale to every 64 weights.
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5 + 4 / 64}
# BLOOM's config states no window. It was trained on this many tokens, and stock servers allow no more.
_BLOOM_WINDOW = 2048


class Architecture:
    def __init__(self, checkpoint: WeightSource) -> None:
        self.checkpoint = checkpoint
        self.family, self.config = identify(checkpoint)
        self.stock_only = self.family.stock_only
        try:
            self._skeleton = _build_skeleton(self.config, self.stock_only)
        except Exception as error:
            raise refusal(checkpoint, f"its config.json is invalid ({error})") from error
        self.num_blocks: int = self.config.num_hidden_layers
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = self.config.vocab_size
        self.window: int = getattr(self.config, "max_position_embeddings", _BLOOM_WINDOW)
        self.table_switch = table_switch(self.config)
        heads = self.config.num_attention_heads
        self.kv_heads: int = getattr(self.config, "num_key_value_heads", heads)
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.hidden_size // heads
        self._module_bytes = functools.cache(self._measure_module)

    def require_own_blocks(self) -> None:
        if self.stock_only:
            raise refusal(
                self.checkpoint, f"Petalgate cannot hold the blocks of a {self.config.model_type} model"
            )

    def empty(self, name: str) -> nn.Module:
        """A copy of transformers' module of that name, without weights."""
        module: nn.Module = copy.deepcopy(self._skeleton.get_submodule(name), {id(self.config): self.config})
        return module

    def rotary(self, device: torch.device) -> Rotary:
        return Rotary(type(self._skeleton.model.rotary_emb)(self.config).to(device), self.config)

    def spellings(self, tensor: str, rows: int) -> dict[str, tuple[int, slice] | None]:
        """The names under which a checkpoint may keep this tensor, best first, each with the part meant."""
        # As in transformers, either of a tied pair stands in for the other, but only if that is absent.
        pair = [f"{self.family.embedding[0]}.weight", f"{HEAD}.weight"]
        names = [tensor, *pair] if self.config.tie_word_embeddings and tensor in pair else [tensor]
        found: dict[str, tuple[int, slice] | None] = dict.fromkeys(
            spelling for name in names for spelling in self.family.spell(name)
        )
        if stacked := stacked_part(tensor, rows):
            found[stacked[0]] = stacked[1]
        return found

    def tensor(self, name: str, shape: torch.Size) -> TensorSpec:
        return TensorSpec(name, shape, self.spellings(name, shape[0]))

    def linear_method(self, name: str, shape: torch.Size) -> LinearMethod | None:
        """None for a vector, and for a matrix that the source does not keep packed."""
        return self.checkpoint.linear_method(self.tensor(name, shape)) if len(shape) == 2 else None

    def block_names(self, blocks: range) -> list[str]:
        self.require_own_blocks()
        return [f"model.layers.{index}" for index in blocks]

    def block_shards(self, blocks: range) -> set[str]:
        return self._shards(self.block_names(blocks))

    def ends_shards(self) -> set[str]:
        return self._shards([*self.family.embedding, self.family.norm, HEAD])

    def block_bytes(self, blocks: range, dtype: torch.dtype, quantize: str = "none") -> int:
        """The memory that the weights of these blocks take."""
        return int(sum(self._module_bytes(name, dtype, quantize) for name in self.block_names(blocks)))

    def ends_bytes(self, dtype: torch.dtype) -> int:
        """The memory that the embedding and the head take."""
        shape = torch.Size((self.vocab_size, self.hidden_size))
        methods = [self.linear_method(f"{name}.weight", shape) for name in (self.family.embedding[0], HEAD)]
        packed = {method.stored_name: method.memory_bytes for method in methods if method}
        return sum(packed.values()) + methods.count(None) * shape.numel() * dtype.itemsize

    def cache_spec(self, dtype: torch.dtype, kv_dtype: str = "auto") -> KVCacheSpec:
        """What each layer keeps, when the model computes in `dtype`."""
        held = choose_kv_dtype(kv_dtype, dtype, quantized=self.checkpoint.quantized)
        return KVCacheSpec(self.kv_heads, self.head_dim, held)

    def kv_bytes_per_token(self, num_blocks: int, dtype: torch.dtype, kv_dtype: str = "auto") -> int:
        return num_blocks * self.cache_spec(dtype, kv_dtype).bytes_per_token

    def _measure_module(self, module: str, dtype: torch.dtype, quantize: str) -> float:
        total = 0.0
        for owner, name, shape in self._tensors(module):
            if method := self.linear_method(name, shape):
                total += method.memory_bytes
            elif type(owner) is nn.Linear:
                total += shape.numel() * _QUANTIZED_BYTES.get(quantize, dtype.itemsize)
            else:
                total += shape.numel() * dtype.itemsize
        return total

    def _tensors(self, module: str) -> Iterator[tuple[nn.Module, str, torch.Size]]:
        for path, owner in self._skeleton.get_submodule(module).named_modules(prefix=module):
            for name, parameter in owner.named_parameters(path, recurse=False):
                yield owner, name, parameter.shape

    def _shards(self, modules: Iterable[str]) -> set[str]:
        shards: set[str] = set()
        for module in modules:
            for _, name, shape in self._tensors(module):
                method = self.linear_method(name, shape)
                shards |= method.shards if method else {self.checkpoint.shard_for(self.tensor(name, shape))}
        return shards


def _build_skeleton(config: Any, stock_only: bool) -> Any:
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager" if stock_only else ATTENTION_NAME, trust_remote_code=False
        )
        if not stock_only:
            unstack_experts(skeleton.model.layers, config)
    return skeleton.eval()
