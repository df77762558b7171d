"""The experts of an MoE layer as one small module each, which is also how the hub's checkpoints store them.

transformers stacks them into two tensors that no kernel of ours could pack or quantise.
"""

import re
from typing import Any

import torch
from torch import nn

_EXPERT_TENSOR = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Experts(nn.ModuleList):
    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`hidden` is [tokens, hidden]; the router's `chosen` and `weights` are [tokens, experts per token]."""
        experts, order = chosen.flatten().sort()
        tokens = order // chosen.shape[1]
        # The one point at which the CPU waits for the device.
        counts = torch.bincount(experts).tolist()
        inputs = hidden.index_select(0, tokens).split(counts)
        outputs = torch.cat([expert.forward(x) for expert, x in zip(self, inputs, strict=False) if len(x)])
        # Not `index_add_`, which on CUDA sums in another order each time.
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


class PackedRouter(nn.Module):
    """Mixtral's and Qwen3-MoE's router, with a product that gives a row the same bits in any batch."""

    def __init__(self, plain: Any, product: nn.Module) -> None:
        super().__init__()
        self._product = product
        self._top_k = plain.top_k
        # Mixtral always normalises.
        self._normalize = getattr(plain, "norm_topk_prob", True)

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logits = self._product(hidden.flatten(0, -2))
        weights, chosen = logits.float().softmax(-1).topk(self._top_k)
        return logits, weights / weights.sum(-1, keepdim=True) if self._normalize else weights, chosen


def unstack_experts(layers: nn.ModuleList, config: Any) -> None:
    """For layers without weights, which are only ever copied, and so can share one set of experts."""
    mixtures: list[Any] = [layer.mlp for layer in layers if hasattr(layer.mlp, "experts")]
    if not mixtures:
        return
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    count, _, width = mixtures[0].experts.down_proj.shape
    # Mixtral's experts do the same arithmetic.
    experts = Experts(Qwen3MoeMLP(config, width) for _ in range(count))
    for mixture in mixtures:
        mixture.experts = experts


def stacked_part(tensor: str, rows: int) -> tuple[str, tuple[int, slice]] | None:
    """Where an expert's tensor lies in a checkpoint that was saved in transformers' stacked form."""
    if not (match := _EXPERT_TENSOR.fullmatch(tensor)):
        return None
    owner, expert, kind = match.groups()
    first = rows if kind == "up" else 0
    stacked = "down" if kind == "down" else "gate_up"
    return f"{owner}.{stacked}_proj", (int(expert), slice(first, first + rows))
