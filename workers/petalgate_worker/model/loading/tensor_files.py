"""Maps tensors from the files of a checkpoint, without reading them."""

import functools
import json
import pickle
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from petalgate_common.errors import StartupError

_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class TensorFiles:
    """Parses each file's header once: that of a mixture of experts lists tens of thousands of tensors."""

    def __init__(self) -> None:
        self._header = functools.cache(_read_header)
        self._torch_file = functools.lru_cache(1)(_map_torch_file)

    def names(self, path: Path) -> Collection[str]:
        return (self._torch_file if path.suffix == ".bin" else self._header)(path).keys()

    def map(self, path: Path, name: str) -> torch.Tensor:
        """A safetensors file is mapped anew for each tensor, so the pages that were read leave memory with it."""
        if name not in self.names(path):
            raise StartupError(f"{path} lacks the tensor {name}; get a fresh copy of the model")
        if path.suffix == ".bin":
            return self._torch_file(path)[name]
        entry = self._header(path)[name]
        if entry.dtype not in _DTYPES:
            raise StartupError(f"{name} in {path} has the type {entry.dtype}, which is not supported")
        if entry.start == entry.stop:
            return torch.empty(entry.shape, dtype=_DTYPES[entry.dtype])
        try:
            data = np.memmap(path, np.uint8, "c", entry.start, entry.stop - entry.start)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from error
        return torch.from_numpy(data).view(_DTYPES[entry.dtype]).view(entry.shape)


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # The library checks every type, shape and offset against the file's length, but gives no offsets.
        with safe_open(path, framework="pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            base = file.tell()
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from error
    header.pop("__metadata__", None)
    return {
        name: _Entry(entry["dtype"], tuple(entry["shape"]), *(base + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }


def _map_torch_file(path: Path) -> dict[str, torch.Tensor]:
    """`weights_only` refuses a pickle that would run code."""
    if not zipfile.is_zipfile(path):
        raise StartupError(
            f"cannot read {path}: it is damaged, or in the format of torch before 1.6, which cannot be mapped; "
            "load the model with transformers and save it again"
        )
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {name: value.detach() for name, value in stored.items() if isinstance(value, torch.Tensor)}
    except pickle.UnpicklingError as error:
        raise StartupError(
            f"cannot read {path}: it holds objects other than tensors, which could run code"
        ) from error
    except Exception as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> StartupError:
    return StartupError(f"cannot read {path}: {error}; get a fresh copy of the file")
