"""Swaps a decoder layer's submodules for ones that do the same arithmetic in fewer calls.

A decoding step is mostly the cost of calling small operators. The layer's own `forward` still runs, and
a submodule that is not recognised here stays as transformers wrote it. These have no hooks, so they
skip `nn.Module.__call__`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from petalgate_worker.model.attention import PackedStep, Tables
from petalgate_worker.model.forward_context import ACTIVE
from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.kernels import gpu_elementwise
from petalgate_worker.model.kernels.elementwise import elementwise_kernels
from petalgate_worker.model.layers.packed import PackedLinear

LinearFactory = Callable[[nn.Linear], nn.Module]

_PLAIN_ATTENTION = {"LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen2Attention"}
_LLAMA_LIKE = (
    *("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe"),
    *("DeepseekV3", "Glm4Moe", "Glm4MoeLite", "Llama4Text"),
)
_QWEN_HYBRIDS = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_PLAIN_MLP = {f"{family}MLP" for family in (*_LLAMA_LIKE, *_QWEN_HYBRIDS, "Olmo2", "Gemma3", "Gemma4Text")}
_PLAIN_NORM = {f"{family}RMSNorm" for family in (*_LLAMA_LIKE, "Mixtral", "Phi3", "GptOss", "MiniMaxM2")}
# They scale by one plus the weight.
_ZERO_CENTERED_NORM = {f"{family}RMSNorm" for family in _QWEN_HYBRIDS}
# So do these, which gain only on a GPU.
_GEMMA_NORM = {"Gemma2RMSNorm", "Gemma3RMSNorm"}
SILU_ACTIVATIONS = ("SiLU", "SiLUActivation")
# Activations, and their kernels in elementwise.c.
_SILU_GATES = dict.fromkeys(SILU_ACTIVATIONS, "silu_gate")
_GATES = _SILU_GATES | dict.fromkeys(("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"), "gelu_gate")


def fuse(module: nn.Module, make_linear: LinearFactory) -> nn.Module:
    """Every matrix product goes through `make_linear`. `module` cannot be used afterwards."""
    kind = type(module).__name__
    if type(module) is nn.Linear:
        return make_linear(module)
    if kind in _PLAIN_ATTENTION:
        return _Attention(module, make_linear)
    if kind in _PLAIN_MLP:
        return _Mlp(module, make_linear, "gate_proj", "up_proj")
    if kind == "Phi3MLP" and isinstance(module.gate_up_proj, PackedLinear):
        return _Mlp(module, make_linear, "gate_up_proj")
    if (
        kind in _PLAIN_NORM
        or kind in _ZERO_CENTERED_NORM
        or (kind in _GEMMA_NORM and on_gpu(next(module.parameters()).device))
    ):
        return _Norm(module)
    for name, child in list(module.named_children()):
        setattr(module, name, fuse(child, make_linear))
    return module


def gated_activation(activation: nn.Module, *, packed: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """From [gate, up] side by side to activation(gate) * up."""
    # torch's last bits depend on the batch. That matters only before a packed product, which rounds them.
    kernel = (_GATES if packed else _SILU_GATES).get(kind := type(activation).__name__)
    gelu = kind not in SILU_ACTIVATIONS

    def apply(expanded: torch.Tensor) -> torch.Tensor:
        if kernel and (kernels := elementwise_kernels(expanded)):
            *leading, size = expanded.shape
            gated = expanded.new_empty(*leading, size // 2)
            getattr(kernels, kernel)(expanded.data_ptr(), gated.data_ptr(), math.prod(leading), size // 2)
        elif kind in _GATES and gpu_elementwise.can_gate(expanded, gelu=gelu):
            gated = gpu_elementwise.gate(expanded, gelu=gelu)
        else:
            gate, up = expanded.chunk(2, -1)
            gated = activation(gate).mul_(up)
        return gated

    return apply


def attention_window(attention: Any) -> int | None:
    """Qwen sets a window per layer and Mistral one for all; Llama takes none, whatever its config says."""
    config = attention.config
    shared = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    return getattr(attention, "sliding_window", shared)


class _Attention(nn.Module):
    def __init__(self, plain: Any, make_linear: LinearFactory) -> None:
        super().__init__()
        self._layer, self._scale, self._window = plain.layer_idx, plain.scaling, attention_window(plain)
        self._project = _join(make_linear, plain, "q_proj", "k_proj", "v_proj").forward
        self._mix = _join(make_linear, plain, "o_proj").forward

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: Tables,
        packed_step: PackedStep | None = None,
        **_: object,
    ) -> tuple[torch.Tensor, None]:
        projected, step = self._project(hidden_states), packed_step or ACTIVE.get()
        attended = step.attend(self._layer, projected, position_embeddings, self._scale, self._window)
        return self._mix(attended), None

    __call__ = forward


class _Mlp(nn.Module):
    def __init__(self, plain: Any, make_linear: LinearFactory, *expanding: str) -> None:
        super().__init__()
        activation = getattr(plain, "act_fn", None) or plain.activation_fn
        expand = _join(make_linear, plain, *expanding)
        self._expand = expand.forward
        self._activate = gated_activation(activation, packed=isinstance(expand, PackedLinear))
        self._contract = _join(make_linear, plain, "down_proj").forward

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._contract(self._activate(self._expand(hidden)))
        return result

    __call__ = forward


class _Norm(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self._weight = plain.weight.data
        if type(plain).__name__ not in _PLAIN_NORM:
            self._weight = self._weight.float() + 1
        self._epsilon = plain.variance_epsilon if hasattr(plain, "variance_epsilon") else plain.eps
        self._size = len(self._weight)
        self._kernels = elementwise_kernels(self._weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self._kernels or hidden.dtype != torch.float32:
            if gpu_elementwise.can_normalize(hidden, self._weight):
                return gpu_elementwise.rms_norm(hidden, self._weight, self._epsilon)
            wide = hidden.to(self._weight.dtype)
            return torch.rms_norm(wide, [self._size], self._weight, self._epsilon).to(hidden.dtype)
        hidden = hidden.contiguous()
        result = torch.empty_like(hidden)
        pointers = hidden.data_ptr(), self._weight.data_ptr(), result.data_ptr()
        self._kernels.rms_norm(*pointers, hidden.numel() // self._size, self._size, self._epsilon)
        return result

    __call__ = forward


def _join(make_linear: LinearFactory, owner: nn.Module, *names: str) -> nn.Module:
    """These projections as one. They leave their owner, so that their memory is freed as soon as it can be."""
    parts: list[Any] = [owner._modules.pop(name) for name in names]
    if isinstance(parts[0], PackedLinear):
        return PackedLinear.join(parts)
    joined: nn.Linear = parts[0]
    if len(parts) > 1:
        joined.weight = nn.Parameter(torch.cat([part.weight.data for part in parts]), requires_grad=False)
        if joined.bias is not None:
            joined.bias = nn.Parameter(torch.cat([part.bias.data for part in parts]), requires_grad=False)
    del parts
    return make_linear(joined)
