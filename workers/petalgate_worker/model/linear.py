"""Matrix products for the few rows of a decoding step."""

import torch
from torch import nn

_TYPICAL_ROWS = 16


def fastest(linear: nn.Linear) -> nn.Module:
    weight = linear.weight
    packable = weight.device.type == "cpu" and weight.dtype == torch.float32
    # The operators are private to torch, and some builds (macOS) have no oneDNN.
    if packable and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return _PackedLinear(linear)
    return linear


class _PackedLinear(nn.Module):
    """oneDNN on weights that are laid out for it once; `F.linear` lays them out at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.data
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._product(x, self._weight, self._bias, "none", [], "")
        return result
