"""A model of any config with random weights, made on the device as they are read. It needs no files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from petalgate_common.model_store.store import Manifest
from petalgate_worker.model.block_formats import BlockFormat, PackedWeight, random_blocks
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

_NO_FILES = "a random model has no files"


class RandomSource(WeightSource):
    """For `doctor` and for benchmarks. With `block_format`, every matrix that can be packed is."""

    def __init__(
        self, config: dict[str, Any], device: torch.device, block_format: BlockFormat | None = None
    ) -> None:
        self.name, self.revision, self.folder, self.config = (
            f"a random {config['model_type']}",
            None,
            Path(),
            config,
        )
        self._device, self._format = device, block_format

    @property
    def quantized(self) -> bool:
        return self._format is not None

    def linear_method(self, matrix: TensorSpec) -> LinearMethod | None:
        return _RandomMatrix(matrix, self._format, self._device) if self._format else None

    def read(self, tensor: TensorSpec) -> torch.Tensor:
        values = torch.empty(tensor.shape, device=self._device)
        if len(tensor.shape) == 1:
            return values.fill_(tensor.name.endswith("weight"))
        return values.normal_(0, tensor.shape[-1] ** -0.5)

    def generation_config(self) -> dict[str, Any]:
        return {}

    def fetch_tokenizer(self) -> list[str]:
        return []

    def load_tokenizer(self) -> Any:
        raise FileNotFoundError(_NO_FILES)

    def shard_for(self, tensor: TensorSpec) -> str:
        return self.name

    @property
    def shards(self) -> list[str]:
        return []

    def require(self, name: str) -> Path:
        raise FileNotFoundError(_NO_FILES)

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        return {}

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        raise FileNotFoundError(_NO_FILES)


class _RandomMatrix(LinearMethod):
    def __init__(self, matrix: TensorSpec, block_format: BlockFormat, device: torch.device) -> None:
        self._rows, self._format, self._device = matrix.shape[0], block_format, device
        self.stored_name, self.memory_bytes = (
            matrix.name,
            self._rows * block_format.row_bytes(matrix.shape[1]),
        )

    @property
    def shards(self) -> set[str]:
        return set()

    def load(self) -> PackedWeight:
        blocks = random_blocks(self._format, 61, torch.Generator().manual_seed(0), peaks=(2**-10, 2**-4))
        count = self.memory_bytes // self._format.block_bytes
        data = blocks.to(self._device)[torch.randint(len(blocks), (count,), device=self._device)]
        return PackedWeight(self._format, data.view(self._rows, -1))
