"""The format of a backup: a gzipped tar whose first member lists all the others, with their hashes."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

FORMAT = 1
MANIFEST_NAME = "petalgate-backup.json"
# The folder of the other members.
DATA_PREFIX = "data/"
# The name in the gzip header, by which a backup is known without unpacking it.
GZIP_NAME = "petalgate-backup.tar"
MAX_FILES = 50_000
MAX_MANIFEST_BYTES = 2**26
_GZIP_HEADER_BYTES = 10


def _check_path(path: str) -> str:
    if "\0" in path or {"", ".", ".."}.intersection(path.split("/")):
        raise ValueError(f"the path {path!r} does not stay in the data folder")
    return path


class FileEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: Annotated[str, AfterValidator(_check_path)]
    size: int = Field(ge=0, lt=2**63)
    sha256: str


class BackupManifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    # Of the Petalgate that made it.
    version: str
    # Unix time.
    created: float = Field(ge=0, lt=2**37)
    # The cluster kept its keys and responses in PostgreSQL, which a backup does not cover.
    uses_database: bool
    files: list[FileEntry] = Field(max_length=MAX_FILES)

    @property
    def size_bytes(self) -> int:
        return sum(entry.size for entry in self.files)


def is_backup(path: Path) -> bool:
    name = GZIP_NAME.encode() + b"\0"
    with path.open("rb") as file:
        header = file.read(_GZIP_HEADER_BYTES + len(name))
    return header.startswith(b"\x1f\x8b") and header[_GZIP_HEADER_BYTES:] == name
