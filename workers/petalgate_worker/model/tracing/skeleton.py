"""A *skeleton* is transformers' model with no weights: each stored tensor is one NaN, expanded to its shape."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.layers.experts import StackedExperts
from petalgate_worker.model.layers.llama4 import Llama4Moe, scale_queries_by_position
from petalgate_worker.model.layers.rotary import adapt_rotary
from petalgate_worker.model.recurrent.functions import replace_recurrent_functions

_M = TypeVar("_M", bound=nn.Module)


class TransposedLinear(nn.Linear):
    """Its weight is stored as [in, out], as GPT-2's are."""


class DenseLinear(nn.Linear):
    """The model reads its weight outside the product, so the weight stays a plain tensor."""


def build_meta_model(config: Any) -> Any:
    """Untouched, on the meta device, apart from the buffers that no checkpoint holds, such as rotary frequencies."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            attn_implementation="eager",
            experts_implementation="eager",
            dtype=torch.float32,
            trust_remote_code=False,
        )
    _compute_buffers(model, model)
    return model.eval().requires_grad_(False)


def to_skeleton(model: Any) -> None:
    """Also puts our modules in the places where transformers' cannot run a packed step or hold packed weights."""
    replace_recurrent_functions(model)
    _adapt(model, model.config)
    for module in model.modules():
        for name, tensor in list(stored_tensors(module)):
            value = torch.full((), torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
            set_tensor(module, name, value.expand(tensor.shape))


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The module's own parameters and persistent buffers."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def set_tensor(module: nn.Module, name: str, value: torch.Tensor) -> None:
    setattr(module, name, nn.Parameter(value, requires_grad=False) if name in module._parameters else value)


def copy_module(module: _M, replacements: dict[int, Any] | None = None) -> _M:
    """The copy shares the tensors and configs. `replacements` go by the `id` of what they replace."""
    memo, pending = dict(replacements or {}), [module]
    while pending:
        if id(each := pending.pop()) not in memo:
            shared = (*each._parameters.values(), *each._buffers.values(), vars(each).get("config"))
            memo |= {id(value): value for value in shared if value is not None}
            pending += each.children()  # type: ignore[arg-type]
    return copy.deepcopy(module, memo)


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    """As `from_pretrained` does, by the `_init_weights` of the nearest model around the module."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child in module.children():
        _compute_buffers(child, owner)
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in names:
        empty = module.get_buffer(name)
        setattr(
            module, name, torch.full_like(empty, torch.nan if empty.is_floating_point() else 0, device="cpu")
        )
    # A model may also set the buffers of its layers.
    if names or module is owner:
        owner._init_weights(module)


def _adapt(module: Any, config: Any) -> Any:
    for name, child in list(module.named_children()):
        setattr(module, name, _adapt(child, config))
    kind = type(module).__name__
    if isinstance(module, Conv1D):
        return TransposedLinear(module.nx, module.nf, device="meta")
    if StackedExperts.replaces(module):
        return StackedExperts(module)
    if kind.endswith("RotaryEmbedding"):
        return adapt_rotary(module, config)
    if kind == "Llama4TextMoe":
        return Llama4Moe(module)
    if kind == "Llama4TextAttention":
        scale_queries_by_position(module)
    if kind == "FalconLinear":
        module.__class__ = nn.Linear
    if all(hasattr(module, name) for name in ("kv_b_proj", "qk_nope_head_dim", "v_head_dim")):
        module.kv_b_proj = LatentProjection(module)
    return module
