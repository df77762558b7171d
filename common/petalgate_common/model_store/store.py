"""The manifest of a model's files, and the folder in which a machine keeps those that it holds."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, atomic_path, read_record, write_private
from petalgate_common.model_store.hashes import file_digest

MAX_FILES = 4096
_MANIFEST = ".manifest.json"

# Not a path, and not one of the store's own hidden files.
FileName = Annotated[str, Field(pattern=r"^[^./\x00-\x1f][^/\x00-\x1f]*$", max_length=200)]
# Each is a start and a stop.
ByteRanges = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]


class FileInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0, lt=2**63)


class Manifest(StoredRecord):
    model: str = Field(min_length=1)
    # The commit on the hub. A model from a folder has none.
    revision: str | None = Field(pattern=r"^\w+$")
    num_blocks: int = Field(ge=1, le=4096)
    # The configuration and the tokenizer, which every machine takes.
    texts: dict[FileName, FileInfo] = Field(max_length=MAX_FILES)
    # The weights. A shard has None if the gateway's machine could see it neither on disk nor on the hub.
    shards: dict[FileName, FileInfo | None] = Field(max_length=MAX_FILES)

    @classmethod
    def build(cls, model: str, **fields: Any) -> Self:
        try:
            return cls(model=model, **fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"cannot share {model}: {problem['loc'][:2]}: {problem['msg']}") from error

    @property
    def files(self) -> dict[str, FileInfo | None]:
        return {**self.texts, **self.shards}


class ShardSlice(StoredRecord):
    """A shard that is some byte ranges of a larger file in the store."""

    content: FileInfo
    file: FileName
    ranges: ByteRanges


def skip_bytes(ranges: ByteRanges, count: int) -> ByteRanges:
    """What is left of the ranges, read in order, after `count` bytes."""
    for index, (start, stop) in enumerate(ranges):
        if start + count < stop:
            return (start + count, stop), *ranges[index + 1 :]
        count -= stop - start
    return ()


def read_manifest(folder: Path) -> Manifest | None:
    return read_record(folder / _MANIFEST, Manifest)


class ModelStore(BaseModel):
    """The files of a cluster's model that this machine holds. All its state is on disk, so any thread may call it.

    Each file in `folder` links to an entry of `blobs` that is named by its verified hash. That entry is a download
    from another machine, or a link to a file in the hub's cache or in the user's folder.
    """

    model_config = ConfigDict(frozen=True)

    folder: Path
    blobs: Path

    def manifest(self) -> Manifest:
        if manifest := read_manifest(self.folder):
            return manifest
        raise StartupError(f"{self.folder} has lost its list of files; start again")

    def set_manifest(self, manifest: Manifest) -> None:
        """Empties the folder if it was for another model. The blobs stay."""
        if read_manifest(self.folder) != manifest:
            shutil.rmtree(self.folder, ignore_errors=True)
            write_private(self.folder / _MANIFEST, manifest.model_dump_json())

    def lookup(self, name: str) -> FileInfo | None:
        """None if this machine does not hold the file."""
        with contextlib.suppress(OSError, ValueError):
            link = self.folder / name
            return FileInfo(sha256=link.readlink().name, size=link.stat().st_size)
        return found.content if (found := self._slice(name)) else None

    def locate(self, name: str) -> tuple[Path, ByteRanges]:
        """The file and the ranges of it that make up something held."""
        if found := self._slice(name):
            return self.folder / found.file, found.ranges
        return self.folder / name, ((0, (self.folder / name).stat().st_size),)

    def put_slice(self, name: str, shard: ShardSlice) -> None:
        if self._slice(name) != shard:
            self.drop(name)
            write_private(self._slice_path(name), shard.model_dump_json())

    def put(self, name: str, sha256: str, source: Path) -> None:
        """`source` is known to have that hash, and stays where it is. A sound blob stays too: other models use it."""
        blob = self.blobs / sha256
        if source.resolve() != blob.resolve() and not (blob.is_file() and file_digest(blob) == sha256):
            _link(blob, source.resolve())
        _link(self.folder / name, Path(os.path.relpath(blob.parent.resolve(), self.folder.resolve()), sha256))

    def put_if_matches(self, name: str, source: Path, expected: FileInfo | None) -> bool:
        """Returns whether `source` exists and has that size and hash. With none expected, any will do."""
        try:
            if not source.is_file() or (expected and source.stat().st_size != expected.size):
                return False
            sha256 = file_digest(source)
            if expected and sha256 != expected.sha256:
                return False
            self.put(name, sha256, source)
        except OSError as error:
            raise StartupError(f"cannot take {source} into {self.folder}: {error}") from error
        return True

    def drop(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        self._slice_path(name).unlink(missing_ok=True)

    def _slice(self, name: str) -> ShardSlice | None:
        with contextlib.suppress(StartupError, OSError):
            found = read_record(self._slice_path(name), ShardSlice)
            return found if found and (self.folder / found.file).is_file() else None
        return None

    def _slice_path(self, name: str) -> Path:
        return self.folder / f".{name}.slice.json"


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with atomic_path(path) as temporary:
        temporary.symlink_to(target)
