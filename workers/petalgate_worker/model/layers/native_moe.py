"""A packed MoE block with a softmax router, as a few kernel calls on buffers that all layers of a step share."""

import ctypes
from typing import Any

import torch
from torch import nn

from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.forward_context import ACTIVE
from petalgate_worker.model.kernels.elementwise import elementwise_kernels
from petalgate_worker.model.kernels.matmul import GroupedMatmul, Matmul, matmul_for
from petalgate_worker.model.layers.fusion import SILU_ACTIVATIONS
from petalgate_worker.model.layers.packed import OpaqueMatrix, joined_kernel

# The last two also have a shared expert, behind a sigmoid gate.
_BLOCKS = {f"{family}SparseMoeBlock" for family in ("Mixtral", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe")}
_SHARED = (
    ("shared_expert.gate_proj", "shared_expert.up_proj"),
    ("shared_expert.down_proj",),
    ("shared_expert_gate",),
)


def native_moe(block: Any) -> "NativeMoe | None":
    """Takes a loaded module of transformers'. None unless the kernels can do all of it."""
    if type(block).__name__ not in _BLOCKS or not isinstance(weight := block.gate.weight, OpaqueMatrix):
        return None
    experts, router = block.experts, weight.packed and matmul_for([weight.packed])
    kernels = elementwise_kernels(torch.empty(0, dtype=weight.dtype))
    shared = [joined_kernel(block, names) for names in _SHARED if hasattr(block, "shared_expert")]
    grouped = all(isinstance(each, GroupedMatmul) for each in (experts.expand, experts.contract))
    if not (
        kernels
        and router
        and grouped
        and all(shared)
        and type(experts.activation).__name__ in SILU_ACTIVATIONS
    ):
        return None
    return NativeMoe(block, kernels, router, [*filter(None, shared)])


class NativeMoe(nn.Module):
    def __init__(self, block: Any, kernels: ctypes.CDLL, router: Matmul, shared: list[Matmul]) -> None:
        super().__init__()
        self._kernels, self._router, self._shared = kernels, router, shared
        self._expand, self._contract = block.experts.expand, block.experts.contract
        # Mixtral and Qwen3.5 always normalise.
        self._routing = router.rows, block.gate.top_k, getattr(block.gate, "norm_topk_prob", True)
        top_k, size = block.gate.top_k, router.columns
        width = max([top_k * self._contract.columns, *(each.columns for each in shared[1:2])])
        # For a token. The chosen experts are int64.
        self._buffer_sizes = router.rows, 2 * top_k, top_k, 2 * width, width, top_k * size

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.contiguous()
        result = torch.zeros_like(hidden)
        self.run(hidden.data_ptr(), result.data_ptr(), ACTIVE.get())
        return result

    __call__ = forward

    def run(self, x: int, out: int, step: PackedStep) -> None:
        """Takes the addresses of two dense [tokens, hidden_size], and adds the block's result to the second."""
        kernels, tokens, top_k, size = self._kernels, step.tokens, self._routing[1], self._router.columns
        _, (logits, chosen, weights, expanded, gated, outputs) = step.buffers(self._buffer_sizes, 0)
        self._router.run(x, logits, tokens)
        kernels.route(logits, chosen, weights, tokens, *self._routing)
        self._expand.run(x, chosen, expanded, tokens * top_k, top_k)
        kernels.silu_gate(expanded, gated, tokens * top_k, self._contract.columns)
        self._contract.run(gated, chosen, outputs, tokens * top_k, 1)
        kernels.combine(outputs, weights, out, tokens, top_k, size, False)
        if self._shared:
            gate_up, down, gate = self._shared
            gate.run(x, weights, tokens)
            gate_up.run(x, expanded, tokens)
            kernels.silu_gate(expanded, gated, tokens, down.columns)
            down.run(gated, outputs, tokens)
            kernels.combine(outputs, weights, out, tokens, 1, size, True)
