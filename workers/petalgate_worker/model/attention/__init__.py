"""Attention over a packed step, registered with transformers so that its own layers call it."""

from petalgate_worker.model.attention.backend import Tables
from petalgate_worker.model.attention.packed_step import ATTENTION_NAME, PackedStep

__all__ = ["ATTENTION_NAME", "PackedStep", "Tables"]
