"""Stand-ins for the modules that ran experts and rotary tables."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

from petalgate_worker.model.attention import Tables
from petalgate_worker.model.layers.experts import PerExpertLinear
from petalgate_worker.model.layers.rotary import CacheIds, LongRope, adapt_rotary, kv_reset_lengths
from petalgate_worker.model.rows import Row

_EXPERT_TENSOR = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Experts(nn.ModuleList):
    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        by_token = PerExpertLinear(self)(hidden, chosen).view(*chosen.shape, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


def unstack_experts(layers: nn.ModuleList, config: Any) -> None:
    mixtures: list[Any] = [layer.mlp for layer in layers if hasattr(getattr(layer, "mlp", None), "experts")]
    for mixture in mixtures:
        count, _, width = mixture.experts.down_proj.shape
        mixture.experts = Experts(Qwen3MoeMLP(config, width) for _ in range(count))


def stacked_part(tensor: str, rows: int) -> tuple[str, tuple[int, slice]] | None:
    if not (match := _EXPERT_TENSOR.fullmatch(tensor)):
        return None
    owner, expert, kind = match.groups()
    first = rows if kind == "up" else 0
    return f"{owner}.{'down' if kind == 'down' else 'gate_up'}_proj", (
        int(expert),
        slice(first, first + rows),
    )


class Rotary(CacheIds):
    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(kv_reset_lengths(config))
        self._module = adapt_rotary(module, config)
        self._layer_types = [
            kind for kind in getattr(config, "layer_types", None) or () if kind in config.rope_parameters
        ]

    def tables(
        self, hidden: Tensor, positions: Tensor, rows: Sequence[Row], blocks: range
    ) -> dict[int, Tables]:
        if self._layer_types:
            return {
                index: self._module(hidden, positions[None], self._layer_types[index]) for index in blocks
            }
        extra = [rows] if isinstance(self._module, LongRope) else []
        return dict.fromkeys(blocks, self._module(hidden, positions[None], *extra))
