"""Activations whose result for a value does not depend on where the value lies in its tensor.

torch computes these in one way for whole vectors and in another for what is left at the end of each thread's part.
A packed product rounds its input to integers, so that last bit would make a row's text depend on its batch. exp,
tanh, erf and log1p have no such difference, so the forms here are built from them.
"""

import functools
import math
import warnings

import torch
from torch import Tensor


def _sigmoid(x: Tensor) -> Tensor:
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def _silu(x: Tensor) -> Tensor:
    return (x / x.float().neg().exp_().add_(1)).to(x.dtype)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = x.float()
    if approximate == "tanh":
        curve = (wide * wide).mul_(0.044715).add_(1).mul_(wide).mul_(math.sqrt(2 / math.pi)).tanh_()
    else:
        curve = (wide * math.sqrt(0.5)).erf_()
    return curve.add_(1).mul_(wide).mul_(0.5).to(x.dtype)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x.float() * beta
    return torch.where(scaled > threshold, x, scaled.exp().log1p_().div_(beta).to(x.dtype))


@functools.cache
def use_batch_invariant_activations() -> torch.library.Library:
    """Replaces torch's CPU kernels for the whole process. They stay replaced as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    # torch warns that a kernel is replaced.
    with warnings.catch_warnings(action="ignore"):
        for function in (_sigmoid, _silu, _gelu, _softplus):
            library.impl(function.__name__.removeprefix("_"), function, "CPU")
    return library
