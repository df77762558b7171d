"""A GGUF model as a weight source. Its matrices are used where they lie in the mapped file."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from petalgate_common.errors import StartupError
from petalgate_common.model_store.store import Manifest
from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.loading.gguf.config import read_config
from petalgate_worker.model.loading.gguf.files import GgufFiles
from petalgate_worker.model.loading.gguf.metadata import UnsupportedError
from petalgate_worker.model.loading.gguf.tensor_names import Location, TensorNames, require_tensor
from petalgate_worker.model.loading.gguf.tokenizer import GgufTokenizer, build_tokenizer, check_tokenizer
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufMatrix(LinearMethod):
    """Some consecutive rows of a stored tensor: all of it, one expert, or one of Q, K and V."""

    mapped = True

    def __init__(self, files: GgufFiles, location: Location, head_dim: int) -> None:
        self._files, self._location, self._head_dim = files, location, head_dim
        self._tensor = files.tensors[location.stored_name]
        self._row_bytes = self._tensor.format.row_bytes(location.shape[1])
        self.stored_name = f"{location.stored_name}:{location.first_row}"
        self.memory_bytes = location.shape[0] * self._row_bytes

    @property
    def shards(self) -> set[str]:
        return {self._files.shard_of(self._tensor.name)}

    def load(self) -> PackedWeight:
        first, rows = self._location.first_row, self._location.shape[0]
        buffer = self._files.buffer(self._tensor.name)
        whole = PackedWeight.from_buffer(self._tensor.format, buffer, len(buffer) // self._row_bytes)
        # A view of the whole tensor, so that its experts can be stacked without a copy.
        weight = replace(whole, data=whole.data[first : first + rows])
        return (
            replace(weight, row_order=_row_order(rows, self._head_dim)) if self._location.permuted else weight
        )


class GgufSource(WeightSource):
    """Opening it checks every key and the table of tensors. Only the tokenizer reads the vocabulary."""

    def __init__(self, files: GgufFiles) -> None:
        self.files = files
        self.name, self.revision, self.folder = files.name, files.revision, files.folder
        self._rope_tensors: set[str] = set()
        with self._refusing():
            self.config = read_config(files.metadata, files.tensors, self._rope_factors)
            self._names = TensorNames(self.config, files.tensors)
            self._names.check(files.tensors, self._rope_tensors)
            check_tokenizer(files.metadata)

    @cached_property
    def quantized(self) -> bool:
        return any(tensor.format.block_size > 1 for tensor in self.files.tensors.values())

    def generation_config(self) -> dict[str, Any]:
        metadata = self.files.metadata
        sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
        # The file has float32, in which 0.7 is 0.699999988.
        rounded = {
            name: round(value, 6) for name, value in sampling.items() if isinstance(value, int | float)
        }
        return {"eos_token_id": self._end_ids, **rounded}

    def fetch_tokenizer(self) -> list[str]:
        return self.files.header_files()

    def load_tokenizer(self) -> GgufTokenizer:
        with self._refusing():
            tokenizer = build_tokenizer(self.files.metadata, self.config["vocab_size"])
        self._end_ids = tokenizer.end_ids
        return tokenizer

    def linear_method(self, matrix: TensorSpec) -> LinearMethod:
        return GgufMatrix(self.files, self._locate(matrix), self.config["head_dim"])

    def read(self, tensor: TensorSpec) -> torch.Tensor:
        if len(tensor.shape) == 2:
            return self.linear_method(tensor).load().dequantize()
        location, (size,) = self._locate(tensor), tensor.shape
        vector = self._vector(location.stored_name).narrow(0, location.first_row, size)
        if location.permuted:
            vector = vector[_row_order(size, self.config["head_dim"]).argsort()]
        # Gemma's norms scale by one plus their weight, and the file holds that sum.
        return vector - 1 if self.config["model_type"] == "gemma3_text" else vector

    def shard_for(self, tensor: TensorSpec) -> str:
        return self.files.shard_of(self._locate(tensor).stored_name)

    @property
    def shards(self) -> list[str]:
        return self.files.shards

    def require(self, name: str) -> Path:
        return self.files.require(name)

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        return self.files.digests(shards)

    def file_digests(self) -> dict[str, str]:
        return self.files.file_digests()

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        return self.files.describe(num_blocks, earlier)

    @cached_property
    def _end_ids(self) -> list[int]:
        return self.load_tokenizer().end_ids

    def _locate(self, tensor: TensorSpec) -> Location:
        location = self._names.locate(tensor.name)
        if not location or location.shape != tensor.shape:
            raise StartupError(
                f"cannot run {self.name}: it has no tensor for {tensor.name} of the shape {list(tensor.shape)}"
            )
        return location

    def _vector(self, name: str) -> torch.Tensor:
        stored = PackedWeight.from_buffer(self.files.tensors[name].format, self.files.buffer(name), rows=1)
        return stored.dequantize()[0]

    def _rope_factors(self, name: str, length: int) -> list[float]:
        require_tensor(self.files.tensors, name, (length,))
        self._rope_tensors.add(name)
        factors: list[float] = self._vector(name).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise UnsupportedError(f"its tensor {name} holds a factor that is not a positive number")
        return factors

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise StartupError(f"cannot run {self.name}: {error}") from error


@functools.cache
def _row_order(rows: int, head_dim: int) -> torch.Tensor:
    """The file interleaves the two halves of each head."""
    return torch.arange(rows, dtype=torch.int32).view(-1, 2, head_dim // 2).transpose(1, 2).flatten()
