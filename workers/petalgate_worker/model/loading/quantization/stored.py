"""The tensors of a quantised checkpoint: their names without a download, and their values mapped from a shard."""

import bisect
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.source import TensorSpec, WeightSource

FLOATS = ("F16", "BF16", "F32")
_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
# The bias is read apart from the matrix. The others repeat its shape, or say how to round activations.
_NOT_OF_THE_MATRIX = {
    *("bias", "weight_shape", "activation_scale", "input_global_scale"),
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
}


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class StoredTensors:
    """Parses each shard's header once: that of a mixture of experts lists tens of thousands of tensors."""

    def __init__(self, source: WeightSource, index: Mapping[str, str]) -> None:
        """`index` gives each tensor's shard. It is empty for a checkpoint of one file."""
        self.source, self._index = source, index
        self._names = sorted(index)
        self._header = functools.cache(_read_header)

    @property
    def listed(self) -> bool:
        """False only for a checkpoint of one file, until that file is on this machine."""
        if not self._names and (path := self.source.folder / self.source.shards[0]).is_file():
            self._names = sorted(self._header(path))
        return bool(self._names)

    def suffixes(self, prefix: str) -> set[str]:
        """What follows `prefix` in the names that start with it."""
        if not self.listed:
            return set()
        start, stop = (bisect.bisect_left(self._names, prefix + end) for end in ("", "\U0010ffff"))
        return {name.removeprefix(prefix) for name in self._names[start:stop]}

    def shard_of(self, name: str) -> str:
        return self._index[name] if self._index else self.source.shards[0]

    def map(self, name: str, dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Its pages leave memory with the tensor. With no `shapes`, any but an empty one will do."""
        path = self.source.require(self.shard_of(name))
        if (entry := self._header(path).get(name)) is None:
            raise StartupError(f"{path} lacks the tensor {name}; get a fresh copy of the model")
        if entry.dtype not in dtypes or entry.start == entry.stop or (shapes and entry.shape not in shapes):
            raise StartupError(
                f"{name} in {path} is {entry.dtype} {list(entry.shape)}, but config.json implies "
                f"{' or '.join(dtypes)} {list(shapes[0]) if shapes else '[...]'}"
            )
        data = np.memmap(path, np.uint8, "c", entry.start, entry.stop - entry.start)
        return torch.from_numpy(data).view(_DTYPES[entry.dtype]).view(entry.shape)


class StoredModule:
    """The tensors that make one matrix, such as `qweight` and `scales`, by what follows its module's name."""

    def __init__(self, tensors: StoredTensors, matrix: TensorSpec) -> None:
        self.tensors = tensors
        self.rows, self.columns = matrix.shape
        self.stored_names = [
            name.removesuffix(".weight") for name, part in matrix.stored_names.items() if not part
        ]
        self.is_head = self.stored_names[0] == "lm_head"

    @property
    def name(self) -> str:
        return next(filter(self._suffixes, self.stored_names), self.stored_names[0])

    @property
    def suffixes(self) -> set[str]:
        return self._suffixes(self.name)

    def map(self, suffix: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> torch.Tensor:
        self.require({suffix})
        return self.tensors.map(f"{self.name}.{suffix}", dtypes, shapes)

    def require(self, suffixes: set[str]) -> None:
        if missing := suffixes - self.suffixes:
            raise self.refusal(f"lacks its {min(missing)}; the weights do not fit config.json")

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot run {self.tensors.source.name}: {self.name} {reason}")

    def _suffixes(self, name: str) -> set[str]:
        return self.tensors.suffixes(f"{name}.") - _NOT_OF_THE_MATRIX


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # The library checks every type, shape and offset against the file's length, but gives no offsets.
        with safe_open(path, framework="pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            base = file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}; get a fresh copy of the file") from error
    header.pop("__metadata__", None)
    return {
        name: _Entry(entry["dtype"], tuple(entry["shape"]), *(base + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }
