"""Layers that keep a state for each sequence: causal convolutions, the gated delta rule and Mamba 2."""

from collections.abc import Sequence

import torch

from petalgate_worker.model.kv_cache.allocation import StateSlots
from petalgate_worker.model.recurrent.cpu_backend import CpuRecurrentBackend, checked_library
from petalgate_worker.model.recurrent.torch_backend import RecurrentBackend
from petalgate_worker.model.rows import Row

__all__ = ["RecurrentBackend", "recurrent_backend"]


def recurrent_backend(
    rows: Sequence[Row], slots: Sequence[StateSlots], device: torch.device
) -> RecurrentBackend:
    library = checked_library() if device.type == "cpu" else None
    return CpuRecurrentBackend(library, rows, slots) if library else RecurrentBackend(rows, slots)
