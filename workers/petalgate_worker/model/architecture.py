"""The shape of a model, from its config alone: which tensors each part needs, and how large they are."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn

from petalgate_proto.process import StartupError
from petalgate_worker.model.attention import ATTENTION_NAME
from petalgate_worker.model.checkpoint import Checkpoint

FAMILIES = ("llama", "mistral", "olmo2", "qwen2", "qwen3")
# The other kinds pick their table by the longest position in the batch, so one client's text
# would depend on another's.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# nf4 adds a float32 scale to every 64 weights.
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5 + 4 / 64}

EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Architecture:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = _load_config(checkpoint)
        with torch.device("meta"):
            self._skeleton = transformers.AutoModelForCausalLM.from_config(
                self.config, attn_implementation=ATTENTION_NAME, trust_remote_code=False
            ).eval()
        self.num_blocks: int = self.config.num_hidden_layers
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = self.config.vocab_size
        self.window: int = self.config.max_position_embeddings
        self.kv_heads: int = self.config.num_key_value_heads
        self.head_dim: int = self._skeleton.model.layers[0].self_attn.head_dim
        self.head_tensor = EMBEDDING if self.config.tie_word_embeddings else _HEAD

    def empty(self, name: str) -> nn.Module:
        """A copy of transformers' module of that name, without weights."""
        module: nn.Module = copy.deepcopy(self._skeleton.get_submodule(name), {id(self.config): self.config})
        return module

    def rotary(self) -> nn.Module:
        module: nn.Module = type(self._skeleton.model.rotary_emb)(self.config)
        return module

    def block_shards(self, blocks: range) -> set[str]:
        return self._shards(name for index in blocks for name in self._tensors(f"model.layers.{index}"))

    def ends_shards(self) -> set[str]:
        return self._shards([EMBEDDING, self.head_tensor, *self._tensors("model.norm")])

    def block_bytes(self, blocks: range, dtype: torch.dtype, quantize: str = "none") -> int:
        def size(module: nn.Module) -> float:
            each = (
                _QUANTIZED_BYTES.get(quantize, dtype.itemsize)
                if type(module) is nn.Linear
                else dtype.itemsize
            )
            return each * sum(parameter.numel() for parameter in module.parameters(recurse=False))

        return int(
            sum(size(module) for index in blocks for module in self._skeleton.model.layers[index].modules())
        )

    def ends_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.vocab_size * self.hidden_size * dtype.itemsize

    def kv_bytes_per_token(self, num_blocks: int, dtype: torch.dtype) -> int:
        return num_blocks * 2 * self.kv_heads * self.head_dim * dtype.itemsize

    def _tensors(self, module: str) -> list[str]:
        return [f"{module}.{name}" for name in self._skeleton.get_submodule(module).state_dict()]

    def _shards(self, tensors: Iterable[str]) -> set[str]:
        return {self.checkpoint.shard_of(name) for name in tensors}


def _load_config(checkpoint: Checkpoint) -> Any:
    def refusal(reason: str) -> StartupError:
        return StartupError(
            f"cannot run {checkpoint.name}: {reason}; choose an unquantised model of one of these types: "
            + ", ".join(FAMILIES)
        )

    family = checkpoint.config.get("model_type")
    if family not in FAMILIES:
        raise refusal(f"its type is {family}")
    if checkpoint.config.get("quantization_config"):
        raise refusal("its weights are already quantised")
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:
        raise refusal(f"its config.json is invalid ({error})") from error
    if (rope := config.rope_parameters.get("rope_type", "default")) not in _ROPE_TYPES:
        raise refusal(f"it uses {rope} rope scaling")
    return config
