"""One of transformers' matrices whose rows a GGUF file keeps in several tensors, perhaps of different types."""

from collections.abc import Sequence

import torch

from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.loading.source import LinearMethod


class SplitMatrix(LinearMethod):
    """Multiply by each of `load_parts`, which stay packed. `load` has to make a dense copy."""

    def __init__(self, parts: Sequence[LinearMethod], index: torch.Tensor) -> None:
        self._parts, self._index = parts, index
        self.stored_name = "+".join(part.stored_name for part in parts)
        self.memory_bytes = sum(part.memory_bytes for part in parts)
        self.mapped = all(part.mapped for part in parts)

    @property
    def shards(self) -> set[str]:
        return {shard for part in self._parts for shard in part.shards}

    def load_parts(self) -> tuple[list[PackedWeight], torch.Tensor]:
        """The parts, and the int64 index with which `cat(products, -1)[..., index]` is the whole product."""
        return [part.load() for part in self._parts], self._index

    def load(self) -> PackedWeight:
        parts, index = self.load_parts()
        return PackedWeight.from_floats(torch.cat([part.dequantize() for part in parts])[index])
