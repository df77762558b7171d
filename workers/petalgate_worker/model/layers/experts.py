"""The experts of an MoE layer: stacked, packed, and multiplied in one grouped call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.kernels.gpu_matmul import GpuGroupedMatmul, GpuMatrix
from petalgate_worker.model.kernels.matmul import grouped_matmul_for
from petalgate_worker.model.layers.fusion import gated_activation
from petalgate_worker.model.layers.packed import PackedLinear

# From inputs and the experts chosen for them to a row for each choice. See `GroupedMatmul.__call__`.
GroupedLinear = Callable[[Tensor, Tensor], Tensor]

_STACKED = {"gate_up_proj", "up_proj", "down_proj"}


class StackedExperts(nn.Module):
    """Stands in for transformers' module of stacked experts, and keeps only its activation.

    Until `load` it has no weights, and gives zeros.
    """

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.count, self.size, self.width = plain.down_proj.shape
        if getattr(plain, "is_transposed", True):
            self.size, self.width = self.width, self.size
        self.expanding = ("gate_proj", "up_proj") if hasattr(plain, "gate_up_proj") else ("up_proj",)
        self.has_bias = getattr(plain, "has_bias", False)
        plain._parameters.clear()
        self._plain = [plain]
        # How many experts the last call without weights chose, for all its tokens.
        self.last_choices = 0
        self.expand: GroupedLinear | None = None
        self.contract: GroupedLinear | None = None

    @staticmethod
    def replaces(module: nn.Module) -> bool:
        known = hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts"
        names = {name.removesuffix("_bias") for name in module.state_dict(keep_vars=True)} if known else set()
        return len(names) == 2 and names <= _STACKED

    @property
    def activation(self) -> nn.Module | None:
        """Of experts that compute activation(gate) * up, as most do."""
        (plain,) = self._plain
        custom = getattr(plain, "_apply_gate", None)
        default = custom is None or custom.__name__ == "_default_apply_gate"
        return plain.act_fn if default and len(self.expanding) == 2 else None

    def tensors(self) -> Iterator[tuple[str, torch.Size]]:
        """The names and shapes of one expert's tensors."""
        for name in (*self.expanding, "down_proj"):
            shape = torch.Size((self.size, self.width) if name == "down_proj" else (self.width, self.size))
            yield f"{name}.weight", shape
            if self.has_bias:
                yield f"{name}.bias", shape[:1]

    def load(self, expand: GroupedLinear, contract: GroupedLinear, *, packed: bool) -> None:
        self.expand, self.contract = expand, contract
        (plain,) = self._plain
        if activation := self.activation:
            self._activate = gated_activation(activation, packed=packed)
        elif len(self.expanding) == 1:
            self._activate = plain.act_fn
        elif plain.is_concatenated:
            self._activate = plain._apply_gate
        else:
            self._activate = lambda x: plain._apply_gate(torch.stack(x.chunk(2, -1), -1).flatten(-2))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, size], and the router's two results are [tokens, experts per token]."""
        if not self.expand or not self.contract:
            self.last_choices = top_k_index.numel()
            return torch.zeros_like(hidden_states)
        outputs = self.contract(self._activate(self.expand(hidden_states, top_k_index)), top_k_index)
        # Not `index_add_`, which on CUDA sums in another order each time.
        weighted = outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    __call__ = forward


class PerExpertLinear:
    """The plain form of a grouped product: a call for each expert that was chosen."""

    def __init__(self, experts: Iterable[nn.Module]) -> None:
        self._experts = list(experts)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        # On a GPU this waits for the device.
        counts = torch.bincount(experts).tolist()
        inputs = x.index_select(0, order // (len(order) // len(x))).split(counts)
        outputs = torch.cat(
            [each.forward(x) for each, x in zip(self._experts, inputs, strict=False) if len(x)]
        )
        return torch.empty_like(outputs).index_copy_(0, order, outputs)


def grouped_linear(
    stacks: Sequence[Sequence[PackedWeight]], biases: Tensor | None, dtype: torch.dtype = torch.float32
) -> GroupedLinear:
    """`stacks` has one matrix of every expert in each entry, and their products go side by side."""
    on_gpu = [kernel for each in stacks if (kernel := GpuMatrix.of(each)) and kernel.passes(dtype)]
    if len(on_gpu) == len(stacks):
        return GpuGroupedMatmul(on_gpu, biases)
    experts = list(zip(*stacks, strict=True))
    linears = (PackedLinear(each, None if biases is None else biases[i]) for i, each in enumerate(experts))
    return grouped_matmul_for(experts, biases) or PerExpertLinear(linears)


def stack(matrices: Iterable[PackedWeight], count: int) -> list[PackedWeight]:
    """Copies that many matrices into one tensor, one at a time, and gives views of it."""
    views: list[PackedWeight] = []
    for index, matrix in enumerate(matrices):
        if not index:
            stacked = matrix.data.new_empty(count, *matrix.data.shape)
        fits = matrix.data.shape == stacked.shape[1:]
        views.append(replace(matrix, data=stacked[index].copy_(matrix.data) if fits else matrix.data.clone()))
    return views
