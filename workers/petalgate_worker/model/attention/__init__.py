"""Paged attention: the metadata of a step, and the back ends that attend with it."""

from petalgate_worker.model.attention.backend import Tables
from petalgate_worker.model.attention.interface import ATTENTION_NAME
from petalgate_worker.model.attention.packed_step import PackedStep

__all__ = ["ATTENTION_NAME", "PackedStep", "Tables"]
