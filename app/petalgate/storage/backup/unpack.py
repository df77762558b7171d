"""Reads a backup, and believes nothing in it that its manifest and its checksums do not bear out."""

import contextlib
import gzip
import hashlib
import io
import shutil
import sqlite3
import stat
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ValidationError

from petalgate.storage.backup.manifest import (
    DATA_PREFIX,
    FORMAT,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    BackupManifest,
    FileEntry,
    is_backup,
)
from petalgate.storage.keys import KEYS_SCHEMA
from petalgate.storage.responses import RESPONSES_SCHEMA
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_common.files import reading, sync_to_disk

_CHUNK_BYTES = 2**20
# Of tar's headers and padding around one member.
_MAX_OVERHEAD_BYTES = 2**20


class _DamagedError(Exception):
    pass


class _AnyFormat(BaseModel):
    format: int


class _BoundedReader(io.RawIOBase):
    """tarfile would read a header of any size into memory."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self._file = file
        self._left_bytes = _MAX_OVERHEAD_BYTES

    def expect(self, size_bytes: int) -> None:
        self._left_bytes = size_bytes + _MAX_OVERHEAD_BYTES

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._file.read(size)
        except (OSError, EOFError, zlib.error) as error:
            raise _DamagedError(error) from error
        self._left_bytes -= len(data)
        if self._left_bytes < 0:
            raise _DamagedError("it holds more than its list of files says")
        return data


def unpack_backup(archive: Path, target: Path) -> BackupManifest:
    """Writes the files into the empty folder `target`, which the caller discards if this raises."""
    with contextlib.ExitStack() as stack:
        with reading(archive):
            if not (stat.S_ISREG(archive.stat().st_mode) and is_backup(archive)):
                raise StartupError(f"{archive} is not a backup that `petalgate backup` made")
            stream = _BoundedReader(stack.enter_context(gzip.GzipFile(archive)))
        try:
            tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r|", encoding="utf-8"))
            manifest = _read_manifest(archive, _next_file(tar, stream, MANIFEST_NAME, MAX_MANIFEST_BYTES))
            _require_room(manifest, target)
            for entry in manifest.files:
                _extract(_next_file(tar, stream, DATA_PREFIX + entry.path, entry.size), entry, target)
            if extra := tar.next():
                raise _DamagedError(f"{extra.name!r} is not in its list of files")
            # gzip checks its own sum, which covers the manifest, only at the end.
            while stream.read(_CHUNK_BYTES):
                pass
            _require_known_formats(archive, target)
        except (_DamagedError, tarfile.TarError, sqlite3.Error, ValueError, RecursionError) as error:
            raise StartupError(f"{archive} is damaged, so nothing was restored: {error}") from error
    return manifest


def _next_file(tar: tarfile.TarFile, stream: _BoundedReader, name: str, max_bytes: int) -> Iterator[bytes]:
    member = tar.next()
    is_expected = member and member.name == name and member.isreg() and member.size <= max_bytes
    if not (member and is_expected and (content := tar.extractfile(member))):
        raise _DamagedError(f"the file {name!r} is missing or has been changed")
    stream.expect(member.size)
    return _chunks(content)


def _chunks(content: IO[bytes]) -> Iterator[bytes]:
    while chunk := content.read(_CHUNK_BYTES):
        yield chunk


def _read_manifest(archive: Path, chunks: Iterator[bytes]) -> BackupManifest:
    text = b"".join(chunks)
    try:
        if (found := _AnyFormat.model_validate_json(text).format) > FORMAT:
            raise StartupError(f"{archive} has format {found}, from a newer Petalgate; upgrade first")
        return BackupManifest.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise _DamagedError(f"in its list of files, {problem}") from error


def _require_room(manifest: BackupManifest, target: Path) -> None:
    if manifest.size_bytes > (free_bytes := shutil.disk_usage(target).free):
        raise StartupError(
            f"the backup takes {format_size(manifest.size_bytes)}, and {format_size(free_bytes)} are free in "
            f"{target.parent}; make room, or change --data-dir"
        )


def _extract(chunks: Iterator[bytes], entry: FileEntry, target: Path) -> None:
    """It makes only folders and regular files, so no path can lead through a link."""
    path, digest = target / entry.path, hashlib.sha256()
    try:
        for parent in reversed(Path(entry.path).parents[:-1]):
            (target / parent).mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        raise _DamagedError(f"{entry.path!r} clashes with another of its files") from None
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    if digest.hexdigest() != entry.sha256:
        raise _DamagedError(f"{entry.path!r} does not match its checksum")
    sync_to_disk(path)


def _require_known_formats(archive: Path, target: Path) -> None:
    for schema in (KEYS_SCHEMA, RESPONSES_SCHEMA):
        if (path := target / f"{schema.name}.sqlite3").exists():
            uri = f"{path.absolute().as_uri()}?immutable=1"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > len(schema.sqlite):
                raise StartupError(
                    f"{archive} has format {found} of {path.name}, from a newer Petalgate; upgrade first"
                )
