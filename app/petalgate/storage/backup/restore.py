"""Brings a backup back as a data folder, whole or not at all."""

import contextlib
import os
import tempfile
from pathlib import Path

from petalgate.storage.backup.manifest import BackupManifest
from petalgate.storage.backup.selection import NOT_COPIED
from petalgate.storage.backup.unpack import unpack_backup
from petalgate_common.errors import StartupError
from petalgate_common.files import sync_to_disk, writing

_SCRATCH_PREFIX = ".petalgate-restore-"
_MAX_NAMED = 3


def restore_backup(archive: Path, folder: Path) -> BackupManifest:
    """`folder` must be missing, or hold nothing but model weights."""
    with writing(folder):
        folder = Path(os.path.realpath(folder))
        _require_empty(folder, archive)
        # A rename stays on one file system, and `folder` may be a mount point.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(".tmp", _SCRATCH_PREFIX, nearest) as scratch:
            (unpacked := Path(scratch, "data")).mkdir(mode=0o700)
            manifest = unpack_backup(archive, unpacked)
            for path, _, _ in os.walk(unpacked):
                sync_to_disk(Path(path))
            _require_empty(folder, archive)
            if folder.exists():
                _move_contents(unpacked, folder)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                unpacked.rename(folder)
        sync_to_disk(nearest)
    return manifest


def _require_empty(folder: Path, archive: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise StartupError(f"the data folder {folder} is not a folder; check --data-dir")
    # A restore that was killed leaves its scratch folder.
    names = sorted(
        path.name
        for path in folder.iterdir()
        if not (path.name in NOT_COPIED or path.name.startswith(_SCRATCH_PREFIX) or path == archive.resolve())
    )
    if names:
        listed = ", ".join(map(repr, names[:_MAX_NAMED])) + " and more" * (len(names) > _MAX_NAMED)
        raise StartupError(
            f"{folder} already holds {listed}, and a restore overwrites nothing; "
            "stop the cluster and move that folder away, or change --data-dir"
        )


def _move_contents(unpacked: Path, folder: Path) -> None:
    names = sorted(path.name for path in unpacked.iterdir())
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise StartupError(f"{folder} already holds {taken[0]!r}, and a restore overwrites nothing")
    with contextlib.ExitStack() as undo:
        for name in names:
            (unpacked / name).rename(folder / name)
            undo.callback((folder / name).rename, unpacked / name)
        undo.pop_all()
