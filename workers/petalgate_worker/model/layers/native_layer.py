"""A decoder layer with packed weights, as a few kernel calls on buffers that all layers of a step share.

Reading a matrix empties the processor's caches, so a torch operator between two products would start cold.
"""

import ctypes
from typing import Any

import torch
from torch import nn

from petalgate_worker.model.attention import PackedStep, Tables
from petalgate_worker.model.forward_context import ACTIVE
from petalgate_worker.model.kernels.elementwise import elementwise_kernels
from petalgate_worker.model.kernels.matmul import Matmul
from petalgate_worker.model.layers.fusion import attention_window
from petalgate_worker.model.layers.native_moe import NativeMoe, native_moe
from petalgate_worker.model.layers.packed import joined_kernel

# Each is: norm, attention, residual, norm, gated MLP or MoE, residual. Qwen3 also normalises each query and key.
_LAYERS = {
    f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
}
_ATTENTION = (("q_proj", "k_proj", "v_proj"), ("o_proj",))
_MLP = (("gate_proj", "up_proj"), ("down_proj",))
# The MLP's states are a step's largest, so it takes this many tokens at a time, as a product does anyway.
_MLP_TOKENS = 128


def native_layer(layer: Any) -> nn.Module | None:
    """Takes a loaded decoder layer of transformers'. None unless the kernels can do all of it.

    Its MoE block is replaced in either case, if the kernels can do that.
    """
    if moe := native_moe(getattr(layer, "mlp", None)):
        layer.mlp = moe
    if type(layer).__name__ not in _LAYERS or layer.self_attn.config.hidden_act != "silu":
        return None
    if not moe and hasattr(layer.mlp, "experts"):
        return None
    products = [joined_kernel(layer.self_attn, names) for names in _ATTENTION]
    products += [joined_kernel(layer.mlp, names) for names in _MLP if not moe]
    kernels = elementwise_kernels(layer.input_layernorm.weight)
    return _NativeLayer(layer, kernels, [*filter(None, products)], moe) if kernels and all(products) else None


class _NativeLayer(nn.Module):
    """A whole decoder layer as calls of the C kernels."""

    def __init__(
        self, layer: Any, kernels: ctypes.CDLL, products: list[Matmul], moe: NativeMoe | None
    ) -> None:
        super().__init__()
        attention, config, (qkv, _, *mlp) = layer.self_attn, layer.self_attn.config, products
        self._kernels, self._products, self._run_moe = kernels, products, moe and moe.run
        self._attention = attention.layer_idx, attention.scaling, attention_window(attention)
        self._sizes = config.hidden_size, qkv.rows, mlp[1].columns if mlp else 0
        self._epsilon = config.rms_norm_eps
        # The addresses are of tensors that this list keeps alive.
        self._norms = [norm.weight.data for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self._heads = None
        if hasattr(attention, "q_norm"):
            counts = config.num_attention_heads, config.num_key_value_heads
            norms = zip((attention.q_norm, attention.k_norm), counts, strict=True)
            self._norms.append(torch.cat([norm.weight.data.repeat(count) for norm, count in norms]))
            self._heads = self._norms[-1].data_ptr(), qkv.rows, sum(counts), attention.head_dim, self._epsilon
        self._norm_addresses = [norm.data_ptr() for norm in self._norms[:2]]

    def forward(
        self,
        hidden: torch.Tensor,
        position_embeddings: Tables,
        packed_step: PackedStep | None = None,
        **_: object,
    ) -> torch.Tensor:
        """`hidden` is a dense [1, tokens, hidden_size], and becomes the result."""
        packed_step = packed_step or ACTIVE.get()
        kernels, (qkv, output, *mlp) = self._kernels, self._products
        (layer, scale, window), (size, qkv_rows, width) = self._attention, self._sizes
        states, tokens = hidden.data_ptr(), packed_step.tokens
        part = min(tokens, _MLP_TOKENS)
        buffers, (normed, projected) = packed_step.buffers((size, qkv_rows), part * 3 * width)
        kernels.rms_norm(states, self._norm_addresses[0], normed, tokens, size, self._epsilon)
        qkv.run(normed, projected, tokens)
        if self._heads:
            kernels.head_norm(projected, tokens, *self._heads)
        attended = packed_step.attend(layer, buffers[1], position_embeddings, scale, window).contiguous()
        output.run(attended.data_ptr(), states, tokens, add=True)
        kernels.rms_norm(states, self._norm_addresses[1], normed, tokens, size, self._epsilon)
        if self._run_moe:
            self._run_moe(normed, states, packed_step)
            return hidden
        # Attention is done with the projections before the MLP starts.
        (gate_up, down), expanded, gated = (
            mlp,
            projected,
            projected + part * 2 * width * torch.float32.itemsize,
        )
        for first in range(0, tokens, part):
            count, offset = min(part, tokens - first), first * size * torch.float32.itemsize
            gate_up.run(normed + offset, expanded, count)
            kernels.silu_gate(expanded, gated, count, width)
            down.run(gated, states + offset, count, add=True)
        return hidden
