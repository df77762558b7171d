"""The list of model families, and the members of `Architecture` that assumed one of them."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn

from petalgate_common._compat.adapters.layers import Rotary, stacked_part, unstack_experts
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention import ATTENTION_NAME
from petalgate_worker.model.device import Placement
from petalgate_worker.model.layers.fusion import fuse
from petalgate_worker.model.loading import weights
from petalgate_worker.model.loading.model_config import read_config, unsupported_model
from petalgate_worker.model.loading.source import WeightSource

HEAD = "lm_head"


@dataclass(frozen=True)
class Family:
    """Where a family differs from Llama. Modules go by their names in transformers."""

    # Applied to token ids in this order.
    embedding: tuple[str, ...] = ("model.embed_tokens",)
    norm: str = "model.norm"
    # Each turns transformers' name of a tensor into one that a checkpoint may use, by replacing substrings.
    spellings: tuple[dict[str, str], ...] = ()
    # Its layers cannot use our attention function, so only stock Petals servers can hold its blocks.
    stock_only: bool = False

    def spell(self, tensor: str) -> Iterator[str]:
        yield tensor
        for replacements in self.spellings:
            name = tensor
            for old, new in replacements.items():
                name = name.replace(old, new)
            yield name


_FALCON = Family(
    ("transformer.word_embeddings",), "transformer.ln_f", ({"transformer.": ""},), stock_only=True
)
_MIXTRAL_NAMES = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}

FAMILIES = {
    "bloom": replace(_FALCON, embedding=(*_FALCON.embedding, "transformer.word_embeddings_layernorm")),
    "falcon": _FALCON,
    # The text part of a checkpoint that also reads images.
    "gemma3": Family(
        spellings=(
            {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
            {"model.": "model.language_model."},
        )
    ),
    "gemma3_text": Family(),
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(spellings=(_MIXTRAL_NAMES,)),
    "olmo2": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
}


def identify(checkpoint: WeightSource) -> tuple[Family, Any]:
    if (kind := str(checkpoint.config.get("model_type"))) not in FAMILIES:
        raise unsupported_model(checkpoint, f"its type is {kind}")
    return FAMILIES[kind], read_config(checkpoint)


def _family(self: Architecture) -> Family:
    return FAMILIES.get(self.checkpoint.config["model_type"], Family())


def _head_dim(self: Architecture) -> int:
    return int(
        getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads
    )


def _kv_heads(self: Architecture) -> int:
    return int(getattr(self.config, "num_key_value_heads", self.config.num_attention_heads))


family, head_dim, kv_heads = property(_family), property(_head_dim), property(_kv_heads)


def kv_bytes_per_token(self: Architecture, num_blocks: int, dtype: torch.dtype) -> int:
    return num_blocks * 2 * _kv_heads(self) * _head_dim(self) * dtype.itemsize


def spellings(self: Architecture, tensor: str, rows: int) -> dict[str, tuple[int, slice] | None]:
    pair = [f"{_family(self).embedding[0]}.weight", f"{HEAD}.weight"]
    names = [tensor, *pair] if self.config.tie_word_embeddings and tensor in pair else [tensor]
    stored: dict[str, Any] = dict.fromkeys(each for name in names for each in _family(self).spell(name))
    return stored | dict(filter(None, [stacked_part(tensor, rows)]))


def empty(self: Architecture, name: str) -> nn.Module:
    module: nn.Module = _meta_model(self).get_submodule(name)
    return module


def load_module(architecture: Architecture, name: str, placement: Placement) -> nn.Module:
    """Also one expert, which is no module of its own any more."""
    if not re.search(r"\.experts\.\d", name):
        return weights.load_module(architecture, name, placement)
    module = empty(architecture, name)
    state = {
        key: weights.read_tensor(architecture, f"{name}.{key}", each.shape, placement)
        for key, each in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    return fuse(module.requires_grad_(False), weights._KERNELS[placement.quantize])


def rotary(self: Architecture, device: torch.device) -> Rotary:
    return Rotary(type(_meta_model(self).model.rotary_emb)(self.config).to(device), self.config)


def _meta_model(self: Architecture) -> Any:
    attention = "eager" if self.stock_only else ATTENTION_NAME
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(self.config), attn_implementation=attention
        )
        unstack_experts(model.get_submodule(self.trace.layers_path), self.config)
    return model.eval()
