"""Parses and checks the header of a GGUF file: its metadata and its table of tensors.

The gguf package's reader needs the whole file, trusts its sizes, and takes seconds over a large vocabulary.
"""

import math
import struct
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.block_formats import BlockFormat, ggml_formats

# Gives that many bytes from that offset of the file.
ReadAt = Callable[[int, int], bytes]

# The largest real headers, with a vocabulary of 262,144 tokens, take about 16 MiB.
_MAX_HEADER_BYTES = 2**27
_MAX_ENTRIES = 2**16
_MAX_ARRAY_LENGTH = 2**22
_MAX_NAME_BYTES = 2**10
_MAX_DIMENSIONS = 4
_MAX_ALIGNMENT = 2**21
_READ_BYTES = 2**18
_LAZY_ABOVE_BYTES = 2**12

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"<": "it is a web page; download the file itself",
    **dict.fromkeys(
        (b"lmgg", b"fmgg", b"tjgg"), "it is in the GGML format that came before; convert the model again"
    ),
}


class TensorInfo(NamedTuple):
    name: str
    # Outermost first, as in torch.
    shape: tuple[int, ...]
    format: BlockFormat
    size: int
    # From the start of its file.
    offset: int


class Header(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: dict[str, TensorInfo]
    size: int


class _LazyValue(NamedTuple):
    """A large value that stays in the file until it is asked for."""

    kind: int
    offset: int


class _Cursor:
    """Reads forward through a file, and keeps only the last chunk in memory."""

    def __init__(self, name: str, read: ReadAt, file_size: int, offset: int = 0) -> None:
        self.offset = offset
        self._name = name
        self._read = read
        self._file_size = file_size
        self._buffer = b""
        self._buffer_start = offset

    def corrupt(self, cause: str) -> StartupError:
        return StartupError(f"{self._name} is corrupt: {cause}; get a fresh copy of it")

    def skip(self, size: int) -> None:
        self.offset += size
        if self.offset > _MAX_HEADER_BYTES:
            raise self.corrupt(f"its header claims to be larger than {format_size(_MAX_HEADER_BYTES)}")
        if self.offset > self._file_size:
            raise _truncated(self._name, f"it ends within its header, after {self._file_size:,} bytes")

    def take(self, size: int) -> bytes:
        start = self.offset
        self.skip(size)
        if start < self._buffer_start or self.offset > self._buffer_start + len(self._buffer):
            self._buffer = self._read(start, min(max(size, _READ_BYTES), self._file_size - start))
            self._buffer_start = start
            if len(self._buffer) < size:
                raise _truncated(self._name, "it ends within its header")
        return self._buffer[start - self._buffer_start : self.offset - self._buffer_start]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.unpack(code)[0]
        if count > limit:
            raise self.corrupt(f"its header claims {count:,} {what}")
        return count

    def name(self) -> str:
        name = self.take(self.count("bytes in a name", _MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise self.corrupt(f"its header has the name {name[:60]!r}")
        return name

    def value(self, kind: int, keep: bool = True) -> Any:
        """Without `keep`, it only moves past the value."""
        if kind != _ARRAY:
            return next(iter(self._values(kind, 1, keep)), None)
        (kind,) = self.unpack("I")
        return self._values(kind, self.count("items in an array", _MAX_ARRAY_LENGTH), keep)

    def _values(self, kind: int, count: int, keep: bool) -> list[Any]:
        if kind == _STRING:
            return self._strings(count, keep)
        if kind not in _SCALARS:
            raise self.corrupt(f"its header has a value of the unknown type {kind}")
        if keep:
            return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        self.skip(count * struct.calcsize(f"<{_SCALARS[kind]}"))
        return []

    def _strings(self, count: int, keep: bool) -> list[str]:
        found = []
        while count:
            # A vocabulary is most of a header, so the strings that lie within the buffer get a tight loop.
            buffer, at, unpack = self._buffer, self.offset - self._buffer_start, _LENGTH.unpack_from
            size = len(buffer)
            while count and 0 <= at <= size - 8 and (end := at + 8 + unpack(buffer, at)[0]) <= size:
                if keep:
                    found.append(buffer[at + 8 : end].decode(errors="replace"))
                at, count = end, count - 1
            self.skip(self._buffer_start + at - self.offset)
            if count:
                (length,) = self.unpack("Q")
                if keep:
                    found.append(self.take(length).decode(errors="replace"))
                else:
                    self.skip(length)
                count -= 1
        return found


class _Metadata(UserDict[str, Any]):
    """A large value is decoded anew each time, so that a node, which needs no vocabulary, holds none."""

    def __init__(self, values: dict[str, Any], cursor_at: Callable[[int], _Cursor]) -> None:
        self.data, self._cursor_at = values, cursor_at

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        return self._cursor_at(value.offset).value(value.kind) if isinstance(value, _LazyValue) else value


def parse_header(name: str, read: ReadAt, file_size: int) -> Header:
    """`name` is for messages. `read` is called again whenever a large value of the metadata is asked for."""
    _check_format(name, read(0, min(file_size, 64)))
    cursor = _Cursor(name, read, file_size, offset=8)
    num_tensors, num_keys = cursor.count("tensors", _MAX_ENTRIES), cursor.count("keys", _MAX_ENTRIES)
    values: dict[str, Any] = {}
    for _ in range(num_keys):
        key, (kind,), start = cursor.name(), cursor.unpack("I"), cursor.offset
        if key in values:
            raise cursor.corrupt(f"it has the key {key} twice")
        cursor.value(kind, keep=False)
        if cursor.offset - start > _LAZY_ABOVE_BYTES:
            values[key] = _LazyValue(kind, start)
        else:
            cursor.offset = start
            values[key] = cursor.value(kind)
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or not 8 <= alignment <= _MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise cursor.corrupt(f"general.alignment is not a power of two from 8 to {_MAX_ALIGNMENT:,}")
    listed = [_tensor(name, cursor) for _ in range(num_tensors)]
    data_start = -(-cursor.offset // alignment) * alignment
    tensors = {each.name: each._replace(offset=data_start + each.offset) for each in listed}
    if len(tensors) < len(listed):
        raise cursor.corrupt("two of its tensors have the same name")
    end = cursor.offset
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        # As in llama.cpp, only padding may lie between tensors.
        if tensor.offset != (expected := -(-end // alignment) * alignment):
            raise cursor.corrupt(
                f"the tensor {tensor.name} starts at byte {tensor.offset:,}, not {expected:,}"
            )
        end = tensor.offset + tensor.size
    if end > file_size:
        raise _truncated(name, f"it has {file_size:,} bytes, and its header describes {end:,}")
    if file_size - end > _MAX_ALIGNMENT:
        raise cursor.corrupt(f"it has {file_size:,} bytes, and its header describes only {end:,}")
    return Header(_Metadata(values, lambda at: _Cursor(name, read, file_size, at)), tensors, cursor.offset)


def _check_format(name: str, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        causes = (cause for magic, cause in _OTHER_FORMATS.items() if start.lstrip().startswith(magic))
        other = f"it starts with {start[:8]!r}" if start else "it is empty"
        raise StartupError(f"{name} is not a GGUF file: {next(causes, other)}")
    if len(start) < 8:
        raise _truncated(name, "it ends within its header")
    version = int.from_bytes(start[4:8], "little")
    if version and not version & 0xFFFF:
        raise StartupError(f"{name} is a big-endian GGUF file; get the little-endian one")
    if version not in (2, 3):
        raise StartupError(f"{name} has GGUF version {version}, and only versions 2 and 3 are read")


def _tensor(file_name: str, cursor: _Cursor) -> TensorInfo:
    name = cursor.name()
    shape = cursor.unpack(f"{cursor.count(f'dimensions for {name}', _MAX_DIMENSIONS, 'I')}Q")[::-1] or (1,)
    kind, offset = cursor.unpack("IQ")
    if not (block := ggml_formats().get(kind)):
        raise StartupError(
            f"{file_name} stores {name} in the unknown tensor type {kind}; choose another variant of the model"
        )
    if not 0 < math.prod(shape) < 2**40 or shape[-1] % block.block_size:
        raise cursor.corrupt(f"its header claims the shape {list(shape)} for the {block.name} tensor {name}")
    return TensorInfo(name, shape, block, math.prod(shape[:-1]) * block.row_bytes(shape[-1]), offset)


def _truncated(name: str, evidence: str) -> StartupError:
    return StartupError(f"{name} is cut short: {evidence}; download it again")
