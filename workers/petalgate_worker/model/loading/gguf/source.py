"""A GGUF model as a weight source. Its matrices are used where they lie in the mapped file."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from petalgate_common.errors import StartupError
from petalgate_common.model_store.store import Manifest
from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.loading.gguf.config.registry import read_config
from petalgate_worker.model.loading.gguf.files import GgufFiles
from petalgate_worker.model.loading.gguf.metadata import UnsupportedError
from petalgate_worker.model.loading.gguf.split_matrix import SplitMatrix
from petalgate_worker.model.loading.gguf.stored_form import StoredForm
from petalgate_worker.model.loading.gguf.tensor_names import Location, Part, TensorNames, require_tensor
from petalgate_worker.model.loading.gguf.tokenizer import GgufTokenizer, build_tokenizer, check_tokenizer
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _StoredTensors:
    """Each tensor of the file as one matrix, whose rows run through all but its last dimension."""

    def __init__(self, files: GgufFiles) -> None:
        self.files = files
        self._mapped: dict[str, PackedWeight] = {}

    def packed(self, name: str) -> PackedWeight:
        if name not in self._mapped:
            tensor = self.files.tensors[name]
            rows = math.prod(tensor.shape[:-1])
            self._mapped[name] = PackedWeight.from_buffer(tensor.format, self.files.buffer(name), rows)
        return self._mapped[name]

    def values(self, name: str) -> torch.Tensor:
        return self.packed(name).dequantize().flatten()


class GgufMatrix(LinearMethod):
    """Some consecutive rows of a stored tensor: all of it, one expert, or one of Q, K and V."""

    mapped = True

    def __init__(self, stored: _StoredTensors, part: Part, form: StoredForm) -> None:
        self._stored, self._part, self._form = stored, part, form
        self._format = stored.files.tensors[part.stored_name].format
        self.stored_name = f"{part.stored_name}:{part.first_row}"
        self.memory_bytes = part.rows * self._format.row_bytes(part.stored_shape[-1])

    @property
    def shards(self) -> set[str]:
        return {self._stored.files.shard_of(self._part.stored_name)}

    def load(self) -> PackedWeight:
        part, form = self._part, self._form
        # A view of the whole tensor, so that its experts can be stacked without a copy.
        data = self._stored.packed(part.stored_name).data[part.first_row : part.first_row + part.rows]
        return PackedWeight(self._format, data, form.row_order, form.column_order)


class GgufSource(WeightSource):
    """Opening it checks every key and the table of tensors. Only the tokenizer reads the vocabulary."""

    def __init__(self, files: GgufFiles) -> None:
        self.files = files
        self.name, self.revision, self.folder = files.name, files.revision, files.folder
        self._stored = _StoredTensors(files)
        self._rope_tensors: set[str] = set()
        with self._refusing():
            self.config = read_config(files.metadata, files.tensors, self._rope_factors)
            self._names = TensorNames(self.config, files.metadata, files.tensors, self._rope_tensors)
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

    def linear_method(self, matrix: TensorSpec) -> LinearMethod | None:
        """None for latent attention's kv_b_proj where the file holds its keys' part transposed."""
        location = self._locate(matrix)
        if len(location.shape) != 2 or location.per_head:
            return None
        if len(location.parts) == 1:
            return GgufMatrix(self._stored, location.parts[0], location.form)
        assert location.form.row_order is not None
        parts = [GgufMatrix(self._stored, part, StoredForm()) for part in location.parts]
        return SplitMatrix(parts, location.form.row_order.argsort())

    def read(self, tensor: TensorSpec) -> torch.Tensor:
        if method := self.linear_method(tensor):
            return method.load().dequantize()
        shape, parts, form, per_head = self._locate(tensor)
        if per_head:
            keys, values = (self._stored.values(part.stored_name).view(part.stored_shape) for part in parts)
            return torch.cat((keys.transpose(1, 2), values), dim=1).view(shape)
        (part,) = parts
        rows = self._stored.values(part.stored_name).view(-1, *shape[1:]).narrow(0, part.first_row, part.rows)
        if form.row_order is not None:
            rows = rows[form.row_order.argsort()]
        return form.restore(rows) if form.restore else rows

    def shard_for(self, tensor: TensorSpec) -> str:
        return self.files.shard_of(self._locate(tensor).parts[0].stored_name)

    def shards_for(self, tensor: TensorSpec) -> set[str]:
        return {self.files.shard_of(part.stored_name) for part in self._locate(tensor).parts}

    @property
    def shards(self) -> list[str]:
        return self.files.shards

    def require(self, name: str) -> Path:
        return self.files.require(name)

    def shard_bytes(self, name: str) -> int:
        return self.files.shard_bytes(name)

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

    def _rope_factors(self, name: str, length: int) -> list[float]:
        require_tensor(self.files.tensors, name, (length,))
        self._rope_tensors.add(name)
        factors: list[float] = self._stored.values(name).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise UnsupportedError(f"its tensor {name} holds a factor that is not a positive number")
        return factors

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise StartupError(f"cannot run {self.name}: {error}") from error
