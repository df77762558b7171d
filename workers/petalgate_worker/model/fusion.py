"""Swaps a decoder layer's submodules for ones that do the same arithmetic in fewer calls.

A decoding step is mostly the cost of calling small operators. The layer's own `forward` still runs, and
a submodule that is not recognised here stays as transformers wrote it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from petalgate_worker.model.attention import PackedStep

Kernel = Callable[[nn.Linear], nn.Module]

_PLAIN_ATTENTION = {"LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen2Attention"}
_PLAIN_MLP = {"LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "Qwen3MoeMLP", "Gemma3MLP"}
_PLAIN_NORM = {
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")
}


def fuse(module: nn.Module, kernel: Kernel) -> nn.Module:
    """Every matrix product goes through `kernel`. The module is used up."""
    kind = type(module).__name__
    if type(module) is nn.Linear:
        return kernel(module)
    if kind in _PLAIN_ATTENTION:
        return _Attention(module, kernel)
    if kind in _PLAIN_MLP:
        return _Mlp(module, kernel)
    if kind in _PLAIN_NORM:
        return _Norm(module)
    for name in list(module._modules):
        setattr(module, name, fuse(getattr(module, name), kernel))
    return module


class _Attention(nn.Module):
    def __init__(self, plain: Any, kernel: Kernel) -> None:
        super().__init__()
        config = plain.config
        self._layer, self._scale, self._dim = plain.layer_idx, plain.scaling, plain.head_dim
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        # Qwen2 sets a window per layer and Mistral one for all; Llama takes none, whatever its config says.
        shared = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
        self._window = getattr(plain, "sliding_window", shared)
        self._project = kernel(_take(plain, "q_proj", "k_proj", "v_proj")).forward
        self._mix = kernel(_take(plain, "o_proj")).forward

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        packed_step: PackedStep,
        **_: object,
    ) -> tuple[torch.Tensor, None]:
        tokens, heads = hidden_states.shape[1], self._heads
        projected = self._project(hidden_states).view(tokens, -1, self._dim)
        cos, signed_sin = packed_step.rotation(position_embeddings)
        rotating = projected[:, : heads + self._kv_heads]
        swapped = rotating.roll(self._dim // 2, -1)
        rotating.mul_(cos).addcmul_(swapped, signed_sin)
        new = projected[:, heads:].view(tokens, 2, -1, self._dim)
        attended = packed_step.attend(self._layer, projected[:, :heads], new, self._scale, self._window)
        return self._mix(attended.reshape(1, tokens, -1)), None


class _Mlp(nn.Module):
    def __init__(self, plain: Any, kernel: Kernel) -> None:
        super().__init__()
        self._activate = plain.act_fn.forward
        self._expand = kernel(_take(plain, "gate_proj", "up_proj")).forward
        self._contract = kernel(_take(plain, "down_proj")).forward

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = self._expand(hidden).chunk(2, -1)
        result: torch.Tensor = self._contract(self._activate(gate).mul_(up))
        return result


class _Norm(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self._weight, self._epsilon = plain.weight.data, plain.variance_epsilon

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


def _take(owner: nn.Module, *names: str) -> nn.Linear:
    """These projections as one. They leave their owner, so that their memory is freed as soon as it can be."""
    parts: list[Any] = [owner._modules.pop(name) for name in names]
    joined: nn.Linear = parts[0]
    if len(parts) > 1:
        joined.weight = nn.Parameter(torch.cat([part.weight.data for part in parts]), requires_grad=False)
        if joined.bias is not None:
            joined.bias = nn.Parameter(torch.cat([part.bias.data for part in parts]), requires_grad=False)
    return joined
