"""Norms, gates and routers, by csrc/elementwise.c. Without these kernels, torch does the same in more calls."""

import ctypes
import functools

import torch
from torch.nn import functional

from petalgate_worker.model.gpu.cards import on_cpu
from petalgate_worker.model.kernels.loader import load_checked

# The kernels work on this many values at a time.
VECTOR_WIDTH = 8


def elementwise_kernels(tensor: torch.Tensor) -> ctypes.CDLL | None:
    """The kernels, if they can work on tensors like this one."""
    return _kernels() if on_cpu(tensor.device) and tensor.dtype == torch.float32 else None


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    return load_checked("elementwise", "normalising and gating", _check, 1e-5)


def _check(library: ctypes.CDLL) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = x = torch.randn(2, 40, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    fast, peak = gate.repeat(6, 1), x.new_empty(1)
    library.rms_norm(gate.data_ptr(), up.data_ptr(), fast[0].data_ptr(), 1, 40, 1e-5)
    library.silu_gate(x.data_ptr(), fast[1].data_ptr(), 1, 40)
    library.gelu_gate(x.data_ptr(), fast[2].data_ptr(), 1, 40)
    library.spread(gate.data_ptr(), fast[3].data_ptr(), peak.data_ptr(), 1, 40, VECTOR_WIDTH)
    fast[3] *= peak
    library.head_norm(fast[4].data_ptr(), 1, up.data_ptr(), 40, 2, 20, 1e-5)
    logits, chosen, weights = gate.clone(), torch.empty(2, dtype=torch.int64), x.new_empty(2)
    library.route(logits.data_ptr(), chosen.data_ptr(), weights.data_ptr(), 1, 40, 2, False)
    library.combine(x.data_ptr(), weights.data_ptr(), fast[5].data_ptr(), 1, 2, 40, True)
    fast[5, :2] += chosen / 40
    shares, best = gate.softmax(0).topk(2)
    hadamard = x.new_tensor(
        [[(-1) ** (i & j).bit_count() for i in range(VECTOR_WIDTH)] for j in range(VECTOR_WIDTH)]
    )
    plain = (
        functional.rms_norm(gate, [40], up, 1e-5),
        functional.silu(gate) * up,
        functional.gelu(gate, approximate="tanh") * up,
        (gate.view(-1, VECTOR_WIDTH) @ hadamard).flatten() / VECTOR_WIDTH**0.5,
        functional.rms_norm(gate.view(2, 20), [20], eps=1e-5).flatten() * up,
        gate + shares.sigmoid() @ x + functional.pad(best / 40, (0, 38)),
    )
    return fast, torch.stack(plain)
