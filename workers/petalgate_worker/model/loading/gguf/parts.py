"""Opens the parts of a GGUF model, on this machine or on the hub, and checks that they belong together."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from petalgate_common.errors import StartupError
from petalgate_common.files import reading
from petalgate_common.model_store.gguf_shards import GgufPart
from petalgate_worker.model.loading.gguf.download import HubFile
from petalgate_worker.model.loading.gguf.header import Header, parse_header


class OpenPart(NamedTuple):
    """One file of a GGUF model, with its header parsed."""

    layout: GgufPart
    header: Header
    # For messages.
    label: str
    # The file, if this machine has all of it.
    whole: Path | None
    # Where its shards are otherwise.
    folder: Path
    hub_file: HubFile | None = None


def open_local_part(number: int, path: Path) -> OpenPart:
    with reading(path):
        part = GgufPart(number=number, name=path.name, size=path.stat().st_size)
    header = _parse_file(str(path), path, part.size)
    return OpenPart(_divided(part, header), header, str(path), path, path.parent)


def open_stored_part(part: GgufPart, folder: Path) -> OpenPart:
    whole = path.resolve() if (path := folder / part.file_key).is_file() else None
    header = _parse_file(part.name, whole or folder / part.header_shard, part.size)
    return OpenPart(part, header, part.name, whole, folder)


def open_hub_part(repo: str, commit: str, part: GgufPart) -> OpenPart:
    """Downloads the header, and no weights but those that the header's last piece runs into."""
    file = HubFile(repo, commit, part)
    if whole := file.cached(part.file_key):
        header = _parse_file(str(whole), whole, whole.stat().st_size)
        return OpenPart(_divided(part, header), header, file.label, whole, file.folder)
    path = file.folder / part.header_shard
    if not path.is_file():
        start = bytearray()

        def read(offset: int, size: int) -> bytes:
            if offset + size > len(start):
                # Growing by a share bounds both the number of requests and the bytes past the header.
                stop = min(max(offset + size, len(start) * 5 // 4), part.size)
                start.extend(b"".join(file.read(len(start), stop)))
            return bytes(start[offset : offset + size])

        ranges = _divided(part, parse_header(file.label, read, part.size)).shards[part.header_shard]
        file.download(part.header_shard, ranges, bytes(start))
    header = _parse_file(str(path), path, part.size)
    return OpenPart(_divided(part, header), header, file.label, None, file.folder, file)


def check_parts(parts: Sequence[OpenPart]) -> None:
    seen: set[str] = set()
    for part in parts:
        index, count = (part.header.metadata.get(f"split.{key}", 0) for key in ("no", "count"))
        if type(index) is not int or type(count) is not int:
            raise StartupError(f"{part.label} is corrupt: split.no or split.count is not a whole number")
        if (index + 1, count or 1) != (part.layout.number, len(parts)):
            raise StartupError(
                f"{part.label} is part {index + 1} of {count or 1} by its header, and part {part.layout.number} "
                f"of {len(parts)} by its name; parts are named NAME-00001-of-0000N.gguf and so on"
            )
        if twice := seen & part.header.tensors.keys():
            raise StartupError(
                f"{part.label} is a part of another model: an earlier part has {min(twice)} too"
            )
        seen.update(part.header.tensors)
    for part in parts:
        if part.header.metadata.get("split.tensors.count", len(seen)) != len(seen):
            raise StartupError(
                f"{part.label} does not belong with the other parts: its header does not count the "
                f"{len(seen)} tensors that they have"
            )
    if not seen:
        raise StartupError(f"{parts[0].label} holds no tensors; choose a model's file")


def _divided(part: GgufPart, header: Header) -> GgufPart:
    return part.divided({name: tensor.offset for name, tensor in header.tensors.items()})


def _parse_file(label: str, path: Path, file_size: int) -> Header:
    """`path` may end after the header."""
    return parse_header(label, functools.partial(_read, path), file_size)


def _read(path: Path, offset: int, size: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
