"""Writes a backup of a data folder, which a cluster may be using."""

import contextlib
import gzip
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from petalgate.storage.backup.manifest import (
    DATA_PREFIX,
    GZIP_NAME,
    MANIFEST_NAME,
    BackupManifest,
    FileEntry,
    is_backup,
)
from petalgate.storage.backup.selection import DATABASE_SUFFIX
from petalgate.storage.backup.snapshot import copy_databases
from petalgate_common.errors import StartupError
from petalgate_common.files import reading, sync_to_disk, writing

# The fastest, since the cluster needs the cores.
_GZIP_LEVEL = 1


def create_backup(
    folder: Path, files: Sequence[PurePosixPath], archive: Path, *, overwrite: bool, uses_database: bool
) -> BackupManifest:
    """`archive` appears whole or not at all. Until then, the files' copies take room beside it."""
    with writing(archive, "FILE"):
        _require_free_name(archive, overwrite=overwrite)
        with tempfile.TemporaryDirectory(".tmp", ".petalgate-backup-", archive.parent) as scratch:
            copy, packed, created = Path(scratch, "data"), Path(scratch, "archive"), time.time()
            entries = _copy_files(folder, files, copy)
            manifest = BackupManifest(
                version=version("petalgate"), created=created, uses_database=uses_database, files=entries
            )
            _pack(manifest, copy, packed)
            _publish(packed, archive, overwrite=overwrite)
        sync_to_disk(archive.parent)
    return manifest


def _require_free_name(archive: Path, *, overwrite: bool) -> None:
    if not archive.parent.is_dir():
        raise StartupError(f"cannot write {archive}: there is no folder {archive.parent}")
    if not os.path.lexists(archive):
        return
    # An empty file is what mktemp leaves.
    if not (archive.is_file() and (not archive.stat().st_size or is_backup(archive))):
        raise StartupError(f"{archive} exists and is not a backup; give the name of a new file")
    if not overwrite:
        raise StartupError(f"{archive} exists; give another name, or --overwrite")


def _copy_files(folder: Path, files: Sequence[PurePosixPath], copy: Path) -> list[FileEntry]:
    for relative in files:
        (copy / relative).parent.mkdir(parents=True, exist_ok=True)
    copy_databases({folder / each: copy / each for each in files if each.suffix == DATABASE_SUFFIX})
    entries = []
    for relative in files:
        if relative.suffix == DATABASE_SUFFIX or _copy_if_present(folder / relative, copy / relative):
            with (copy / relative).open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            entries.append(
                FileEntry(path=str(relative), size=(copy / relative).stat().st_size, sha256=sha256)
            )
    return entries


def _copy_if_present(path: Path, target: Path) -> bool:
    """Our small files are replaced and never changed in place, so one that is open stays whole."""
    with contextlib.ExitStack() as stack:
        with reading(path):
            try:
                source = stack.enter_context(path.open("rb"))
            except FileNotFoundError:
                return False
        shutil.copyfileobj(source, stack.enter_context(target.open("wb")))
    return True


def _pack(manifest: BackupManifest, copy: Path, packed: Path) -> None:
    def header(name: str, size_bytes: int) -> tarfile.TarInfo:
        member = tarfile.TarInfo(name)
        member.size, member.mode, member.mtime = size_bytes, 0o600, int(manifest.created)
        return member

    packed.touch(mode=0o600)
    with (
        packed.open("wb") as file,
        gzip.GzipFile(GZIP_NAME, "wb", _GZIP_LEVEL, file) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", encoding="utf-8") as tar,
    ):
        text = manifest.model_dump_json(indent=1).encode()
        tar.addfile(header(MANIFEST_NAME, len(text)), io.BytesIO(text))
        for entry in manifest.files:
            with (copy / entry.path).open("rb") as content:
                tar.addfile(header(DATA_PREFIX + entry.path, entry.size), content)
    sync_to_disk(packed)


def _publish(packed: Path, archive: Path, *, overwrite: bool) -> None:
    if not overwrite:
        # Unlike a rename, a link never replaces a file. FAT and some network file systems have no links.
        with contextlib.suppress(OSError):
            archive.hardlink_to(packed)
            return
    _require_free_name(archive, overwrite=overwrite)
    packed.replace(archive)
