"""Which function reads each architecture's keys, and the refusal of any key that it leaves unread."""

from collections.abc import Callable, Mapping
from typing import Any

from petalgate_worker.model.loading.gguf.config import deepseek, gemma, gpt_oss, llama, nemotron, qwen
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile, ReadVector
from petalgate_worker.model.loading.gguf.header import TensorInfo
from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError

_ARCHITECTURES: dict[str, Callable[[ModelFile], Config]] = {
    "deepseek2": deepseek.deepseek2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": gpt_oss.gpt_oss,
    "llama": llama.llama,
    "llama4": llama.llama4,
    "minimax-m2": deepseek.minimax_m2,
    "nemotron_h": nemotron.nemotron_h,
    "nemotron_h_moe": nemotron.nemotron_h,
    "olmo2": llama.olmo2,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5_moe,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3next": qwen.qwen3_next,
}
_OTHER_CONTENTS = {
    "adapter": "it is a LoRA adapter, not a model",
    "imatrix": "it is an importance matrix, not a model",
    "mmproj": "it is the vision or audio part of a model; give the file of the text model",
}
# These change no logit, or only describe tensors that are checked by themselves.
_HARMLESS_KEYS = (
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",
)
# Where an architecture does not read one of these keys, the values with which it has no effect.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
# llama.cpp reads these for any architecture. It ignores the other prefixes, which publishers use for notes.
_UNSUPPORTED_PREFIXES = ("adapter.", "prism.")


def read_config(
    values: Mapping[str, Any], tensors: Mapping[str, TensorInfo], read_vector: ReadVector
) -> Config:
    architecture = _architecture(Metadata(values))
    keys = Metadata(values, f"{architecture}.")
    pre_tokenizer = Metadata(values).get("tokenizer.ggml.pre", str, "default")
    config = _ARCHITECTURES[architecture](ModelFile(keys, tensors, read_vector, pre_tokenizer))
    for key in keys.unread_keys():
        if key not in _HARMLESS_KEYS and keys.raw(key) not in _NEUTRAL_VALUES.get(key, ()):
            raise keys.unsupported(key)
    return config


def _architecture(keys: Metadata) -> str:
    if other := _OTHER_CONTENTS.get(keys.get("general.type", str, "model")):
        raise UnsupportedError(other)
    architecture = keys.get("general.architecture", str)
    if architecture not in _ARCHITECTURES:
        raise UnsupportedError(
            f"its architecture is {architecture!r:.60}; choose a model of one of these: {', '.join(_ARCHITECTURES)}"
        )
    for key in keys.unread_keys():
        if key.startswith(_UNSUPPORTED_PREFIXES):
            raise keys.unsupported(key)
    return architecture
