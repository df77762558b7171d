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
from petalgate_worker.model.kernels.elementwise import elementwise_kernels
from petalgate_worker.model.layers.packed import PackedLinear

LinearFactory = Callable[[nn.Linear], nn.Module]

_PLAIN_ATTENTION = {"LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen2Attention"}
_PLAIN_MLP = {"LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "Qwen3MoeMLP", "Gemma3MLP"}
_PLAIN_NORM = {
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")
}
# Activations, and their kernels in elementwise.c.
_SILU_GATES = dict.fromkeys(("SiLU", "SiLUActivation"), "silu_gate")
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
    if kind in _PLAIN_NORM:
        return _Norm(module)
    for name in list(module._modules):
        setattr(module, name, fuse(getattr(module, name), make_linear))
    return module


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
        self, hidden_states: torch.Tensor, position_embeddings: Tables, packed_step: PackedStep, **_: object
    ) -> tuple[torch.Tensor, None]:
        projected = self._project(hidden_states)
        attended = packed_step.attend(self._layer, projected, position_embeddings, self._scale, self._window)
        return self._mix(attended), None

    __call__ = forward


class _Mlp(nn.Module):
    def __init__(self, plain: Any, make_linear: LinearFactory, *expanding: str) -> None:
        super().__init__()
        activation = getattr(plain, "act_fn", None) or plain.activation_fn
        self._activate = activation.forward
        expand = _join(make_linear, plain, *expanding)
        self._expand = expand.forward
        # torch's last bits depend on the batch. That matters only before a packed product, which rounds them.
        gates = _GATES if isinstance(expand, PackedLinear) else _SILU_GATES
        self._gate = gates.get(type(activation).__name__)
        self._contract = _join(make_linear, plain, "down_proj").forward

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        expanded = self._expand(hidden)
        if self._gate and (kernels := elementwise_kernels(expanded)):
            *leading, size = expanded.shape
            gated = expanded.new_empty(*leading, size // 2)
            getattr(kernels, self._gate)(expanded.data_ptr(), gated.data_ptr(), math.prod(leading), size // 2)
        else:
            gate, up = expanded.chunk(2, -1)
            gated = self._activate(gate).mul_(up)
        result: torch.Tensor = self._contract(gated)
        return result

    __call__ = forward


class _Norm(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self._weight, self._epsilon = plain.weight.data, plain.variance_epsilon
        self._size = len(self._weight)
        self._kernels = elementwise_kernels(self._weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self._kernels:
            return torch.rms_norm(hidden, [self._size], self._weight, self._epsilon)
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
