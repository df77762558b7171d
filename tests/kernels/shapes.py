"""The shapes and formats that the tests run, and compile for each card."""

import torch

from petalgate_worker.model.block_formats import (
    FLOAT_FORMATS,
    fp8_groups,
    ggml_formats,
    integer_groups,
    nf4_groups,
)
from petalgate_worker.model.kernels.gpu_matmul import FORMATS

_GROUPS = integer_groups(4, 128), integer_groups(8, 96), fp8_groups(128), nf4_groups(64)
BLOCK_FORMATS = {
    each.name: each
    for each in (*ggml_formats().values(), *FLOAT_FORMATS.values(), *_GROUPS)
    if each.name in FORMATS
}


def scan_types(dtype, *, key_dim, value_dim, decay_dim=1, delta_rule=True):
    """As `scan_cases` takes them: two key heads for four heads."""
    keys, betas = (dtype, (2, key_dim)), (dtype, (4,)) if delta_rule else None
    return keys, keys, (dtype, (4, value_dim)), (torch.float32, (4, decay_dim)), betas


# The most that one block of threads can have, by compute capability, from NVIDIA's CUDA C++ Programming Guide.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
