"""A machine's part of the cluster's model: a folder with the list of all its files, and links to those held."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from petalgate_proto.process import StartupError
from petalgate_proto.stored import Stored, read_stored, write_private

MAX_FILES = 4096
_MANIFEST = ".manifest.json"

# Not a path, and not one of the shelf's own hidden files.
FileName = Annotated[str, Field(pattern=r"^[^./\x00-\x1f][^/\x00-\x1f]*$", max_length=200)]
# Each is a start and a stop.
ByteRanges = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]


class Content(BaseModel):
    model_config = ConfigDict(frozen=True)

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0, lt=2**63)


class Manifest(Stored):
    model: str = Field(min_length=1)
    # The commit on the hub. A model from a folder has none.
    revision: str | None = Field(pattern=r"^\w+$")
    num_blocks: int = Field(ge=1, le=4096)
    # The configuration and the tokenizer, which every machine takes.
    texts: dict[FileName, Content] = Field(max_length=MAX_FILES)
    # A shard has no content if the gateway's machine could see it neither on disk nor on the hub.
    shards: dict[FileName, Content | None] = Field(max_length=MAX_FILES)

    @property
    def files(self) -> dict[str, Content | None]:
        return {**self.texts, **self.shards}


class Slice(Stored):
    """A shard that is some byte ranges of a larger file on the shelf."""

    content: Content
    file: FileName
    ranges: ByteRanges


def read_manifest(folder: Path) -> Manifest | None:
    return read_stored(folder / _MANIFEST, Manifest)


class Shelf(BaseModel):
    """Each file in `folder` links to an entry of `blobs` that is named by its checked hash."""

    model_config = ConfigDict(frozen=True)

    folder: Path
    blobs: Path

    def manifest(self) -> Manifest:
        if manifest := read_manifest(self.folder):
            return manifest
        raise StartupError(f"{self.folder} has lost its list of files; start again")

    def dedicate(self, manifest: Manifest) -> None:
        """Empties the shelf if it was for another model. The blobs stay."""
        if read_manifest(self.folder) != manifest:
            shutil.rmtree(self.folder, ignore_errors=True)
            write_private(self.folder / _MANIFEST, manifest.model_dump_json())

    def held(self, name: str) -> Content | None:
        with contextlib.suppress(OSError, ValueError):
            link = self.folder / name
            return Content(sha256=link.readlink().name, size=link.stat().st_size)
        return found.content if (found := self._slice(name)) else None

    def locate(self, name: str) -> tuple[Path, ByteRanges]:
        """The file and the ranges of it that make up something held."""
        if found := self._slice(name):
            return self.folder / found.file, found.ranges
        return self.folder / name, ((0, (self.folder / name).stat().st_size),)

    def put_slice(self, name: str, shard: Slice) -> None:
        if self._slice(name) != shard:
            self.drop(name)
            write_private(self._slice_path(name), shard.model_dump_json())

    def put(self, name: str, sha256: str, source: Path) -> None:
        """`source` is known to have that hash, and stays where it is."""
        blob = self.blobs / sha256
        if source.resolve() != blob.resolve():
            _link(blob, source.resolve())
        _link(self.folder / name, Path(os.path.relpath(blob.parent.resolve(), self.folder.resolve()), sha256))

    def drop(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        self._slice_path(name).unlink(missing_ok=True)

    def _slice(self, name: str) -> Slice | None:
        with contextlib.suppress(StartupError, OSError):
            found = read_stored(self._slice_path(name), Slice)
            return found if found and (self.folder / found.file).is_file() else None
        return None

    def _slice_path(self, name: str) -> Path:
        return self.folder / f".{name}.slice.json"


def _link(path: Path, target: Path) -> None:
    draft = path.with_name(f".{os.getpid()}.link")
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
