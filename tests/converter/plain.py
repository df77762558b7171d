"""A plain transformers model, filled from a weight source as the runner asks for its tensors."""

import copy
import re

import torch
import transformers

from petalgate_worker.model.loading.gguf.split_matrix import SplitMatrix
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.source import TensorSpec


def read(source, spec):
    return source.read(spec)


def dequantize(source, spec):
    """By the linear method, wherever there is one."""
    method = source.linear_method(spec) if len(spec.shape) == 2 else None
    if not method:
        assert len(spec.shape) != 2 or "kv_b_proj" in spec.name
        return source.read(spec)
    parts, index = method.load_parts() if isinstance(method, SplitMatrix) else ([method.load()], ...)
    assert method.mapped
    assert method.memory_bytes == sum(part.data.numel() for part in parts)
    return torch.cat([part.dequantize() for part in parts])[index]


def plain_model(path, take=read, **overrides):
    source = open_source(str(path))
    config = transformers.AutoConfig.for_model(**copy.deepcopy(source.config) | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def tensor(name, *shape):
        found = take(source, TensorSpec(name, torch.Size(shape), {}))
        assert found.shape == shape
        return found

    for name, target in model.state_dict().items():
        if stacked := re.fullmatch(r"(.+\.experts)\.(\w+?)_proj(_bias)?", name):
            _fill_experts(target, stacked, config.model_type, tensor)
        else:
            target.copy_(tensor(name, *target.shape))
    if divisors := source.config.get("rope_frequency_divisors"):
        model.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    return model


def _fill_experts(target, stacked, model_type, tensor):
    kinds, suffix = stacked[2].split("_"), "bias" if stacked[3] else "weight"
    if suffix == "weight" and model_type in ("gpt_oss", "llama4_text"):
        target = target.transpose(1, 2)
    for index, expert in enumerate(target):
        # gpt-oss alternates the rows of gate and up.
        alternating = [expert[start :: len(kinds)] for start in range(len(kinds))]
        parts = alternating if model_type == "gpt_oss" else expert.chunk(len(kinds))
        for kind, rows in zip(kinds, parts, strict=True):
            rows.copy_(tensor(f"{stacked[1]}.{index}.{kind}_proj.{suffix}", *rows.shape))
