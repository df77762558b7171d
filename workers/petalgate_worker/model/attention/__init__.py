"""Paged attention: the metadata of a step, and the back ends that attend with it."""

from petalgate_worker.model.attention.backend import Tables
from petalgate_worker.model.attention.packed_step import ATTENTION_NAME, PackedStep

__all__ = ["ATTENTION_NAME", "PackedStep", "Tables"]
