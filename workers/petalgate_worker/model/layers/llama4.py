"""The two places where Llama 4's own code does not suit a packed step."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


class Llama4Moe(nn.Module):
    """transformers runs every expert on every token, with a zero input where the router did not choose it."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.router, self.experts, self.shared_expert = plain.router, plain.experts, plain.shared_expert
        self._top_k = plain.top_k

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.flatten(0, -2)
        scores, logits = self.router(hidden)
        weights, chosen = scores.topk(self._top_k)
        inputs = (hidden[:, None] * weights[..., None]).flatten(0, 1)
        routed = self.experts(inputs, chosen.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        return self.shared_expert(hidden) + routed.view(len(hidden), self._top_k, -1).sum(1), logits


def scale_queries_by_position(attention: Any) -> None:
    """Layers without rotary embeddings sharpen attention further on. transformers counts from the batch's start."""
    if attention.attn_temperature_tuning and not attention.use_rope:
        attention.attn_temperature_tuning = False
        attention.scale_queries = functools.partial(_scale, attention.floor_scale, attention.attn_scale)


def _scale(floor_scale: float, attn_scale: float, query: Tensor, positions: Tensor) -> Tensor:
    scales = ((positions.float() + 1) / floor_scale).floor().log1p() * attn_scale + 1
    return (query * scales[:, None]).to(query.dtype)
